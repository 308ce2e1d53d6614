"""`write_report` and `plot`: from saved runs to a folder of figures, tables and a page, or to the caller's axes."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes

from mtpsim.api.requests import FigureChoice, PlotRequest, ReportRequest, takes
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import require_writable
from mtpsim.projection.figures import PROJECTED_FIGURES, read_answer
from mtpsim.report.canvas import PLAIN_TEXT, Canvas
from mtpsim.report.claims import checked_margin
from mtpsim.report.destination import in_subfolders, write_files
from mtpsim.report.figures.catalogue import FIGURES, Material, draw_figure
from mtpsim.report.markup import table_files
from mtpsim.report.overlay import Overlay
from mtpsim.report.own_axes import OwnAxes
from mtpsim.report.page import render_page
from mtpsim.report.series import by_series
from mtpsim.report.style import blaming, read_style
from mtpsim.report.tables.breakdowns import diagnosis_tables
from mtpsim.report.tables.catalogue import summary_tables
from mtpsim.report.words import describe_depths, describe_temperatures, listed
from mtpsim.results.folder import RUNS, new_folder
from mtpsim.results.schema import Row
from mtpsim.settings import FIGURE_FORMATS, FIGURE_SIZES, names_in, one_of

PAGE = "report.html"
SYNTHETIC = "vllm_synthetic_acceptance.json"


@takes(ReportRequest)
def write_report(request: ReportRequest) -> Path:
    """Draw one or more finished runs, and return the report's folder."""
    kinds = [one_of("a format in --formats", kind, FIGURE_FORMATS) for kind in names_in(request.formats)]
    asked = [one_of("a figure in --figures", name, list(FIGURES)) for name in names_in(request.figures or [])]
    margin = checked_margin(request.margin)
    material = material_of(request)
    overlay = material.overlay
    size = one_of("--size", request.size, FIGURE_SIZES)
    canvas = Canvas(size, material.drafters, None if request.style is None else read_style(request.style))
    folder = None  # several runs get a new one, once there is something to write
    if request.out is not None:
        folder = Path(request.out).expanduser()
    elif len(overlay.runs) == 1:
        folder = material.home / "report"
    require_writable(folder or RUNS)

    diagnoses, _, viewer = material.outputs
    files: dict[str, bytes] = {}
    drawings: dict[str, bytes] = {}
    with blaming(request.style), canvas.in_style():
        if request.figures is None:
            charts = [chart for figure in FIGURES.values() if (chart := figure.draw(canvas, material))]
        else:
            charts = [draw_figure(name, canvas, material) for name in dict.fromkeys(asked)]
        for chart in charts:
            files |= chart.files(kinds)
            drawings[chart.name] = files.get(f"{chart.name}.svg") or chart.render("svg")
    _notice_left_out(overlay)
    tables = summary_tables(overlay, margin)
    reasons = diagnosis_tables(diagnoses)
    files |= table_files([*tables, *reasons])
    if rates := _synthetic_rates(overlay):
        files[SYNTHETIC] = (json.dumps({"format": 1, "results": rates}, indent=2) + "\n").encode()
    files[PAGE] = render_page(overlay, charts, drawings, tables, reasons, diagnoses, viewer, margin)
    folder = folder or new_folder("report-")
    write_files(folder, in_subfolders(files))
    return folder


@takes(PlotRequest)
def plot(request: PlotRequest) -> Any:
    """Draw in matplotlib's current settings, and return `ax`. Without one, it returns those of a new figure."""
    name = one_of("the figure", request.name, [*FIGURES, *PROJECTED_FIGURES])
    panels = [] if request.ax is None else list(np.ravel([request.ax]))
    if not all(isinstance(panel, Axes) for panel in panels):
        raise MtpsimError(f"ax is of type {type(request.ax).__name__}; give matplotlib's axes")
    with rc_context(PLAIN_TEXT):
        if name in PROJECTED_FIGURES:
            canvas = _plot_projection(request, name, panels)
        else:
            material = material_of(request)
            canvas = OwnAxes(panels, material.drafters, request.legend)
            draw_figure(name, canvas, material)
    if request.ax is not None:
        return request.ax
    return canvas.panels[0] if len(canvas.panels) == 1 else canvas.panels


def _plot_projection(request: PlotRequest, name: str, panels: list[Axes]) -> OwnAxes:
    for field in fields(FigureChoice):
        if getattr(request, field.name) != field.default:
            raise MtpsimError(f"the figure {name} takes no {field.name}; choose what it shows when you call project")
    answer = read_answer(request.runs)
    canvas = OwnAxes(panels, answer.drafters or [], request.legend)
    if not PROJECTED_FIGURES[name](canvas, answer):
        raise MtpsimError(f"the figure {name} needs several drafters; project with them, as in drafter='mtp,eagle'")
    return canvas


def material_of(request: ReportRequest | PlotRequest) -> Material:
    if isinstance(request.runs, dict):
        raise MtpsimError(f"this is drawn from runs; of a projection, plot draws {', '.join(PROJECTED_FIGURES)}")
    return Material(request.runs, **{field.name: getattr(request, field.name) for field in fields(FigureChoice)})


def _synthetic_rates(overlay: Overlay) -> list[Row]:
    """vLLM can accept drafts by chance at given rates, to time a server without a real drafter."""
    return [
        {
            **result.key,
            "num_speculative_tokens": result.depth,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_rates": result.rounded_positions,
        }
        for result in overlay.drafting
        if result.rounded_positions
    ]


def _notice_left_out(overlay: Overlay) -> None:
    shown = by_series(overlay.focused)
    if left_out := [series.name for series in by_series(overlay.drafting) if series not in shown]:
        focus = f"{describe_depths([overlay.depth])}, {describe_temperatures([overlay.temperature])}"
        notice(f"Figures of one depth ({focus}) lack {listed(left_out)}. --depth and --temperature choose another.")
    at_batch = {result.series._replace(mode="").name for result in overlay.at_batch}
    every = dict.fromkeys(result.series._replace(mode="").name for result in overlay.results)
    if left_out := [name for name in every if name not in at_batch]:
        notice(f"Figures of one batch size lack {listed(left_out)}. --batch chooses another.")
