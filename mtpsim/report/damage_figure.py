"""Acceptance gained against damage done, with a point for each setting of a lossy rule."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from msgspec.structs import asdict

from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.damage import MEANING, with_damage
from mtpsim.report.lengths import Estimate
from mtpsim.report.overlay import Overlay, Result, Series
from mtpsim.report.words import one_line, sentences
from mtpsim.results.schema import Damage, known

Points = list[tuple[Result, Damage]]


class Measure(NamedTuple):
    label: str
    of: Callable[[Damage], Estimate]
    is_share: bool = True


MEASURES = (
    Measure("Tokens forgiven", lambda damage: Estimate(damage.forgiven_share, damage.forgiven_share_ci95)),
    Measure(
        "Log-likelihood change (nats a token)",
        lambda damage: Estimate(damage.log_likelihood_change, damage.log_likelihood_change_ci95),
        is_share=False,
    ),
    Measure("Accuracy change", lambda damage: Estimate(damage.accuracy_change, damage.accuracy_change_ci95)),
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
        axes.set_xlabel(canvas.wrapped(measure.label, 0.62 / len(measures) if canvas.size.titled else 0.9))
        axes.xaxis.set_major_locator(MaxNLocator(3 if canvas.size.titled else 5))
        if measure.is_share:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        if axes is panels[0] or not canvas.size.titled:
            axes.set_ylabel("Acceptance length gained" if canvas.size.titled else "Length gained")
    _name_settings(canvas, panels[0], curves)
    rows = [result.key | asdict(damage) for result, damage in points]
    explanation = sentences("Each point is one setting of a lossy rule.", MEANING, "Whiskers are 95% intervals.")
    results = [result for result, _ in points]
    return canvas.chart(
        panels[0], "damage", "Acceptance gained against damage done", explanation, results, rows, canvas.key(curves)
    )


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


def _name_settings(canvas: Canvas, axes: Axes, curves: dict[Series, Points]) -> None:
    """Each point's options, less those that its whole curve shares. A label moves up to clear the one below."""
    labels = []
    for series, curve in curves.items():
        options = [known(result.row.lossy_rule).removeprefix(series.rule).split() for result, _ in curve]
        shared = set.intersection(*map(set, options)) if len(curve) > 1 else set()
        for own, (_, damage) in zip(options, curve, strict=True):
            if text := one_line(" ".join(option for option in own if option not in shared), 24):
                labels.append((known(damage.acceptance_gain), damage.forgiven_share, text, series))
    left, right = axes.get_xlim()
    bottom, top = axes.get_ylim()
    size = 0.75 * canvas.size.points
    line_height = (top - bottom) * size / (0.4 * 72 * canvas.size.height)  # the axes have about half of the height
    height = bottom - line_height
    for gain, share, text, series in sorted(labels):
        height = max(gain, height + line_height)
        side = 1 if share < (left + right) / 2 else -1
        axes.annotate(
            text,
            (share, height),
            (4 * side * canvas.unit, 1.5 * canvas.unit),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            annotation_clip=False,
            size=size,
            color=canvas.line_style(series)["color"],
            bbox={"facecolor": axes.get_facecolor(), "edgecolor": "none", "pad": 0.3, "alpha": 0.8},
            zorder=2.5,
        )
