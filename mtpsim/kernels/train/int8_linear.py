"""The products of int8_gemm.py as stages of a program, for writing a corpus."""

from typing import Any

import numpy as np
import torch
from numba import carray

from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, ROWS_IN_CACHE, TILE_ROWS, padded
from mtpsim.kernels.runtime.program import Program, Rows, address_of, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at
from mtpsim.kernels.runtime.tile import QUADS
from mtpsim.kernels.train.hadamard import quantise_along
from mtpsim.kernels.train.int8_gemm import Quantised, block_times_rows, find_starts, int8_weights
from mtpsim.kernels.train.int8_no_vnni import RUN_STEPS


@kernel(forceinline=True)
def _quantised_rows(buffer: int, steps: int, workspace: int, rows: int) -> Any:
    """The buffer holds all words, then all scales, then all sums, then the starts of all runs."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    parts = carray(floats_at(address_of(buffer, workspace, rows)), (steps + 2 + steps // RUN_STEPS, tiles * TILE_ROWS))
    words = parts[:steps].view(np.int32)
    starts = parts[steps + 2 :].view(np.int32)
    x = Quantised(words.reshape(tiles, steps, TILE_ROWS), parts[steps], parts[steps + 1])
    return x, starts.reshape(tiles, steps // RUN_STEPS, TILE_ROWS)


@task
def _round(arguments: Any, workspace: int, rows: int, tile: int) -> None:
    source, k, buffer, steps = carray(arguments, 4)
    (x, starts) = _quantised_rows(buffer, steps, workspace, rows)
    first = tile * TILE_ROWS
    tile_rows = rows_of(source, workspace, rows)[first : first + TILE_ROWS]
    at = np.int64(tile_rows.ctypes.data)
    scales = x.scales[first : first + TILE_ROWS]
    sums = x.sums[first : first + TILE_ROWS]
    quantise_along(at, tile_rows.shape[1], len(tile_rows), k, 0, x.words[tile:], scales, sums)
    find_starts(x.words[tile], starts[tile])


@task
def _multiply(arguments: Any, workspace: int, rows: int, index: int) -> None:
    buffer, steps, panels, column_scales, blocks, result = carray(arguments, 6)
    words = carray(floats_at(panels), (2 * blocks, steps, PANEL)).view(np.int32)
    scales = carray(floats_at(column_scales), blocks * BLOCK)
    top = index // blocks * (ROWS_IN_CACHE // TILE_ROWS)
    (x, starts) = _quantised_rows(buffer, steps, workspace, rows)
    w = Quantised(words, scales, scales[:0])
    block_times_rows(x, starts, w, index % blocks, top, rows_of(result, workspace, rows))


class Int8Matrix(Matrix):
    """Packed for the faster, inexact product, and for nothing else."""

    def __init__(self, *parts: torch.Tensor) -> None:
        weight = torch.cat(parts)
        rounded = int8_weights(weight.float().numpy())
        super().__init__(QUADS, rounded.words, rounded.scales, *weight.shape)

    def times_into(self, program: Program, x: Rows, y: Rows) -> None:
        steps = self.panels.shape[1]
        blocks = padded(self.n) // BLOCK
        rounded = program.rows("rounded", steps + 2 + steps // RUN_STEPS)
        program.add(_round, x, self.k, rounded, steps, for_rows=TILE_ROWS)
        arguments = rounded, steps, self.panels, self.scales, blocks, y
        program.add(_multiply, *arguments, tasks=blocks, for_rows=ROWS_IN_CACHE, weights=self.panels)
