"""The charts of `mtpsim theory`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from mtpsim.report.canvas import INK, Canvas, Chart
from mtpsim.report.destination import write_files
from mtpsim.results.alpha import expected_length, expected_speedup
from mtpsim.settings import FIGURE_FORMATS

OTHER_ALPHAS = (0.5, 0.6, 0.7, 0.8, 0.9)
MODEL = "Each tested draft is accepted with the same probability, alpha (Leviathan et al., 2023)."


def write_theory(answer: dict[str, Any], folder: Path, size: str) -> None:
    canvas = Canvas(size, [])
    files = {"theory.json": (json.dumps(answer, indent=2) + "\n").encode()}
    speedup = partial(expected_speedup, draft_cost=answer["draft_cost"], verify_cost=answer["verify_cost"])
    with canvas.in_style():
        for chart in (
            _over_depth(canvas, answer, "acceptance_length", expected_length),
            _over_depth(canvas, answer, "speedup", speedup),
            _over_alpha(canvas, answer, speedup),
        ):
            files |= chart.files(FIGURE_FORMATS)
    write_files(folder, files)


def _costs(answer: dict[str, Any]) -> list[str]:
    return [f"A draft costs {answer['draft_cost']:g} of a pass to make and {answer['verify_cost']:g} to verify"]


def _over_depth(canvas: Canvas, answer: dict[str, Any], name: str, expected: Callable[[float, int], float]) -> Chart:
    (axes,) = canvas.axes()
    key = dict[str, Any]()
    own = answer["alpha"]
    depths = [row["depth"] for row in answer["results"]]
    alphas = sorted({own, *(alpha for alpha in OTHER_ALPHAS if abs(alpha - own) > 0.02)}, reverse=True)
    for at, alpha in enumerate(alphas):
        look: dict[str, Any] = (
            {"color": INK, "marker": "o"} if alpha == own else {"color": colormaps["viridis"](0.2 + at / 7)}
        )
        (key[f"alpha {alpha:.3g}"],) = axes.plot(depths, [expected(alpha, depth) for depth in depths], **look)
    if name == "speedup":
        best = {alpha: max(depths, key=partial(expected, alpha)) for alpha in alphas}
        key |= canvas.ring(axes, [(depth, expected(alpha, depth)) for alpha, depth in best.items()])
        axes.axhline(1, **canvas.guide())
        axes.yaxis.set_major_formatter("{x:.3g}x")
    label = f"Expected {name.replace('_', ' ')}"
    axes.set(xlabel="Draft depth", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    rows = [{"alpha": alpha, "depth": depth, name: expected(alpha, depth)} for alpha in alphas for depth in depths]
    settings = _costs(answer) if name == "speedup" else []
    return canvas.finish(axes, f"theory_{name}", f"{label} against depth", MODEL, settings, rows, key)


def _over_alpha(canvas: Canvas, answer: dict[str, Any], speedup: Callable[[float, int], float]) -> Chart:
    depths = [row["depth"] for row in answer["results"]]
    alphas = [at / 200 for at in range(201)]
    best = [max(depths, key=partial(speedup, alpha)) for alpha in alphas]
    speedups = list(map(speedup, alphas, best))
    (fastest, deepest) = canvas.axes(2)
    fastest.plot(alphas, speedups, color=INK)
    deepest.step(alphas, best, color=INK, where="mid")
    fastest.yaxis.set_major_formatter("{x:.3g}x")
    deepest.yaxis.set_major_locator(MaxNLocator(integer=True))
    for axes, label in ((fastest, "Speedup at the best depth"), (deepest, "Best depth")):
        key = {f"alpha {answer['alpha']:.3g}": axes.axvline(answer["alpha"], **canvas.guide())}
        axes.set(xlabel="Alpha", ylabel=label, xlim=(0, 1))
    rows = [
        dict(zip(("alpha", "best_depth", "speedup"), row, strict=True))
        for row in zip(alphas, best, speedups, strict=True)
    ]
    return canvas.finish(fastest, "theory_alpha", "The best depth against alpha", MODEL, _costs(answer), rows, key)
