"""Weight matrices in bfloat16, int8 or int4, whose product rounds its input too. rounded_tile.py defines it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import carray
from torch.nn.functional import pad

from mtpsim.kernels.decode.blocks import BLOCK_VALUES, Blocks
from mtpsim.kernels.decode.linear import Matrix, aligned_zeros, product_task
from mtpsim.kernels.decode.scales import round_to_blocks
from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, ROWS_IN_CACHE, padded
from mtpsim.kernels.runtime.dots import fastest_dot
from mtpsim.kernels.runtime.program import Program, Rows, Task, rows_of, task
from mtpsim.kernels.runtime.rounded_tile import Arithmetic
from mtpsim.kernels.runtime.scalars import load_half
from mtpsim.kernels.runtime.tile import ROUNDED, WeightTiles

ROWS_AT_ONCE = 512  # fresh memory is slow to touch, so float rows are made a few at a time
Part = torch.Tensor | Blocks


@cache
def _tasks(arithmetic: Arithmetic) -> tuple[Task, Task]:
    """Rounding a row, and multiplying."""
    round_step = arithmetic.rounder()
    step_bytes = arithmetic.row_step_bytes

    def round_row(arguments: Any, workspace: int, rows: int, row: int) -> None:
        source, k, result = carray(arguments, 3)
        x = rows_of(source, workspace, rows)[row]
        out = rows_of(result, workspace, rows)[row]
        whole = k // BLOCK_VALUES
        for step in range(whole):
            round_step(x.ctypes.data + 4 * BLOCK_VALUES * step, out.ctypes.data + step_bytes * step)
        if k % BLOCK_VALUES:
            last = out[-BLOCK_VALUES:]
            for i in range(BLOCK_VALUES):
                last[i] = x[whole * BLOCK_VALUES + i] if i < k % BLOCK_VALUES else np.float32(0)
            round_step(last.ctypes.data, out.ctypes.data + step_bytes * whole)

    variant = f"_{arithmetic.bits}_{arithmetic.dot.name}"
    return task(round_row, variant), product_task(WeightTiles.of(ROUNDED, sweep=arithmetic.sweep), variant)


@kernel()
def _unpack(scales: Any, words: Any, bits: int, indices: Any, n: int) -> Any:
    rows = np.empty((len(indices), words.shape[1], BLOCK_VALUES), np.float32)
    rows_bits = rows.view(np.uint32)
    for at, row in enumerate(indices):
        if not 0 <= row < n:
            raise IndexError("the matrix has no such row")
        panel, column = divmod(row, PANEL)
        for step in range(words.shape[1]):
            own = words[panel, step, :, column]
            if bits == 16:
                for i in range(BLOCK_VALUES):
                    rows_bits[at, step, i] = own[i >> 1] >> 16 * (i & 1) << 16
                continue
            scale = load_half(scales[panel, step, column:].ctypes.data)
            for i in range(BLOCK_VALUES):
                byte, shift = (i, 0) if bits == 8 else (i & 15, 4 * (i >> 4))
                field = own[byte >> 2] >> 8 * (byte & 3) + shift & (1 << bits) - 1
                rows[at, step, i] = scale * np.float32(field - (1 << bits - 1))
    return rows


def _layout(bits: int, parts: Sequence[Part]) -> tuple[Arithmetic, int, int, int]:
    """The arithmetic, n, k and the bytes in all. Blocks keep their bits, unless another part has more."""
    bits = max(part.bits if isinstance(part, Blocks) else bits for part in parts)
    arithmetic = Arithmetic(bits, fastest_dot(bits))
    n = sum(map(len, parts))
    k = parts[0].shape[1]
    return arithmetic, n, k, padded(n) // PANEL * -(-k // BLOCK_VALUES) * arithmetic.step_bytes


class RoundedMatrix(Matrix):
    """W[n, k], laid out as [panel, step, the step's bytes]."""

    def __init__(self, arithmetic: Arithmetic, panels: np.ndarray, n: int, k: int) -> None:
        super().__init__(ROUNDED, panels, np.empty(0, np.float32), n, k)
        self.arithmetic = arithmetic
        self._steps = -(-k // BLOCK_VALUES)
        steps = panels.reshape(-1, self._steps, arithmetic.step_bytes)
        self._scales = steps[..., : arithmetic.scale_bytes].view(np.uint16)
        self._words = steps[..., arithmetic.scale_bytes :].view(np.uint32).reshape(len(steps), self._steps, -1, PANEL)

    @classmethod
    def of(cls, bits: int, *parts: Part) -> "RoundedMatrix":
        """`parts`, one below the other. Tensors are rounded to `bits`, which is 16, 8 or 4. Blocks stay as they are."""
        arithmetic, n, k, size = _layout(bits, parts)
        matrix = cls(arithmetic, aligned_zeros(size), n, k)
        first = 0
        for part in parts:
            if part.shape[1:] != (k,):  # the kernels check no bounds
                raise ValueError(f"expected rows of {k} values, got shape {tuple(part.shape)}")
            for rows in [part] if isinstance(part, Blocks) else part.detach().split(ROWS_AT_ONCE):
                matrix._write(first, rows)
                first += len(rows)
        return matrix

    @classmethod
    def found_in(cls, memory: np.ndarray, bits: int, *parts: Part) -> "RoundedMatrix | None":
        """`of(bits, *parts)`, if `memory` starts with its panels."""
        arithmetic, n, k, size = _layout(bits, parts)
        return cls(arithmetic, memory[:size], n, k) if size <= len(memory) else None

    def _write(self, first: int, rows: Part) -> None:
        bits = self.arithmetic.bits
        panel, column = np.divmod(np.arange(first, first + len(rows)), PANEL)
        if isinstance(rows, torch.Tensor):
            rows = pad(rows, (0, -self.k % BLOCK_VALUES))
            if bits == 16:
                words = rows.bfloat16().contiguous().view(torch.uint32).numpy()
                self._words[panel, :, :, column] = words.reshape(len(rows), self._steps, -1)
                return
            rows = round_to_blocks(rows.float().numpy(), bits)
        scales, values = (rows.in_eight_bits() if bits == 8 else rows).split()
        self._scales[panel, :, column] = scales.view(np.uint16)[..., 0]
        self._words[panel, :, :, column] = (values ^ 128 if bits == 8 else values).view(np.uint32)

    def times_into(self, program: Program, x: Rows, y: Rows) -> None:
        rounding, product = _tasks(self.arithmetic)
        # The spare floats hold a last step that is not whole.
        rounded = program.rows("rounded", self._steps * self.arithmetic.row_step_bytes // 4 + BLOCK_VALUES)
        program.add(rounding, x, self.k, rounded)
        blocks = padded(self.n) // BLOCK
        arguments = ROUNDED, self.arithmetic.step_bytes, self.panels, None, self._steps, blocks, rounded, y
        program.add(product, *arguments, tasks=blocks, for_rows=ROWS_IN_CACHE, weights=self.panels)

    def rows(self, indices: Sequence[int]) -> np.ndarray:
        rows = _unpack(self._scales, self._words, self.arithmetic.bits, np.array(indices, np.int64), self.n)
        return np.ascontiguousarray(rows.reshape(len(rows), self._steps * BLOCK_VALUES)[:, : self.k])
