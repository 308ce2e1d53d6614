"""`measure`: send prompts to a running server, and write a run folder."""

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from mtpsim.api.requests import MeasureRequest, takes
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest, owning, read_versioned, replacing, write_json
from mtpsim.progress import progress_bar
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.results.folder import PROGRESS, RunFolder, folder_for, require_room
from mtpsim.results.records import falls_short
from mtpsim.results.run import OUTPUTS, Run, load_run
from mtpsim.results.schema import ResentRequest, Row, ServedSummary
from mtpsim.servers.baseline import SavedBaseline, identity_in
from mtpsim.servers.client import ADDRESS, Client
from mtpsim.servers.engines import connect
from mtpsim.servers.identity import Identity, require_same_target, require_unchanged
from mtpsim.servers.load import FORMAT, Level, Sender, require_connections, schedule
from mtpsim.servers.replies import replies_in
from mtpsim.servers.server import Server
from mtpsim.servers.summary import Measured, load_row, summarise, without_text
from mtpsim.settings import PLAIN, as_real, names_in, whole_number

KEY = "MTPSIM_API_KEY"
BASELINE_KEY = "MTPSIM_BASELINE_API_KEY"
SERVER = "server"
BASELINE = "baseline"
FILES = {SERVER: OUTPUTS, BASELINE: "baseline_outputs.jsonl"}
IDENTITIES = "0.json"  # beside the files of each concurrency, while the run is unfinished
MOST_CONCURRENCY = 1024
SENT = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "raw", "system", "template_kwargs")


@takes(MeasureRequest)
def measure(request: MeasureRequest) -> Run:
    """Measure a running server. The same call with the same `out` goes on after a kill."""
    settings = request.settings
    levels = _levels(request.concurrency)
    prompts = gather_prompts(request.prompts, request.limit, request.every, request.prompt_field)
    if not 0 < as_real(request.timeout) < 1e6:
        raise MtpsimError(f"--timeout is {request.timeout!r}; give a positive number of seconds")
    if request.drafter is not None and not request.drafter.strip():
        raise MtpsimError("--drafter is empty; give a label such as mtp")
    depth = _stated_depth(request)
    require_room(request.out)
    require_connections(max(levels))
    if later := sum(bool(prompt.later) for prompt in prompts):
        notice(f"Only first turns are sent. {later} of the prompts have later ones.")
    asked = {
        "prompts": {"count": len(prompts), "digest": digest([_parts(prompt) for prompt in prompts])},
        "settings": {name: getattr(settings, name) for name in SENT},
    }

    baseline = request.baseline
    is_address = isinstance(baseline, str) and ADDRESS.fullmatch(baseline) and not os.path.exists(baseline)
    saved = None if baseline is None or is_address else SavedBaseline(baseline, asked, levels)
    engine = connect(Client(request.server, KEY, request.timeout), request.model)
    servers: dict[str, Server] = {}
    if is_address:  # first, so that a bad one leaves no trace in a drafter that remembers
        plain = connect(Client(str(baseline), BASELINE_KEY, request.timeout), None, engine.card)
        servers[BASELINE] = Server(plain, settings, should_draft=False)
    ours = Server(engine, settings, should_draft=request.drafter != PLAIN, depth=depth)
    servers = {SERVER: ours, **servers}
    identities = {role: server.identity for role, server in servers.items()}
    if saved:
        identities[BASELINE] = saved.identity
    if baseline is not None:
        require_same_target(ours.identity, identities[BASELINE], str(baseline))
    label = request.drafter or ours.identity.drafter or engine.name
    recorded = {
        "mode": "measure",
        "source": engine.name,
        "version": ours.identity.version,
        "model": {"name": engine.card.id},
        **asked,
        "drafter": label,
        "depth": depth,
        "concurrency": levels,
        "server": ours.address,
        "baseline": servers[BASELINE].address if is_address else baseline and Path(baseline).name,
    }

    if request.out is not None and RunFolder(folder_for(request.out)).finished:
        return _finished(RunFolder(folder_for(request.out)), recorded, servers)
    if ours.should_draft:
        ours.study_drafter()
    indices = schedule(prompts, levels, ours)
    if saved:
        saved.require_same_requests(indices)

    folder = RunFolder(folder_for(request.out))
    with owning(folder.path):
        folder.claim(recorded, None, describe_source(request.prompts))
        _claim_servers(folder.path / PROGRESS, servers)
        with _saying_how_to_go_on(folder.path):
            measured = _send(servers, prompts, indices, folder.path, request.progress)
        baselines = saved.measured if saved else measured.get(BASELINE, {})
        load = [load_row(measured[SERVER][level], baselines.get(level), not settings.temperature) for level in levels]
        first = measured[SERVER][levels[0]]
        summary = summarise(first, load, label, ours.depth, ours.identity.tree or 0, settings.temperature)
        summary = msgspec.structs.replace(summary, servers=msgspec.to_builtins(identities), resent=_resent(measured))
        from mtpsim.report.quick import draw_quick_charts

        run = folder.with_summary(summary)
        draw_quick_charts(run)
        folder.finish(run)
    for role, by_level in measured.items():
        for at_level in by_level.values():
            _remark_on(at_level.level, role)
    return run


def _stated_depth(request: MeasureRequest) -> int | None:
    if request.drafter == PLAIN:
        return 0
    return None if request.depth is None else whole_number("--depth", request.depth, 1, 1000)


@contextmanager
def _saying_how_to_go_on(folder: Path) -> Iterator[None]:
    go_on = f"the same command with --out {shlex.quote(str(folder))} goes on"
    try:
        yield
    except MtpsimError as error:
        raise MtpsimError(f"{error}; {go_on}") from error
    except KeyboardInterrupt:
        notice(f"The run has stopped, and {go_on}.")
        raise


def _resent(measured: Mapping[str, Mapping[int, Measured]]) -> list[ResentRequest]:
    return [
        ResentRequest(role, level.concurrency, level.passes, attempt.prompt_index, attempt.cause)
        for role, by_level in measured.items()
        for level, _ in by_level.values()
        for attempt in level.resent
    ]


def _parts(prompt: Prompt) -> list[object]:
    """Those of a single turn are as release 0.2 listed them, so that its runs still serve as baselines."""
    parts = [prompt.text, prompt.category, None, prompt.system, prompt.later, (), prompt.tools, prompt.template_kwargs]
    more = [prompt.messages, prompt.stop] if prompt.earlier or prompt.steps or prompt.stop else []
    return [*parts, prompt.prefill, *more]


def _finished(folder: RunFolder, recorded: Row, servers: Mapping[str, Server]) -> Run:
    run = load_run(folder.path)
    if (
        isinstance(run.figures, ServedSummary)
        and run.figures.servers
        and digest(run.about["request"]) == digest(recorded)
    ):
        for role, server in servers.items():
            require_unchanged(identity_in(run, role), server.identity, server.address)
    folder.claim(recorded, None, None)
    return run


def _claim_servers(scratch: Path, servers: Mapping[str, Server]) -> None:
    """Record what the servers are, or make sure that they are those which the run began on."""
    scratch.mkdir(exist_ok=True)
    path = scratch / IDENTITIES
    if path.exists():
        earlier = read_versioned(path, FORMAT)
        for role, server in servers.items():
            require_unchanged(msgspec.convert(earlier[role], Identity), server.identity, server.address)
        return
    for unclaimed in scratch.glob("[0-9]*-*outputs.json*"):  # release 0.2 did not record whose replies these are
        unclaimed.unlink()
    identities = {role: msgspec.to_builtins(server.identity) for role, server in servers.items()}
    write_json(path, {"format": FORMAT, **identities})


def _send(
    servers: Mapping[str, Server],
    prompts: Sequence[Prompt],
    indices: Mapping[int, Sequence[int]],
    folder: Path,
    progress: bool,
) -> dict[str, dict[int, Measured]]:
    """The servers take turns at each concurrency, so that a change in their machines falls on both."""
    measured: dict[str, dict[int, Measured]] = {role: {} for role in servers}
    parts: dict[str, list[Path]] = {role: [] for role in servers}
    with progress_bar("Measuring", len(servers) * sum(map(len, indices.values())), "requests", progress) as bar:
        for concurrency in indices:
            for role, server in servers.items():
                path = folder / PROGRESS / f"{concurrency}-{FILES[role]}"
                level = Sender(server, prompts, bar.update).level(concurrency, indices[concurrency], path)
                measured[role][concurrency] = Measured(level, without_text(replies_in(path)))
                parts[role].append(path)
    for role in servers:
        _join(parts[role], folder / FILES[role])
    return measured


def _remark_on(level: Level, role: str) -> None:
    where = f"At concurrency {level.concurrency},"
    if level.resent:
        notice(
            f"{where} {len(level.resent)} of the attempts on the {role} failed ({level.resent[0].cause}). "
            "They were sent again, and what they disturbed is not timed."
        )
    if level.untimed:
        notice(f"{where} the {role}'s speed is left empty, since {level.untimed}.")
    if falls_short(level.concurrency_reached, level.concurrency):
        notice(f"{where} the {role} decoded no more than {level.concurrency_reached} at once.")


def _levels(given: str | int | Iterable[int]) -> list[int]:
    listed = names_in(given) if isinstance(given, str) else given
    values: list[object] = list(listed) if isinstance(listed, Iterable) else [listed]
    numbers = (
        int(value) if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 9 else value
        for value in values or [None]
    )
    return sorted({whole_number("a number in --concurrency", number, 1, MOST_CONCURRENCY) for number in numbers})


def _join(parts: Sequence[Path], path: Path) -> None:
    with replacing(path) as partial, partial.open("wb") as whole:
        for part in parts:
            with part.open("rb") as file:
                shutil.copyfileobj(file, whole)
