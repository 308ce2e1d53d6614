"""The small stages between products. Each treats a row by itself."""

from typing import Any

import numpy as np
from numba import carray

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.exponential import swiglu_row
from mtpsim.kernels.runtime.program import Program, Rows, as_float, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at


@kernel(fastmath={"reassoc"})
def _mean_square(x: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total / np.float32(len(x))


@kernel()
def rms_norm(x: Any, weight: Any, eps: Any, out: Any) -> None:
    scale = np.float32(1) / np.sqrt(_mean_square(x[: len(weight)]) + eps)
    for i in range(len(weight)):
        out[i] = x[i] * scale * weight[i]


@task
def _norm(arguments: Any, workspace: int, rows: int, row: int) -> None:
    source, update, total, weight, size, eps, out, column = carray(arguments, 8)
    x = rows_of(source, workspace, rows)[row]
    if update:
        added = rows_of(update, workspace, rows)[row]
        summed = rows_of(total, workspace, rows)[row]
        for i in range(size):
            added[i] += x[i]
        for i in range(size):
            summed[i] = added[i]
        x = summed
    rms_norm(x, carray(floats_at(weight), size), as_float(eps), rows_of(out, workspace, rows)[row, column:])


def norm(program: Program, x: Rows, weight: np.ndarray, eps: float, out: Rows, column: int = 0) -> Rows:
    """Write the norm of `x` into `out`, from `column` on."""
    program.add(_norm, x, None, None, weight, len(weight), float(eps), out, column)
    return out


def add_and_norm(program: Program, x: Rows, update: Rows, weight: np.ndarray, eps: float, total: Rows) -> Rows:
    """Write x + update into `total`, which may be `x`, and return its norm. `update` is spoilt."""
    out = program.rows("normed", len(weight))
    program.add(_norm, x, update, total, weight, len(weight), float(eps), out, 0)
    return out


@task
def _swiglu(arguments: Any, workspace: int, rows: int, row: int) -> None:
    source, size, result = carray(arguments, 3)
    swiglu_row(rows_of(source, workspace, rows)[row], rows_of(result, workspace, rows)[row, :size])


def swiglu(program: Program, x: Rows, size: int) -> Rows:
    """silu(gate) * up, for rows that hold `size` gates and then `size` ups."""
    out = program.rows("gated", size)
    program.add(_swiglu, x, size, out)
    return out
