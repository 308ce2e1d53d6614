"""A projection's folder: figures in the report's style, tables, and the answer as JSON."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator, PercentFormatter

from mtpsim.projection.answer import Answer, ProjectedRow
from mtpsim.projection.architecture import Attention, Indexer
from mtpsim.projection.results import Projection
from mtpsim.projection.schedules import schedule_files
from mtpsim.projection.text import cost_notes, describe_setup, describe_target, tables_of
from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.destination import write_files
from mtpsim.report.markup import table_files
from mtpsim.report.series import Series
from mtpsim.results.schema import Row, known
from mtpsim.settings import FIGURE_FORMATS, FIGURE_SIZES, one_of

CONTEXTS = [2**power for power in range(10, 18)]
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


def write_figures(projection: Projection, answer: Answer, folder: Path, size: str) -> None:
    canvas = Canvas(one_of("--size", size, FIGURE_SIZES), answer.drafters or [])
    files = table_files(tables_of(answer))
    with canvas.in_style():
        charts = [draw(canvas, projection, answer) for draw in (_speedup, _context_cost, _round_time)]
        if answer.drafters:
            charts.append(_drafters(canvas, projection, answer, answer.drafters))
        for chart in charts:
            files |= chart.files(FIGURE_FORMATS)
    for file in schedule_files(answer.schedules[0]):
        files[file.name] = f"{file.text}\n".encode()
    files["projection.json"] = (json.dumps(msgspec.to_builtins(answer), indent=2) + "\n").encode()
    write_files(folder, files)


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
    return _line(axes, depths, [known(row.speedup) for row in rows], [row.extrapolated for row in rows], look)


def _label_speedups(canvas: Canvas, axes: Axes, rows: list[ProjectedRow]) -> dict[str, Any]:
    """Set up axes of speedup against depth, and return what that adds to the legend."""
    key = {}
    if any(row.extrapolated for row in rows):
        key["extrapolated"] = Line2D([], [], ls="", marker="o", color="grey", mfc="white")
    key["plain"] = axes.axhline(1, **canvas.guide())
    axes.set(xlabel="Draft depth", ylabel="Projected speedup")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter("{x:.3g}x")
    return key


def _speedup(canvas: Canvas, projection: Projection, answer: Answer) -> Chart:
    (axes,) = canvas.axes()
    context = projection.contexts[0]
    shown = [row for row in projection.rows if row.fits and row.context == context]
    batches = list(dict.fromkeys(row.batch for row in shown))
    key = {}
    for index, batch in enumerate(batches):
        look = {
            "color": colormaps["viridis"](0.8 * index / max(1, len(batches) - 1)),
            "marker": MARKERS[index % len(MARKERS)],
        }
        key[f"batch {batch}"] = _speedup_line(axes, [row for row in shown if row.batch == batch], look)
    best = [row for row in answer.best_depths if row.depth and row.context == context]
    key |= canvas.ring(axes, [(row.depth, row.speedup) for row in best])
    key |= _label_speedups(canvas, axes, shown)
    axes.margins(y=0.1)
    title = "Projected speedup over depth and batch"
    explanation = "Throughput relative to plain decoding at the same batch."
    settings = _settings(answer, f"context {context:,}")
    rows = [_csv_columns(row) for row in shown]
    return canvas.finish(axes, "projected_speedup", title, explanation, settings, rows, key)


def _drafters(canvas: Canvas, projection: Projection, answer: Answer, drafters: dict[str, Answer]) -> Chart:
    (axes,) = canvas.axes()
    context = projection.contexts[0]
    batch = projection.batches[0]
    shown = {
        name: [row for row in own.results if row.context == context and row.batch == batch]
        for name, own in drafters.items()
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
    return canvas.finish(axes, "drafters", title, "Each has its own acceptance and cost.", settings, rows, key)


def _context_cost(canvas: Canvas, projection: Projection, answer: Answer) -> Chart:
    """The model's own attention stands for its kind. The other kinds get GLM-5's sizes, or Llama's grouping."""
    server = projection.server
    model = projection.server.target.model
    built = model.attention
    heads = model.heads
    is_latent = built.is_latent
    head_size = 128 if is_latent else built.cached // (2 * built.shards)
    latent = built if is_latent else Attention.latent(heads, 512, 64)
    grouped = (
        built
        if not is_latent and built.shards < heads
        else Attention.grouped(heads, max(1, min(8, heads // 4)), head_size)
    )
    variants = {
        "full": (Attention.grouped(heads, heads, head_size), None, "#999999"),
        "grouped": (grouped, None, "#E69F00"),
        "latent": (latent, None, "#009E73"),
        "latent and sparse": (latent, model.indexer or Indexer(model.layers, 32, 128, 2048, 0), "#0072B2"),
    }
    if is_latent:
        own = "latent and sparse" if model.indexer else "latent"
    else:
        own = "grouped" if built is grouped else "full"
    batch = max(row.batch for row in projection.rows if row.fits)
    (axes,) = canvas.axes()
    rows = []
    key = {}
    for marker, (name, (attention, indexer, colour)) in zip(MARKERS, variants.items(), strict=False):
        changed = replace(model, attention=attention, indexer=indexer, sliding_layers=0, linear=None)
        variant = replace(server, target=replace(server.target, model=changed), kind="lookup")
        costs = [1000 / variant.tokens_per_second(batch, context, 0, 1) for context in CONTEXTS]
        full = [variant.largest_batch(context) < batch for context in CONTEXTS]
        look = {"color": colour, "marker": marker, "lw": (2.4 if name == own else 0.9) * canvas.unit}
        key[f"{name} (this model)" if name == own else name] = _line(axes, CONTEXTS, costs, full, look)
        rows += [
            {
                "attention": name,
                "batch": batch,
                "context": context,
                "milliseconds_per_token": cost,
                "fits": not is_full,
                "is_the_models": name == own,
            }
            for context, cost, is_full in zip(CONTEXTS, costs, full, strict=True)
        ]
    if not all(row["fits"] for row in rows):
        key["would not fit"] = Line2D([], [], ls="", marker="o", color="grey", mfc="white")
    axes.set(xscale="log", yscale="log", xlabel="Tokens of context", ylabel="Projected ms per token")
    axes.set_xticks(CONTEXTS, [f"{context // 1024}k" for context in CONTEXTS])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    explanation = "A plain step's time over the batch, for the same weights with each kind of attention."
    explanation += f" The model's own kind is {own}" + (
        ", here in every layer." if model.linear or model.sliding_layers else "."
    )
    if server.target.gpus > 1:
        explanation += " GPUs split a grouped cache between them, but each reads a whole latent one."
    settings = _settings(answer, f"batch {batch:,}", acceptance=False)
    return canvas.finish(axes, "context_cost", "Cost per token against context", explanation, settings, rows, key)


def _round_time(canvas: Canvas, projection: Projection, answer: Answer) -> Chart:
    server = projection.server
    context = projection.contexts[0]
    rows = []
    for best in answer.best_depths:
        if best.context != context:
            continue
        batch = best.batch
        drafting = best.depth or projection.depths[0]
        for depth, length, tree in ((0, 1.0, None), (drafting, projection.lengths[drafting], projection.tree)):
            rows.append({"batch": batch, "depth": depth, **server.round_seconds(batch, context, depth, length, tree)})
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
    explanation = "A plain step, and a round at each batch's best depth. The data is in seconds."
    settings = _settings(answer, f"context {context:,}")
    return canvas.finish(axes, "round_time", "Where a round's time goes", explanation, settings, rows, key)


def _csv_columns(row: ProjectedRow) -> Row:
    return {name: value for name, value in msgspec.structs.asdict(row).items() if name != "round_seconds"}
