"""The product with a matrix that all sequences share, below which each has a few int8 rows of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray

from mtpsim.kernels.decode.linear import PREFETCH_BYTES, Matrix
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, TILE_ROWS, padded
from mtpsim.kernels.runtime.program import Program, Rows, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at
from mtpsim.kernels.runtime.tile import INT8, lone_weight_tile

PANELS, SCALES, COUNT = range(3)  # of a row's own matrix, as the kernel is told of it
OWN_WIDTH = 6  # in floats
ROOM = 512  # a program has room for a multiple of this many own rows


@task
def _own_block_times_rows(arguments: Any, workspace: int, rows: int, index: int) -> None:
    """Neighbouring rows with the same matrix form tiles, whose first task does the work."""
    inputs, matrices, outputs, k, first_column = carray(arguments, 5)
    block, row = divmod(index, rows)
    own = rows_of(matrices, workspace, rows).view(np.int64)
    panels = own[row, PANELS]
    if block * BLOCK >= own[row, COUNT]:
        return
    first = row
    while first > 0 and own[first - 1, PANELS] == panels:
        first -= 1
    if (row - first) % TILE_ROWS:
        return
    end = row + 1
    while end < min(rows, row + TILE_ROWS) and own[end, PANELS] == panels:
        end += 1

    x = rows_of(inputs, workspace, rows)
    y = rows_of(outputs, workspace, rows)
    column = first_column + block * BLOCK
    panel_bytes = k * PANEL
    weights = panels + 2 * block * panel_bytes
    source = x.ctypes.data + row * x.strides[0]
    result = y.ctypes.data + row * y.strides[0] + 4 * column
    ahead = min(PREFETCH_BYTES, panel_bytes)
    lone_weight_tile(
        INT8, end - row, weights, panel_bytes, source, x.strides[0], k, result, y.strides[0], ahead, 16 * PANEL
    )
    scales = floats_at(own[row, SCALES] + 4 * BLOCK * block)
    for done in range(row, end):
        sums = y[done, column:]
        for i in range(BLOCK):
            sums[i] *= scales[i]


class Extension:
    """One sequence's own rows."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        described = [[matrix.panels.ctypes.data, matrix.scales.ctypes.data, matrix.n]]
        self.as_input = np.array(described, np.int64).view(np.float32)

    def copy(self) -> "Extension":
        return Extension(self.matrix.copy())


class ExtendedMatrix:
    def __init__(self, shared: Matrix) -> None:
        self.shared = shared
        self._programs: dict[int, tuple[Program, Rows, Rows, Rows]] = {}

    def __call__(self, values: np.ndarray, extensions: Sequence[Extension]) -> np.ndarray:
        """values[m, k] @ W.T, with an extension of W for each row. A row's columns past its own W hold anything."""
        most = max(extension.matrix.n for extension in extensions)
        program, x, own, y = self._program(-(-most // ROOM) * ROOM)
        matrices = np.concatenate([extension.as_input for extension in extensions])
        return program.run({x: values, own: matrices})[y][:, : self.shared.n + most]

    def _program(self, room: int) -> tuple[Program, Rows, Rows, Rows]:
        if room not in self._programs:
            shared = self.shared
            program = Program()
            x = program.rows("x", shared.k)
            own = program.rows("own", OWN_WIDTH)
            y = program.rows("y", padded(shared.n) + room)
            shared.times_into(program, x, y)
            program.add(_own_block_times_rows, x, own, y, shared.k, shared.n, tasks=room // BLOCK)
            self._programs[room] = program, x, own, y
        return self._programs[room]
