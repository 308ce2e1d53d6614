"""Acceptance as a drafter's memory of earlier answers fills."""

from itertools import accumulate

from matplotlib.ticker import MaxNLocator
from msgspec.structs import asdict

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.figures.breakdowns import SMALL_BINS
from mtpsim.report.lengths import LEAST_IN_A_BIN
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Result, by_series
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL
from mtpsim.results.schema import DecodedSummary, OrderRow
from mtpsim.results.spreadsheet import with_interval_ends


def memory(canvas: Canvas, overlay: Overlay) -> Chart | None:
    shown = {result: stretches for result in overlay.focused if (stretches := _stretches_of(result))}
    sizes = [row.remembered_tokens for rows in shown.values() for row in rows if row.remembered_tokens is not None]
    if not sizes:
        return None
    (axes,) = canvas.axes()
    for result, stretches in shown.items():
        answered = list(accumulate(stretch.prompts for stretch in stretches))
        lengths = [stretch.acceptance_length if stretch.rounds >= LEAST_IN_A_BIN else None for stretch in stretches]
        pairs = zip(stretches, lengths, strict=True)
        intervals = [stretch.acceptance_length_ci95 if length else None for stretch, length in pairs]
        canvas.line(axes, result.series, answered, lengths, intervals, list(by_series(shown)))
    requests = max(sum(stretch.prompts for stretch in stretches) for stretches in shown.values())
    axes.set(xlabel="Requests so far", ylabel="Acceptance length", xlim=(0, 1.04 * requests), ylim=(1, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    rows = [
        result.key | with_interval_ends(asdict(stretch)) for result, stretches in shown.items() for stretch in stretches
    ]
    explanation = (
        f"Each point is of the requests since the point before. The memory holds from {min(sizes):,} to "
        f"{max(sizes):,} tokens at them. A drafter without a memory shows how the tasks change along the run. "
        f"Whiskers are 95% intervals, for points of at least {LEAST_PROMPTS_TO_TELL} requests. {SMALL_BINS}"
    )
    return canvas.chart(axes, "memory", "Acceptance as the memory fills", explanation, list(shown), rows)


def _stretches_of(result: Result) -> list[OrderRow]:
    summary = result.run.figures
    if not isinstance(summary, DecodedSummary):
        return []
    return [row for row in summary.by_order if row.combination == result.row.combination]
