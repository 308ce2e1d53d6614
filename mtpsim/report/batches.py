"""Each drafter over the batch sizes that were run: its best depth at each, its break-even, and their figure."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.overlay import Overlay, Result, Series, speed_word
from mtpsim.report.words import describe_batches, describe_temperatures, listed, policy_words, sentences
from mtpsim.results.break_even import break_evens
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL
from mtpsim.results.schema import BreakEven, ResultRow

FIGURE_COLUMNS = (
    "tokens_per_second",
    "total_tokens_per_second",
    "speedup",
    "speedup_ci95",
    "speedup_estimated",
    "request_speedup",
    "request_speedup_ci95",
)


class BatchCurve(NamedTuple):
    """One drafter at one temperature, in one group of runs."""

    series: Series
    tried: list[Result]
    break_even: BreakEven

    @property
    def best(self) -> list[Result]:
        """The fastest policy at each batch size."""
        return [
            max((result for result in self.tried if result["batch"] == batch), key=lambda result: result["speedup"])
            for batch in self.break_even.batches
        ]


def batch_curves(results: Iterable[Result]) -> list[BatchCurve]:
    groups: dict[tuple[int, str, float], list[Result]] = defaultdict(list)
    for result in results:
        if result["batch"] and result["depth"] and result["speedup"] is not None:
            groups[result.series.group, result["drafter"], result["temperature"]].append(result)
    return [
        BatchCurve(tried[0].series._replace(mode="", look=tried[0].series.group), tried, break_even)
        for tried in groups.values()
        for break_even in break_evens(msgspec.convert(result.row, ResultRow) for result in tried)
    ]


def describe_break_even(curve: BatchCurve, name: str) -> str:
    found = curve.break_even
    word = "estimated break-even" if found.speedup_estimated else "break-even"
    prompts = curve.tried[0]["prompts"]
    if prompts < LEAST_PROMPTS_TO_TELL:
        return f"The {word} of {name} cannot be told from fewer than {LEAST_PROMPTS_TO_TELL} prompts."
    if found.at_most == 1:
        opening = f"Drafting with {name} does not pay even at batch 1."
    elif found.above or found.at_most:
        opening = f"The {word} of {name} is at a batch {found.verdict.replace('at or below', 'of at most')}."
    else:
        opening = f"The {word} of {name} cannot be told."
    unclear = [batch for batch in found.batches if batch not in (*found.pays_at, *found.does_not_pay_at)]
    dips = [batch for batch in found.does_not_pay_at if batch < (found.above or 0)]
    return sentences(
        opening,
        f"At {describe_batches(unclear)} its speed is within noise of plain decoding's." if unclear else "",
        f"It does not pay at {describe_batches(dips)} either." if dips else "",
    )


def describe_curve(curve: BatchCurve, with_temperature: bool) -> str:
    name = curve.series.method
    if with_temperature:
        name += f" ({describe_temperatures([curve.break_even.temperature])})"
    points = listed(
        f"{result['speedup']:.2f}x at batch {result['batch']} ({policy_words(result.policy, with_depth=True)})"
        for result in curve.best
    )
    speeds = f"At its best, the {speed_word(curve.tried)} speedup of {name} is {points}."
    return sentences(speeds, describe_break_even(curve, name))


def speedup_against_batch(canvas: Canvas, overlay: Overlay) -> Chart | None:
    curves = batch_curves(result for result in overlay.results if result["temperature"] == overlay.temperature)
    if not curves:
        return None
    (axes,) = canvas.axes()
    key: dict[str, Any] = {}
    for curve in curves:
        speedups = [result["speedup"] for result in curve.best]
        intervals = [result["speedup_ci95"] for result in curve.best]
        canvas.line(axes, curve.series, curve.break_even.batches, speedups, intervals, [own.series for own in curves])
        label = f"{curve.series.name}: break-even {curve.break_even.verdict}"
        key[label] = Line2D([], [], **canvas.line_style(curve.series))
    key["plain"] = axes.axhline(1, **canvas.guide())
    tried = [result for curve in curves for result in curve.tried]
    batches = sorted({result["batch"] for result in tried})
    title = f"{speed_word(tried).capitalize()} speedup"
    axes.set(xscale="log", xlabel="Batch size (best depth beside each point)")
    axes.set_ylabel(title if len(title) < 20 else "Speedup")
    axes.set_xticks(batches, map(str, batches))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:.3g}x")
    axes.set_xlim(batches[0] / (batches[-1] / batches[0]) ** 0.05, batches[-1] * (batches[-1] / batches[0]) ** 0.16)
    axes.margins(y=0.1)
    for batch in batches:
        _name_depths(canvas, axes, curves, batch)
    rows = [
        {**result.key, **{name: result[name] for name in FIGURE_COLUMNS}, "break_even": curve.break_even.verdict}
        for curve in curves
        for result in curve.best
    ]
    explanation = sentences(
        "Speedup is in tokens per second after the prompt pass, over plain decoding at the same batch size.",
        "Each point is the best depth at that size, which stands beside it. Whiskers are 95% intervals over prompts.",
        *(describe_break_even(curve, curve.series.name) for curve in curves),
    )
    return canvas.chart(axes, "batch", f"{title} against batch size", explanation, tried, rows, key, timed=True)


def _name_depths(canvas: Canvas, axes: Axes, curves: list[BatchCurve], batch: int) -> None:
    """Beside each point at this batch size. A label moves up as far as it must to clear the one below."""
    points = [(result, curve.series) for curve in curves for result in curve.best if result["batch"] == batch]
    bottom, top = axes.get_ylim()
    size = 0.85 * canvas.size.points
    line_height = (top - bottom) * size / (0.55 * 72 * canvas.size.height)  # the axes have over half of the height
    height = bottom
    for result, series in sorted(points, key=lambda point: point[0]["speedup"]):
        height = max(result["speedup"], height + line_height)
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
