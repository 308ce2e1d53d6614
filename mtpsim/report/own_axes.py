"""A canvas that draws on an author's axes, in the author's matplotlib settings."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mtpsim.errors import MtpsimError
from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.style import require_drawable, use_fonts_that_have_the_letters
from mtpsim.results.schema import Row


class OwnAxes(Canvas):
    def __init__(self, panels: list[Axes], drafters: Iterable[str], legend: bool) -> None:
        """With no `panels`, it makes a figure through pyplot."""
        taken = ("font.size", "figure.figsize", "text.color", "axes.prop_cycle", "axes.grid")
        settings: dict[str, Any] = {name: value for name, value in rcParams.items() if name in taken}
        require_drawable({"font.size": settings["font.size"]}, "matplotlib.rcParams")
        if panels:
            settings["figure.figsize"] = [dots / panels[0].figure.dpi for dots in panels[0].bbox.size]
        super().__init__("column", drafters, settings)
        self.panels = panels
        self._legend = legend

    def axes(self, panels: int = 1, height: float = 1, shared: bool = True) -> list[Axes]:
        if not self.panels:
            from matplotlib import pyplot

            self.panels = list(pyplot.subplots(1, panels, squeeze=False, layout="constrained")[1].flat)
        elif len(self.panels) == 1 < panels and (cell := self.panels[0].get_subplotspec()):
            parts = cell.subgridspec(1, panels)
            self.panels[0].set_subplotspec(parts[0])
            self.panels += [self.panels[0].figure.add_subplot(parts[at]) for at in range(1, panels)]
        if len(self.panels) != panels:
            raise MtpsimError(f"this figure has {panels} panel{'s' * (panels > 1)}; give as many axes as ax")
        return self.panels

    def width_of(self, axes: Axes) -> float:
        return float(72 * axes.bbox.width / axes.figure.dpi)

    def finish(
        self,
        axes: Axes,
        name: str,
        title: str,
        explanation: str,
        settings: Sequence[str],
        rows: list[Row],
        key: dict[str, Any],
        credit: str = "",
    ) -> Chart:
        """Lines get their labels, so that the author can make a legend elsewhere."""
        for label, handle in key.items():
            if handle.axes is None and isinstance(handle, Line2D):
                axes.add_line(handle)
            handle.set_label(label)
        if key and self._legend:
            below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 2, "frameon": False}
            legend = axes.legend(list(key.values()), ["?"] * len(key), **({} if axes.axison else below))
            for text, label in zip(legend.get_texts(), key, strict=True):
                text.set_text(label)
        for panel in self.panels:
            use_fonts_that_have_the_letters(panel)
        figure = axes.get_figure(root=True)
        assert figure is not None
        return Chart(name, title, explanation, rows, figure, self.size.points)
