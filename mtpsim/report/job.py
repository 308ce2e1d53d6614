"""`write_report`: from saved runs to a folder of figures, tables and one HTML page."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import require_writable
from mtpsim.report import breakdown_figures, depth_figures
from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.destination import write_files
from mtpsim.report.diagnosis import Diagnosis
from mtpsim.report.markup import as_latex, as_markdown
from mtpsim.report.overlay import Overlay, Result
from mtpsim.report.page import Viewer, render_page
from mtpsim.report.tables import diagnosis_tables, summary_tables
from mtpsim.results.folder import RUNS, new_folder
from mtpsim.results.run import OUTPUTS, ROUNDS, Run, combination_of, damaged, load_run
from mtpsim.results.spreadsheet import as_csv
from mtpsim.settings import FIGURE_FORMATS, FIGURE_SIZES, names_in

Source = Run | str | os.PathLike[str]
PAGE = "report.html"


def write_report(
    runs: Source | Iterable[Source],
    out: str | os.PathLike[str] | None = None,
    *,
    labels: str | Sequence[str] | None = None,
    depth: int | None = None,
    temperature: float | None = None,
    published: bool = False,
    size: str = "column",
    formats: str | Sequence[str] = FIGURE_FORMATS,
) -> Path:
    """Draw one or more finished runs, and return the report's folder."""
    kinds = [kind.lower() for kind in names_in(formats)]
    if not kinds or set(kinds) - set(FIGURE_FORMATS):
        raise MtpsimError(f"--formats is {formats!r}; choose from {', '.join(FIGURE_FORMATS)}")
    if size not in FIGURE_SIZES:
        raise MtpsimError(f"--size is {size!r}; choose from {', '.join(FIGURE_SIZES)}")
    sources = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if not (loaded := [one if isinstance(one, Run) else load_run(one) for one in sources]):
        raise MtpsimError("there are no runs; give at least one run folder")
    overlay = Overlay(loaded, None if labels is None else names_in(labels), depth, temperature)
    folder = Path(out).expanduser() if out is not None else loaded[0].folder / "report" if len(loaded) == 1 else None
    require_writable(folder or RUNS)

    diagnoses, viewer = _read_outputs(overlay)
    canvas, files = Canvas(size, (one["drafter"] for one in overlay.results)), dict[str, bytes]()
    with canvas.in_style():
        charts, drawings = _charts(canvas, overlay, diagnoses, published), {}
        for chart in charts:
            images = {kind: chart.render(kind) for kind in dict.fromkeys(["svg", *kinds])}
            drawings[chart.name] = images["svg"]
            files |= {f"{chart.name}.{kind}": images[kind] for kind in kinds}
            files |= {f"{chart.name}.csv": as_csv(chart.rows), f"{chart.name}.txt": f"{chart.caption}\n".encode()}
    tables, reasons = summary_tables(overlay), diagnosis_tables(diagnoses)
    for table in (*tables, *reasons):
        files[f"table_{table.name}.md"] = as_markdown(table).encode()
        files[f"table_{table.name}.tex"] = as_latex(table).encode()
    files[PAGE] = render_page(overlay, charts, drawings, tables, reasons, diagnoses, viewer)
    folder = folder or new_folder("report-")
    write_files(folder, files)
    return folder


def _read_outputs(overlay: Overlay) -> tuple[dict[Result, Diagnosis], Viewer]:
    """One pass over each run's large files."""
    diagnoses, viewer = {one: Diagnosis() for one in overlay.focused if one.run.has_outputs}, Viewer()
    for run in overlay.runs:
        if not run.has_outputs:
            notice(f"{run.folder} has no {OUTPUTS} or {ROUNDS}, so the report leaves out what needs them.")
            continue
        results = {combination_of(one.row): one for one in overlay.results if one.run is run}
        for output in run.read_outputs():
            if result := results.get(output.combination):
                try:
                    viewer.add(result, output)
                    if result in diagnoses:
                        diagnoses[result].add(output)
                except (TypeError, ValueError, IndexError, AttributeError) as error:
                    raise damaged(run.folder, error) from error
    return diagnoses, viewer


def _charts(canvas: Canvas, overlay: Overlay, diagnoses: dict[Result, Diagnosis], published: bool) -> list[Chart]:
    charts = [
        depth_figures.acceptance_length(canvas, overlay, published),
        depth_figures.speedup(canvas, overlay),
        breakdown_figures.position_acceptance(canvas, overlay),
        breakdown_figures.round_lengths(canvas, overlay),
        breakdown_figures.categories(canvas, overlay),
        breakdown_figures.temperature(canvas, overlay),
        breakdown_figures.context_length(canvas, diagnoses),
        depth_figures.drafting_cost(canvas, overlay),
        breakdown_figures.confidence(canvas, diagnoses),
    ]
    if left_out := [
        one.name
        for one in dict.fromkeys(one.series for one in overlay.drafting)
        if one not in {own.series for own in overlay.focused}
    ]:
        notice(
            f"Figures of depth {overlay.depth} or temperature {overlay.temperature:g} lack {', '.join(left_out)}. "
            "--depth and --temperature choose others."
        )
    return [chart for chart in charts if chart]
