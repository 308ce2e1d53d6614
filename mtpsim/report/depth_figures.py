"""The headline figures: acceptance length and speedup against depth, or as bars if there is one depth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.report.canvas import DASHES, Canvas, Chart
from mtpsim.report.lengths import ALL_TEXT, DRAWN, NEW_TEXT, Length, length_row
from mtpsim.report.overlay import Overlay, Result, by_series, fastest_by_series, speed_word
from mtpsim.report.predictions import Prediction, constant_alpha
from mtpsim.report.published_curves import draw_published
from mtpsim.report.words import describe_speedups, describe_temperatures, one_line, sentences
from mtpsim.results.alpha import expected_length
from mtpsim.results.run import Row

MEANING = "The tokens that a round emits, the target's own included."
WHISKERS = "Whiskers are 95% intervals over prompts."
REQUEST_SPEEDUP = ("request_speedup", "request_speedup_ci95")


def lines_with_whiskers(canvas: Canvas, axes: Axes, results: Sequence[Result], along: str, field: str = DRAWN) -> None:
    for series, group in (groups := by_series(results)).items():
        values, ends = ([result[name] for result in group] for name in (field, f"{field}_ci95"))
        canvas.line(axes, series, [result[along] for result in group], values, ends, list(groups))


def _has_curves(results: Sequence[Result]) -> bool:
    return len({result["depth"] for result in results if not result.own_depth}) > 1


def _over_depth(axes: Axes, label: str) -> None:
    axes.set(xlabel="Draft depth", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def acceptance_length(
    canvas: Canvas, overlay: Overlay, length: Length = ALL_TEXT, published: bool = False, theory: bool = False
) -> Chart:
    as_curves = _has_curves(overlay.by_depth) or published or (theory and overlay.by_depth)
    shown = overlay.by_depth if as_curves else overlay.by_depth or overlay.plain or overlay.at_batch
    length = length.among(shown)
    results = length.drawn(shown)
    rows = [length_row(result.key, result.row) for result in results]
    explanation = sentences(MEANING, length.meaning, WHISKERS)
    if not as_curves:
        (axes,) = canvas.axes(height=_room_for_bars(canvas, results) / 7)
        _bars(canvas, axes, results, DRAWN, "{:.2f}", length.label)
        return canvas.chart(axes, "acceptance_length", length.label, explanation, results, rows, {})
    (axes,) = canvas.axes(height=1.15 if published else 1)
    key = canvas.key(result.series for result in results)
    credit = ""
    lines_with_whiskers(canvas, axes, [result for result in results if not result.own_depth], "depth")
    for result in (result for result in results if result.own_depth and result[DRAWN]):
        look: dict[str, Any] = {**canvas.line_style(result.series), "marker": ""}
        key.pop(result.series.name, None)
        name = f"{result.series.name}, depth not given" if result["depth"] is None else result.series.name
        key[name] = axes.axhline(result[DRAWN], **look)
    if theory and (predictions := constant_alpha(results)):
        rows += [row for prediction in predictions for row in _draw_prediction(canvas, axes, prediction)]
        key["constant alpha"] = Line2D([], [], color=canvas.ink, ls=":", lw=0.9 * canvas.unit)
        explanation += " Dotted lines are what each drafter's alpha at its shallowest depth predicts."
    if published:
        backdrop = draw_published(canvas, axes)
        rows += backdrop.rows
        key |= backdrop.key
        explanation = sentences(explanation, backdrop.caption)
        if not all(map(NEW_TEXT.is_known, results)):
            explanation += " A run that does not keep its rounds is drawn over all text, copied or not."
        credit = "Grey and stars: large models, over all text of other prompts."
    top, depths = max(axes.get_ylim()[1], 2.1), [row["depth"] for row in rows if row["depth"]]
    ideal = [min(depths) - 0.2, max(depths) + 0.2]
    (key["ideal"],) = axes.plot(ideal, [depth + 1 for depth in ideal], color=canvas.ink, lw=0.6 * canvas.unit)
    axes.set_ylim(1, max(top, min(depths) + 1.2))
    _over_depth(axes, length.label)
    explanation += " The ideal line, depth + 1, accepts every draft."
    title = f"{length.label} against depth"
    return canvas.chart(axes, "acceptance_length", title, explanation, results, rows, key, credit=credit)


def _draw_prediction(canvas: Canvas, axes: Axes, prediction: Prediction) -> list[Row]:
    first = prediction.results[0]
    depths = range(1, max(DEFAULT_DEPTH, prediction.results[-1]["depth"]) + 1)
    lengths = [expected_length(prediction.alpha, depth) for depth in depths]
    axes.plot(depths, lengths, color=canvas.line_style(first.series)["color"], ls=":", lw=0.9 * canvas.unit)
    named = {"run": "constant alpha", "drafter": first["drafter"], "alpha": prediction.alpha}
    return [named | {"depth": at, first["drawn_field"]: length} for at, length in enumerate(lengths, 1)]


def headline(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    """Acceptance length and speedup, at the lowest temperature and at the highest."""
    timed = [result for result in overlay.drafting if result["speedup"] is not None]
    temperatures = sorted({result["temperature"] for result in timed})
    temperatures = [*temperatures[:1], *temperatures[1:][-1:]]
    if not (results := [result for result in timed if result["temperature"] in temperatures]):
        return None
    length = length.among(results)
    results = length.drawn(results)
    speed, key = f"{speed_word(results).capitalize()} speedup", dict[str, Any]()
    if not _has_curves(results):
        results = _by_temperature(results, named=True)
        panels = canvas.axes(2, _room_for_bars(canvas, results) / 5, shared=False)
        _bars(canvas, panels[0], results, DRAWN, "{:.2f}", length.label)
        _bars(canvas, panels[1], results, "speedup", "{:.2f}x", speed)
    else:
        panels, results = canvas.axes(2), [result for result in results if not result.own_depth]
        is_simple = not any(result.series.look for result in results)  # dashes are then free to mean sampling
        drawn = _by_temperature(results, named=not is_simple)
        key = canvas.key(result.series for result in (results if is_simple else drawn))
        for axes, field, label in zip(panels, (DRAWN, "speedup"), (length.short_label, speed), strict=True):
            lines_with_whiskers(canvas, axes, drawn, "depth", field)
            _over_depth(axes, label)
        for at, value in enumerate(temperatures if is_simple and len(temperatures) > 1 else []):
            fill = "white" if at else canvas.ink
            key[describe_temperatures([value])] = Line2D([], [], color=canvas.ink, ls=DASHES[at], marker="o", mfc=fill)
        panels[0].set_ylim(bottom=1)
        panels[1].axhline(1, **canvas.guide())
        panels[1].yaxis.set_major_formatter("{x:.3g}x")
    rows = [
        length_row(result.key, result.row)
        | {name: result[name] for name in ("speedup", "speedup_ci95", "speedup_estimated", *REQUEST_SPEEDUP)}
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


def _by_temperature(results: Sequence[Result], named: bool) -> list[Result]:
    """Each series becomes one for each temperature, with a look of its own."""
    temperatures = sorted({result["temperature"] for result in results})

    def split(result: Result) -> Result:
        series, at = result.series, result["temperature"]
        mode = ", ".join(filter(None, [series.mode, describe_temperatures([at]) if named else ""]))
        return replace(result, series=series._replace(look=2 * series.look + temperatures.index(at), mode=mode))

    order = list(dict.fromkeys(result.series for result in results))
    return (
        list(map(split, sorted(results, key=lambda result: order.index(result.series))))
        if len(temperatures) > 1
        else list(results)
    )


def speedup(canvas: Canvas, overlay: Overlay) -> Chart | None:
    results = [result for result in overlay.by_depth if result["speedup"] is not None]
    if not (
        results := results or [result for result in overlay.plain if result["depth"] == 0 and not overlay.by_depth]
    ):
        return None
    title = f"{speed_word(results).capitalize()} speedup"
    explanation = sentences(describe_speedups(result.run for result in results), WHISKERS)
    best = [result for result, _ in fastest_by_series(results)]
    names = ("tokens_per_second", "speedup", "speedup_estimated", *REQUEST_SPEEDUP)
    rows = [{**result.key, **{name: result[name] for name in names}, "best": result in best} for result in results]
    for row, result in zip(rows, results, strict=True):
        row["ci95_low"], row["ci95_high"] = result["speedup_ci95"] or (None, None)
    if not _has_curves(results):
        (axes,) = canvas.axes(height=_room_for_bars(canvas, results) / 7)
        _bars(canvas, axes, results, "speedup", "{:.2f}x", f"{title} over plain decoding")
        return canvas.chart(axes, "speedup", title, explanation, results, rows, {}, timed=True)
    (axes,), curves = canvas.axes(), [result for result in results if not result.own_depth]
    lines_with_whiskers(canvas, axes, curves, "depth", "speedup")
    for result in (result for result in results if result.own_depth):
        axes.axhline(result["speedup"], **{**canvas.line_style(result.series), "marker": ""})
        if ends := result["speedup_ci95"]:
            axes.axhspan(*ends, color=canvas.line_style(result.series)["color"], alpha=0.08, lw=0)
    key = _speed_key(canvas, results)
    for result in (result for result in best if result in curves):
        key |= canvas.ring(axes, [(result["depth"], result["speedup"])])
        key["best depth"].set_transform(canvas.aside(axes, result.series, list(by_series(curves))))
    key["plain"] = axes.axhline(1, **canvas.guide())
    _over_depth(axes, title if len(title) < 20 else "Speedup")
    axes.margins(y=0.1)
    axes.yaxis.set_major_formatter("{x:.3g}x")
    return canvas.chart(axes, "speedup", f"{title} against depth", explanation, results, rows, key, timed=True)


def drafting_cost(canvas: Canvas, overlay: Overlay, length: Length) -> Chart | None:
    costs = {}
    length = length.among(overlay.by_depth)
    for result in length.drawn(overlay.by_depth):
        if result["speedup"] and result["draft_seconds_per_round"]:
            plain_step = result["speedup"] / result["tokens_per_second"]
            costs[result] = result["draft_seconds_per_round"] / plain_step
    if not (results := list(costs)):
        return None
    (axes,) = canvas.axes()
    for series, group in by_series(results).items():
        canvas.line(axes, series, [costs[result] for result in group], [result[DRAWN] for result in group])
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
        length_row(result.key, result.row)
        | {"drafting_cost": costs[result], "cost_estimated": result["speedup_estimated"]}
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
    return (
        f"{result.series.name}, est."
        if result["speedup_estimated"] and speed_word(results) != "estimated"
        else result.series.name
    )


def _speed_key(canvas: Canvas, results: Sequence[Result]) -> dict[str, Any]:
    return {_speed_name(result, results): Line2D([], [], **canvas.line_style(result.series)) for result in results}


def _bar_label(canvas: Canvas, name: str) -> str:
    return canvas.wrapped(one_line(name, 60), 0.3)


def _room_for_bars(canvas: Canvas, results: Sequence[Result]) -> float:
    """In bars with a label of up to two lines."""
    lines = max(len(_bar_label(canvas, result.series.name).splitlines()) for result in results)
    return len(results) * max(1, lines / 2)


def _bars(canvas: Canvas, axes: Axes, results: Sequence[Result], field: str, template: str, label: str) -> None:
    reach = 1.0
    for index, result in enumerate(results):
        value, ends = result[field] or 0, result.row.get(f"{field}_ci95")
        axes.barh(index, value, height=0.62, **canvas.bar_style(result.series))
        if ends:
            axes.plot(ends, [index] * 2, color=canvas.ink, marker="|", lw=0.8 * canvas.unit)
        tip = max(value, *(ends or [0]))
        backed = {"facecolor": axes.get_facecolor(), "edgecolor": "none", "pad": 1}
        text = template.format(value) if value else "not given" if result.run.imported else "no rounds"
        axes.annotate(text, (tip, index), (4 * canvas.unit, 0), textcoords="offset points", va="center", bbox=backed)
        reach = max(reach, tip)
    names = [_speed_name(result, results) if field == "speedup" else result.series.name for result in results]
    axes.axvline(1, **canvas.guide())
    axes.set_yticks(range(len(results)), [_bar_label(canvas, name) for name in names], parse_math=False)
    axes.set(xlim=(0, 1.22 * reach), ylim=(len(results) - 0.4, -0.6), xlabel=canvas.wrapped(label, 0.72))
    canvas.grid(axes, None)
