"""Weight matrices, packed in panels, and their product with a few rows."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from numba import carray, prange

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import (
    BLOCK,
    LANES,
    ONE_SWEEP_ROWS,
    PANEL,
    ROWS_IN_CACHE,
    TALL_TILE_ROWS,
    TILE_ROWS,
    padded,
)
from mtpsim.kernels.runtime.program import Program, Rows, Task, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at
from mtpsim.kernels.runtime.tile import BF16, FLOAT_TILES, FP16, FP32, INT8, STEP_BYTES, WeightTiles

KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16, torch.int8: INT8}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size. numpy has no bf16.
PREFETCH_BYTES = 2**12
STEPS_IN_CACHE = 256


@kernel(forceinline=True)
def _first_row(tile: int, tiles: int, rows: int) -> int:
    """Tiles are of one height, but a sweep of one panel needs five rows for its sums not to wait on each other."""
    return rows - ONE_SWEEP_ROWS if tile == 1 and tiles == 2 and rows <= 8 else tile * rows // tiles


def product_task(weight_tiles: WeightTiles, variant: str = "") -> Task:
    """A task multiplies one block of columns by the rows that go through it together."""
    usual_tile, lone_tile, tall_tile, row_tile = weight_tiles

    def block_times_rows(arguments: Any, workspace: int, rows: int, index: int) -> None:
        kind, step_bytes, panels, row_scales, k, blocks, inputs, outputs = carray(arguments, 8)
        x = rows_of(inputs, workspace, rows)
        y = rows_of(outputs, workspace, rows)
        block = index % blocks
        top = index // blocks * ROWS_IN_CACHE
        panel_bytes = k * step_bytes
        lead = (PREFETCH_BYTES + 2 * step_bytes - 1) // (2 * step_bytes) * 2 * step_bytes  # its half is whole steps too
        bottom = min(top + ROWS_IN_CACHE, rows)
        tiles = 1 if bottom - top <= TALL_TILE_ROWS else (bottom - top + TILE_ROWS - 1) // TILE_ROWS
        across = x.strides[0]
        down = y.strides[0]
        paired = LANES == 8 and rows == 1 and (block | 1) < blocks  # the first task of two then does both
        if paired and block % 2:
            return
        for tile in range(tiles):
            row = top + _first_row(tile, tiles, bottom - top)
            end = top + _first_row(tile + 1, tiles, bottom - top)
            ahead = min(lead, panel_bytes) if end - row <= ONE_SWEEP_ROWS else panel_bytes
            w = panels + 2 * block * panel_bytes
            pace = 16 * step_bytes // tiles
            source = x.ctypes.data + row * across
            result = y.ctypes.data + row * down + 4 * BLOCK * block
            if paired:
                row_tile(kind, 1, w, panel_bytes, source, across, k, result, down, ahead // 2, pace)
            elif end - row > TILE_ROWS:  # the panels are one stream, which is fetched as far ahead as two would be
                tall_tile(kind, end - row, w, panel_bytes, source, across, k, result, down, 2 * lead, pace)
            elif tiles == 1:
                lone_tile(kind, end - row, w, panel_bytes, source, across, k, result, down, ahead, pace)
            else:  # the tiles fetch the next block between them, so that memory is read while the core computes
                ahead = 2 * panel_bytes + tile * panel_bytes // tiles
                usual_tile(kind, end - row, w, panel_bytes, source, across, k, result, down, ahead, pace)
        if kind == INT8:
            scales = floats_at(row_scales + 4 * BLOCK * block)
            for row in range(top, bottom):
                sums = y[row, block * BLOCK :]
                for column in range(BLOCK * (1 + paired)):
                    sums[column] *= scales[column]

    return task(block_times_rows, variant)


_FLOAT_PRODUCT = product_task(FLOAT_TILES)


@kernel(forceinline=True)
def _column(row: int, paired: bool) -> int:
    return 2 * (row % LANES) + row % PANEL // LANES if paired else row % PANEL


@kernel(parallel=True)
def _pack(weight: Any, first: int, paired: bool, panels: Any) -> None:
    """Write `weight` as the rows from `first` on. `paired` puts columns i and i + LANES side by side."""
    end = first + len(weight)
    k = weight.shape[1]
    for index in prange(first // PANEL, (end + PANEL - 1) // PANEL):
        panel = panels[index].ravel()
        top = int(np.int64(index)) * PANEL
        for left in range(0, k, STEPS_IN_CACHE):
            for row in range(max(first, top), min(end, top + PANEL)):
                column = _column(row, paired)
                source = weight[row - first, left : left + STEPS_IN_CACHE]
                into = panel[left * PANEL + column :]
                for step in range(len(source)):
                    into[np.uint64(step * PANEL)] = source[step]


@kernel()
def _unpack(panels: Any, indices: Any, n: int, paired: bool) -> Any:
    """The bits of some rows. Paired ones are bf16, which is the top half of a float."""
    rows = np.empty((len(indices), panels.shape[1]), np.uint32)
    shift = 16 * paired
    for at, row in enumerate(indices):
        if not 0 <= row < n:
            raise IndexError("the matrix has no such row")
        for step in range(panels.shape[1]):
            rows[at, step] = panels[row // PANEL, step, _column(row, paired)] << shift
    return rows


def aligned_zeros(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line. numpy asks the system for huge pages where it can."""
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


def lay_together(matrices: Sequence["Matrix"]) -> None:
    """In one allocation and in this order. On their own, small ones would get no huge pages."""
    memory = aligned_zeros(sum(matrix.panels.nbytes for matrix in matrices))
    for matrix in matrices:
        place, memory = np.split(memory, [matrix.panels.nbytes])
        place[:], matrix.panels = matrix.panels, place


class Matrix:
    """W[n, k], laid out as [panel, k, PANEL] so that a tile reads memory in order."""

    def __init__(self, kind: int, panels: np.ndarray, scales: np.ndarray, n: int, k: int) -> None:
        self.kind = kind
        self.panels = panels
        self.scales = scales
        self.n = n
        self.k = k

    @classmethod
    def exact(cls, *parts: torch.Tensor, scales: torch.Tensor | None = None) -> "Matrix":
        """Pack `parts` as they are stored, one below the other. An int8 weight comes with a scale for each row."""
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        k = parts[0].shape[1]
        n = sum(map(len, parts))
        kind = KINDS[dtype]
        bits = INTEGERS[dtype.itemsize]
        panels = aligned_zeros(padded(n) * k * dtype.itemsize)
        row_scales = np.zeros(padded(n), np.float32)
        packed = torch.from_numpy(panels).view(bits).view(padded(n) // PANEL, k, PANEL).numpy()
        first = 0
        for part in parts:
            if part.shape[1:] != (k,):  # the kernels check no bounds
                raise ValueError(f"expected rows of {k} values, got shape {tuple(part.shape)}")
            _pack(part.detach().to(dtype).contiguous().view(bits).numpy(), first, kind == BF16, packed)
            first += len(part)
        if scales is not None:
            row_scales[:n] = scales.numpy()
        return cls(kind, panels, row_scales, n, k)

    @classmethod
    def already_packed(cls, memory: np.ndarray, *parts: torch.Tensor) -> "Matrix | None":
        """`exact(*parts)`, if `memory` starts with its panels."""
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        k = parts[0].shape[1]
        n = sum(map(len, parts))
        if (size := padded(n) * k * dtype.itemsize) > len(memory):
            return None
        return cls(KINDS[dtype], memory[:size], np.zeros(padded(n), np.float32), n, k)

    def times(self, program: Program, x: Rows, name: str) -> Rows:
        """x @ W.T, in a buffer of that name and padded n columns; those past n are 0."""
        if x.width != self.k:  # the kernels check no bounds
            raise ValueError(f"expected rows of {self.k} values, got {x.width}")
        y = program.rows(name, padded(self.n))
        self.times_into(program, x, y)
        return y

    def times_into(self, program: Program, x: Rows, y: Rows) -> None:
        """Write x @ W.T into the first padded n columns of `y`."""
        blocks = padded(self.n) // BLOCK
        panels = self.panels[: padded(self.n) * self.k * STEP_BYTES[self.kind]]
        arguments = self.kind, PANEL * STEP_BYTES[self.kind], panels, self.scales, self.k, blocks, x, y
        program.add(_FLOAT_PRODUCT, *arguments, tasks=blocks, for_rows=ROWS_IN_CACHE, weights=panels)

    @cached_property
    def _alone(self) -> tuple[Program, Rows, Rows]:
        program = Program()
        x = program.rows("x", self.k)
        return program, x, self.times(program, x, "y")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """values[m, k] @ W.T as [m, n]."""
        program, x, y = self._alone
        return program.run({x: values})[y][:, : self.n]

    def rows(self, indices: Sequence[int]) -> np.ndarray:
        """W[indices] in float32, so that tied embeddings need no second copy."""
        stored: np.ndarray = _unpack(self._by_panel, np.array(indices, np.int64), self.n, self.kind == BF16)
        return (
            stored.astype(np.uint16).view(np.float16).astype(np.float32)
            if self.kind == FP16
            else stored.view(np.float32)
        )

    @cached_property
    def _by_panel(self) -> np.ndarray:
        return self.panels.view({FP32: np.uint32, BF16: np.uint16, FP16: np.uint16}[self.kind]).reshape(
            -1, self.k, PANEL
        )

    def copy(self) -> "Matrix":
        panels = aligned_zeros(len(self.panels))
        panels[:] = self.panels
        return Matrix(self.kind, panels, self.scales.copy(), self.n, self.k)

    def with_rows(self, first: int, weight: torch.Tensor, scales: torch.Tensor) -> "Matrix":
        """The first `first` rows of an int8 matrix, then `weight`. It reuses this matrix's memory if that has room."""
        n = first + len(weight)
        panels = self.panels
        row_scales = self.scales
        if n > len(row_scales):
            room = padded(n + 1024)
            panels = aligned_zeros(room * self.k)
            row_scales = np.zeros(room, np.float32)
            panels[: len(self.panels)] = self.panels
            row_scales[: len(self.scales)] = self.scales
        panel, column = np.divmod(np.arange(first, n), PANEL)
        panels.view(np.int8).reshape(-1, self.k, PANEL)[panel, :, column] = weight.numpy()
        row_scales[first:n] = scales.numpy()
        row_scales[n:] = 0
        return Matrix(INT8, panels, row_scales, n, self.k)
