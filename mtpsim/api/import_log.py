"""`import_log`: from another engine's file to a run folder."""

from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

import msgspec

from mtpsim.api.requests import ImportRequest, takes
from mtpsim.errors import MtpsimError
from mtpsim.files import digest, owning
from mtpsim.importing.figures import Figures
from mtpsim.importing.sources import SOURCES, labels_for, read_figures
from mtpsim.results.alpha import alpha_from_positions
from mtpsim.results.folder import RunFolder, folder_for, require_room
from mtpsim.results.records import ratio
from mtpsim.results.run import Run, load_run
from mtpsim.results.schema import ResultRow, Summary
from mtpsim.settings import HYBRID, PLAIN, temperature_list, whole_number


@takes(ImportRequest)
def import_log(request: ImportRequest) -> Run:
    """Read an engine's log or Prometheus dump into a run folder. The keywords add what the file does not say."""
    path = Path(request.file).expanduser()
    if request.drafter is not None and request.drafter.strip() in ("", PLAIN):
        raise MtpsimError(f"--drafter is {request.drafter!r}; give a label such as mtp")
    temperature = None if request.temperature is None else temperature_list(request.temperature)[0]
    depth = None if request.depth is None else whole_number("--depth", request.depth, 1, 1000)
    require_room(request.out)

    source, found = read_figures(path, depth)
    model, found = _of_one_model(path, found, request.model)
    if depth is not None:
        found = _at_depth(path, found, depth)
    labels = labels_for(found, request.drafter or SOURCES[source].engine)
    rows = [_row(figures, label, temperature) for figures, label in zip(found, labels, strict=True)]
    recorded = {
        "mode": "import",
        "source": source,
        "model": {"name": model},
        "digest": digest(msgspec.to_builtins(rows)),
    }

    folder = RunFolder(folder_for(request.out))
    with owning(folder.path):
        folder.claim(recorded, None, path.name)
        if folder.finished:
            return load_run(folder.path)
        from mtpsim.report.quick import draw_quick_charts

        run = folder.with_summary(Summary(results=rows, differences=[]))
        draw_quick_charts(run)
        folder.finish(run)
    return run


def _of_one_model(path: Path, found: list[Figures], model: str | None) -> tuple[str | None, list[Figures]]:
    names = list(dict.fromkeys(figures.model for figures in found))
    if len(names) == 1:
        return model or names[0], found
    if model is None:
        return None, found
    if model not in names:
        raise MtpsimError(f"{path} has no model {model}; choose from {', '.join(map(str, names))}")
    return model, [figures for figures in found if figures.model == model]


def _at_depth(path: Path, found: list[Figures], depth: int) -> list[Figures]:
    for figures in found:
        if figures.depth not in (None, depth) or (figures.acceptance_length or 1) > depth + 1:
            shown = f"depth {figures.depth}" if figures.depth else f"a length of {figures.acceptance_length:.2f}"
            raise MtpsimError(f"--depth is {depth}, but {path} shows {shown}; correct it or leave it out")
    return [replace(figures, depth=depth) for figures in found]


def _row(figures: Figures, drafter: str, temperature: float | None) -> ResultRow:
    shares = figures.position_acceptance
    conditional = [ratio(passed, reached) for reached, passed in pairwise([1.0, *(shares or [])])]
    return ResultRow(
        **asdict(replace(figures, drafter=drafter)),
        temperature=temperature,
        hybrid=drafter.endswith(HYBRID),
        alpha=alpha_from_positions(shares, figures.acceptance_rate),
        tokens=figures.rounds + figures.accepted if figures.rounds and figures.accepted is not None else None,
        conditional_acceptance=None if shares is None else conditional,
    )
