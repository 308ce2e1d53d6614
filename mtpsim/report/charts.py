"""The run folder's three charts."""

import itertools
import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mtpsim.files import replacing
from mtpsim.report.table import describe_hardware, describe_settings
from mtpsim.results.folder import Run
from mtpsim.settings import PLAIN

# Okabe and Ito's colours, which the colour-blind can tell apart.
STYLES = {
    PLAIN: ("#999999", "x"),
    "mtp": ("#0072B2", "o"),
    "eagle": ("#E69F00", "s"),
    "draft": ("#009E73", "^"),
    "lookup": ("#CC79A7", "D"),
}
SPARE_STYLES = [("#D55E00", "v"), ("#56B4E9", "P"), ("#000000", "*"), ("#F0E442", "X")]
Styles = dict[str, tuple[str, str]]


def draw_charts(run: Run) -> None:
    spare = itertools.cycle(SPARE_STYLES)
    styles = {row["drafter"]: STYLES.get(row["drafter"]) or next(spare) for row in run.results}
    settings = describe_settings(run)

    axes = _axes("Acceptance length", settings)
    _bars(axes, run.results, styles, "acceptance_length", "{:.2f}")
    axes.set_xlabel("Tokens per pass of the target")
    _save(axes, run, "acceptance_length")

    axes = _axes("Acceptance by draft position", settings)
    _positions(axes, run.results, styles)
    _save(axes, run, "position_acceptance")

    if any(row["drafter"] == PLAIN for row in run.results):
        axes = _axes("Measured speedup", settings, describe_hardware(run))
        _bars(axes, run.results, styles, "speedup", "{:.2f}x")
        axes.set_xlabel("Tokens per second, relative to plain decoding")
        _save(axes, run, "speedup")


def _literal(text: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def _axes(title: str, *notes: str) -> Axes:
    figure = Figure(figsize=(6.4, 3.6), dpi=160, layout="constrained")
    figure.suptitle(title, fontsize=13, fontweight="bold")
    axes = figure.subplots()
    axes.set_title(_literal("\n".join(textwrap.fill(note, 96) for note in notes)), fontsize=8, color="#555555")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return axes


def _bars(axes: Axes, rows: list[dict[str, Any]], styles: Styles, field: str, template: str) -> None:
    values = [row[field] or 0 for row in rows]
    bars = axes.barh(range(len(rows)), values, height=0.62, color=[styles[row["drafter"]][0] for row in rows])
    labels = [template.format(value) if value else "no rounds" for value in values]
    axes.bar_label(bars, labels, padding=4, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [_literal(textwrap.fill(row["drafter"], 18)) for row in rows])
    axes.set_xlim(0, 1.15 * max(1, *values))
    axes.invert_yaxis()


def _positions(axes: Axes, rows: list[dict[str, Any]], styles: Styles) -> None:
    drawn = [row for row in rows if row["position_acceptance"]]
    for row in drawn:
        colour, marker = styles[row["drafter"]]
        positions, label = range(1, row["depth"] + 1), _literal(row["drafter"])
        axes.plot(positions, row["position_acceptance"], color=colour, marker=marker, label=label, clip_on=False)
    if drawn:
        axes.legend(frameon=False)
        axes.set_xticks(range(1, drawn[0]["depth"] + 1))
    else:
        axes.text(0.5, 0.5, "Nothing was drafted", ha="center", transform=axes.transAxes)
    axes.set(xlabel="Draft position", ylabel="Rounds that accepted it", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e5e5e5")


def _save(axes: Axes, run: Run, name: str) -> None:
    assert isinstance(axes.figure, Figure)
    with replacing(run.folder / f"{name}.png") as partial:
        axes.figure.savefig(partial, format="png")
