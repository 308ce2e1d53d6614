"""`project`: check a request, and answer it."""

import os
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.files import require_writable
from mtpsim.policy import DEFAULT_DEPTH, MAX_DEPTH
from mtpsim.projection import acceptance as sources
from mtpsim.projection.acceptance import Acceptance
from mtpsim.projection.architecture import Architecture
from mtpsim.projection.calibration import calibrated, points_of, require_served, with_constants
from mtpsim.projection.configs import load_architecture
from mtpsim.projection.hardware import load_gpu
from mtpsim.projection.passes import Placed, fitted_constants
from mtpsim.projection.results import LARGEST_BATCH, Projection
from mtpsim.projection.rollouts import time_rollouts
from mtpsim.projection.schedules import schedule
from mtpsim.projection.server import MOST_GPUS, Server
from mtpsim.projection.text import notes_on, why_no_room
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

FORMAT = 1
COSTED_AS = {"eagle3": "eagle", "native": "nextn", "assistant": "mtp", "draft-int8": "draft"}
UNCOSTED = ("dflash", "medusa")
DEFAULT_PRESET = "glm-5"
DEFAULT_CURVE = "glm-5.2"
LONGEST_CONTEXT, MOST_ROLLOUTS, MOST_ROWS = 2**24, 100_000, 5_000

PathLike = str | os.PathLike[str]
Numbers = str | int | Iterable[int]


def project(
    run: Run | PathLike | None = None,
    *,
    model: PathLike | None = None,
    gpu: PathLike = "gb300",
    gpus: int | None = None,
    weights: str | None = None,
    kv_cache: str = "bf16",
    batch: Numbers = "1,8,32",
    context: Numbers = 2048,
    depths: Numbers = "1-8",
    drafter: str | None = None,
    temperature: float | None = None,
    acceptance_length: float | None = None,
    at_depth: int | None = None,
    position_acceptance: str | Iterable[float] | None = None,
    curve: str | None = None,
    cost_as: str | None = None,
    draft_model: PathLike | None = None,
    tree: int | None = None,
    gpu_price: float | None = None,
    calibrate: Run | PathLike | None = None,
    rollouts: int | None = None,
    rollout_length: int = 4096,
    out: PathLike | None = None,
    size: str = "column",
) -> dict[str, Any]:
    """What `mtpsim project --json` prints. Each argument is the flag of the same name; `out` asks for charts."""
    batches, contexts = _numbers("--batch", batch, LARGEST_BATCH), _numbers("--context", context, LONGEST_CONTEXT)
    swept = depth_list(depths)
    if (size_of_grid := len(batches) * len(contexts) * len(swept)) > MOST_ROWS:
        raise MtpsimError(
            f"that grid has {size_of_grid:,} rows, and the most is {MOST_ROWS:,}; give fewer batches, "
            "contexts or depths"
        )
    if gpu_price is not None and not 0 < as_real(gpu_price) < 1e9:
        raise MtpsimError(f"--gpu-price is {gpu_price!r}; give the price of one GPU for an hour")
    if at_depth is not None:
        whole_number("--at-depth", at_depth, 1, MAX_DEPTH)
    if sum(source is not None for source in (run, acceptance_length, position_acceptance, curve)) > 1:
        raise MtpsimError(
            "acceptance has two sources; give one of RUN, --acceptance-length, --position-acceptance, --curve"
        )
    measured = None if calibrate is None else calibrate if isinstance(calibrate, Run) else load_run(calibrate)
    points_measured = [] if measured is None else points_of(measured)
    if measured is not None and gpus is None:
        raise MtpsimError("--calibrate needs the number of the measured server's GPUs; give --gpus")
    if measured is not None and all(source is None for source in (run, acceptance_length, position_acceptance, curve)):
        run = measured
    loaded = run if run is None or isinstance(run, Run) else load_run(run)
    held = set() if loaded is None else {row.drafter for row in loaded.rows}
    names: list[str | None] = [None]
    if drafter is not None:
        names = [*dict.fromkeys(names_in(drafter, lambda name: name in held))]
    if loaded is not None:
        found = (sources.rows_for(loaded, name, temperature) for name in names)
        acceptances: dict[str | None, Acceptance] = {
            rows[0].drafter: sources.from_rows(loaded, rows, at_depth) for rows in found
        }
    else:
        if temperature is not None:
            raise MtpsimError("--temperature picks among a run's rows; give a RUN, or leave it out")
        depth = at_depth or (swept[0] if len(swept) == 1 else DEFAULT_DEPTH)
        given = _given(acceptance_length, depth, position_acceptance, curve)
        acceptances = {name and one_of("--drafter", name, COST_KINDS): given for name in names}
    costs: list[str | None] = [None] * len(names) if cost_as is None else [*names_in(cost_as)]
    if len(costs) != len(names):
        raise MtpsimError(f"--cost-as names {len(costs)} designs for {len(names)} drafters; give one for each")
    if tree is not None and (len(swept) > 1 or whole_number("--tree", tree, 2, 1024) <= swept[0]):
        raise MtpsimError("--tree needs one depth in --depths, and more tokens than that depth; correct either")
    if out is not None:
        require_writable(Path(out).expanduser())

    target = load_architecture(DEFAULT_PRESET if model is None else model)
    weights = one_of("--weights", weights or ("fp8" if target.experts.layers else "bf16"), PRECISIONS)
    placed = Placed(
        target, load_gpu(gpu), 1, weights, one_of("--kv-cache", kv_cache, PRECISIONS[:2]), fitted_constants()
    )
    small, most_rows = None if draft_model is None else load_architecture(draft_model), tree or swept[-1] + 1
    kinds = [_kind(cost, name, target, small) for cost, name in zip(costs, acceptances, strict=True)]
    if small is not None and "draft" not in kinds:
        raise MtpsimError(f"--draft-model is given but the drafter is {kinds[0]}; add --cost-as draft, or leave it out")
    servers = _spread(
        [Server(placed, kind, small if kind == "draft" else None, most_rows) for kind in kinds], gpus, batches, contexts
    )
    points = None
    if measured is not None:
        if model is None:
            require_served(measured, DEFAULT_PRESET)
        name = measured.rows[0].drafter
        kind = dict(zip(acceptances, kinds, strict=True)).get(name) or _kind(None, name, target, small)
        served = replace(servers[0], kind=kind, draft_model=small if kind == "draft" else None)
        constants, points = calibrated(served, points_measured, contexts[0])
        servers = [with_constants(server, constants) for server in servers]
    projections = {
        name or server.kind: Projection(server, acceptance, contexts, batches, swept, tree, gpu_price)
        for server, (name, acceptance) in zip(servers, acceptances.items(), strict=True)
    }
    answers, projection = {name: _answer(each) for name, each in projections.items()}, next(iter(projections.values()))
    answer = next(iter(answers.values())) | ({"drafters": answers} if len(answers) > 1 else {})
    answer |= {"calibration": points} if points else {}
    if rollouts is not None:
        count = whole_number("--rollouts", rollouts, 1, MOST_ROLLOUTS)
        median = whole_number("--rollout-length", rollout_length, 1, LONGEST_CONTEXT)
        answer["rollouts"] = time_rollouts(projection.server, projection.lengths, tree, count, median, contexts[0])
    if out is not None:
        from mtpsim.projection.figures import write_figures

        write_figures(projection, answer, Path(out).expanduser(), size)
    return answer


def _numbers(flag: str, given: Numbers, most: int) -> list[int]:
    """Ascending. "8k" is 8,192."""
    values: list[Any] = (
        [*names_in(given)] if isinstance(given, str) else [*given] if isinstance(given, Iterable) else [given]
    )
    for index, value in enumerate(values):
        if isinstance(value, str) and (match := re.fullmatch(r"(0|[1-9]\d{0,11})([kK]?)", value)):
            values[index] = int(match[1]) * (1024 if match[2] else 1)
    return sorted({whole_number(f"a number in {flag}", value, 1, most) for value in values or [None]})


def _given(length: float | None, depth: int, positions: str | Iterable[float] | None, curve: str | None) -> Acceptance:
    if length is not None:
        return sources.from_length(length, depth)
    return sources.from_curve(curve or DEFAULT_CURVE) if positions is None else sources.from_positions(positions)


def _kind(cost_as: str | None, drafter: str | None, target: Architecture, draft_model: Architecture | None) -> str:
    named = re.split("[: ]", (drafter or "").removesuffix(HYBRID))[0]
    if named in UNCOSTED and not cost_as:
        raise MtpsimError(
            f"the cost model has no {named} drafter; give --cost-as with the nearest of {', '.join(COST_KINDS)}"
        )
    named = COSTED_AS.get(named, named)
    usual = target.own_drafter if draft_model is None else "draft"
    kind = one_of("--cost-as", cost_as or (named if named in COST_KINDS else usual), COST_KINDS)
    if kind == "draft" and draft_model is None:
        raise MtpsimError("a separate draft needs a size; give --draft-model, a preset or a config.json")
    return kind


def _spread(servers: list[Server], gpus: int | None, batches: list[int], contexts: list[int]) -> list[Server]:
    """All on the GPUs asked for, or on the fewest that hold every row that any number would."""
    if gpus is None:
        gpus = max(
            each.gpus_needed(batch, context) or 1 for each in servers for batch in batches for context in contexts
        )
    servers = [server.on(whole_number("--gpus", gpus, 1, MOST_GPUS)) for server in servers]
    if full := next((server for server in servers if server.largest_batch(contexts[0]) < batches[0]), None):
        raise MtpsimError(why_no_room(full, batches[0], contexts[0]))
    if gpus > 1 and not servers[0].target.gpu.link_gb_s:
        raise MtpsimError(f"{gpus} GPUs need the speed of their link; add link_gb_s to the GPU's file")
    return servers


def _answer(projection: Projection) -> dict[str, Any]:
    server, target = projection.server, projection.server.target
    return {
        "format": FORMAT,
        "model": {name: getattr(target.model, name) for name in ("name", "parameters", "active_parameters")},
        "setup": {
            **{"gpu": asdict(target.gpu), "gpus": target.gpus, "weights": target.weights, "kv_cache": target.cache},
            **{"drafter": server.kind, "tree": projection.tree, "weights_gb_per_gpu": server.weight_bytes() / 1e9},
            "constants": asdict(target.constants),
        },
        "acceptance_source": projection.acceptance.source,
        "results": projection.rows,
        "best_depths": projection.best_depths(),
        "break_even": [projection.break_even(context) for context in projection.contexts],
        "schedules": [schedule(projection, context) for context in projection.contexts],
        "notes": notes_on(projection),
    }
