"""Large models' published acceptance, as a backdrop to the depth chart."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mtpsim.published import PublishedLength, published
from mtpsim.report.canvas import FAINT, Canvas
from mtpsim.report.words import listed
from mtpsim.results.schema import Row

LABEL_GAP = 0.34  # in acceptance length


class Backdrop(NamedTuple):
    rows: list[Row]
    caption: str
    key: dict[str, Line2D]


def draw_published(canvas: Canvas, axes: Axes) -> Backdrop:
    figures = published()
    claim = figures.claim
    rows = _draw_curves(canvas, axes, figures.curves_by_depth, figures.source)
    rows += [_row(length, length.source) for length in figures.reported]
    rows.append(_row(claim, "claimed"))
    key = {
        "GLM's reports": _draw_stars(canvas, axes, figures.reported, canvas.ink),
        "unsourced claim": _draw_stars(canvas, axes, [claim], "none"),
    }
    reported = listed(
        f"{length.acceptance_length:g} for {length.model}, on {length.prompts} ({length.source})"
        for length in figures.reported
    )
    caption = (
        f"The grey curves are {listed(figures.curves_by_depth)}, from {figures.source}. "
        f"The filled stars are what GLM's makers report: {reported}. "
        f"The hollow star is the {claim.acceptance_length:g} that is claimed for {claim.model}, "
        "for which no primary source was found. The published lengths do not say how much of their text is copied."
    )
    return Backdrop(rows, caption, key)


def _draw_curves(canvas: Canvas, axes: Axes, curves: dict[str, list[float]], source: str) -> list[Row]:
    """They are pale and solid, as no drafter, prediction or guide is, and each is named at its end."""
    rows: list[Row] = []
    height = 0.0
    for name, lengths in sorted(curves.items(), key=lambda curve: curve[1][-1]):
        depths = range(1, len(lengths) + 1)
        axes.plot(depths, lengths, color=FAINT, alpha=0.4, lw=1.5 * canvas.unit, ls="-", zorder=1.5)
        height = max(lengths[-1], height + LABEL_GAP)
        label = name.partition(" (")[0]
        axes.text(depths[-1] + 0.4, height, label, color=FAINT, fontsize=0.8 * canvas.size.points, va="center")
        named = {"run": source, "drafter": name}
        rows += [named | {"depth": at, "acceptance_length": length} for at, length in enumerate(lengths, start=1)]
    return rows


def _draw_stars(canvas: Canvas, axes: Axes, lengths: list[PublishedLength], fill: str) -> Line2D:
    depths = [length.depth for length in lengths]
    values = [length.acceptance_length for length in lengths]
    size = 7 * canvas.unit
    (stars,) = axes.plot(depths, values, "*", color=canvas.ink, mfc=fill, mew=size / 12, ms=size, zorder=4)
    return stars


def _row(length: PublishedLength, run: str) -> Row:
    return {"run": run, "drafter": length.model, "depth": length.depth, "acceptance_length": length.acceptance_length}
