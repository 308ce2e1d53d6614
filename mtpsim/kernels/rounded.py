"""Large products in integers, for corpus generation and training. Decoding never uses them.

PAIRS: an x86 core multiplies twice as many int16 as float32 a cycle. Each row of both operands is scaled
to a length of 32,700, so no value leaves int16 and, by Cauchy-Schwarz, no sum leaves int32. A row of
a thousand values keeps about 11 bits of each, where bf16 keeps 8.

QUADS: with VNNI it multiplies four times as many int8. A product is then off by about 1% (see hadamard.py).
AVX2 gets about half of that gain, with a little less precision (see narrow.py).
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from mtpsim.kernels.cpu import BLOCK, PANEL, ROWS_IN_CACHE, TILE_ROWS, kernel
from mtpsim.kernels.hadamard import round_to_bytes
from mtpsim.kernels.narrow import NARROW, OFFSET, narrow_tile
from mtpsim.kernels.scalars import floats_at
from mtpsim.kernels.tile import PAIR_PRODUCTS, PAIRS, QUAD_PRODUCTS, QUADS, rounded_tile

FASTEST = QUADS if QUAD_PRODUCTS or NARROW else PAIRS if PAIR_PRODUCTS else None


class Rounded(NamedTuple):
    kind: int
    words: np.ndarray  # [groups of rows, steps along k, rows in a group]
    scales: np.ndarray  # of each row
    sums: np.ndarray  # of each row's values, to take out the offset that is added to QUADS weights; else zeros


@kernel(fastmath=True)
def round_group(source: int, row_stride: int, k_stride: int, rows: int, k: int, pairs: Any, scales: Any) -> None:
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
def _round_to_pairs(source: int, row_stride: int, k_stride: int, rows: int, k: int, group: int, groups: int) -> Any:
    """x[rows, k] as int16 pairs [groups, steps, group], and the scale of each row [groups, group]."""
    pairs, scales = np.empty((groups, (k + 1) // 2, group), np.int32), np.empty((groups, group), np.float32)
    for index in prange(groups):
        first = np.int64(index) * group
        count = max(0, min(group, rows - first))
        round_group(source + 4 * first * row_stride, row_stride, k_stride, count, k, pairs[index], scales[index])
    return pairs, scales


@kernel()
def block_times_rows(x: Any, w: Any, block: int, top: int, y: Any) -> None:
    steps, first = x.words.shape[1], block * BLOCK
    panel_bytes, columns = steps * PANEL * 4, min(BLOCK, y.shape[1] - first)
    sums, column_scales, at = np.empty((TILE_ROWS, BLOCK), np.float32), w.scales[first:], w.words[2 * block].ctypes.data
    tiles = min(ROWS_IN_CACHE // TILE_ROWS, len(x.words) - top)
    for tile in range(tiles):
        # Between them the tiles fetch the next block, so that memory is read while the core computes.
        ahead, pace = 2 * panel_bytes + tile * panel_bytes // tiles, 16 * PANEL * 4 // tiles
        rows, above = x.words[top + tile].ctypes.data, (top + tile) * TILE_ROWS
        if NARROW and x.kind == QUADS:
            narrow_tile(at, panel_bytes, rows, 0, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace)
        else:
            rounded_tile(x.kind, TILE_ROWS, at, panel_bytes, rows, 0, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace)
        for row in range(min(TILE_ROWS, len(y) - above)):
            out = floats_at(y.ctypes.data + y.strides[0] * (above + row) + 4 * first)
            scale, added = x.scales[above + row], np.float32(0 if NARROW else OFFSET) * x.sums[above + row]
            for column in range(columns):
                out[column] = (sums[row, column] - added) * scale * column_scales[column]


@kernel(parallel=True)
def _multiply(x_parts: Any, w_parts: Any, y: Any) -> None:
    kind, x_words, x_scales, x_sums = x_parts
    _, w_words, w_scales, w_sums = w_parts
    for top in range(0, len(x_words), ROWS_IN_CACHE // TILE_ROWS):
        for block in prange((y.shape[1] + BLOCK - 1) // BLOCK):
            x, w = Rounded(kind, x_words, x_scales, x_sums), Rounded(kind, w_words, w_scales, w_sums)
            block_times_rows(x, w, np.int64(block), top, y)


def _rounded(kind: int, x: np.ndarray, group: int, groups: int) -> Rounded:
    """A transposed view is read in place."""
    if 4 not in x.strides:
        x = np.ascontiguousarray(x)
    layout = x.ctypes.data, x.strides[0] // 4, x.strides[1] // 4, *x.shape, group, groups
    if kind == QUADS:
        return Rounded(kind, *round_to_bytes(*layout, group == PANEL))
    words, scales = _round_to_pairs(*layout)
    return Rounded(kind, words, scales.ravel(), np.zeros(scales.size, np.float32))


def rounded_weights(kind: int, w: np.ndarray) -> Rounded:
    return _rounded(kind, w, PANEL, 2 * -(-len(w) // BLOCK))


def rounded_product(x: np.ndarray, w: Rounded, y: np.ndarray) -> None:
    """y[m, n] = x[m, k] @ w[n, k].T"""
    _multiply(tuple(_rounded(w.kind, x, TILE_ROWS, -(-len(x) // TILE_ROWS))), tuple(w), y)
