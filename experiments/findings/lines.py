"""Acceptance length against a quantity that doubles, as the findings' figures draw it."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from mtpsim.results.schema import Row


def line_with_intervals(axes: Axes, xs: Sequence[float], rows: Sequence[Row], colour: str, marker: str) -> Any:
    """Each row has an `acceptance_length`, and its interval in `low` and `high`."""
    axes.vlines(xs, [row["low"] for row in rows], [row["high"] for row in rows], color=colour)
    return axes.plot(xs, [row["acceptance_length"] for row in rows], color=colour, marker=marker)[0]


def doubling_axis(axes: Axes, ticks: Sequence[int], label: str, unit: float = 1) -> None:
    axes.set(xscale="log", xlabel=label, ylabel="Acceptance length")
    axes.set_xticks(ticks, [f"{round(tick / unit, 1):,.10g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
