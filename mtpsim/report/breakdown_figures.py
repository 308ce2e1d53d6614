"""Acceptance at one depth, broken down. A figure that the runs have no data for is None."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.depth_figures import WHISKERS, lines_with_whiskers
from mtpsim.report.diagnosis import CONFIDENCE_BANDS, Diagnosis
from mtpsim.report.lengths import DRAWN, NEW_TEXT, Length, length_row
from mtpsim.report.overlay import Overlay, Result, by_series
from mtpsim.report.words import category_name, describe_copied_categories, one_line, sentences
from mtpsim.results.intervals import Sums, interval, pooled
from mtpsim.results.run import Row

MOST_CATEGORIES = 30
LEAST_IN_A_BIN = 20  # rounds or drafts
SMALL_BINS = f"A point of fewer than {LEAST_IN_A_BIN} rounds or drafts is not drawn."


def position_acceptance(canvas: Canvas, overlay: Overlay) -> Chart | None:
    if not (results := [result for result in overlay.focused if result["position_acceptance"]]):
        return None
    panels = canvas.axes(2)
    fields = {"position_acceptance": "Cumulative: of all rounds", "conditional_acceptance": "Conditional: if reached"}
    for axes, (field, title) in zip(panels, fields.items(), strict=True):
        for result in results:
            shares = result[field][: _reach(result, field)]
            canvas.line(axes, result.series, range(1, len(shares) + 1), shares, among=list(by_series(results)))
        axes.set(title=title, ylim=(0, 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="Draft position", ylabel="Accepted")
    rows = [
        {**result.key, "position": at, **{field: result[field][at - 1] for field in fields}}
        for result in results
        for at in range(1, _reach(result, "position_acceptance") + 1)
    ]
    explanation = (
        "The share of all rounds that accepted each position, and of the rounds that accepted all before it. "
        + SMALL_BINS
    )
    return canvas.chart(panels[0], "position_acceptance", "Acceptance by draft position", explanation, results, rows)


def _reach(result: Result, field: str) -> int:
    """The positions worth drawing. A tree or an adaptive chain may never draft as deep as it is allowed to."""
    shares = result["position_acceptance"]
    reach = len(shares) if result.policy.is_fixed_chain else max(1, sum(map(bool, shares)))
    if field == "position_acceptance" or not result["rounds"]:
        return reach
    return min(reach, sum(round(share * result["rounds"]) >= LEAST_IN_A_BIN for share in [1.0, *shares]))


def round_lengths(canvas: Canvas, overlay: Overlay) -> Chart | None:
    if not (results := [result for result in overlay.focused if result["round_length_histogram"]]):
        return None
    lengths = np.arange(1, max(min(result["depth"], result["tree"] or result["depth"]) for result in results) + 2)
    (axes,), width = canvas.axes(), 0.84 / len(results)
    for index, result in enumerate(results):
        shares = np.array(result["round_length_histogram"][: len(lengths)]) / result["rounds"]
        offset = (index + 0.5) * width - 0.42
        axes.bar(lengths[: len(shares)] + offset, shares, 0.9 * width, **canvas.bar_style(result.series))
    axes.set(xlabel="Tokens emitted by the round", ylabel="Share of rounds", xticks=lengths[:: 1 + len(lengths) // 12])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    rows = [
        {**result.key, "round_length": length, "rounds": count, "share": count / result["rounds"]}
        for result in results
        for length, count in enumerate(result["round_length_histogram"], start=1)
    ]
    key = {result.series.name: Patch(**canvas.bar_style(result.series)) for result in results}
    explanation = "A round of length 1 accepted no draft."
    return canvas.chart(axes, "round_lengths", "Round lengths", explanation, results, rows, key)


def categories(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    results = [result for result in overlay.focused if result["by_category"]]
    length = length.among(results)
    results = length.drawn(results)
    sizes = {row["category"]: row["prompts"] for result in results for row in result["by_category"]}
    if not sizes:
        return None
    largest = sorted(sizes, key=lambda category: -sizes[category])[:MOST_CATEGORIES]
    shown = [category for category in sizes if category in largest]
    (axes,), step = canvas.axes(height=len(shown) / (14 if canvas.size.titled else 9)), 0.7 / len(results)
    for index, result in enumerate(results):
        look = canvas.line_style(result.series)
        for row in result["by_category"]:
            if row["category"] in shown and (row["drawn_rounds"] or 0) >= LEAST_IN_A_BIN:
                y = shown.index(row["category"]) + (index + 0.5) * step - 0.35
                axes.plot(row[DRAWN], y, **look, clip_on=False, zorder=3)
                if ends := row[f"{DRAWN}_ci95"]:
                    axes.hlines(y, *ends, color=look["color"], lw=0.6 * canvas.unit)
    if not axes.lines:
        _say_it_is_empty(axes)
    for index in range(0, len(shown), 2):
        axes.axhspan(index - 0.5, index + 0.5, color="grey", alpha=0.1, lw=0, zorder=0)
    axes.set_yticks(range(len(shown)), [one_line(category_name(category), 22) for category in shown], parse_math=False)
    axes.set(
        xlabel=canvas.wrapped(length.label, 0.6), ylim=(len(shown) - 0.5, -0.5), xlim=(1, None if axes.lines else 2)
    )
    canvas.grid(axes, "x")
    rows = [
        length_row({**result.key, "category": row["category"]}, row)
        for result in results
        for row in result["by_category"]
    ]
    explanation = f"Lines are 95% intervals over prompts; a category of one prompt has none. {SMALL_BINS}"
    if len(shown) < len(sizes):
        explanation += f" Of {len(sizes)} categories, the {len(shown)} largest are drawn."
    copied = describe_copied_categories(row for row in rows if row["category"] in shown)
    explanation = sentences(explanation, length.meaning, copied)
    return canvas.chart(axes, "categories", f"{length.label} by category", explanation, results, rows)


def temperature(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    length = length.among(overlay.by_temperature)
    results = length.drawn(overlay.by_temperature)
    if len({result["temperature"] for result in results}) < 2:
        return None
    (axes,) = canvas.axes()
    lines_with_whiskers(canvas, axes, results, "temperature")
    axes.set(xlabel="Temperature", ylabel=length.label, ylim=(1, None))
    rows = [length_row(result.key, result.row) for result in results]
    explanation = sentences(length.meaning, WHISKERS)
    return canvas.chart(axes, "temperature", f"{length.label} against temperature", explanation, results, rows)


def context_length(canvas: Canvas, diagnoses: Mapping[Result, Diagnosis], length: Length) -> Chart | None:
    if not diagnoses:
        return None
    (axes,), rows = canvas.axes(), []
    for result, diagnosis in diagnoses.items():
        points = [
            {
                **result.key,
                "context_from": start,
                "context_to": 2 * start - 1,
                **_ratio(sums, length.rounds, length.field),
            }
            for start, sums in diagnosis.by_context(only_new_text=length == NEW_TEXT).items()
        ]
        middles = [row["context_from"] * 2**0.5 for row in points]
        canvas.line(axes, result.series, middles, *_drawn(points, length.field), list(by_series(diagnoses)))
        rows += points
    if not any(row["drawn"] for row in rows):
        _say_it_is_empty(axes)
    edges = sorted(
        {
            edge
            for row in [row for row in rows if row["drawn"]] or rows
            for edge in (row["context_from"], row["context_to"] + 1)
        }
    )
    axes.set(xscale="log", xlabel="Tokens of context", ylabel=length.label, ylim=(1, None), xlim=(edges[0], edges[-1]))
    axes.set_xticks(edges, [str(edge) for edge in edges])
    axes.xaxis.set_minor_locator(NullLocator())
    explanation = sentences(
        f"Rounds are grouped by the length of the text before them. {WHISKERS} {SMALL_BINS}",
        "Long contexts come from other prompts than short ones, so the task changes along with the length.",
        length.meaning,
    )
    return canvas.chart(axes, "context_length", "Acceptance against context length", explanation, list(diagnoses), rows)


def confidence(canvas: Canvas, diagnoses: Mapping[Result, Diagnosis]) -> Chart | None:
    if not diagnoses:
        return None
    (axes,), rows = canvas.axes(), []
    for result, diagnosis in diagnoses.items():
        points = [
            {**result.key, "confidence": band, **_ratio(diagnosis.drafts(band), "tested", "accepted_share")}
            for band in CONFIDENCE_BANDS
        ]
        canvas.line(
            axes, result.series, range(len(points)), *_drawn(points, "accepted_share"), list(by_series(diagnoses))
        )
        rows += points
    if not any(row["drawn"] for row in rows):
        _say_it_is_empty(axes)
    axes.set_xticks(range(len(CONFIDENCE_BANDS)), [band.rstrip("%") for band in CONFIDENCE_BANDS])
    axes.set(xlabel="The target's largest probability (%)", ylabel="Tested drafts accepted", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    explanation = (
        f"Misses on the right are the drafter's; on the left the target itself is unsure. {WHISKERS} {SMALL_BINS}"
    )
    return canvas.chart(axes, "confidence", "Acceptance by the target's confidence", explanation, list(diagnoses), rows)


def _ratio(sums: Sums, count: str, name: str) -> Row:
    low, high = interval(sums) or (None, None)
    total = sum(bottom for _, bottom in sums.values())
    figures = {"prompts": len(sums), count: total, name: pooled(sums), "ci95_low": low, "ci95_high": high}
    return figures | {"drawn": total >= LEAST_IN_A_BIN}


def _drawn(rows: list[Row], name: str) -> tuple[list[float | None], list[list[float] | None]]:
    """The values and intervals, with gaps for the small bins."""
    ends = [
        [row["ci95_low"], row["ci95_high"]] if row["drawn"] and row["ci95_low"] is not None else None for row in rows
    ]
    return [row[name] if row["drawn"] else None for row in rows], ends


def _say_it_is_empty(axes: Axes) -> None:
    axes.text(0.5, 0.5, "Too few rounds to draw", ha="center", transform=axes.transAxes)
