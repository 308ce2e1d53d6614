"""Rounding weights to blocks of 8 or 4 bits. Each block gets the scale, of several, that leaves the least error."""

from typing import Any

import numpy as np
from numba import prange

from mtpsim.kernels.decode.blocks import BLOCK_VALUES, Blocks
from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.scalars import load_half, store_half

# What a block's value of the largest size is tried at, in steps. GGUF's own rounding takes 127 and 8.
REACHES = {8: np.linspace(128, 120.5, 16, dtype=np.float32), 4: np.linspace(9, 7, 11, dtype=np.float32)}
# How much more the error of that value counts than that of a zero. With 4 bits, plain least squares clips too much.
EMPHASES = {8: np.float32(0), 4: np.float32(10)}
TOGETHER = 64  # blocks, each in a lane of its own, so that no sum depends on the width of the CPU's vectors
TINY = np.float32(1e-30)


@kernel(forceinline=True)
def _nearest(value: Any, half_range: Any) -> Any:
    whole = np.rint(value)
    whole = whole if whole > -half_range else -half_range
    return whole if whole < half_range - np.float32(1) else half_range - np.float32(1)


@kernel()
def _round_together(blocks: Any, reaches: Any, emphasis: Any, half_range: Any, scales: Any, values: Any) -> None:
    """`scales` takes the bits of float16. A block with a NaN or an infinity gets a scale that is not finite."""
    weights = np.zeros((BLOCK_VALUES, TOGETHER), np.float32)
    extremes = np.full(TOGETHER, TINY)
    for block in range(len(blocks)):
        for i in range(BLOCK_VALUES):
            weights[i, block] = blocks[block, i]
    for i in range(BLOCK_VALUES):
        for block in range(TOGETHER):
            extremes[block] = weights[i, block] if abs(weights[i, block]) > abs(extremes[block]) else extremes[block]
    cares = np.empty_like(weights)
    for i in range(BLOCK_VALUES):
        for block in range(TOGETHER):
            cares[i, block] = np.float32(1) + emphasis * abs(weights[i, block] / extremes[block])

    best = np.full(TOGETHER, np.float32(np.nan))
    least = np.full(TOGETHER, np.float32(np.inf))
    factors = np.empty(TOGETHER, np.float32)
    errors = np.empty(TOGETHER, np.float32)
    leanings = np.empty(TOGETHER, np.float32)
    sizes = np.empty(TOGETHER, np.float32)
    for reach in reaches:
        for block in range(TOGETHER):
            factors[block] = -reach / extremes[block]  # the negative side has one step more
            errors[block] = 0
            leanings[block] = 0
            sizes[block] = TINY
        for i in range(BLOCK_VALUES):
            for block in range(TOGETHER):
                steps = weights[i, block] * factors[block]
                whole = _nearest(steps, half_range)
                errors[block] += cares[i, block] * (steps - whole) * (steps - whole)
                leanings[block] += cares[i, block] * (steps - whole) * whole
                sizes[block] += cares[i, block] * whole * whole
        for block in range(TOGETHER):  # the least-squares scale for those integers, and its error
            stretch = leanings[block] / sizes[block]
            error = (errors[block] - stretch * leanings[block]) / (reach * reach)
            best[block] = (np.float32(1) + stretch) / factors[block] if error < least[block] else best[block]
            least[block] = error if error < least[block] else least[block]

    for block in range(len(blocks)):
        address = np.int64(scales.ctypes.data) + 2 * block
        store_half(address, best[block])
        factor = np.float32(1) / load_half(address)
        for i in range(BLOCK_VALUES):
            values[block, i] = np.int8(_nearest(blocks[block, i] * factor, half_range))


@kernel(parallel=True)
def _round_all(blocks: Any, reaches: Any, emphasis: Any, half_range: Any, scales: Any, values: Any) -> None:
    for index in prange((len(blocks) + TOGETHER - 1) // TOGETHER):
        first = np.int64(index) * TOGETHER
        _round_together(blocks[first : first + TOGETHER], reaches, emphasis, half_range, scales[first:], values[first:])


def round_to_blocks(weight: np.ndarray, bits: int) -> Blocks:
    """`weight` is float32, and its rows are whole blocks."""
    blocks = np.ascontiguousarray(weight).reshape(-1, BLOCK_VALUES)
    scales = np.empty(len(blocks), np.float16)
    values = np.empty(blocks.shape, np.int8)
    _round_all(blocks, REACHES[bits], EMPHASES[bits], np.float32(2 ** (bits - 1)), scales.view(np.uint16), values)
    return Blocks.of(bits, scales.reshape(len(weight), -1), values.reshape(len(weight), -1, BLOCK_VALUES))
