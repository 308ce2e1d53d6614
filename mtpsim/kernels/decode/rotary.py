"""Rotary positions, and the stage that gives them to queries and keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray

from mtpsim.kernels.decode.rowwise import rms_norm
from mtpsim.kernels.runtime.program import Program, Rows, as_float, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at


class Rotary:
    """Cosines and sines by position, from angles rounded to float32 as transformers rounds them."""

    def __init__(self, frequencies: np.ndarray) -> None:
        self._frequencies = frequencies.astype(np.float32)
        self._table = np.empty((0, 2 * len(frequencies)), np.float32)

    def at(self, positions: Sequence[int]) -> np.ndarray:
        """For each row, its cosines and then its sines."""
        if (last := max(positions)) >= len(table := self._table):
            angles = (np.arange(2 * last + 256, dtype=np.float32)[:, None] * self._frequencies).astype(np.float64)
            self._table = table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
        return table.take(positions, axis=0)


@task
def _rotate(arguments: Any, workspace: int, rows: int, row: int) -> None:
    source, heads, size, cos_sin, bias, bias_size, norms, eps = carray(arguments, 8)
    x = rows_of(source, workspace, rows)[row]
    cos = rows_of(cos_sin, workspace, rows)[row]
    half = size // 2
    sin = cos[half:]
    for i in range(bias_size):
        x[i] += floats_at(bias)[i]
    for head in range(heads):
        low = x[head * size :]
        high = x[head * size + half :]
        if norms:
            rms_norm(low, carray(floats_at(norms), (heads, size))[head], as_float(eps), low)
        for i in range(half):
            a = low[i]
            b = high[i]
            low[i] = a * cos[i] - b * sin[i]
            high[i] = b * cos[i] + a * sin[i]


def cos_sin_in(program: Program, head_size: int) -> Rows:
    return program.rows("cos_sin", head_size)


def rotate(
    program: Program, x: Rows, heads: int, size: int, bias: np.ndarray | None, norms: np.ndarray | None, eps: float
) -> None:
    """In place: add any bias, give each of a row's first `heads` heads any norm of its own, and turn them."""
    program.add(
        _rotate, x, heads, size, cos_sin_in(program, size), bias, 0 if bias is None else len(bias), norms, float(eps)
    )
