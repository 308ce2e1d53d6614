"""`plot`: any figure of the report, on the caller's axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes

from mtpsim.errors import MtpsimError
from mtpsim.report.canvas import PLAIN_TEXT
from mtpsim.report.figures import FIGURES, Material, Source, draw_figure
from mtpsim.report.own_axes import OwnAxes
from mtpsim.settings import SHOWN_ROUNDS, one_of


def plot(
    runs: Source | Iterable[Source],
    name: str,
    *,
    ax: Axes | Iterable[Axes] | None = None,
    drafters: str | Sequence[str] | None = None,
    names: Mapping[str, str] | None = None,
    labels: str | Sequence[str] | None = None,
    depth: int | None = None,
    temperature: float | None = None,
    batch: int | None = None,
    length: str | None = None,
    published: bool = False,
    theory: bool = False,
    prompt: int = 1,
    rounds: int = SHOWN_ROUNDS,
    legend: bool = True,
) -> Any:
    """Draw in matplotlib's current settings, and return `ax`. Without one, it returns those of a new figure."""
    name, panels = one_of("the figure", name, list(FIGURES)), [] if ax is None else list(np.ravel([ax]))
    if not all(isinstance(panel, Axes) for panel in panels):
        raise MtpsimError(f"ax is of type {type(ax).__name__}; give matplotlib's axes")
    material = Material(
        runs,
        labels=labels,
        depth=depth,
        temperature=temperature,
        batch=batch,
        drafters=drafters,
        names=names,
        length=length,
        published=published,
        theory=theory,
        prompt=prompt,
        rounds=rounds,
    )
    canvas = OwnAxes(panels, material.drafters, legend)
    with rc_context(PLAIN_TEXT):
        draw_figure(name, canvas, material)
    return ax if ax is not None else canvas.panels[0] if len(canvas.panels) == 1 else canvas.panels
