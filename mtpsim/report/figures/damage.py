"""Acceptance gained against damage done, with a point for each setting of a lossy rule."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from msgspec.structs import asdict

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.damage import MEANING, with_damage
from mtpsim.report.lengths import Estimate
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Result, Series
from mtpsim.report.words import one_line, sentences
from mtpsim.results.schema import Damage, known

Points = list[tuple[Result, Damage]]


class Measure(NamedTuple):
    label: str
    of: Callable[[Damage], Estimate]
    is_share: bool = True


ACCURACY = Measure("Accuracy change", lambda damage: Estimate(damage.accuracy_change, damage.accuracy_change_ci95))
MEASURES = (
    Measure("Tokens forgiven", lambda damage: Estimate(damage.forgiven_share, damage.forgiven_share_ci95)),
    Measure(
        "Log-likelihood change (nats a token)",
        lambda damage: Estimate(damage.log_likelihood_change, damage.log_likelihood_change_ci95),
        is_share=False,
    ),
    ACCURACY,
)


def gain_against_damage(canvas: Canvas, overlay: Overlay) -> Chart | None:
    points = [
        (result, damage)
        for result, damage in with_damage(overlay.focused)
        if result.row.lossy_rule and damage.acceptance_gain is not None
    ]
    if not points:
        return None
    measures = [one for one in MEASURES if any(one.of(damage).value is not None for _, damage in points)]
    curves = _curves(points)
    panels = canvas.axes(len(measures), height=1 if canvas.size.titled else 0.68 * len(measures), shared=False)
    for axes, measure in zip(panels, measures, strict=True):
        axes.axhline(0, **canvas.guide())
        axes.axvline(0, **canvas.guide())
        for series, curve in curves.items():
            _draw_curve(canvas, axes, series, curve, measure)
        caveat = ", with answers cut off" if measure is ACCURACY and _has_cut_offs(points) else ""
        axes.set_xlabel(canvas.wrapped(measure.label + caveat, 0.62 / len(measures) if canvas.size.titled else 0.9))
        axes.xaxis.set_major_locator(MaxNLocator(3 if canvas.size.titled else 5, steps=[1, 2, 5, 10]))
        if measure.is_share:
            axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%".replace("-", "\u2212"))
        axes.margins(0.08, 0.18)
        if axes is panels[0] or not canvas.size.titled:
            axes.set_ylabel("Accept. length gained")
        else:
            axes.tick_params(labelleft=False)
    # Every drafter has the same settings, so each rule's are named once, on the curve that gains most.
    highest_last = sorted(curves, key=lambda series: known(curves[series][-1][1].acceptance_gain))
    for turn, series in enumerate({series.rule: series for series in highest_last}.values()):
        _name_settings(canvas, panels[0], series, curves[series], is_above=turn % 2 == 0)
    rows = [result.key | asdict(damage) for result, damage in points]
    explanation = sentences("Each point is one setting of a lossy rule.", MEANING, "Whiskers are 95% intervals.")
    results = [result for result, _ in points]
    return canvas.chart(
        panels[0],
        "damage",
        "Acceptance gained against damage done",
        explanation,
        results,
        rows,
        canvas.key(curves),
        credit=_grading_note(points),
    )


def _grading_note(points: Points) -> str:
    """It stands in the figure at every size, since a rule that shortens answers gains accuracy from the limit alone."""
    graded = [(result, damage) for result, damage in points if damage.accuracy_change is not None]
    if not graded:
        return ""
    count = _extent(damage.graded for _, damage in graded)
    note = f"Prompts graded: {count} of {_extent(result.row.prompts for result, _ in graded)}."
    if not _has_cut_offs(graded):
        return f"{note} No graded answer was cut off."
    return (
        f"{note} Cut off: {_extent(damage.plain_cut_off for _, damage in graded)} of plain decoding's answers and "
        f"{_extent(damage.cut_off for _, damage in graded)} of a lossy setting's. These are wrong unless they had "
        "stated a result, so the accuracy change may be one of length alone."
    )


def _has_cut_offs(points: Points) -> bool:
    return any(damage.cut_off or damage.plain_cut_off for _, damage in points)


def _extent(counts: Iterable[int | None]) -> str:
    ascending = sorted(map(known, counts))
    return " to ".join(dict.fromkeys([f"{ascending[0]:,}", f"{ascending[-1]:,}"]))


def _curves(points: Points) -> dict[Series, Points]:
    """One for each drafter and rule, through its settings in the order of how much they forgive."""
    groups: dict[Series, Points] = defaultdict(list)
    for result, damage in points:
        groups[result.series._replace(rule=known(result.row.verify), look=0)].append((result, damage))
    curves: dict[Series, Points] = {}
    for series, group in groups.items():
        look = sum(other.drafter == series.drafter for other in curves)
        curves[series._replace(look=look)] = sorted(group, key=lambda point: point[1].forgiven_share)
    return curves


def _draw_curve(canvas: Canvas, axes: Axes, series: Series, curve: Points, measure: Measure) -> None:
    damages = [damage for _, damage in curve if measure.of(damage).value is not None]
    gains = [damage.acceptance_gain for damage in damages]
    faint = {"color": canvas.line_style(series)["color"], "lw": 0.6 * canvas.unit, "alpha": 0.45}
    canvas.line(axes, series, [known(measure.of(damage).value) for damage in damages], gains)
    for damage in damages:
        value, ends = measure.of(damage)
        if ends:
            axes.plot(ends, [known(damage.acceptance_gain)] * 2, **faint)
        if damage.acceptance_gain_ci95:
            axes.plot([known(value)] * 2, damage.acceptance_gain_ci95, **faint)


def _name_settings(canvas: Canvas, axes: Axes, series: Series, curve: Points, is_above: bool) -> None:
    """Each point's options, less those that all share. The curves rise, so its upper left and lower right are free."""
    options = [known(result.row.lossy_rule).removeprefix(series.rule).split() for result, _ in curve]
    shared = set.intersection(*map(set, options)) if len(curve) > 1 else set()
    left, right = axes.get_xlim()
    for own, (_, damage) in zip(options, curve, strict=True):
        across = (damage.forgiven_share - left) / (right - left)
        side = -1 if across > 0.7 or (is_above and across > 0.3) else 1
        axes.annotate(
            one_line(" ".join(option for option in own if option not in shared) or "default", 24),
            (damage.forgiven_share, known(damage.acceptance_gain)),
            (3 * side * canvas.unit, -1.5 * side * canvas.unit),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="top" if side > 0 else "bottom",
            size=0.75 * canvas.size.points,
            color=canvas.line_style(series)["color"],
            bbox={"facecolor": axes.get_facecolor(), "edgecolor": "none", "pad": 0.3, "alpha": 0.8},
            zorder=2.5,
        )
