"""Fitting an engine's overheads to a run that `measure` made of it."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtpsim.errors import MtpsimError
from mtpsim.projection.answer import CalibrationPoint
from mtpsim.projection.passes import Constants
from mtpsim.projection.server import Server
from mtpsim.results.run import Run

OVERHEADS = ("layer_seconds", "logit_seconds", "draft_step_seconds")
PULL = 0.03  # toward the published fit, which decides only what the run cannot
STEPS = 60
# With the right set-up, no published point is off by more than 27%, even with its model left out of the fit.
WORST_FIT = 1.5
MOST_OVERHEAD = 100  # times the published fit's. Beyond that, an overhead stands in for another model or GPU.
SET_UP = "give the measured server's --model, --gpu, --gpus, --weights and --context"


class Point(NamedTuple):
    batch: int
    depth: int  # 0 without drafting
    acceptance_length: float
    measured: float  # a request's tokens a second, from its first token on


def points_of(run: Run) -> list[Point]:
    if not run.served:
        raise MtpsimError(f"{run.folder} is no run of a server; give --calibrate a folder that `mtpsim measure` wrote")
    depth = run.rows[0].depth
    if depth is None or run.rows[0].tree:
        raise MtpsimError(f"{run.folder} is not of chains of a known depth; measure such a server, with --depth")
    points = []
    for row in run.load:
        if row.request_tokens_per_second and row.acceptance_length:
            batch = row.concurrency_reached or row.concurrency  # a server may run fewer than it is sent
            points.append(Point(batch, depth, row.acceptance_length, row.request_tokens_per_second))
        if row.baseline_request_tokens_per_second:
            batch = row.baseline_concurrency_reached or row.concurrency
            points.append(Point(batch, 0, 1.0, row.baseline_request_tokens_per_second))
    if not points:
        raise MtpsimError(f"{run.folder} has no speeds of single requests; measure a server that streams its answers")
    return points


def with_constants(server: Server, constants: Constants) -> Server:
    return replace(server, target=replace(server.target, constants=constants))


def calibrated(server: Server, points: list[Point], context: int) -> tuple[Constants, list[CalibrationPoint]]:
    """The constants, and each point with its prediction before and after. Gauss-Newton, on logarithms."""
    usual = server.target.constants
    prior = np.log([getattr(usual, name) for name in OVERHEADS])

    def constants(logs: np.ndarray) -> Constants:
        return replace(usual, **dict(zip(OVERHEADS, np.exp(logs).tolist(), strict=True)))

    def predicted(logs: np.ndarray) -> list[float]:
        fitted = with_constants(server, constants(logs))
        return [fitted.tokens_per_second(batch, context, depth, length) / batch for batch, depth, length, _ in points]

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.append(np.log(predicted(logs)) - np.log([point.measured for point in points]), PULL * (logs - prior))

    logs = prior
    for _ in range(STEPS):
        slopes = np.stack([residuals(logs + 1e-5 * axis) - residuals(logs) for axis in np.eye(len(logs))], 1) / 1e-5
        logs = logs - 0.5 * np.clip(np.linalg.lstsq(slopes, residuals(logs))[0], -1, 1)
    _require_fit(points, predicted(logs), float(np.exp(logs - prior).max()))
    both = zip(points, predicted(prior), predicted(logs), strict=True)
    return constants(logs), [CalibrationPoint(*point, before, after) for point, before, after in both]


def _require_fit(points: list[Point], predicted: list[float], overhead: float) -> None:
    errors = np.abs(np.log(predicted) - np.log([point.measured for point in points]))
    worst = int(errors.argmax())
    if not errors[worst] <= np.log(WORST_FIT):
        raise MtpsimError(
            f"--calibrate finds no fit: at concurrency {points[worst].batch} a request had "
            f"{points[worst].measured:,.1f} tokens a second, and the best fit gives {predicted[worst]:,.1f}; {SET_UP}"
        )
    if overhead > MOST_OVERHEAD:
        raise MtpsimError(f"--calibrate fits only with an overhead {overhead:,.0f} times the usual one; {SET_UP}")


def require_served(run: Run, preset: str) -> None:
    """For a model that nobody named. Overheads can make up for a wrong one, so a good fit would prove nothing."""
    served = run.setup.request.model.name
    if served and not re.search(rf"{re.escape(preset)}(?!\.?\d)", served, re.IGNORECASE):
        raise MtpsimError(f"{run.folder} measured {served}, and the default model is {preset}; {SET_UP}")
