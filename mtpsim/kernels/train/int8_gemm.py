"""Large products in int8, for corpus generation and training. Decoding never uses them.

With VNNI an x86 core multiplies four times as many int8 as float32. A product is then off by about 1% (hadamard.py).
Other x86 CPUs get about half of that gain, with a little less precision (int8_no_vnni.py).
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange, types
from numba.extending import intrinsic

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import BLOCK, LANES, PANEL, ROWS_IN_CACHE, TILE_ROWS
from mtpsim.kernels.runtime.scalars import floats_at
from mtpsim.kernels.runtime.tile import (
    FLOATS,
    I64,
    QUAD_PRODUCTS,
    QUADS,
    broadcast,
    fetch,
    int8_tile,
    load_at,
    pointer_to,
)
from mtpsim.kernels.train.hadamard import quantise_rows
from mtpsim.kernels.train.int8_no_vnni import NO_VNNI, OFFSET, RUN_STEPS, no_vnni_tile, store_starts

INT8_PAYS = bool(QUAD_PRODUCTS or NO_VNNI)


class Quantised(NamedTuple):
    words: np.ndarray  # [groups of rows, steps along k, rows in a group]
    scales: np.ndarray  # of each row
    sums: np.ndarray  # of each row's values, to take out the offset that is added to weights


@intrinsic
def _scale_block(_typing, sums, added, scale, column_scales, out):  # type: ignore[no-untyped-def]
    """out = (sums - added) * scale * column_scales, for BLOCK floats at each address."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        added = broadcast(b, args[1])
        scale = broadcast(b, args[2])
        for at in map(I64, range(0, 4 * BLOCK, 4 * LANES)):
            scaled = b.fmul(b.fsub(load_at(b, FLOATS, args[0], at), added), scale)
            b.store(b.fmul(scaled, load_at(b, FLOATS, args[3], at)), pointer_to(b, FLOATS, args[4], at), align=1)

    return types.void(types.int64, types.float32, types.float32, types.int64, types.int64), emit


@kernel()
def find_starts(words: Any, starts: Any) -> None:
    """Of one tile: for each run, what int8_no_vnni.py starts its sums from."""
    for run in range(len(starts) * NO_VNNI):
        store_starts(words[run * RUN_STEPS].ctypes.data, starts[run].ctypes.data)


@kernel()
def block_times_rows(x: Any, starts: Any, w: Any, block: int, top: int, y: Any) -> None:
    steps = x.words.shape[1]
    first = block * BLOCK
    panel_bytes = steps * PANEL * 4
    columns = min(BLOCK, y.shape[1] - first)
    sums = np.empty((TILE_ROWS, BLOCK), np.float32)
    column_scales = w.scales[first:]
    at = w.words[2 * block].ctypes.data
    tiles = min(ROWS_IN_CACHE // TILE_ROWS, len(x.words) - top)
    for tile in range(tiles):
        # Between them the tiles fetch the next block, so that memory is read while the core computes.
        ahead = 2 * panel_bytes + tile * panel_bytes // tiles
        pace = 16 * PANEL * 4 // tiles
        rows = x.words[top + tile].ctypes.data
        above = (top + tile) * TILE_ROWS
        count = min(TILE_ROWS, len(y) - above)
        results = y.ctypes.data + y.strides[0] * above + 4 * first
        for row in range(count):
            for line in range(0, 4 * BLOCK + 64, 64):
                fetch(results + y.strides[0] * row + line)
        if NO_VNNI:
            no_vnni_tile(
                at, panel_bytes, rows, starts[top + tile].ctypes.data, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace
            )
        else:
            int8_tile(QUADS, TILE_ROWS, at, panel_bytes, rows, 0, steps, sums.ctypes.data, 4 * BLOCK, ahead, pace)
        for row in range(count):
            out = results + y.strides[0] * row
            found = sums.ctypes.data + 4 * BLOCK * row
            scale = x.scales[above + row]
            added = np.float32(0 if NO_VNNI else OFFSET) * x.sums[above + row]
            _scale_block(found, added, scale, column_scales.ctypes.data, out if columns == BLOCK else found)
            for column in range(columns % BLOCK):
                floats_at(out)[column] = sums[row, column]


@kernel(parallel=True)
def _multiply(x_parts: Any, w_parts: Any, y: Any) -> None:
    (x_words, x_scales, x_sums) = x_parts
    (w_words, w_scales, w_sums) = w_parts
    starts = np.empty((len(x_words), x_words.shape[1] // RUN_STEPS, TILE_ROWS), np.int32)
    for top in range(0, len(x_words), ROWS_IN_CACHE // TILE_ROWS):
        for tile in range(top, min(top + ROWS_IN_CACHE // TILE_ROWS, len(x_words))):
            find_starts(x_words[tile], starts[tile])
        for block in prange((y.shape[1] + BLOCK - 1) // BLOCK):
            x = Quantised(x_words, x_scales, x_sums)
            w = Quantised(w_words, w_scales, w_sums)
            block_times_rows(x, starts, w, np.int64(block), top, y)


def _quantised(x: np.ndarray, group: int, groups: int) -> Quantised:
    """A transposed view is read in place."""
    if 4 not in x.strides:
        x = np.ascontiguousarray(x)
    layout = x.ctypes.data, x.strides[0] // 4, x.strides[1] // 4, *x.shape, group, groups
    return Quantised(*quantise_rows(*layout, group == PANEL))


def int8_weights(w: np.ndarray) -> Quantised:
    return _quantised(w, PANEL, 2 * -(-len(w) // BLOCK))


def int8_product(x: np.ndarray, w: Quantised, y: np.ndarray) -> None:
    """y[m, n] = x[m, k] @ w[n, k].T"""
    _multiply(tuple(_quantised(x, TILE_ROWS, -(-len(x) // TILE_ROWS))), tuple(w), y)
