"""Speed against load: our speedup against batch size, and a measured server's throughput against concurrency."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from msgspec.structs import asdict

from mtpsim.report.batches import BatchCurve, batch_curves, describe_break_even
from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.captions import describe
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import speed_word
from mtpsim.report.words import describe_depths, policy_words, sentences
from mtpsim.results.schema import columns, known

FIGURE_COLUMNS = (
    "tokens_per_second",
    "total_tokens_per_second",
    "speedup",
    "speedup_ci95",
    "speedup_estimated",
    "request_speedup",
    "request_speedup_ci95",
)
MOST_NAMED = 7  # curves with depths beside their points and break-evens in the legend. More would crowd the axes.


def speedup_against_batch(canvas: Canvas, overlay: Overlay) -> Chart | None:
    curves = batch_curves(result for result in overlay.results if result.temperature == overlay.temperature)
    if not curves:
        return None
    (axes,) = canvas.axes()
    key: dict[str, Any] = {}
    for curve in curves:
        speedups = [result.speedup for result in curve.best]
        intervals = [result.row.speedup_ci95 for result in curve.best]
        canvas.line(axes, curve.series, curve.break_even.batches, speedups, intervals, [own.series for own in curves])
        label = curve.series.name
        if len(curves) <= MOST_NAMED:
            label += f": break-even {curve.break_even.verdict}"
        key[label] = Line2D([], [], **canvas.line_style(curve.series))
    key["plain"] = axes.axhline(1, **canvas.guide())
    tried = [result for curve in curves for result in curve.tried]
    batches = sorted({known(result.row.batch) for result in tried})
    title = f"{speed_word(tried).capitalize()} speedup"
    axes.set(xscale="log", xlabel="Batch size")
    axes.set_ylabel(title if len(title) < 20 else "Speedup")
    axes.set_xticks(batches, map(str, batches))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:.3g}x")
    axes.set_xlim(batches[0] / (batches[-1] / batches[0]) ** 0.05, batches[-1] * (batches[-1] / batches[0]) ** 0.16)
    axes.margins(y=0.1)
    if len(curves) <= MOST_NAMED:
        axes.set_xlabel("Batch size (best depth beside each point)")
        for batch in batches:
            _name_depths(canvas, axes, curves, batch)
    rows = [
        {**result.key, **columns(result.row, *FIGURE_COLUMNS), "break_even": curve.break_even.verdict}
        for curve in curves
        for result in curve.best
    ]
    explanation = sentences(
        "Speedup is in tokens per second after the prefill, over plain decoding at the same batch size.",
        f"Each point is the best at that size of {describe_depths([result.named_depth for result in tried])}.",
        "Whiskers are 95% intervals.",
        *(describe_break_even(curve, curve.series.name) for curve in curves),
    )
    drawn = [result for curve in curves for result in curve.best]
    return canvas.chart(axes, "batch", f"{title} against batch size", explanation, drawn, rows, key, timed=True)


def _name_depths(canvas: Canvas, axes: Axes, curves: list[BatchCurve], batch: int) -> None:
    """Beside each point at this batch size. A label moves up as far as it must to clear the one below."""
    points = [(result, curve.series) for curve in curves for result in curve.best if result.row.batch == batch]
    bottom, top = axes.get_ylim()
    size = 0.85 * canvas.size.points
    line_height = (top - bottom) * size / (0.55 * 72 * canvas.size.height)  # the axes have over half of the height
    height = bottom
    for result, series in sorted(points, key=lambda point: point[0].speedup):
        height = max(result.speedup, height + line_height)
        axes.annotate(
            policy_words(result.policy, with_depth=True).replace(" depth ", ", ").removeprefix("depth "),
            (batch, height),
            (5 * canvas.unit, 1.5 * canvas.unit),
            textcoords="offset points",
            annotation_clip=False,
            size=size,
            color=canvas.line_style(series)["color"],
            bbox={"facecolor": axes.get_facecolor(), "edgecolor": "none", "pad": 0.3, "alpha": 0.8},
            zorder=5,
        )


def throughput(canvas: Canvas, overlay: Overlay) -> Chart | None:
    results = [result for result in overlay.focused or overlay.plain if len(result.run.load) > 1]
    if not results:
        return None
    (axes,) = canvas.axes()
    key = canvas.key(result.series for result in results)
    for result in results:
        load = result.run.load
        levels = [row.concurrency for row in load]
        canvas.line(axes, result.series, levels, [row.tokens_per_second for row in load])
        if load[0].baseline_tokens_per_second:
            look: dict[str, Any] = {**canvas.line_style(result.series), "ls": ":", "mfc": "white"}
            name = "without drafting" if len(results) == 1 else f"baseline of {result.series.name}"
            (key[name],) = axes.plot(levels, np.array([row.baseline_tokens_per_second for row in load], float), **look)
    ticks = sorted({row.concurrency for result in results for row in result.run.load})
    axes.set(xscale="log", xlabel="Requests at once", ylabel="Tokens per second, in total", ylim=(0, None))
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    rows = [result.key | asdict(row) for result in results for row in result.run.load]
    settings = describe(results, every_load=True)
    return canvas.finish(
        axes, "throughput", "Throughput against concurrency", "Prefills are included.", settings, rows, key
    )
