"""`write_report`: from saved runs to a folder of figures, tables and one HTML page."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mtpsim.errors import notice
from mtpsim.files import require_writable
from mtpsim.report.canvas import Canvas
from mtpsim.report.destination import write_files
from mtpsim.report.figures import FIGURES, Material, Source, draw_figure
from mtpsim.report.markup import table_files
from mtpsim.report.overlay import Overlay, by_series
from mtpsim.report.page import render_page
from mtpsim.report.style import blaming, read_style
from mtpsim.report.tables import diagnosis_tables, summary_tables
from mtpsim.report.words import describe_depths, describe_temperatures, listed
from mtpsim.results.folder import RUNS, new_folder
from mtpsim.results.schema import Row
from mtpsim.settings import FIGURE_FORMATS, FIGURE_SIZES, SHOWN_ROUNDS, names_in, one_of

PAGE, SYNTHETIC = "report.html", "vllm_synthetic_acceptance.json"


def write_report(
    runs: Source | Iterable[Source],
    out: str | os.PathLike[str] | None = None,
    *,
    labels: str | Sequence[str] | None = None,
    depth: int | None = None,
    temperature: float | None = None,
    batch: int | None = None,
    drafters: str | Sequence[str] | None = None,
    names: Mapping[str, str] | None = None,
    figures: str | Sequence[str] | None = None,
    length: str | None = None,
    published: bool = False,
    theory: bool = False,
    prompt: int = 1,
    rounds: int = SHOWN_ROUNDS,
    size: str = "column",
    style: str | os.PathLike[str] | None = None,
    formats: str | Sequence[str] = FIGURE_FORMATS,
) -> Path:
    """Draw one or more finished runs, and return the report's folder."""
    kinds = [one_of("a format in --formats", kind, FIGURE_FORMATS) for kind in names_in(formats)]
    asked = [one_of("a figure in --figures", name, list(FIGURES)) for name in names_in(figures or [])]
    material = Material(
        runs,
        labels=labels,
        depth=depth,
        temperature=temperature,
        batch=batch,
        drafters=drafters,
        names=names,
        length=length,
        published=published,
        theory=theory,
        prompt=prompt,
        rounds=rounds,
    )
    canvas = Canvas(
        one_of("--size", size, FIGURE_SIZES), material.drafters, None if style is None else read_style(style)
    )
    overlay, files, drawings = material.overlay, dict[str, bytes](), {}
    inside = overlay.runs[0].folder / "report" if len(overlay.runs) == 1 else None
    require_writable((folder := inside if out is None else Path(out).expanduser()) or RUNS)

    diagnoses, _, viewer = material.outputs
    with blaming(style), canvas.in_style():
        if figures is None:
            charts = [chart for figure in FIGURES.values() if (chart := figure.draw(canvas, material))]
        else:
            charts = [draw_figure(name, canvas, material) for name in dict.fromkeys(asked)]
        for chart in charts:
            files |= chart.files(kinds)
            drawings[chart.name] = files.get(f"{chart.name}.svg") or chart.render("svg")
    _notice_left_out(overlay)
    tables, reasons = summary_tables(overlay), diagnosis_tables(diagnoses)
    files |= table_files([*tables, *reasons])
    if rates := _synthetic_rates(overlay):
        files[SYNTHETIC] = (json.dumps({"format": 1, "results": rates}, indent=2) + "\n").encode()
    files[PAGE] = render_page(overlay, charts, drawings, tables, reasons, diagnoses, viewer)
    folder = folder or new_folder("report-")
    write_files(folder, files)
    return folder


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
