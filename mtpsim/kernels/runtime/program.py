"""A whole pass, written down once as stages and then run in one call, for any number of rows.

A pass reads more weights than the CPU's caches hold, so the interpreter is cold after it, and slow to return to.
All that changes from run to run lies in a workspace of its own, so threads may share a program.
"""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import carray, types

from mtpsim.kernels.runtime.compiler import callback, kernel
from mtpsim.kernels.runtime.cpu import TILE_ROWS
from mtpsim.kernels.runtime.pool import run_stages
from mtpsim.kernels.runtime.scalars import floats_at
from mtpsim.kernels.runtime.workers import ARGUMENTS, WEIGHTS

MOST_ARGUMENTS = 8
EVERY_STAGE = slice(None)

Task = Callable[[], Any]


def task(function: Callable[[Any, int, int, int], None], variant: str = "") -> Task:
    """function(arguments, workspace, rows, index), compiled when a program first takes it in.

    Machine code is kept under the function's name, so each closure of one function needs a `variant` of its own.
    """
    function.__name__ += variant
    function.__qualname__ += variant
    signature = types.void(types.CPointer(types.int64), types.int64, types.int64, types.int64)
    return cache(lambda: callback(function, signature))


class Rows(NamedTuple):
    """A buffer in the workspace, with `width` floats for each row. The buffers before it have `start` in all."""

    start: int
    width: int

    @property
    def stride(self) -> int:
        return -(-self.width // 16) * 16


@kernel(forceinline=True)
def address_of(buffer: int, workspace: int, rows: int) -> int:
    """`buffer` is the argument that stands for a Rows. Each has room for whole tiles."""
    return workspace + 4 * ((rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS) * (buffer >> 32)


@kernel(forceinline=True)
def rows_of(buffer: int, workspace: int, rows: int) -> Any:
    return carray(floats_at(address_of(buffer, workspace, rows)), (rows, buffer & 0xFFFFFFFF))


@kernel(forceinline=True)
def as_float(argument: int) -> Any:
    return np.int32(argument).view(np.float32)


class Workspace:
    def __init__(self, rows: int, width: int) -> None:
        self._rows = rows
        self._room = -(-rows // TILE_ROWS) * TILE_ROWS
        spare = np.empty(self._room * width + 16, np.float32)
        self.floats = spare[-spare.ctypes.data // 4 % 16 :]  # from a cache line's start, so that no two tasks share one

    def __getitem__(self, buffer: Rows) -> np.ndarray:
        first = self._room * buffer.start
        stride = buffer.stride
        return self.floats[first : first + self._rows * stride].reshape(self._rows, stride)[:, : buffer.width]


class Program:
    def __init__(self) -> None:
        self._buffers: dict[tuple[str, int], Rows] = {}
        self._stages: list[list[int]] = []
        self._arrays: list[np.ndarray] = []  # the stages hold only their addresses
        self._width = 0

    def rows(self, name: str, width: int) -> Rows:
        """The same name and width give the same buffer."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = buffer = Rows(self._width, width)
            self._width += buffer.stride
        return self._buffers[name, width]

    def add(
        self,
        work: Task,
        *arguments: Rows | np.ndarray | float | None,
        tasks: int = 1,
        for_rows: int = 1,
        weights: np.ndarray | None = None,
    ) -> None:
        """A stage of `tasks` tasks for every `for_rows` rows. Each task reads an equal part of `weights`, in order."""
        fetch = [0, 0, 0] if weights is None else [weights.ctypes.data, tasks, weights.nbytes // tasks]
        numbers = [*map(self._number, arguments), *[0] * (MOST_ARGUMENTS - len(arguments))]
        self._stages.append([work().address, tasks, for_rows, *fetch, *numbers])

    def _number(self, argument: Rows | np.ndarray | float | None) -> int:
        if isinstance(argument, Rows):
            return argument.start << 32 | argument.stride
        if isinstance(argument, np.ndarray):
            if not argument.flags.c_contiguous or (argument.dtype.kind == "f" and argument.dtype != np.float32):
                raise ValueError(f"a kernel reads contiguous float32, and would overrun this {argument.dtype} array")
            self._arrays.append(argument)
            return argument.ctypes.data
        return int(np.float32(argument).view(np.int32)) if isinstance(argument, float) else int(argument or 0)

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.array(self._stages, np.int64)
        for index in reversed(range(len(table) - 1)):
            if not table[index, WEIGHTS]:
                table[index, WEIGHTS:ARGUMENTS] = table[index + 1, WEIGHTS:ARGUMENTS]
        return table

    def __len__(self) -> int:
        return len(self._stages)

    def run(self, inputs: Mapping[Rows, np.ndarray], stages: slice = EVERY_STAGE) -> Workspace:
        rows = len(next(iter(inputs.values())))
        workspace = Workspace(rows, self._width)
        for buffer, values in inputs.items():
            if values.shape != (rows, buffer.width):  # the kernels check no bounds
                raise ValueError(f"expected rows of {buffer.width} values, {rows} of them, got shape {values.shape}")
            workspace[buffer][:] = values
        run_stages(self._table[stages], workspace.floats, rows)
        return workspace
