"""The headline figures: acceptance length and speedup against depth, or as bars if there is one depth."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.report.canvas import DASHES, Canvas, Chart
from mtpsim.report.figures.published import draw_published
from mtpsim.report.lengths import ALL_TEXT, NEW_TEXT, Estimate, Length
from mtpsim.report.overlay import Overlay
from mtpsim.report.predictions import Prediction, constant_alpha
from mtpsim.report.ranking import fastest_by_series
from mtpsim.report.series import Result, by_series, drawing, drawn_length, speed_word, speedup_of
from mtpsim.report.words import describe_speedups, describe_temperatures, one_line, sentences
from mtpsim.results.alpha import expected_length
from mtpsim.results.schema import Row, columns, known

MEANING = "The tokens that a round emits, the bonus token included."
WHISKERS = "Whiskers are 95% intervals over prompts."
REQUEST_SPEEDUP = ("request_speedup", "request_speedup_ci95")

Quantity = Callable[[Result], Estimate]  # what a figure draws of each result


def lines_with_whiskers(
    canvas: Canvas, axes: Axes, results: Sequence[Result], x_of: Callable[[Result], float | None], quantity: Quantity
) -> None:
    groups = by_series(results)
    for series, group in groups.items():
        values, intervals = zip(*map(quantity, group), strict=True)
        canvas.line(axes, series, [known(x_of(result)) for result in group], values, intervals, list(groups))


def length_columns(result: Result) -> Row:
    return result.key | result.drawn.csv_columns(result.row)


def _depth(result: Result) -> int | None:
    return result.depth


def _has_curves(results: Sequence[Result]) -> bool:
    return len({result.depth for result in results if not result.own_depth}) > 1


def _over_depth(axes: Axes, label: str) -> None:
    axes.set(xlabel="Draft depth", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def acceptance_length(
    canvas: Canvas, overlay: Overlay, length: Length = ALL_TEXT, published: bool = False, theory: bool = False
) -> Chart:
    as_curves = _has_curves(overlay.by_depth) or published or (theory and overlay.by_depth)
    shown = overlay.by_depth if as_curves else overlay.by_depth or overlay.plain or overlay.at_batch
    length, results = drawing(length, shown)
    rows = [length_columns(result) for result in results]
    explanation = sentences(MEANING, length.meaning, WHISKERS)
    if not as_curves:
        (axes,) = canvas.axes(height=_room_for_bars(canvas, results) / 7)
        _bars(canvas, axes, results, drawn_length, "{:.2f}", length.label)
        return canvas.chart(axes, "acceptance_length", length.label, explanation, results, rows, {})
    predictions = constant_alpha(results) if theory else []
    # Both backdrops in one panel would be too many lines to follow.
    count = 2 if published and predictions else 1
    panels = canvas.axes(count, height=1 if canvas.size.titled else 1 + 0.15 * published + 0.65 * (count - 1))
    key, *_ = [_draw_lengths(canvas, axes, results) for axes in panels]
    credit = ""
    if predictions:
        rows += [row for prediction in predictions for row in _draw_prediction(canvas, panels[-1], prediction)]
        key["constant alpha"] = Line2D([], [], color=canvas.ink, ls=":", lw=0.9 * canvas.unit)
        explanation += " Dotted lines are what each drafter's alpha at its shallowest depth predicts."
    if published:
        backdrop = draw_published(canvas, panels[0])
        rows += backdrop.rows
        key |= backdrop.key
        explanation = sentences(explanation, backdrop.caption)
        if not all(NEW_TEXT.is_known(result.row) for result in results):
            explanation += " A run that does not keep its rounds is drawn over all text, copied or not."
        credit = "Grey and stars: large models, over all text of other prompts."
    depths = [row["depth"] for row in rows if row["depth"]]
    for axes in panels:
        top = max(axes.get_ylim()[1], 2.1, min(depths) + 1.2)
        ideal = [min(depths) - 0.2, max(depths) + 0.2]
        (key["ideal"],) = axes.plot(ideal, [depth + 1 for depth in ideal], **canvas.guide())
        axes.set_ylim(1, top)
        _over_depth(axes, length.label if canvas.size.titled or len(panels) == 1 else length.short_label)
    if len(panels) > 1:
        panels[0].set_title("Beside large models")
        panels[1].set_title("Beside a constant alpha")
        if canvas.size.titled:
            panels[1].set_ylabel("")
    explanation += " The ideal line, depth + 1, accepts every draft."
    title = f"{length.label} against depth"
    return canvas.chart(panels[0], "acceptance_length", title, explanation, results, rows, key, credit=credit)


def _draw_lengths(canvas: Canvas, axes: Axes, results: Sequence[Result]) -> dict[str, Any]:
    """A curve for each series, or a level line if its depth is its own. Returns the legend's entries."""
    curves = [result for result in results if not result.own_depth]
    lines_with_whiskers(canvas, axes, curves, _depth, drawn_length)
    key = canvas.key(result.series for result in curves)
    for result in results:
        if result.own_depth and (level := drawn_length(result).value):
            look: dict[str, Any] = {**canvas.line_style(result.series), "marker": ""}
            name = f"{result.series.name}, depth not given" if result.depth is None else result.series.name
            key[name] = axes.axhline(level, **look)
    return key


def _draw_prediction(canvas: Canvas, axes: Axes, prediction: Prediction) -> list[Row]:
    first = prediction.results[0]
    depths = range(1, max(DEFAULT_DEPTH, prediction.results[-1].policy.depth) + 1)
    lengths = [expected_length(prediction.alpha, depth) for depth in depths]
    axes.plot(depths, lengths, color=canvas.line_style(first.series)["color"], ls=":", lw=0.9 * canvas.unit)
    named = {"run": "constant alpha", "drafter": first.row.drafter, "alpha": prediction.alpha}
    return [named | {"depth": at, first.drawn.field: length} for at, length in enumerate(lengths, 1)]


def headline(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    """Acceptance length and speedup, at the lowest temperature and at the highest."""
    timed = [result for result in overlay.drafting if result.is_timed]
    if not timed:
        return None
    temperatures = _temperatures(timed)
    temperatures = sorted({temperatures[0], temperatures[-1]})
    length, results = drawing(length, [result for result in timed if result.temperature in temperatures])
    speed = f"{speed_word(results).capitalize()} speedup"
    key: dict[str, Any] = {}
    if not _has_curves(results):
        results = _by_temperature(results, named=True)
        panels = canvas.axes(2, _room_for_bars(canvas, results) / 5, shared=False)
        _bars(canvas, panels[0], results, drawn_length, "{:.2f}", length.label)
        _bars(canvas, panels[1], results, speedup_of, "{:.2f}x", speed)
    else:
        panels = canvas.axes(2)
        results = [result for result in results if not result.own_depth]
        is_simple = not any(result.series.look for result in results)  # dashes are then free to mean sampling
        drawn = _by_temperature(results, named=not is_simple)
        key = canvas.key(result.series for result in (results if is_simple else drawn))
        lines_with_whiskers(canvas, panels[0], drawn, _depth, drawn_length)
        lines_with_whiskers(canvas, panels[1], drawn, _depth, speedup_of)
        _over_depth(panels[0], length.short_label)
        _over_depth(panels[1], speed)
        if is_simple and len(temperatures) > 1:
            for value, dashes, fill in zip(temperatures, DASHES, (canvas.ink, "white"), strict=False):
                key[describe_temperatures([value])] = Line2D([], [], color=canvas.ink, ls=dashes, marker="o", mfc=fill)
        panels[0].set_ylim(bottom=1)
        panels[1].axhline(1, **canvas.guide())
        panels[1].yaxis.set_major_formatter("{x:.3g}x")
    rows = [
        length_columns(result) | columns(result.row, "speedup", "speedup_ci95", "speedup_estimated", *REQUEST_SPEEDUP)
        for result in results
    ]
    explanation = sentences(
        "Acceptance length is the tokens that a round emits.",
        length.meaning,
        describe_speedups(result.run for result in results),
        "It is over all text." if length == NEW_TEXT else "",
        WHISKERS,
    )
    return canvas.chart(
        panels[0], "headline", f"{length.label} and speedup", explanation, results, rows, key, timed=True
    )


def _temperatures(timed: Sequence[Result]) -> list[float]:
    return sorted({known(result.temperature) for result in timed})


def _by_temperature(results: Sequence[Result], named: bool) -> list[Result]:
    """Each series becomes one for each temperature, with a look of its own."""
    temperatures = _temperatures(results)
    if len(temperatures) < 2:
        return list(results)
    split = []
    for series, group in by_series(results).items():
        for result in group:
            own = series._replace(look=2 * series.look + temperatures.index(known(result.temperature)))
            if named:
                own = own.qualified(describe_temperatures([result.temperature]))
            split.append(replace(result, series=own))
    return split


def speedup(canvas: Canvas, overlay: Overlay) -> Chart | None:
    if overlay.by_depth:
        results = [result for result in overlay.by_depth if result.is_timed]
    else:
        results = [result for result in overlay.plain if result.depth == 0]
    if not results:
        return None
    title = f"{speed_word(results).capitalize()} speedup"
    explanation = sentences(describe_speedups(result.run for result in results), WHISKERS)
    best = [result for result, _ in fastest_by_series(results)]
    names = ("tokens_per_second", "speedup", "speedup_estimated", *REQUEST_SPEEDUP)
    rows = [{**result.key, **columns(result.row, *names), "best": result in best} for result in results]
    for row, result in zip(rows, results, strict=True):
        row["ci95_low"], row["ci95_high"] = result.row.speedup_ci95 or (None, None)
    if not _has_curves(results):
        (axes,) = canvas.axes(height=_room_for_bars(canvas, results) / 7)
        _bars(canvas, axes, results, speedup_of, "{:.2f}x", f"{title} over plain decoding")
        return canvas.chart(axes, "speedup", title, explanation, results, rows, {}, timed=True)
    (axes,) = canvas.axes()
    curves = [result for result in results if not result.own_depth]
    lines_with_whiskers(canvas, axes, curves, _depth, speedup_of)
    for result in results:
        if result.own_depth:
            axes.axhline(result.speedup, **{**canvas.line_style(result.series), "marker": ""})
            if ends := result.row.speedup_ci95:
                axes.axhspan(ends[0], ends[1], color=canvas.line_style(result.series)["color"], alpha=0.08, lw=0)
    key = _speed_key(canvas, results)
    for result, depths in fastest_by_series(curves):
        if len(depths) > 1:
            key |= canvas.ring(axes, [(result.policy.depth, result.speedup)])
            key["best depth"].set_transform(canvas.aside(axes, result.series, list(by_series(curves))))
    key["plain"] = axes.axhline(1, **canvas.guide())
    _over_depth(axes, title if len(title) < 20 else "Speedup")
    axes.margins(y=0.1)
    axes.yaxis.set_major_formatter("{x:.3g}x")
    return canvas.chart(axes, "speedup", f"{title} against depth", explanation, results, rows, key, timed=True)


def drafting_cost(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    costs = {}
    length, drawn = drawing(length, overlay.by_depth)
    for result in drawn:
        row = result.row
        if row.speedup and row.draft_seconds_per_round:
            plain_step = row.speedup / known(row.tokens_per_second)
            costs[result] = row.draft_seconds_per_round / plain_step
    if not costs:
        return None
    results = list(costs)
    (axes,) = canvas.axes()
    for series, group in by_series(results).items():
        canvas.line(axes, series, [costs[result] for result in group], [drawn_length(result).value for result in group])
    word = speed_word(results).capitalize()
    axes.set(
        xscale="log",
        ylabel=length.label,
        xlabel=canvas.wrapped(f"{word} time to draft, relative to one pass of the model", 0.9),
    )
    axes.set_ylim(bottom=1)
    low, high = axes.get_xlim()
    axes.set_xlim(min(low, high / 30), max(high, min(1.2, 30 * low)))  # room for two labelled ticks
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    rows = [
        length_columns(result) | {"drafting_cost": costs[result], "cost_estimated": result.row.speedup_estimated}
        for result in results
    ]
    explanation = sentences(
        "Each point is a depth, and deeper ones lie higher. Up and to the left is better.", length.meaning
    )
    title = "Acceptance against the cost of drafting"
    return canvas.chart(
        axes, "drafting_cost", title, explanation, results, rows, _speed_key(canvas, results), timed=True
    )


def _speed_name(result: Result, results: Sequence[Result]) -> str:
    """Where estimates stand beside measurements, each estimate is marked."""
    if result.row.speedup_estimated and speed_word(results) != "estimated":
        return f"{result.series.name}, est."
    return result.series.name


def _speed_key(canvas: Canvas, results: Sequence[Result]) -> dict[str, Any]:
    return {_speed_name(result, results): Line2D([], [], **canvas.line_style(result.series)) for result in results}


def _bar_label(canvas: Canvas, name: str) -> str:
    return canvas.wrapped(one_line(name, 60), 0.3)


def _room_for_bars(canvas: Canvas, results: Sequence[Result]) -> float:
    """In bars with a label of up to two lines."""
    lines = max(len(_bar_label(canvas, result.series.name).splitlines()) for result in results)
    return len(results) * max(1, lines / 2)


def _bars(canvas: Canvas, axes: Axes, results: Sequence[Result], quantity: Quantity, template: str, label: str) -> None:
    reach = 1.0
    for index, result in enumerate(results):
        value, ends = quantity(result)
        axes.barh(index, value or 0, height=0.62, **canvas.bar_style(result.series))
        if ends:
            axes.plot(ends, [index] * 2, color=canvas.ink, marker="|", lw=0.8 * canvas.unit)
        missing = "not given" if result.run.imported else "no rounds"
        text = template.format(value) if value else missing
        # In a column of their own, since a value at a whisker's end would be read as that end's.
        axes.annotate(text, (1.02, index), xycoords=axes.get_yaxis_transform(), va="center")
        reach = max(reach, value or 0, *(ends or []))
    names = [_speed_name(result, results) if quantity is speedup_of else result.series.name for result in results]
    axes.axvline(1, **canvas.guide())
    axes.set_yticks(range(len(results)), [_bar_label(canvas, name) for name in names], parse_math=False)
    axes.set(xlim=(0, 1.03 * reach), ylim=(len(results) - 0.4, -0.6), xlabel=canvas.wrapped(label, 0.72))
    canvas.grid(axes, None)
