"""Acceptance at one depth, broken down. A figure that the runs have no data for is None."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter
from msgspec.structs import asdict

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.categories import MOST_CATEGORIES, categories_of, large_categories
from mtpsim.report.diagnosis import CONFIDENCE_BANDS, Diagnosis
from mtpsim.report.figures.depth import WHISKERS, length_columns, lines_with_whiskers
from mtpsim.report.lengths import LEAST_IN_A_BIN, NEW_TEXT, Length
from mtpsim.report.overlay import Overlay
from mtpsim.report.scoring import breakdowns_of, large_stretches
from mtpsim.report.series import Result, by_series, drawing, drawn_length
from mtpsim.report.words import category_name, describe_copied_categories, one_line, sentences
from mtpsim.results.intervals import Sums, interval, pooled
from mtpsim.results.schema import ResultRow, Row, known
from mtpsim.results.spreadsheet import with_interval_ends

SMALL_BINS = f"A point of fewer than {LEAST_IN_A_BIN} rounds or drafts is not drawn."


class Bin(NamedTuple):
    """A ratio over the rounds or drafts that fall into one bin, pooled over prompts."""

    prompts: int
    size: int
    value: float | None
    interval: list[float] | None

    @classmethod
    def of(cls, sums: Sums) -> "Bin":
        return cls(len(sums), sum(bottom for _, bottom in sums.values()), pooled(sums), interval(sums))

    @property
    def is_drawn(self) -> bool:
        return self.size >= LEAST_IN_A_BIN

    def csv_columns(self, size_name: str, value_name: str) -> Row:
        low, high = self.interval or (None, None)
        return {
            "prompts": self.prompts,
            size_name: self.size,
            value_name: self.value,
            "ci95_low": low,
            "ci95_high": high,
            "drawn": self.is_drawn,
        }


def position_acceptance(canvas: Canvas, overlay: Overlay) -> Chart | None:
    results = [result for result in overlay.focused if result.row.position_acceptance]
    if not results:
        return None
    panels = canvas.axes(2)
    rows = []
    for result in results:
        cumulative = _cumulative_shares(result.row)
        conditional = known(result.row.conditional_acceptance)[: len(cumulative)]
        curves: list[Sequence[float | None]] = [cumulative, conditional[: _often_reached(result.row)]]
        for axes, shares in zip(panels, curves, strict=True):
            canvas.line(axes, result.series, range(1, len(shares) + 1), shares, among=list(by_series(results)))
        for position, (of_all, if_reached) in enumerate(zip(cumulative, conditional, strict=True), start=1):
            rows.append(
                result.key | {"position": position, "position_acceptance": of_all, "conditional_acceptance": if_reached}
            )
    for axes, title in zip(panels, ("Cumulative: of all rounds", "Conditional: if reached"), strict=True):
        axes.set(title=title, ylim=(0, 1), xlabel="Draft position", ylabel="Accepted")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    explanation = (
        "The share of all rounds that accepted each position, and of the rounds that accepted all before it. "
        + SMALL_BINS
    )
    return canvas.chart(panels[0], "position_acceptance", "Acceptance by draft position", explanation, results, rows)


def _cumulative_shares(row: ResultRow) -> list[float]:
    """Those worth drawing. A tree or an adaptive chain may never draft as deep as it is allowed to."""
    shares = known(row.position_acceptance)
    return shares if row.policy.is_fixed_chain else shares[: max(1, sum(map(bool, shares)))]


def _often_reached(row: ResultRow) -> int:
    """The number of positions that enough rounds reached for a conditional share to be drawn."""
    reached = [1.0, *known(row.position_acceptance)]
    if not row.rounds:
        return len(reached)
    return sum(round(share * row.rounds) >= LEAST_IN_A_BIN for share in reached)


def round_lengths(canvas: Canvas, overlay: Overlay) -> Chart | None:
    histograms = {result: counts for result in overlay.focused if (counts := result.row.round_length_histogram)}
    if not histograms:
        return None
    results = list(histograms)
    policies = [result.policy for result in results]
    lengths = np.arange(1, max(min(policy.depth, policy.tree or policy.depth) for policy in policies) + 2)
    (axes,) = canvas.axes()
    width = 0.84 / len(results)
    for index, (result, counts) in enumerate(histograms.items()):
        shares = np.array(counts[: len(lengths)]) / sum(counts)
        offset = (index + 0.5) * width - 0.42
        axes.bar(lengths[: len(shares)] + offset, shares, 0.9 * width, **canvas.bar_style(result.series))
    axes.set(xlabel="Tokens emitted by the round", ylabel="Share of rounds", xticks=lengths[:: 1 + len(lengths) // 12])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    rows = [
        {**result.key, "round_length": length, "rounds": count, "share": count / sum(counts)}
        for result, counts in histograms.items()
        for length, count in enumerate(counts, start=1)
    ]
    key = {result.series.name: Patch(**canvas.bar_style(result.series)) for result in results}
    explanation = "A round of length 1 accepted no draft."
    return canvas.chart(axes, "round_lengths", "Round lengths", explanation, results, rows, key)


def categories(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    length, results = drawing(length, [result for result in overlay.focused if result.row.by_category])
    shown, left_out = categories_of(results, MOST_CATEGORIES)
    if not shown:
        return None
    drawn = [result for result in results if large_categories(result)]
    (axes,) = canvas.axes(height=len(shown) * max(1, len(drawn) / 4) / (14 if canvas.size.titled else 9))
    step = 0.7 / len(drawn)
    for index, result in enumerate(drawn):
        look = canvas.line_style(result.series)
        for row in large_categories(result):
            if row.category in shown:
                y = shown.index(row.category) + (index + 0.5) * step - 0.35
                value, ends = result.drawn.of(row)
                axes.plot(known(value), y, **look, clip_on=False, zorder=3)
                low, high = known(ends)
                axes.hlines(y, low, high, color=look["color"], lw=0.6 * canvas.unit)
    for index in range(0, len(shown), 2):
        axes.axhspan(index - 0.5, index + 0.5, color="grey", alpha=0.1, lw=0, zorder=0)
    axes.set_yticks(range(len(shown)), [one_line(category_name(category), 22) for category in shown], parse_math=False)
    axes.set(xlabel=canvas.wrapped(length.label, 0.6), ylim=(len(shown) - 0.5, -0.5), xlim=(1, None))
    canvas.grid(axes, "x")
    rows = [
        {**result.key, "category": row.category, **result.drawn.csv_columns(row)}
        for result in results
        for row in result.row.by_category
    ]
    copied = describe_copied_categories(
        row for result in drawn for row in result.row.by_category if row.category in shown
    )
    explanation = sentences("Lines are 95% intervals over prompts.", left_out, length.meaning, copied)
    return canvas.chart(axes, "categories", f"{length.label} by category", explanation, drawn, rows)


def temperature(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    length, results = drawing(length, overlay.by_temperature)
    if len({result.temperature for result in results}) < 2:
        return None
    (axes,) = canvas.axes()
    lines_with_whiskers(canvas, axes, results, lambda result: result.temperature, drawn_length)
    axes.set(xlabel="Temperature", ylabel=length.label, ylim=(1, None))
    rows = [length_columns(result) for result in results]
    explanation = sentences(length.meaning, WHISKERS)
    return canvas.chart(axes, "temperature", f"{length.label} against temperature", explanation, results, rows)


def context_length(canvas: Canvas, diagnoses: Mapping[Result, Diagnosis], length: Length) -> Chart | None:
    if not diagnoses:
        return None
    (axes,) = canvas.axes()
    rows = []
    starts: set[int] = set()
    drawn_starts: set[int] = set()
    for result, diagnosis in diagnoses.items():
        by_context = diagnosis.by_context(only_new_text=length == NEW_TEXT)
        bins = {start: Bin.of(sums) for start, sums in by_context.items()}
        middles = [start * 2**0.5 for start in bins]
        _line_over_bins(canvas, axes, result, middles, list(bins.values()), diagnoses)
        for start, bin_ in bins.items():
            context = {"context_from": start, "context_to": 2 * start - 1}
            rows.append(result.key | context | bin_.csv_columns(length.rounds_field, length.field))
        starts.update(bins)
        drawn_starts.update(start for start, bin_ in bins.items() if bin_.is_drawn)
    if not drawn_starts:
        _say_it_is_empty(axes)
    edges = sorted({edge for start in drawn_starts or starts for edge in (start, 2 * start)})
    axes.set(xscale="log", xlabel="Tokens of context", ylabel=length.label, ylim=(1, None), xlim=(edges[0], edges[-1]))
    axes.set_xticks(edges, [str(edge) for edge in edges])
    axes.xaxis.set_minor_locator(NullLocator())
    explanation = sentences(
        f"Rounds are grouped by the length of the text before them. {WHISKERS} {SMALL_BINS}",
        "Long contexts come from other prompts than short ones, so the task changes along with the length.",
        length.meaning,
    )
    return canvas.chart(axes, "context_length", "Acceptance against context length", explanation, list(diagnoses), rows)


def answer_position(canvas: Canvas, overlay: Overlay) -> Chart | None:
    breakdowns = breakdowns_of(overlay.focused)
    shown = {result: large_stretches(breakdown.by_position) for result, breakdown in breakdowns.items()}
    if not any(shown.values()):
        return None
    (axes,) = canvas.axes()
    for result, stretches in shown.items():
        lengths = [stretch.acceptance_length for stretch in stretches]
        intervals = [stretch.acceptance_length_ci95 for stretch in stretches]
        canvas.line(
            axes, result.series, [stretch.end for stretch in stretches], lengths, intervals, list(by_series(shown))
        )
    labels = {
        stretch.end: f"{stretch.start}-{stretch.end - 1}" for stretches in shown.values() for stretch in stretches
    }
    axes.set(xscale="log", xlabel="Tokens of the answer so far", ylabel="Acceptance length", ylim=(1, None))
    axes.set_xticks(list(labels), list(labels.values()), rotation=45 if len(labels) > 4 else 0)
    axes.xaxis.set_minor_locator(NullLocator())
    rows = [
        result.key | with_interval_ends(asdict(stretch))
        for result, breakdown in breakdowns.items()
        for stretch in breakdown.by_position
    ]
    explanation = f"Only the longer answers reach the later stretches. {WHISKERS} {SMALL_BINS}"
    return canvas.chart(axes, "answer_position", "Acceptance by position in the answer", explanation, list(shown), rows)


def confidence(canvas: Canvas, diagnoses: Mapping[Result, Diagnosis]) -> Chart | None:
    if not diagnoses:
        return None
    (axes,) = canvas.axes()
    rows = []
    for result, diagnosis in diagnoses.items():
        bins = [Bin.of(diagnosis.drafts(band)) for band in CONFIDENCE_BANDS]
        _line_over_bins(canvas, axes, result, range(len(bins)), bins, diagnoses)
        for band, bin_ in zip(CONFIDENCE_BANDS, bins, strict=True):
            rows.append(result.key | {"confidence": band} | bin_.csv_columns("tested", "accepted_share"))
    if not any(row["drawn"] for row in rows):
        _say_it_is_empty(axes)
    axes.set_xticks(range(len(CONFIDENCE_BANDS)), [band.rstrip("%") for band in CONFIDENCE_BANDS])
    axes.set(xlabel="The target's largest probability (%)", ylabel="Tested drafts accepted", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    explanation = (
        f"Misses on the right are the drafter's; on the left the target itself is unsure. {WHISKERS} {SMALL_BINS}"
    )
    return canvas.chart(axes, "confidence", "Acceptance by the target's confidence", explanation, list(diagnoses), rows)


def _line_over_bins(
    canvas: Canvas, axes: Axes, result: Result, xs: Sequence[float], bins: Sequence[Bin], among: Iterable[Result]
) -> None:
    """A small bin leaves a gap."""
    values = [bin_.value if bin_.is_drawn else None for bin_ in bins]
    intervals = [bin_.interval if bin_.is_drawn else None for bin_ in bins]
    canvas.line(axes, result.series, xs, values, intervals, list(by_series(among)))


def _say_it_is_empty(axes: Axes) -> None:
    axes.text(0.5, 0.5, "Too few rounds to draw", ha="center", transform=axes.transAxes)
