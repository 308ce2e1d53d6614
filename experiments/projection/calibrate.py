"""Fit the cost model's constants to published throughput, and measure its error on runs left out of the fit.

    python -m experiments.projection.calibrate            # prints the errors
    python -m experiments.projection.calibrate --write    # also replaces the shipped constants, results and chart

published_throughput.csv restates figures from the sources in SETUPS. Three of them state neither context nor
precision, so context 2,048 is assumed, with fp8 for GLM and bf16 for the others.

The errors are optimistic: the first guesses and three terms (each row's own gather, sampling by the logit, and counting
kernels) were chosen with these points in view. Most of the worst points are on GSM8K, where Llama-3.3-70B's published
plain throughput is 20% below that of its other tasks. A model of decoding alone cannot explain that.
"""

import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator
from scipy.optimize import least_squares

from mtpsim.files import write_bytes, write_json
from mtpsim.projection.configs import load_architecture
from mtpsim.projection.hardware import GPUS
from mtpsim.projection.passes import CONSTANTS, Constants, Placed
from mtpsim.projection.server import Server
from mtpsim.report.canvas import Canvas
from mtpsim.results.spreadsheet import as_csv

HERE = Path(__file__).parent
CONTEXT = 2048  # DeepSeek-R1's mean. The other sources give none.
# A first guess for each constant. It pulls weakly, and decides only what the data cannot.
PRIOR = Constants(0.8, 50e-6, 3e-6, 0.15e-9, 300e-6, 0.3)
PULL = 0.05
COLOURS = "#E69F00", "#0072B2", "#009E73", "#56B4E9", "#CC79A7", "#D55E00"
UPPER = Constants(1, 1, 1, 1, 1, 1)


class Setup(NamedTuple):
    gpu: str
    gpus: int
    weights: str
    tree: int | None
    source: str


SPECFORGE = "github.com/sgl-project/SpecForge, docs/spec_bundle"
SETUPS = {
    "deepseek-r1": Setup("b200", 8, "fp4", None, "github.com/NVIDIA/TensorRT-LLM, tech blog 1"),
    "glm-5.2": Setup("gb300", 4, "fp8", None, "huggingface.co/incoai/GLM-5.3-DFlash2, for GLM-5.3"),
    "llama-3.1-8b": Setup("b200", 1, "bf16", 10, "arxiv.org/abs/2602.06036, table 4"),
    "llama-3.1-8b on h200": Setup("h200", 1, "bf16", None, SPECFORGE),
    "llama-3.3-70b": Setup("h200", 4, "bf16", None, SPECFORGE),
    "qwen3-235b": Setup("h200", 8, "bf16", None, SPECFORGE),
}
MODELS = {name: load_architecture(name.split()[0]) for name in SETUPS}


class Point(NamedTuple):
    model: str
    task: str
    batch: int
    depth: int
    length: float
    plain: float
    speedup: float


def read_points() -> list[Point]:
    _, *rows = csv.reader((HERE / "published_throughput.csv").read_text().splitlines())
    return [
        Point(row[0], row[1], int(row[2]), int(row[3]), float(row[4]), float(row[5]), float(row[6])) for row in rows
    ]


def predict(point: Point, constants: Constants) -> tuple[float, float]:
    """Plain tokens a second, and speedup."""
    setup = SETUPS[point.model]
    model = MODELS[point.model]
    server = Server(Placed(model, GPUS[setup.gpu], setup.gpus, setup.weights, "bf16", constants), model.own_drafter)
    plain = server.tokens_per_second(point.batch, CONTEXT, 0, 1)
    return plain, server.tokens_per_second(point.batch, CONTEXT, point.depth, point.length, setup.tree) / plain


def fit(points: Sequence[Point]) -> Constants:
    """Least squares on the logarithms of plain throughput and of speedup."""
    prior = np.log(astuple(PRIOR))
    published = np.log([(point.plain, point.speedup) for point in points])

    def residuals(logs: np.ndarray) -> np.ndarray:
        predicted = np.log([predict(point, Constants(*np.exp(logs))) for point in points])
        return np.concatenate([(predicted - published).ravel(), PULL * (logs - prior)])

    best = least_squares(residuals, prior, bounds=(-np.inf, np.log(astuple(UPPER)))).x
    return Constants(*(float(f"{value:.3g}") for value in np.exp(best)))


def left_out(points: Sequence[Point], group: Callable[[Point], object]) -> list[tuple[float, float]]:
    """Each point, predicted from a fit without any point of its group."""
    fits = {key: fit([point for point in points if group(point) != key]) for key in {*map(group, points)}}
    return [predict(point, fits[group(point)]) for point in points]


def task_or_depth(point: Point) -> object:
    """DeepSeek-R1 has one task at five depths. The others have several tasks."""
    return point.depth if point.model == "deepseek-r1" else point.task


def errors(points: Sequence[Point], predicted: Sequence[tuple[float, float]]) -> dict[str, float]:
    plain, speedup = np.abs(np.array(predicted) / [(point.plain, point.speedup) for point in points] - 1).T
    figures = {"speedup_median": np.median(speedup), "speedup_worst": speedup.max()}
    figures |= {"plain_median": np.median(plain), "plain_worst": plain.max()}
    return {name: round(float(value), 3) for name, value in figures.items()}


def chart(points: Sequence[Point], predicted: Sequence[tuple[float, float]]) -> bytes:
    canvas = Canvas("screen", [])
    key = dict[str, Any]()
    with canvas.in_style():
        panels = canvas.axes(2, shared=False)
        for column, (axes, title) in enumerate(zip(panels, ("Plain tokens per second", "Speedup"), strict=True)):
            pairs = np.array(
                [
                    ((point.plain, point.speedup)[column], prediction[column])
                    for point, prediction in zip(points, predicted, strict=True)
                ]
            )
            for name, colour, marker in zip(SETUPS, COLOURS, "so^vDP", strict=True):
                look: dict[str, Any] = {"color": colour, "marker": marker, "ls": "", "mfc": "none"}
                axes.plot(*pairs[[point.model == name for point in points]].T, **look)
                key[name.replace("5.2", "5.3")] = Line2D([], [], **look)
            ends = np.array([0.85 * pairs.min(), 1.15 * pairs.max()])
            (key["exact"],) = axes.plot(ends, ends, **canvas.guide())
            key["within 20%"] = axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="#eeeeee", lw=0, zorder=0)
            axes.set(title=title, xlabel="Published", ylabel="Predicted", xlim=ends, ylim=ends)
            if not column:
                axes.set(xscale="log", yscale="log")
                for axis in (axes.xaxis, axes.yaxis):
                    axis.set_ticks(ticks := [100, 300, 1000, 3000], map(str, ticks))
                    axis.set_minor_locator(NullLocator())
            axes.grid(False)
        settings = ["Each point is predicted from a fit that leaves out its task, or for DeepSeek-R1 its depth"]
        return canvas.finish(panels[0], "calibration", "Predicted against published", "", settings, [], key).render(
            "png"
        )


def main(write: bool = False) -> None:
    points = read_points()
    constants = fit(points)
    unseen = left_out(points, task_or_depth)
    ways = {
        "all_in_the_fit": [predict(point, constants) for point in points],
        "task_or_depth_left_out": unseen,
        "model_left_out": left_out(points, lambda point: MODELS[point.model].name),
    }
    results = {
        "format": 1,
        "constants": asdict(constants),
        "errors": {way: errors(points, prediction) for way, prediction in ways.items()},
    }
    print(json.dumps(results, indent=2))
    if write:
        rows = [
            {**point._asdict(), "predicted_plain": round(plain), "predicted_speedup": round(speedup, 2)}
            for point, (plain, speedup) in zip(points, unseen, strict=True)
        ]
        ratios = [(point.plain, point.speedup) for point in points] / np.array(ways["model_left_out"])
        ends = dict(zip(("plain", "speedup"), np.quantile(ratios, [0.05, 0.95], 0).round(2).T.tolist(), strict=True))
        write_json(CONSTANTS, {"format": 1, "constants": asdict(constants), "published_over_predicted": ends})
        write_json(HERE / "results/calibration.json", results)
        write_bytes(HERE / "results/calibration.csv", as_csv(rows))
        write_bytes(HERE / "results/calibration.png", chart(points, unseen))


if __name__ == "__main__":
    typer.run(main)
