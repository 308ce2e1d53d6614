"""Large products in int16, for corpus generation and training. Decoding never uses them.

An x86 core multiplies twice as many int16 as float32 a cycle. Each row of both operands is scaled
to a length of 32,700, so no value leaves int16 and, by Cauchy-Schwarz, no sum leaves int32. A row of
a thousand values keeps about 11 bits of each, where bf16 keeps 8.
"""

from typing import Any

import numpy as np
from numba import prange

from mtpsim.kernels.cpu import BLOCK, PANEL, TILE_ROWS, kernel
from mtpsim.kernels.scalars import floats_at
from mtpsim.kernels.tile import INT16, rounded_tile

ROWS_IN_CACHE = 16 * TILE_ROWS


@kernel(fastmath=True)
def _round_group(source: int, row_stride: int, k_stride: int, rows: int, k: int, pairs: Any, scales: Any) -> None:
    """Round `rows` rows into pairs[step, row]. Strides count floats, and one of them is 1."""
    x, steps = floats_at(source), len(pairs)
    squares, factors = np.zeros(rows, np.float32), np.empty(rows, np.float32)
    if k_stride == 1:
        for row in range(rows):
            total = np.float32(0)
            for i in range(k):
                total += x[row * row_stride + i] * x[row * row_stride + i]
            squares[row] = total
    else:
        for i in range(k):
            for row in range(rows):
                squares[row] += x[i * k_stride + row] * x[i * k_stride + row]
    for row in range(rows):
        scales[row] = max(np.sqrt(squares[row]), np.float32(1e-18)) / np.float32(32700)
        factors[row] = np.float32(1) / scales[row]
    if rows < pairs.shape[1] or k % 2:
        pairs[:] = 0
    scales[rows:] = 0
    if k_stride == 1:
        line = np.zeros(2 * steps, np.int16)
        words = line.view(np.int32)
        for row in range(rows):
            factor = factors[row]
            for i in range(k):
                line[i] = np.int32(np.rint(x[row * row_stride + i] * factor))
            for step in range(steps):
                pairs[step, row] = words[step]
    else:
        for step in range(steps):
            first, second = 2 * step * k_stride, min(2 * step + 1, k - 1) * k_stride
            keep = np.int32(2 * step + 1 < k)
            for row in range(rows):
                low = np.int32(np.rint(x[first + row] * factors[row]))
                high = np.int32(np.rint(x[second + row] * factors[row]))
                pairs[step, row] = (low & 0xFFFF) | ((high * keep) << 16)


@kernel(parallel=True)
def round_rows(source: int, row_stride: int, k_stride: int, rows: int, k: int, group: int, groups: int) -> Any:
    """x[rows, k] as int16 pairs [groups, steps, group], and the scale of each row [groups, group]."""
    pairs, scales = np.empty((groups, (k + 1) // 2, group), np.int32), np.empty((groups, group), np.float32)
    for index in prange(groups):
        first = np.int64(index) * group
        count = max(0, min(group, rows - first))
        _round_group(source + 4 * first * row_stride, row_stride, k_stride, count, k, pairs[index], scales[index])
    return pairs, scales


@kernel()
def _block_times_rows(w: int, w_scales: int, block: int, top: int, pairs: Any, scales: Any, y: Any) -> None:
    steps, first = pairs.shape[1], block * BLOCK
    panel_bytes, columns = steps * PANEL * 4, min(BLOCK, y.shape[1] - first)
    sums, column_scales = np.empty((TILE_ROWS, BLOCK), np.float32), floats_at(w_scales + 4 * first)
    tiles = min(ROWS_IN_CACHE // TILE_ROWS, len(pairs) - top)
    for tile in range(tiles):
        # Between them the tiles fetch the next block, so that memory is read while the core computes.
        ahead, pace = 2 * panel_bytes + tile * panel_bytes // tiles, 16 * PANEL * 4 // tiles
        x, at = pairs[top + tile].ctypes.data, w + 2 * block * panel_bytes
        rounded_tile(INT16, TILE_ROWS, at, panel_bytes, x, 0, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace)
        for row in range(min(TILE_ROWS, len(y) - (top + tile) * TILE_ROWS)):
            out = floats_at(y.ctypes.data + y.strides[0] * ((top + tile) * TILE_ROWS + row) + 4 * first)
            scale = scales[top + tile, row]
            for column in range(columns):
                out[column] = sums[row, column] * scale * column_scales[column]


@kernel(parallel=True)
def multiply_rounded(w: int, w_scales: int, pairs: Any, scales: Any, y: Any) -> None:
    """y = x @ w.T, from x in groups of TILE_ROWS and w in groups of PANEL."""
    for top in range(0, len(pairs), ROWS_IN_CACHE // TILE_ROWS):
        for block in prange((y.shape[1] + BLOCK - 1) // BLOCK):
            _block_times_rows(w, w_scales, np.int64(block), top, pairs, scales, y)


def rounded(x: np.ndarray, group: int, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """`round_rows` for any float32 matrix; a transposed view is read in place."""
    if 4 not in x.strides:
        x = np.ascontiguousarray(x)
    pairs, scales = round_rows(x.ctypes.data, x.strides[0] // 4, x.strides[1] // 4, *x.shape, group, groups)
    return pairs, scales


def rounded_product(x: np.ndarray, w: np.ndarray, y: np.ndarray) -> None:
    """y[m, n] = x[m, k] @ w[n, k].T"""
    w_pairs, w_scales = rounded(w, PANEL, 2 * -(-len(w) // BLOCK))
    multiply_rounded(w_pairs.ctypes.data, w_scales.ctypes.data, *rounded(x, TILE_ROWS, -(-len(x) // TILE_ROWS)), y)
