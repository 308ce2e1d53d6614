"""Weight matrices, packed in panels, and their product with a few rows."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from numba import prange

from mtpsim.kernels.cpu import BLOCK, LANES, ONE_SWEEP_ROWS, PANEL, TILE_ROWS, kernel, padded
from mtpsim.kernels.rounded import ROWS_IN_CACHE, Rounded, rounded_product, rounded_weights
from mtpsim.kernels.scalars import floats_at
from mtpsim.kernels.tile import BF16, FP16, FP32, INT8, STEP_BYTES, lone_weight_tile, weight_tile

KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16, torch.int8: INT8}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size. numpy has no bf16.
PREFETCH_BYTES, STEPS_IN_CACHE = 128 * LANES, 256


@kernel()
def _block_times_rows(kind: int, panels: int, row_scales: int, block: int, top: int, x: Any, y: Any) -> None:
    k, step_bytes = x.shape[1], PANEL * STEP_BYTES[kind]
    panel_bytes, bottom = k * step_bytes, min(top + ROWS_IN_CACHE, len(x))
    tiles = (bottom - top + TILE_ROWS - 1) // TILE_ROWS
    for tile in range(tiles):
        row, end = top + tile * (bottom - top) // tiles, top + (tile + 1) * (bottom - top) // tiles
        # Several sweeps fetch the next block between them, so that memory is read while the core computes.
        ahead = PREFETCH_BYTES if bottom - top <= ONE_SWEEP_ROWS else 2 * panel_bytes + tile * panel_bytes // tiles
        w, pace = panels + 2 * block * panel_bytes, 16 * step_bytes // tiles
        source, result = x.ctypes.data + row * x.strides[0], y.ctypes.data + row * y.strides[0] + 4 * BLOCK * block
        if tiles == 1:
            lone_weight_tile(kind, end - row, w, panel_bytes, source, 4 * k, k, result, y.strides[0], ahead, pace)
        else:
            weight_tile(kind, end - row, w, panel_bytes, source, 4 * k, k, result, y.strides[0], ahead, pace)
    if kind == INT8:
        scales = floats_at(row_scales)
        for row in range(top, bottom):
            for column in range(block * BLOCK, (block + 1) * BLOCK):
                y[row, column] *= scales[column]


@kernel(parallel=True)
def _multiply(kind: int, panels: int, row_scales: int, x: Any, y: Any) -> None:
    for top in range(0, len(x), ROWS_IN_CACHE):
        for block in prange(y.shape[1] // BLOCK):
            _block_times_rows(kind, panels, row_scales, np.int64(block), top, x, y)


@kernel(parallel=True)
def _pack(weight: Any, first: int, paired: bool, panels: Any) -> None:
    """Write `weight` as the rows from `first` on. `paired` puts columns i and i + LANES side by side."""
    end, k = first + len(weight), weight.shape[1]
    for index in prange(first // PANEL, (end + PANEL - 1) // PANEL):
        panel, top = panels[index].ravel(), int(np.int64(index)) * PANEL
        for left in range(0, k, STEPS_IN_CACHE):
            for row in range(max(first, top), min(end, top + PANEL)):
                column = 2 * (row % LANES) + row % PANEL // LANES if paired else row % PANEL
                source, into = weight[row - first, left : left + STEPS_IN_CACHE], panel[left * PANEL + column :]
                for step in range(len(source)):
                    into[np.uint64(step * PANEL)] = source[step]


def aligned_zeros(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line. numpy asks the system for huge pages where it can."""
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


class Matrix:
    """W[n, k], laid out as [panel, k, PANEL] so that a tile reads memory in order."""

    def __init__(self, kind: int, panels: np.ndarray, scales: np.ndarray, n: int, k: int) -> None:
        self.kind, self.panels, self.scales, self.n, self.k = kind, panels, scales, n, k
        self._addresses = panels.ctypes.data, scales.ctypes.data

    @classmethod
    def exact(cls, *parts: torch.Tensor, scales: torch.Tensor | None = None) -> "Matrix":
        """Pack `parts` as they are stored, one below the other. An int8 weight comes with a scale for each row."""
        dtype, k = reduce(torch.promote_types, (part.dtype for part in parts)), parts[0].shape[1]
        n, kind, bits = sum(map(len, parts)), KINDS[dtype], INTEGERS[dtype.itemsize]
        panels, row_scales = aligned_zeros(padded(n) * k * dtype.itemsize), np.zeros(padded(n), np.float32)
        packed, first = torch.from_numpy(panels).view(bits).view(-1, k, PANEL).numpy(), 0
        for part in parts:
            if part.shape[1:] != (k,):  # the kernels check no bounds
                raise ValueError(f"expected rows of {k} values, got shape {tuple(part.shape)}")
            _pack(part.detach().to(dtype).contiguous().view(bits).numpy(), first, kind == BF16, packed)
            first += len(part)
        if scales is not None:
            row_scales[:n] = scales.numpy()
        return cls(kind, panels, row_scales, n, k)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """x[m, k] @ W.T as [m, padded n]; the columns past n are 0."""
        if x.shape[1] != self.k:  # the kernels check no bounds
            raise ValueError(f"expected rows of {self.k} values, got shape {x.shape}")
        y = np.empty((len(x), padded(self.n)), np.float32)
        self._product(x, y)
        return y

    def _product(self, x: np.ndarray, y: np.ndarray) -> None:
        _multiply(self.kind, *self._addresses, np.ascontiguousarray(x, np.float32), y)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """W[indices] in float32, so that tied embeddings need no second copy."""
        panel, column = np.divmod(indices, PANEL)
        if self.kind == BF16:
            stored = self.panels.view(np.uint16).reshape(-1, self.k, LANES, 2)[
                panel, :, column % LANES, column // LANES
            ]
            return (stored.astype(np.uint32) << 16).view(np.float32)
        dtype = {FP32: np.float32, FP16: np.float16}[self.kind]
        return self.panels.view(dtype).reshape(-1, self.k, PANEL)[panel, :, column].astype(np.float32)

    def with_rows(self, first: int, weight: torch.Tensor, scales: torch.Tensor) -> "Matrix":
        """The first `first` rows of an int8 matrix, then `weight`. It reuses this matrix's memory if that has room."""
        n, panels, row_scales = first + len(weight), self.panels, self.scales
        if n > len(row_scales):
            room = padded(n + 1024)
            panels, row_scales = aligned_zeros(room * self.k), np.zeros(room, np.float32)
            panels[: len(self.panels)], row_scales[: len(self.scales)] = self.panels, self.scales
        panel, column = np.divmod(np.arange(first, n), PANEL)
        panels.view(np.int8).reshape(-1, self.k, PANEL)[panel, :, column] = weight.numpy()
        row_scales[first:n], row_scales[n:] = scales.numpy(), 0
        return Matrix(INT8, panels, row_scales, n, self.k)


class RoughMatrix(Matrix):
    """Packed for the faster, inexact product of rounded.py, and for nothing else."""

    def __init__(self, kind: int, *parts: torch.Tensor) -> None:
        weight = torch.cat(parts)
        self._weights: Rounded = rounded_weights(kind, weight.float().numpy())
        super().__init__(kind, self._weights.words, self._weights.scales, *weight.shape)

    def _product(self, x: np.ndarray, y: np.ndarray) -> None:
        rounded_product(x, self._weights, y)
