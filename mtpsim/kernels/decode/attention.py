"""Attention over the cache of kv_cache.py."""

from typing import Any

import numpy as np
from numba import carray

from mtpsim.kernels.decode.kv_cache import BASE, BEFORE, BITS, CAPACITY, KIND, LEFT, places_in, slot_addresses
from mtpsim.kernels.decode.linear import PREFETCH_BYTES
from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, TILE_ROWS
from mtpsim.kernels.runtime.exponential import exp_into, largest, sum_of
from mtpsim.kernels.runtime.program import Program, Rows, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at, integers_at
from mtpsim.kernels.runtime.tile import STEP_BYTES, cache_tile

EVERYTHING = 2**40  # as a window


@kernel(forceinline=True)
def _reach(base: int, bits: int) -> int:
    while bits:
        base = base + 1
        bits = bits >> 1
    return base


@kernel()
def _softmax(weights: Any, base: int, bits: int, window: int) -> Any:
    """Turn a row's scores into weights, and return their sum. What it cannot see gets 0.

    The visible scores are moved together first, so their sum rounds as it would with no others between them.
    """
    visible = base
    end = _reach(base, bits)
    for at in range(base, end):
        if bits >> (at - base) & 1:
            weights[visible] = weights[at]
            visible += 1
    oldest = max(0, visible - window)
    scores = weights[oldest:visible]
    # Weights too small to matter become 0, as their products would be slow denormals.
    exp_into(scores, largest(scores), np.float32(1), np.float32(-60), scores)
    total = sum_of(scores)
    weights[:oldest] = 0
    weights[end:] = 0
    for at in range(end - 1, base - 1, -1):
        visible -= bits >> (at - base) & 1
        weights[at] = weights[visible] if bits >> (at - base) & 1 else np.float32(0)
    return total


@task
def _attend_tile(arguments: Any, workspace: int, rows: int, index: int) -> None:
    """Each query has a task. Those of one KV head and sequence form tiles, whose first task does the work."""
    source, group, slots, size, window, sees_ahead, all_places, result = carray(arguments, 8)
    (head, first) = divmod(index, rows * group)
    places = rows_of(all_places, workspace, rows).view(np.int64)
    place = places[first // group]
    if (place[BEFORE] * group + first % group) % TILE_ROWS:
        return
    x = rows_of(source, workspace, rows)
    out = rows_of(result, workspace, rows)
    count = min(TILE_ROWS, place[LEFT] * group - first % group)
    kind = place[KIND]
    reach = 0
    for row in range(first // group, (first + count - 1) // group + 1):
        reach = max(reach, _reach(places[row, BASE] + sees_ahead * (places[row, LEFT] - 1), places[row, BITS]))
    blocks = (reach + BLOCK - 1) // BLOCK
    step_bytes = PANEL * STEP_BYTES[kind]
    # A query's scratch row holds its weights, a block of its result, the query itself, and last the weights' sum.
    mixed_at = blocks * BLOCK
    query_at = (blocks + 1) * BLOCK
    width = query_at + (size + 15) // 16 * 16 + 16  # in whole cache lines
    spare = np.empty(count * width + 16, np.float32)
    scratch = carray(floats_at((np.int64(spare.ctypes.data) + 63) & -64), (count, width))
    keys, values = slot_addresses(place, integers_at(slots)[head], size)
    scale = np.float32(1 / np.sqrt(size))
    pace = 16 * step_bytes
    p = np.int64(scratch.ctypes.data)
    p_stride = 4 * width

    for j in range(count):
        query = x[(first + j) // group, (head * group + (first + j) % group) * size :]
        scaled = scratch[j, query_at:]
        for i in range(size):
            scaled[i] = query[i] * scale
    stride = size * step_bytes
    q = p + 4 * query_at
    for block in range(blocks):
        at = keys + 2 * block * stride
        ahead = 2 * stride if block + 1 < blocks else values - at  # what is read next
        cache_tile(kind, count, at, stride, q, p_stride, size, p + 4 * BLOCK * block, p_stride, ahead, pace)

    for j in range(count):
        row = (first + j) // group
        later = sees_ahead * (places[row, LEFT] - 1)
        scratch[j, -1] = _softmax(scratch[j, :reach], places[row, BASE] + later, places[row, BITS], window + later)

    stride = place[CAPACITY] * step_bytes
    for left in range(0, size, BLOCK):
        at = values + left // PANEL * stride
        cache_tile(kind, count, at, stride, p, p_stride, reach, p + 4 * mixed_at, p_stride, PREFETCH_BYTES, pace)
        for j in range(count):
            into = out[(first + j) // group, (head * group + (first + j) % group) * size + left :]
            mixed = scratch[j, mixed_at:]
            total = scratch[j, -1]
            for i in range(min(BLOCK, size - left)):
                into[i] = mixed[i] / total


def attend(
    program: Program, x: Rows, group: int, slots: np.ndarray, head_size: int, window: int, sees_ahead: bool = False
) -> Rows:
    """Each row's queries, `group` for each slot, read the last `window` of the positions that it sees.

    With `sees_ahead`, they also read the later rows of their sequence, which must be a chain.
    """
    out = program.rows("attended", len(slots) * group * head_size)
    arguments = x, group, slots.astype(np.int64), head_size, window, sees_ahead, places_in(program), out
    program.add(_attend_tile, *arguments, tasks=len(slots) * group)
    return out
