"""How figures look: sizes, each drafter's colour and marker, and the marks that all figures are made of."""

import io
import math
import textwrap
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rcParamsDefault, style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import ScaledTranslation, Transform

from mtpsim.report.captions import describe
from mtpsim.report.series import Result, Series
from mtpsim.report.style import use_fonts_that_have_the_letters
from mtpsim.report.words import sentences
from mtpsim.results.schema import Row
from mtpsim.results.spreadsheet import as_csv
from mtpsim.settings import HYBRID, PLAIN

INK = "#222222"
FAINT = "#777777"
PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}
SIDESTEP = 1.6  # points between the marks of series that share an x
LINE = 1.3  # the height of a line of text, in ems
FREE_LEGEND = 3  # ems of a legend above the axes, which is two rows. The figure grows by any more.
FREE_FOOTER = 5  # lines, likewise
LEGEND_SCALES = (0.9, 0.75, 0.6)  # of the figure's type


class Look(NamedTuple):
    colour: str
    marker: str
    hatch: str


# Okabe and Ito's colours, which the colour-blind can tell apart. Markers and hatches do the same in grey.
LOOKS = {
    PLAIN: Look("#999999", "x", ""),
    "mtp": Look("#0072B2", "o", ""),
    "eagle": Look("#E69F00", "s", "////"),
    "draft": Look("#009E73", "^", "\\\\\\\\"),
    "draft-int8": Look("#56B4E9", "P", "----"),
    "lookup": Look("#CC79A7", "D", "...."),
    f"mtp{HYBRID}": Look("#D55E00", "v", "xxxx"),
}
SPARE_COLOURS = ("#000000", "#882255", "#999933", "#332288")
SPARE_SHAPES = (("X", "||||"), ("p", "oo"), ("<", "++++"), (">", "**"), ("h", "OO"))
# No lossless series has a star, so a lossy one is told apart where there is no line. Their number is odd, as there
# are two fills.
LOSSY_MARKERS = tuple(Path.unit_regular_star(points, innerCircle=0.35) for points in (5, 4, 6, 8, 10))
DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))


class Size(NamedTuple):
    width: float  # inches
    height: float
    points: float
    dpi: int
    titled: bool  # in a paper, the caption does that job


SIZES = {
    "column": Size(3.3, 2.6, 8, 300, False),
    "slide": Size(10, 5.625, 15, 192, True),
    "screen": Size(6.4, 4.0, 10, 160, True),
}


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    rows: list[Row]  # the data that it shows
    figure: Figure
    points: float  # the size of its type

    @property
    def ems(self) -> float:
        """Its width, so that a page can show its type as large as the page's own."""
        return 72 * self.figure.get_figwidth() / self.points

    def render(self, kind: str) -> bytes:
        """The same data gives the same bytes, so no date goes in."""
        undated: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
        self.figure.savefig(image := io.BytesIO(), format=kind, metadata=undated.get(kind))
        self.figure.set_layout_engine("none")  # the other formats keep this layout, which saves half their time
        return image.getvalue()

    def files(self, kinds: Iterable[str]) -> dict[str, bytes]:
        images = {f"{self.name}.{kind}": self.render(kind) for kind in kinds}
        return images | {f"{self.name}.csv": as_csv(self.rows), f"{self.name}.txt": f"{self.caption}\n".encode()}


def _add_legend(figure: Figure, key: dict[str, Any], labels: list[str], **options: Any) -> Legend:
    legend = figure.legend(list(key.values()), ["?"] * len(key), frameon=False, handlelength=1.8, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # matplotlib would drop a label that starts with an underscore
    use_fonts_that_have_the_letters(legend)
    return legend


def _points_of(artist: Artist) -> tuple[float, float]:
    """Its width and height."""
    box = artist.get_window_extent()
    assert artist.figure is not None
    return 72 * box.width / artist.figure.dpi, 72 * box.height / artist.figure.dpi


def _spare_looks(names: Iterable[str]) -> dict[str, Look]:
    """A name picks its own, so that it looks the same in other reports. Colours are shared only once all are taken."""
    spare = [Look(colour, *shape) for colour, shape in zip(SPARE_COLOURS * len(SPARE_SHAPES), cycle(SPARE_SHAPES))]
    looks: dict[str, Look] = {}
    for name in sorted(names):
        first = zlib.crc32(name.encode(errors="replace")) % len(spare)
        taken = list(looks.values())
        looks[name] = min(
            spare[first:] + spare[:first],
            key=lambda look: (taken.count(look), sum(other.colour == look.colour for other in taken)),
        )
    return looks


class Canvas:
    def __init__(self, size: str, drafters: Iterable[str], own_style: Mapping[str, Any] | None = None) -> None:
        """An author's `own_style` holds matplotlib's settings. Its sizes and colours replace ours."""
        usual = SIZES[size]
        self._style = dict(own_style or {})
        width, height = self._style.get("figure.figsize", usual[:2])
        self.size = usual._replace(width=width, height=height, points=self._style.get("font.size", usual.points))
        self.ink = self._style.get("text.color", INK)
        drafters = list(dict.fromkeys(drafters))
        self._looks = LOOKS | _spare_looks(set(drafters) - LOOKS.keys())
        self.unit = self.size.points / 8  # of line widths and markers
        if (own := self._style.get("axes.prop_cycle")) and own != rcParamsDefault["axes.prop_cycle"]:
            for name, colour in zip((name for name in drafters if name != PLAIN), cycle(own.by_key().get("color", []))):
                self._looks[name] = self._looks[name]._replace(colour=colour)

    @contextmanager
    def in_style(self) -> Iterator[None]:
        """Figures are made and rendered in here, where the user's own matplotlib settings do not reach."""
        points = self.size.points
        unit = self.unit
        settings = {
            "font.size": points,
            "axes.titlesize": points,
            "figure.constrained_layout.h_pad": 0.04 * unit**2,
            "figure.constrained_layout.w_pad": 0.04 * unit**2,
            "legend.labelspacing": 0.35,
            "legend.fontsize": 0.9 * points,
            "xtick.labelsize": 0.9 * points,
            "ytick.labelsize": 0.9 * points,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "axes.linewidth": 0.6 * unit,
            "grid.color": "#e5e5e5",
            "grid.linewidth": 0.5 * unit,
            "lines.linewidth": 1.1 * unit,
            "lines.markersize": 3.6 * unit,
            "hatch.linewidth": 0.5,
            "pdf.fonttype": 42,  # publishers refuse the default Type 3
            "svg.fonttype": "none",  # so that text stays text
            "svg.hashsalt": "mtpsim",
        }
        with style.context(["default", settings, self._style, PLAIN_TEXT]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            yield

    def axes(self, panels: int = 1, height: float = 1, shared: bool = True) -> list[Axes]:
        """A new figure. Its panels stand side by side, or one above the other in a column."""
        size = self.size
        stacked = panels > 1 and not self.size.titled
        shape = (size.width, size.height * max(height, 1.5 if stacked else 1))
        figure = Figure(figsize=shape, dpi=size.dpi, layout="constrained")
        FigureCanvasAgg(figure)  # which measures its text
        grid = figure.subplots(*((panels, 1) if stacked else (1, panels)), squeeze=False, sharex=shared)
        for axes in grid.flat:
            self.grid(axes, "y")
        return list(grid.flat)

    def grid(self, axes: Axes, along: Any) -> None:
        """Along "x", "y" or None, unless the style decides."""
        if "axes.grid" not in self._style:
            axes.grid(False)
            if along:
                axes.grid(axis=along)

    def width_of(self, axes: Axes) -> float:
        """In points, for axes without ticks."""
        return 72 * self.size.width * (0.7 if self.size.titled else 0.96)

    def line_style(self, series: Series) -> dict[str, Any]:
        look = self._looks[series.drafter]
        fill = "white" if series.look % 2 else look.colour
        line = {"color": look.colour, "marker": look.marker, "mfc": fill, "ls": DASHES[series.look % len(DASHES)]}
        if series.rule:
            star = LOSSY_MARKERS[series.look % len(LOSSY_MARKERS)]
            line |= {"marker": star, "ms": 6.5 * self.unit, "mew": 0.5 * self.unit}
        return line

    def bar_style(self, series: Series) -> dict[str, Any]:
        look = self._looks[series.drafter]
        fill, lines = ("white", look.colour) if series.look % 2 else (look.colour, "white")
        outline = look.colour if series.look < 2 else self.ink
        return {
            "facecolor": fill,
            "edgecolor": outline,
            "hatchcolor": lines,
            "hatch": look.hatch,
            "lw": 0.6 * self.unit,
        }

    def line(
        self,
        axes: Axes,
        series: Series,
        xs: Sequence[float],
        ys: Sequence[float | None],
        ends: Sequence[Sequence[float] | None] = (),
        among: Sequence[Series] = (),
    ) -> None:
        """With whiskers for the intervals. It steps a little aside from the series that it stands `among`."""
        look = self.line_style(series)
        aside = self.aside(axes, series, among)
        (line,) = axes.plot(xs, np.array(ys, float), **look, clip_on=False, in_layout=False, zorder=3)
        line.set_transform(aside)  # only now, so that the axes' limits have taken the data in
        if any(ends):
            low, high = np.array([pair or (None, None) for pair in ends], float).T
            axes.vlines(xs, low, high, color=look["color"], lw=0.7 * self.unit, alpha=0.6).set_transform(aside)

    def aside(self, axes: Axes, series: Series, among: Sequence[Series]) -> Transform:
        if len(among := list(dict.fromkeys(among))) < 2:
            return axes.transData
        points = (among.index(series) - (len(among) - 1) / 2) * self.unit * min(SIDESTEP, 5 / (len(among) - 1))
        return axes.transData + ScaledTranslation(points / 72, 0, axes.figure.dpi_scale_trans)

    def guide(self) -> dict[str, Any]:
        """For a line that is no data."""
        return {"color": FAINT, "lw": 0.7 * self.unit, "ls": (0, (3, 2))}

    def ring(self, axes: Axes, points: Sequence[tuple[float, float]]) -> dict[str, Any]:
        """Mark the best depths, and return the legend's entry."""
        look: dict[str, Any] = {"marker": "o", "ms": 8 * self.unit, "mfc": "none", "mew": 0.7 * self.unit, "ls": ""}
        (line,) = axes.plot([x for x, _ in points], [y for _, y in points], **look, color=self.ink, zorder=4)
        return {"best depth": line}

    def key(self, series: Iterable[Series]) -> dict[str, Any]:
        return {line.name: Line2D([], [], **self.line_style(line)) for line in dict.fromkeys(series)}

    def wrapped(self, text: str, share: float = 1, scale: float = 1) -> str:
        """To fit a share of the figure's width, at a scale of its font."""
        return textwrap.fill(text, max(8, int(share * self.size.width * 72 / (0.56 * scale * self.size.points))))

    def _legend_above(self, figure: Figure, key: dict[str, Any]) -> float:
        """In the fewest rows that fit the figure's width. Returns the points by which the figure has to grow."""
        labels = [self.wrapped(label, 0.45, 0.9) for label in key]
        tight: dict[str, Any] = {"loc": "outside upper center", "columnspacing": 0.8, "handletextpad": 0.4}
        for columns in dict.fromkeys(math.ceil(len(key) / rows) for rows in range(1, len(key) + 1)):
            legend = _add_legend(figure, key, labels, ncols=columns, **tight)
            width, height = _points_of(legend)
            if columns == 1 or width <= 72 * self.size.width:
                break
            legend.remove()
        return max(0.0, height - FREE_LEGEND * self.size.points)

    def _legend_beside(self, figure: Figure, key: dict[str, Any], room: float) -> float:
        """In the largest type that fits into so many points. Returns those that it lacks even in the smallest."""
        for scale in LEGEND_SCALES:
            labels = [self.wrapped(label, 0.26, scale) for label in key]
            smaller = {"fontsize": scale * self.size.points} if scale < LEGEND_SCALES[0] else {}
            legend = _add_legend(figure, key, labels, loc="outside right center", **smaller)
            _, height = _points_of(legend)
            if scale == LEGEND_SCALES[-1] or height <= room:
                break
            legend.remove()
        return max(0.0, height - room)

    def chart(
        self,
        axes: Axes,
        name: str,
        title: str,
        explanation: str,
        results: Sequence[Result],
        rows: list[Row],
        key: dict[str, Any] | None = None,
        timed: bool = False,
        credit: str = "",
    ) -> Chart:
        """`finish` for a figure of some results."""
        key = self.key(result.series for result in results) if key is None else key
        return self.finish(axes, name, title, explanation, describe(results, timed), rows, key, credit)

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
        """Give a figure its legend, its caption, and its title and settings where the size has those."""
        figure = axes.get_figure(root=True)
        assert figure is not None
        stated = [f"{line}." for line in settings]
        footer = self.wrapped(sentences(*(stated if self.size.titled else []), credit), 1, 0.72)
        spare = max(0, len(footer.splitlines()) - FREE_FOOTER) * LINE * 0.72 * self.size.points
        if key and self.size.titled:
            # The legend is centred on the whole figure, so it needs the footer's room both above and below.
            margin = LINE * self.size.points * max(2, 0.72 * (footer.count("\n") + 2))
            spare += self._legend_beside(figure, key, room=72 * figure.get_figheight() + spare - 2 * margin)
        elif key:
            spare += self._legend_above(figure, key)
        if self.size.titled:
            figure.suptitle(title, fontweight="bold", fontsize=1.2 * self.size.points)
        if footer:
            figure.supxlabel(footer, fontsize=0.72 * self.size.points, color=FAINT)
        for upper, lower in pairwise([] if self.size.titled else figure.axes):
            if upper.get_xlabel() == lower.get_xlabel():
                upper.set_xlabel("")
        use_fonts_that_have_the_letters(figure)
        figure.set_figheight(figure.get_figheight() + spare / 72)
        caption = sentences(f"{title}.", explanation, credit, *stated)
        return Chart(name, title, caption, rows, figure, self.size.points)
