"""Causal attention over a KV cache that is laid out for the tile kernel.

A cache is [slots, 2, capacity * padded head size], with a slot for each KV head of each layer. A
slot's keys are [position panel, head size, PANEL] and its values [head size panel, position, PANEL].

Rows come in spans. A span is (first row, rows, first position, cache address, capacity, kind): some
consecutive rows that belong to one sequence.

A row's sight is (base, bits): it reads every position below `base`, and position base + i for each bit i that is
set. A tree's rows use the bits for their ancestors.
"""

from typing import Any

import numpy as np
from numba import prange

from mtpsim.kernels.cpu import BLOCK, PANEL, TILE_ROWS, kernel, padded
from mtpsim.kernels.linear import PREFETCH_BYTES, aligned_zeros
from mtpsim.kernels.scalars import exp, floats_at, store_half
from mtpsim.kernels.tile import FP16, FP32, STEP_BYTES, cache_tile

FIRST_ROW, ROWS, POSITION, ADDRESS, CAPACITY, KIND = range(6)
EVERYTHING = 2**40  # as a window
CAUSAL = np.empty((0, 2), np.int64)  # as the rows' sights: each reads up to and including its own position


class PanelCache:
    """Keys and values for `capacity` positions."""

    def __init__(self, slots: int, head_size: int, capacity: int, half: bool = False) -> None:
        self.head_size, self.capacity, self.kind = head_size, padded(capacity), FP16 if half else FP32
        size = slots * 2 * self.capacity * padded(head_size) * STEP_BYTES[self.kind]
        self.data = aligned_zeros(size).view(np.float16 if half else np.float32).reshape(slots, 2, -1)
        self._address = self.data.ctypes.data

    def span(self, first_row: int, rows: int, position: int) -> list[int]:
        if not 0 <= position <= self.capacity - rows:  # the kernels check no bounds
            raise ValueError(f"positions {position} to {position + rows} do not fit a cache of {self.capacity}")
        return [first_row, rows, position, self._address, self.capacity, self.kind]

    def move(self, source: int, destination: int) -> None:
        """Copy one position onto another, in every slot."""
        self.span(0, abs(source - destination) + 1, min(source, destination))
        _move(
            self.data.view(np.uint32 if self.kind == FP32 else np.uint16),
            self.head_size,
            self.capacity,
            source,
            destination,
        )

    def read(self, slots: slice, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the keys and values, each [slots, length, head size]."""
        data, size, used = self.data[slots], self.head_size, padded(length)
        keys = data[:, 0, : used * size].reshape(len(data), -1, size, PANEL).transpose(0, 1, 3, 2)
        values = data[:, 1].reshape(len(data), -1, self.capacity, PANEL)[:, :, :length].transpose(0, 2, 1, 3)
        return (
            keys.reshape(len(data), used, size)[:, :length].astype(np.float32),
            values.reshape(len(data), length, padded(size))[:, :, :size].astype(np.float32),
        )


@kernel()
def _move(data: Any, head_size: int, capacity: int, source: int, destination: int) -> None:
    old, new = (
        source // PANEL * head_size * PANEL + source % PANEL,
        destination // PANEL * head_size * PANEL + destination % PANEL,
    )
    for slot in range(len(data)):
        keys, values = data[slot, 0], data[slot, 1]
        for i in range(head_size):
            keys[new + i * PANEL] = keys[old + i * PANEL]
            panel = i // PANEL * capacity * PANEL + i % PANEL
            values[panel + destination * PANEL] = values[panel + source * PANEL]


@kernel(forceinline=True)
def _slot_addresses(span: Any, slot: int, head_size: int) -> Any:
    half = span[CAPACITY] * ((head_size + BLOCK - 1) // BLOCK * BLOCK) * STEP_BYTES[span[KIND]]
    return span[ADDRESS] + 2 * slot * half, span[ADDRESS] + (2 * slot + 1) * half


@kernel(forceinline=True)
def _put(kind: int, base: int, index: int, value: Any) -> None:
    if kind == FP32:
        floats_at(base)[index] = value
    else:
        store_half(base + 2 * index, min(max(value, np.float32(-65504)), np.float32(65504)))


@kernel()
def rotate(x: Any, heads: int, turns: Any) -> None:
    """Apply rotary positions to the first `heads` heads of each row. `turns` is [rows, cos and sin, head size / 2]."""
    half = turns.shape[2]
    for row in range(len(x)):
        cos, sin = turns[row, 0], turns[row, 1]
        for head in range(heads):
            low = floats_at(x.ctypes.data + row * x.strides[0] + 8 * half * head)
            for i in range(half):
                a, b = low[i], low[half + i]
                low[i], low[half + i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]


@kernel(parallel=True)
def append(x: Any, keys_at: int, slots: Any, head_size: int, spans: Any) -> None:
    """Write each row's keys, which start at column `keys_at`, and the values that follow them."""
    for head in prange(len(slots)):
        key, value = keys_at + np.int64(head) * head_size, keys_at + (len(slots) + np.int64(head)) * head_size
        for index in range(len(spans)):
            span = spans[index]
            keys, values = _slot_addresses(span, slots[head], head_size)
            for offset in range(span[ROWS]):
                row, position = span[FIRST_ROW] + offset, span[POSITION] + offset
                column = position // PANEL * head_size * PANEL + position % PANEL
                for i in range(head_size):
                    _put(span[KIND], keys, column + i * PANEL, x[row, key + i])
                for i in range(head_size):
                    at = (i // PANEL * span[CAPACITY] + position) * PANEL + i % PANEL
                    _put(span[KIND], values, at, x[row, value + i])


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def largest(x: Any) -> Any:
    # As integers, floats sort by magnitude; flipping a negative's bits makes that their own order.
    bits, top = x.view(np.int32), np.int32(-(2**31))
    for i in range(len(bits)):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
    return np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(np.float32)


@kernel(fastmath={"reassoc"})
def _sum(x: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i]
    return total


@kernel(forceinline=True)
def _reach(base: int, bits: int) -> int:
    while bits:
        base, bits = base + 1, bits >> 1
    return base


@kernel()
def _softmax(weights: Any, base: int, bits: int, window: int) -> Any:
    """Turn a row's scores into weights, and return their sum. What it cannot see gets 0.

    The visible scores are moved together first, so their sum rounds as it would with no others between them.
    """
    visible, end = base, _reach(base, bits)
    for at in range(base, end):
        if bits >> (at - base) & 1:
            weights[visible] = weights[at]
            visible += 1
    oldest = max(0, visible - window)
    scores = weights[oldest:visible]
    top = largest(scores)
    for i in range(len(scores)):
        # Weights too small to matter become 0, as their products would be slow denormals.
        scores[i] = exp(scores[i] - top) if scores[i] - top > np.float32(-60) else np.float32(0)
    total = _sum(scores)
    weights[:oldest] = 0
    weights[end:] = 0
    for at in range(end - 1, base - 1, -1):
        visible -= bits >> (at - base) & 1
        weights[at] = weights[visible] if bits >> (at - base) & 1 else np.float32(0)
    return total


@kernel()
def _attend_tile(
    x: Any, head: int, group: int, slot: int, size: int, span: Any, first: int, sights: Any, window: int, out: Any
) -> None:
    """Up to TILE_ROWS queries that share one KV head. A span's queries are numbered row by row."""
    count, kind, reach = min(TILE_ROWS, span[ROWS] * group - first), span[KIND], 0
    for row in range(span[FIRST_ROW] + first // group, span[FIRST_ROW] + (first + count - 1) // group + 1):
        reach = max(reach, _reach(sights[row, 0], sights[row, 1]))
    blocks, step_bytes = (reach + BLOCK - 1) // BLOCK, PANEL * STEP_BYTES[kind]
    queries, totals = np.empty((count, size), np.float32), np.empty(count, np.float32)
    weights, mixed = np.empty((count, blocks * BLOCK), np.float32), np.empty((count, BLOCK), np.float32)
    keys, values = _slot_addresses(span, slot, size)
    scale, pace = np.float32(1 / np.sqrt(size)), 16 * step_bytes
    q, p, p_stride = queries.ctypes.data, weights.ctypes.data, weights.strides[0]

    for j in range(count):
        row, column = span[FIRST_ROW] + (first + j) // group, (head * group + (first + j) % group) * size
        for i in range(size):
            queries[j, i] = x[row, column + i] * scale
    stride = size * step_bytes
    for block in range(blocks):
        at = keys + 2 * block * stride
        cache_tile(kind, count, at, stride, q, 4 * size, size, p + 4 * BLOCK * block, p_stride, 2 * stride, pace)

    for j in range(count):
        row = span[FIRST_ROW] + (first + j) // group
        totals[j] = _softmax(weights[j, :reach], sights[row, 0], sights[row, 1], window)

    stride = span[CAPACITY] * step_bytes
    for left in range(0, size, BLOCK):
        at = values + left // PANEL * stride
        cache_tile(kind, count, at, stride, p, p_stride, reach, mixed.ctypes.data, 4 * BLOCK, PREFETCH_BYTES, pace)
        for j in range(count):
            row, column = span[FIRST_ROW] + (first + j) // group, (head * group + (first + j) % group) * size
            for i in range(min(BLOCK, size - left)):
                out[row, column + left + i] = mixed[j, i] / totals[j]


@kernel(parallel=True)
def _attend_tiles(
    x: Any, group: int, slots: Any, head_size: int, spans: Any, tiles: Any, sights: Any, window: int, out: Any
) -> None:
    for task in prange(len(tiles)):
        head, span, first = tiles[task, 0], tiles[task, 1], tiles[task, 2]
        _attend_tile(x, head, group, slots[head], head_size, spans[span], first, sights, window, out)


@kernel()
def attend(x: Any, group: int, slots: Any, head_size: int, spans: Any, sights: Any, window: int) -> Any:
    """Each row's queries, `group` for each slot, read the last `window` of the positions in its sight."""
    if not len(sights):
        sights = np.zeros((len(x), 2), np.int64)
        for span in range(len(spans)):
            for row in range(spans[span, ROWS]):
                sights[spans[span, FIRST_ROW] + row, 0] = spans[span, POSITION] + row + 1
    tiles, used = np.empty((len(slots) * (len(x) * group // TILE_ROWS + len(spans)), 3), np.int64), 0
    for head in range(len(slots)):
        for span in range(len(spans)):
            for first in range(0, spans[span, ROWS] * group, TILE_ROWS):
                tiles[used, 0], tiles[used, 1], tiles[used, 2] = head, span, first
                used += 1
    out = np.empty((len(x), len(slots) * group * head_size), np.float32)
    _attend_tiles(x, group, slots, head_size, spans, tiles[:used], sights, window, out)
    return out
