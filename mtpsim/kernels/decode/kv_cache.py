"""A KV cache that is laid out for the tile kernel, and the stage that writes to it.

A cache is [slots, 2, capacity * padded head size], with a slot for each KV head of each layer. A
slot's keys are [position panel, head size, PANEL] and its values [head size panel, position, PANEL].

Each row of a pass has a place: its cache, the position that it writes, how many rows of its sequence come before it
and how many are left, and which positions it sees. That is (base, bits): every position below `base`, and position
base + i for each bit i that is set. A tree's rows use the bits for their ancestors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import carray

from mtpsim.kernels.decode.linear import aligned_zeros
from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, padded
from mtpsim.kernels.runtime.program import Program, Rows, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at, integers_at, store_half
from mtpsim.kernels.runtime.tile import FP16, FP32, STEP_BYTES

ADDRESS, CAPACITY, KIND, POSITION, BEFORE, LEFT, BASE, BITS = range(8)
PLACE_WIDTH = 16  # in floats

Visibility = tuple[int, int]


class PanelCache:
    """Keys and values for `capacity` positions."""

    def __init__(self, slots: int, head_size: int, capacity: int, half: bool = False) -> None:
        self.head_size = head_size
        self.capacity = padded(capacity)
        self.kind = FP16 if half else FP32
        size = slots * 2 * self.capacity * padded(head_size) * STEP_BYTES[self.kind]
        self.data = aligned_zeros(size).view(np.float16 if half else np.float32).reshape(slots, 2, -1)
        self._address = self.data.ctypes.data

    def copy(self) -> "PanelCache":
        twin = PanelCache(len(self.data), self.head_size, self.capacity, half=self.kind == FP16)
        twin.data[:] = self.data
        return twin

    def places(self, position: int, rows: int, visibility: Sequence[Visibility] = ()) -> np.ndarray:
        """For `rows` rows from `position` on, as a program's input. By default each reads as far as itself."""
        visibility = visibility or [(position + row + 1, 0) for row in range(rows)]
        self._require_room(position, max(position + rows, *(base + bits.bit_length() for base, bits in visibility)))
        cache = self._address, self.capacity, self.kind
        places = [(*cache, position + row, row, rows - row, *visible) for row, visible in enumerate(visibility)]
        return np.array(places, np.int64).view(np.float32)

    def _require_room(self, first: int, end: int) -> None:
        if not 0 <= first <= end <= self.capacity:  # the kernels check no bounds
            raise ValueError(f"positions {first} to {end} do not fit a cache of {self.capacity}")

    def move(self, source: int, destination: int) -> None:
        """Copy one position onto another, in every slot."""
        self._require_room(min(source, destination), max(source, destination) + 1)
        _move(
            self.data.view(np.uint32 if self.kind == FP32 else np.uint16),
            self.head_size,
            self.capacity,
            source,
            destination,
        )

    def write(self, slots: np.ndarray, first: int, keys: np.ndarray, values: np.ndarray) -> None:
        """`keys` and `values` are [positions from `first` on, slots, head size]."""
        if len(keys):
            program = Program()
            rows = np.concatenate([keys, values], 1).reshape(len(keys), -1)
            x = program.rows("x", rows.shape[1])
            append(program, x, 0, slots, self.head_size)
            program.run({x: rows, places_in(program): self.places(first, len(rows))})

    def read(self, slots: slice, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the keys and values, each [slots, length, head size]."""
        data = self.data[slots]
        size = self.head_size
        used = padded(length)
        keys = data[:, 0, : used * size].reshape(len(data), -1, size, PANEL).transpose(0, 1, 3, 2)
        values = data[:, 1].reshape(len(data), -1, self.capacity, PANEL)[:, :, :length].transpose(0, 2, 1, 3)
        return (
            keys.reshape(len(data), used, size)[:, :length].astype(np.float32),
            values.reshape(len(data), length, padded(size))[:, :, :size].astype(np.float32),
        )


@kernel()
def _move(data: Any, head_size: int, capacity: int, source: int, destination: int) -> None:
    old = source // PANEL * head_size * PANEL + source % PANEL
    new = destination // PANEL * head_size * PANEL + destination % PANEL
    for slot in range(len(data)):
        keys = data[slot, 0]
        values = data[slot, 1]
        for i in range(head_size):
            keys[new + i * PANEL] = keys[old + i * PANEL]
            panel = i // PANEL * capacity * PANEL + i % PANEL
            values[panel + destination * PANEL] = values[panel + source * PANEL]


@kernel(forceinline=True)
def slot_addresses(place: Any, slot: int, head_size: int) -> Any:
    half = place[CAPACITY] * ((head_size + BLOCK - 1) // BLOCK * BLOCK) * STEP_BYTES[place[KIND]]
    return place[ADDRESS] + 2 * slot * half, place[ADDRESS] + (2 * slot + 1) * half


@kernel(forceinline=True)
def _put(kind: int, base: int, index: int, value: Any) -> None:
    if kind == FP32:
        floats_at(base)[index] = value
    else:
        store_half(base + 2 * index, min(max(value, np.float32(-65504)), np.float32(65504)))


@task
def _append(arguments: Any, workspace: int, rows: int, index: int) -> None:
    source, keys_at, slots, heads, size, places = carray(arguments, 6)
    head, row = divmod(index, rows)
    x = rows_of(source, workspace, rows)[row]
    place = rows_of(places, workspace, rows)[row].view(np.int64)
    key = x[keys_at + head * size :]
    value = x[keys_at + (heads + head) * size :]
    position = place[POSITION]
    keys, values = slot_addresses(place, integers_at(slots)[head], size)
    column = position // PANEL * size * PANEL + position % PANEL
    for i in range(size):
        _put(place[KIND], keys, column + i * PANEL, key[i])
    for i in range(size):
        _put(place[KIND], values, (i // PANEL * place[CAPACITY] + position) * PANEL + i % PANEL, value[i])


def places_in(program: Program) -> Rows:
    return program.rows("places", PLACE_WIDTH)


def append(program: Program, x: Rows, keys_at: int, slots: np.ndarray, head_size: int) -> None:
    """Write each row's keys, which start at column `keys_at`, and the values that follow them."""
    program.add(
        _append, x, keys_at, slots.astype(np.int64), len(slots), head_size, places_in(program), tasks=len(slots)
    )
