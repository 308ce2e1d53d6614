"""`project`: check a request, and answer it."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.api.requests import Folder, ProjectRequest, takes
from mtpsim.errors import MtpsimError
from mtpsim.files import require_writable
from mtpsim.policy import DEFAULT_DEPTH, MAX_DEPTH
from mtpsim.projection import acceptance as sources
from mtpsim.projection.acceptance import Acceptance
from mtpsim.projection.answer import Answer, CalibrationPoint, ModelSize, Setup
from mtpsim.projection.architecture import Architecture
from mtpsim.projection.breakdowns import attention_costs, round_times
from mtpsim.projection.calibration import calibrated, points_of, require_served, with_constants
from mtpsim.projection.configs import architecture_of, load_architecture
from mtpsim.projection.hardware import load_gpu
from mtpsim.projection.passes import Placed, fitted_constants
from mtpsim.projection.results import LARGEST_BATCH, Projection
from mtpsim.projection.rollouts import time_rollouts
from mtpsim.projection.schedules import schedules_for
from mtpsim.projection.server import MOST_GPUS, Server
from mtpsim.projection.text import notes_on, why_no_room
from mtpsim.report.drafter_notes import drafter_record
from mtpsim.results.run import Run, load_run
from mtpsim.settings import (
    COST_KINDS,
    HYBRID,
    PRECISIONS,
    as_real,
    depth_list,
    names_in,
    one_of,
    whole_number,
)

COSTED_AS = {"eagle3": "eagle", "native": "nextn", "assistant": "mtp", "draft-int8": "draft", "suffix": "lookup"}
COSTED_AS |= {"dflash2": "dflash", "dflare": "dflash", "domino": "dspark"}
UNCOSTED = ("medusa",)
DEFAULT_PRESET = "glm-5"
DEFAULT_CURVE = "glm-5.2"
LONGEST_CONTEXT = 2**24
MOST_ROLLOUTS = 100_000
MOST_ROWS = 5_000


@takes(ProjectRequest)
def project(request: ProjectRequest) -> dict[str, Any]:
    """What `mtpsim project --json` prints. `out` asks for charts."""
    batches = _numbers("--batch", request.batch, LARGEST_BATCH)
    contexts = _numbers("--context", request.context, LONGEST_CONTEXT)
    depths = depth_list(request.depths)
    _check(request, depths, grid_rows=len(batches) * len(contexts) * len(depths))
    measured = _opened(request.calibrate)
    measured_points = points_of(measured) if measured else []
    if measured and request.gpus is None:
        raise MtpsimError("--calibrate needs the number of the measured server's GPUs; give --gpus")
    run = _opened(request.run) if _sources_given(request) else measured
    acceptances = _acceptances(request, depths, run)

    servers = _servers(request, list(acceptances), depths, run)
    servers = _on_gpus(servers, request.gpus, batches, contexts)
    points: list[CalibrationPoint] = []
    if measured:
        served = _measured_server(request, measured, dict(zip(acceptances, servers, strict=True)))
        constants, points = calibrated(served, measured_points, contexts[0])
        servers = [with_constants(server, constants) for server in servers]
    projections = {
        name or server.kind: Projection(
            server, acceptance, contexts, batches, acceptance.with_full_depth(depths), request.tree, request.gpu_price
        )
        for server, (name, acceptance) in zip(servers, acceptances.items(), strict=True)
    }

    answers = {name: _answer(projection) for name, projection in projections.items()}
    first_name, first = next(iter(projections.items()))
    answer = answers[first_name]
    if len(answers) > 1:
        answer = msgspec.structs.replace(answer, drafters=answers)
    if points:
        answer = msgspec.structs.replace(answer, calibration=points)
    if request.rollouts is not None:
        count = whole_number("--rollouts", request.rollouts, 1, MOST_ROLLOUTS)
        median = whole_number("--rollout-length", request.rollout_length, 1, LONGEST_CONTEXT)
        rollouts = time_rollouts(first.server, first.lengths, first.tree, count, median, contexts[0])
        answer = msgspec.structs.replace(answer, rollouts=rollouts)
    if request.out is not None:
        from mtpsim.projection.figures import write_figures

        write_figures(answer, Path(request.out).expanduser(), request.size)
    return dict(msgspec.to_builtins(answer))


def _check(request: ProjectRequest, depths: list[int], grid_rows: int) -> None:
    if grid_rows > MOST_ROWS:
        raise MtpsimError(
            f"that grid has {grid_rows:,} rows, and the most is {MOST_ROWS:,}; give fewer batches, contexts or depths"
        )
    if request.gpu_price is not None and not 0 < as_real(request.gpu_price) < 1e9:
        raise MtpsimError(f"--gpu-price is {request.gpu_price!r}; give the price of one GPU for an hour")
    if request.at_depth is not None:
        whole_number("--at-depth", request.at_depth, 1, MAX_DEPTH)
    if _sources_given(request) > 1:
        raise MtpsimError(
            "acceptance has two sources; give one of RUN, --acceptance-length, --position-acceptance, --curve"
        )
    if request.tree is not None and (len(depths) > 1 or whole_number("--tree", request.tree, 2, 1024) <= depths[0]):
        raise MtpsimError("--tree needs one depth in --depths, and more tokens than that depth; correct either")
    if request.out is not None:
        require_writable(Path(request.out).expanduser())


def _sources_given(request: ProjectRequest) -> int:
    given = (request.run, request.acceptance_length, request.position_acceptance, request.curve)
    return sum(source is not None for source in given)


def _opened(run: Run | Folder | None) -> Run | None:
    return run if run is None or isinstance(run, Run) else load_run(run)


def _numbers(flag: str, given: str | int | Iterable[int], most: int) -> list[int]:
    """Ascending. "8k" is 8,192."""
    listed = names_in(given) if isinstance(given, str) else given
    values: list[object] = list(listed) if isinstance(listed, Iterable) else [listed]
    for index, value in enumerate(values):
        if isinstance(value, str) and (match := re.fullmatch(r"(0|[1-9]\d{0,11})([kK]?)", value)):
            values[index] = int(match[1]) * (1024 if match[2] else 1)
    return sorted({whole_number(f"a number in {flag}", value, 1, most) for value in values or [None]})


def _acceptances(request: ProjectRequest, depths: list[int], run: Run | None) -> dict[str | None, Acceptance]:
    """By the drafter's name, which is None if neither a run nor --drafter gives one."""
    in_run = {row.drafter for row in run.rows} if run else set()
    names: list[str | None] = [None]
    if request.drafter is not None:
        names = [*dict.fromkeys(names_in(request.drafter, lambda name: name in in_run))]
    if run:
        found = (sources.rows_for(run, name, request.temperature) for name in names)
        return {rows[0].drafter: sources.from_rows(run, rows, request.at_depth) for rows in found}

    if request.temperature is not None:
        raise MtpsimError("--temperature picks among a run's rows; give a RUN, or leave it out")
    if request.acceptance_length is not None:
        depth = request.at_depth or (depths[0] if len(depths) == 1 else DEFAULT_DEPTH)
        acceptance = sources.from_length(request.acceptance_length, depth)
    elif request.position_acceptance is not None:
        acceptance = sources.from_positions(request.position_acceptance)
    else:
        acceptance = sources.from_curve(request.curve or DEFAULT_CURVE)
    return {name and one_of("--drafter", name, COST_KINDS): acceptance for name in names}


def _draft_models(request: ProjectRequest) -> list[Architecture]:
    given = request.draft_model
    if given is None:
        return []
    return list(map(load_architecture, names_in(given, os.path.exists) if isinstance(given, str) else [given]))


def _sizes_for(drafters: list[str | None], draft_models: list[Architecture]) -> list[Architecture]:
    """For each drafter that is costed as a draft model. The forms of one model share its size."""
    sources = [(name or "").removesuffix(HYBRID).partition(":")[2] for name in drafters]
    if len(draft_models) == 1 and len(set(sources)) == 1:
        return draft_models * len(drafters)
    if len(draft_models) != len(drafters):
        raise MtpsimError(
            f"{len(drafters)} of the drafters are draft models, and --draft-model gives {len(draft_models)} sizes; "
            "give one for each, between commas"
        )
    return draft_models


def _recorded(run: Run | None, drafter: str | None) -> Architecture:
    """The draft model that a run has for this drafter. A run of release 0.1 or 0.2 may have only its name."""
    model = drafter_record(run, drafter).model if run and drafter else None
    if model is None or model.name is None:
        raise MtpsimError("a separate draft needs a size; give --draft-model: a preset, a hub name or a config.json")
    return architecture_of(model.config, model.name) if model.config else load_architecture(model.name)


def _servers(request: ProjectRequest, drafters: list[str | None], depths: list[int], run: Run | None) -> list[Server]:
    """One for each drafter, as yet on one GPU."""
    costs: list[str | None] = [None] * len(drafters) if request.cost_as is None else [*names_in(request.cost_as)]
    if len(costs) != len(drafters):
        raise MtpsimError(f"--cost-as names {len(costs)} designs for {len(drafters)} drafters; give one for each")
    target = load_architecture(DEFAULT_PRESET if request.model is None else request.model)
    weights = one_of("--weights", request.weights or ("fp8" if target.experts.layers else "bf16"), PRECISIONS)
    gpu = load_gpu(request.gpu)
    kv_cache = one_of("--kv-cache", request.kv_cache, PRECISIONS[:2])
    placed = Placed(target, gpu, 1, weights, kv_cache, fitted_constants())

    draft_models = _draft_models(request)
    kinds = [_kind(cost, name, target, bool(draft_models)) for cost, name in zip(costs, drafters, strict=True)]
    separate = [name for name, kind in zip(drafters, kinds, strict=True) if kind == "draft"]
    if draft_models and not separate:
        raise MtpsimError(f"--draft-model is given but the drafter is {kinds[0]}; add --cost-as draft, or leave it out")
    sizes = iter(_sizes_for(separate, draft_models) if draft_models else [_recorded(run, name) for name in separate])
    most_rows = request.tree or depths[-1] + 1
    return [Server(placed, kind, next(sizes) if kind == "draft" else None, most_rows) for kind in kinds]


def _measured_server(request: ProjectRequest, measured: Run, servers: dict[str | None, Server]) -> Server:
    """The server that --calibrate measured. Its drafter need not be one of those that are projected."""
    if request.model is None:
        require_served(measured, DEFAULT_PRESET)
    name = measured.rows[0].drafter
    if name in servers:
        return servers[name]
    other = next(iter(servers.values()))
    draft_models = _draft_models(request)
    kind = _kind(None, name, other.target.model, bool(draft_models))
    if kind != "draft":
        return replace(other, kind=kind, draft_model=None)
    return replace(other, kind=kind, draft_model=draft_models[0] if draft_models else _recorded(measured, name))


def _kind(cost_as: str | None, drafter: str | None, target: Architecture, has_draft_model: bool) -> str:
    named = re.split("[: ]", (drafter or "").removesuffix(HYBRID))[0]
    if named in UNCOSTED and not cost_as:
        raise MtpsimError(
            f"the cost model has no {named} drafter; give --cost-as with the nearest of {', '.join(COST_KINDS)}"
        )
    named = COSTED_AS.get(named, named)
    usual = "draft" if has_draft_model else target.own_drafter
    return one_of("--cost-as", cost_as or (named if named in COST_KINDS else usual), COST_KINDS)


def _on_gpus(servers: list[Server], gpus: int | None, batches: list[int], contexts: list[int]) -> list[Server]:
    """On the GPUs asked for, or on the fewest, as a power of two, that hold every configuration that can be held."""
    if gpus is None:
        gpus = max(
            server.gpus_needed(batch, context) or 1 for server in servers for batch in batches for context in contexts
        )
    servers = [server.on(whole_number("--gpus", gpus, 1, MOST_GPUS)) for server in servers]
    for server in servers:
        if server.largest_batch(contexts[0]) < batches[0]:
            raise MtpsimError(why_no_room(server, batches[0], contexts[0]))
    if gpus > 1 and not servers[0].target.gpu.link_gb_s:
        raise MtpsimError(f"{gpus} GPUs need the speed of their link; add link_gb_s to the GPU's file")
    return servers


def _answer(projection: Projection) -> Answer:
    server = projection.server
    target = server.target
    best_depths = projection.best_depths()
    return Answer(
        model=ModelSize(target.model.name, target.model.parameters, target.model.active_parameters),
        setup=Setup(
            gpu=target.gpu,
            gpus=target.gpus,
            weights=target.weights,
            kv_cache=target.cache,
            drafter=server.kind,
            draft_model=server.draft_model_name,
            tree=projection.tree,
            weights_gb_per_gpu=server.weight_bytes() / 1e9,
            constants=target.constants,
        ),
        acceptance_source=projection.acceptance.source,
        results=projection.rows,
        best_depths=best_depths,
        break_even=[projection.break_even(context) for context in projection.contexts],
        schedules=[schedules_for(projection, context) for context in projection.contexts],
        round_times=list(round_times(projection, best_depths)),
        attention_costs=list(attention_costs(projection)),
        notes=notes_on(projection),
    )
