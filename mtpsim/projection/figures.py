"""A projection's folder: figures in the report's style, tables, and the answer as JSON."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator, PercentFormatter
from msgspec.structs import asdict

from mtpsim.errors import MtpsimError
from mtpsim.files import read_versioned
from mtpsim.projection.answer import FORMAT, TIE, Answer, ProjectedRow
from mtpsim.projection.breakdowns import CONTEXTS
from mtpsim.projection.schedules import schedule_files
from mtpsim.projection.text import cost_notes, describe_setup, describe_target, tables_of
from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.destination import write_files
from mtpsim.report.markup import table_files
from mtpsim.report.series import Series
from mtpsim.results.schema import Row, known
from mtpsim.settings import FIGURE_FORMATS, FIGURE_SIZES, one_of

ANSWER = "projection.json"
RANGE = "Each band holds nine in ten of the cost model's errors on published speedups."
RANGE_ALPHA = 0.12
ATTENTION_COLOURS = {"full": "#999999", "grouped": "#E69F00", "latent": "#009E73", "latent and sparse": "#0072B2"}
MARKERS = "os^DvPX<>"
PART_LOOKS = {
    "weights": ("#0072B2", ""),
    "experts": ("#56B4E9", "////"),
    "attention": ("#009E73", "\\\\\\\\"),
    "indexer": ("#000000", ""),
    "communication": ("#E69F00", "...."),
    "overhead": ("#BBBBBB", ""),
    "drafting": ("#D55E00", "xxxx"),
}


def write_figures(answer: Answer, folder: Path, size: str) -> None:
    canvas = Canvas(one_of("--size", size, FIGURE_SIZES), answer.drafters or [])
    files = table_files(tables_of(answer))
    with canvas.in_style():
        for draw in PROJECTED_FIGURES.values():
            if chart := draw(canvas, answer):
                files |= chart.files(FIGURE_FORMATS)
    for file in schedule_files(answer.schedules[0]):
        files[file.name] = f"{file.text}\n".encode()
    files[ANSWER] = (json.dumps(msgspec.to_builtins(answer), indent=2) + "\n").encode()
    write_files(folder, files)


def read_answer(source: object) -> Answer:
    """From what `project` returned, or from the folder that it wrote."""
    remedy = "give what mtpsim.project returns, or the folder that it writes with out"
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser() / ANSWER).is_file():
        source = read_versioned(path, FORMAT)
    if not isinstance(source, dict):
        raise MtpsimError(f"this figure is drawn from a projection; {remedy}")
    try:
        return msgspec.convert(source, Answer)
    except msgspec.ValidationError as error:
        raise MtpsimError(f"the projection is damaged or from an earlier release ({error}); project again") from error


def _settings(answer: Answer, where: str, acceptance: bool = True) -> list[str]:
    notes = answer.notes[:2] if acceptance else []  # the first two are on acceptance
    return [f"{describe_setup(answer)}, {where}", *(note.rstrip(".") for note in notes)]


def _line(axes: Axes, xs: list[int], ys: list[float], hollow: list[bool], look: dict[str, Any]) -> Line2D:
    axes.plot(xs, ys, **look, zorder=3)
    doubtful = [(x, y) for x, y, is_hollow in zip(xs, ys, hollow, strict=True) if is_hollow]
    axes.plot([x for x, _ in doubtful], [y for _, y in doubtful], **look, ls="", mfc="white", zorder=3)
    return Line2D([], [], **look)


def _speedup_line(axes: Axes, rows: list[ProjectedRow], look: dict[str, Any]) -> Line2D:
    depths = [row.depth for row in rows]
    low, high = zip(*(known(row.speedup_range) for row in rows), strict=True)
    if len(rows) > 1:
        axes.fill_between(depths, low, high, color=look["color"], alpha=RANGE_ALPHA, lw=0)
    else:
        axes.vlines(depths, low, high, color=look["color"], alpha=2 * RANGE_ALPHA, lw=6)
    return _line(axes, depths, [known(row.speedup) for row in rows], [row.extrapolated for row in rows], look)


def _label_speedups(canvas: Canvas, axes: Axes, rows: list[ProjectedRow]) -> dict[str, Any]:
    """Set up axes of speedup against depth, and return what that adds to the legend."""
    key: dict[str, Any] = {"likely range": Patch(color="grey", alpha=2 * RANGE_ALPHA, lw=0)}
    if any(row.extrapolated for row in rows):
        key["extrapolated"] = Line2D([], [], ls="", marker="o", color="grey", mfc="white")
    key["plain"] = axes.axhline(1, **canvas.guide())
    axes.set(xlabel="Draft depth", ylabel="Projected speedup")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("{x:.3g}x")
    return key


def _speedup(canvas: Canvas, answer: Answer) -> Chart:
    (axes,) = canvas.axes()
    context = answer.results[0].context
    shown = [row for row in answer.results if row.fits and row.context == context]
    batches = list(dict.fromkeys(row.batch for row in shown))
    key = {}
    for index, batch in enumerate(batches):
        look = {
            "color": colormaps["viridis"](0.8 * index / max(1, len(batches) - 1)),
            "marker": MARKERS[index % len(MARKERS)],
        }
        key[f"batch {batch}"] = _speedup_line(axes, [row for row in shown if row.batch == batch], look)
    best = {row.batch: [row.depth, *row.tied_depths] for row in answer.best_depths if row.context == context}
    if ringed := [(row.depth, known(row.speedup)) for row in shown if row.depth in best[row.batch]]:
        key |= canvas.ring(axes, ringed)
    key |= _label_speedups(canvas, axes, shown)
    axes.margins(y=0.1)
    title = "Projected speedup over depth and batch"
    explanation = (
        f"Throughput over plain decoding at the same batch. Depths within {TIE:.0%} of the best are ringed. {RANGE}"
    )
    settings = _settings(answer, f"context {context:,}")
    rows = [_csv_columns(row) for row in shown]
    return canvas.finish(axes, "projected_speedup", title, explanation, settings, rows, key)


def _drafters(canvas: Canvas, answer: Answer) -> Chart | None:
    if not answer.drafters:
        return None
    (axes,) = canvas.axes()
    context = answer.results[0].context
    batch = answer.results[0].batch
    shown = {
        name: [row for row in own.results if row.context == context and row.batch == batch]
        for name, own in answer.drafters.items()
    }
    key = {}
    for name, own in shown.items():
        series = Series(name, 0, "")
        look = canvas.line_style(series)
        key[series.name] = _speedup_line(axes, own, {"color": look["color"], "marker": look["marker"]})
    key |= _label_speedups(canvas, axes, [row for own in shown.values() for row in own])
    setup = f"{describe_target(answer)}, context {context:,}, batch {batch:,}"
    settings = [setup, *(note.rstrip(".") for note in cost_notes(answer))]
    rows = [{"drafter": name, **_csv_columns(row)} for name, own in shown.items() for row in own]
    title = "Projected speedup of each drafter"
    return canvas.finish(axes, "drafters", title, f"Each has its own acceptance and cost. {RANGE}", settings, rows, key)


def _context_cost(canvas: Canvas, answer: Answer) -> Chart:
    (axes,) = canvas.axes()
    key = {}
    for marker, (name, colour) in zip(MARKERS, ATTENTION_COLOURS.items(), strict=False):
        costs = [cost for cost in answer.attention_costs if cost.attention == name]
        is_own = costs[0].is_the_models
        look = {"color": colour, "marker": marker, "lw": (2.4 if is_own else 0.9) * canvas.unit}
        milliseconds = [cost.milliseconds_per_token for cost in costs]
        line = _line(axes, CONTEXTS, milliseconds, [not cost.fits for cost in costs], look)
        key[f"{name} (this model)" if is_own else name] = line
    if not all(cost.fits for cost in answer.attention_costs):
        key["would not fit"] = Line2D([], [], ls="", marker="o", color="grey", mfc="white")
    axes.set(xscale="log", yscale="log", xlabel="Tokens of context", ylabel="Projected ms per token")
    axes.set_xticks(CONTEXTS, [f"{context // 1024}k" for context in CONTEXTS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    explanation = "A plain step's time over the batch, for the same weights with each kind of attention in every layer."
    if answer.setup.gpus > 1:
        explanation += " GPUs split a grouped cache between them, but each reads a whole latent one."
    settings = _settings(answer, f"batch {answer.attention_costs[0].batch:,}", acceptance=False)
    rows = list(map(asdict, answer.attention_costs))
    return canvas.finish(axes, "context_cost", "Cost per token against context", explanation, settings, rows, key)


def _round_time(canvas: Canvas, answer: Answer) -> Chart:
    rows: list[Row] = [{"batch": time.batch, "depth": time.depth, **time.seconds} for time in answer.round_times]
    (axes,) = canvas.axes(height=len(rows) / (12 if canvas.size.titled else 7))
    key = {}
    ends = [0.0] * len(rows)
    totals = [sum(row[part] for part in PART_LOOKS) for row in rows]
    for part, (colour, hatch) in PART_LOOKS.items():
        if any(shares := [row[part] / total for row, total in zip(rows, totals, strict=True)]):
            look: dict[str, Any] = {
                "facecolor": colour,
                "hatch": hatch,
                "hatchcolor": "white",
                "ec": "white",
                "lw": 0.3,
            }
            axes.barh(range(len(rows)), shares, 0.7, ends, **look)
            ends = [end + share for end, share in zip(ends, shares, strict=True)]
            key[part] = Patch(**look)
    for index, total in enumerate(totals):
        axes.annotate(f" {1000 * total:.3g} ms", (1, index), va="center", fontsize="small", annotation_clip=False)
    names = [f"batch {row['batch']}, " + (f"depth {row['depth']}" if row["depth"] else "plain") for row in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlabel="Share of the projected time", xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False)
    explanation = "A plain step, and a round at each batch's best depth."
    settings = _settings(answer, f"context {answer.results[0].context:,}")
    return canvas.finish(axes, "round_time", "Where a round's time goes", explanation, settings, rows, key)


def _csv_columns(row: ProjectedRow) -> Row:
    return {name: value for name, value in asdict(row).items() if name != "round_seconds"}


PROJECTED_FIGURES = {
    "projected_speedup": _speedup,
    "context_cost": _context_cost,
    "round_time": _round_time,
    "drafters": _drafters,
}
