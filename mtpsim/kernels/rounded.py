"""Large products in int8, for corpus generation and training. Decoding never uses them.

With VNNI an x86 core multiplies four times as many int8 as float32. A product is then off by about 1% (hadamard.py).
Other x86 CPUs get about half of that gain, with a little less precision (narrow.py).
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange

from mtpsim.kernels.cpu import BLOCK, PANEL, ROWS_IN_CACHE, TILE_ROWS, kernel
from mtpsim.kernels.hadamard import round_to_bytes
from mtpsim.kernels.narrow import NARROW, OFFSET, narrow_tile
from mtpsim.kernels.scalars import floats_at
from mtpsim.kernels.tile import QUAD_PRODUCTS, QUADS, rounded_tile

INT8_PAYS = bool(QUAD_PRODUCTS or NARROW)


class Rounded(NamedTuple):
    words: np.ndarray  # [groups of rows, steps along k, rows in a group]
    scales: np.ndarray  # of each row
    sums: np.ndarray  # of each row's values, to take out the offset that is added to weights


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
        if NARROW:
            narrow_tile(at, panel_bytes, rows, 0, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace)
        else:
            rounded_tile(QUADS, TILE_ROWS, at, panel_bytes, rows, 0, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace)
        for row in range(min(TILE_ROWS, len(y) - above)):
            out = floats_at(y.ctypes.data + y.strides[0] * (above + row) + 4 * first)
            scale, added = x.scales[above + row], np.float32(0 if NARROW else OFFSET) * x.sums[above + row]
            for column in range(columns):
                out[column] = (sums[row, column] - added) * scale * column_scales[column]


@kernel(parallel=True)
def _multiply(x_parts: Any, w_parts: Any, y: Any) -> None:
    (x_words, x_scales, x_sums), (w_words, w_scales, w_sums) = x_parts, w_parts
    for top in range(0, len(x_words), ROWS_IN_CACHE // TILE_ROWS):
        for block in prange((y.shape[1] + BLOCK - 1) // BLOCK):
            x, w = Rounded(x_words, x_scales, x_sums), Rounded(w_words, w_scales, w_sums)
            block_times_rows(x, w, np.int64(block), top, y)


def _rounded(x: np.ndarray, group: int, groups: int) -> Rounded:
    """A transposed view is read in place."""
    if 4 not in x.strides:
        x = np.ascontiguousarray(x)
    layout = x.ctypes.data, x.strides[0] // 4, x.strides[1] // 4, *x.shape, group, groups
    return Rounded(*round_to_bytes(*layout, group == PANEL))


def rounded_weights(w: np.ndarray) -> Rounded:
    return _rounded(w, PANEL, 2 * -(-len(w) // BLOCK))


def rounded_product(x: np.ndarray, w: Rounded, y: np.ndarray) -> None:
    """y[m, n] = x[m, k] @ w[n, k].T"""
    _multiply(tuple(_rounded(x, TILE_ROWS, -(-len(x) // TILE_ROWS))), tuple(w), y)
