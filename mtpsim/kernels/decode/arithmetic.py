"""Multiplying and adding in registers, and nothing else: the floor under a pass of many rows."""

from functools import reduce
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mtpsim.kernels.runtime.cpu import LANES
from mtpsim.kernels.runtime.program import Program, rows_of, task
from mtpsim.kernels.runtime.tile import FLOATS, I64, call, load_at, pointer_to

CHAINS = 12  # of sums that do not wait for each other, as in a tile
STEPS = 50_000
TASKS = 256
MULTIPLY_ADDS = TASKS * STEPS * CHAINS * LANES


@intrinsic
def _chains(_typing: Any, values: Any, result: Any) -> Any:
    """`values` holds a vector of factors, and one that each sum starts from. The result is a vector."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        factor, *starts = (load_at(b, FLOATS, args[0], I64(4 * LANES * index)) for index in range(1 + CHAINS))
        sums = [cgutils.alloca_once_value(b, start) for start in starts]
        with cgutils.for_range(b, I64(STEPS)):
            for total in sums:
                b.store(call(b, f"llvm.fma.v{LANES}f32", FLOATS, factor, factor, b.load(total)), total)
        b.store(reduce(b.fadd, map(b.load, sums)), pointer_to(b, FLOATS, args[1], I64(0)), align=1)

    return types.void(types.int64, types.int64), emit


@task
def _multiply(arguments: Any, workspace: int, rows: int, index: int) -> None:
    values = rows_of(arguments[0], workspace, rows)
    results = rows_of(arguments[1], workspace, rows)
    _chains(np.int64(values.ctypes.data), np.int64(results.ctypes.data + 4 * LANES * index))


class Multiplier:
    def __init__(self) -> None:
        self._program = program = Program()
        self._values = program.rows("values", (1 + CHAINS) * LANES)
        self._results = program.rows("y", TASKS * LANES)
        program.add(_multiply, self._values, self._results, tasks=TASKS)

    def __call__(self) -> float:
        """It does MULTIPLY_ADDS of 1 x 1 in float32, and returns their sum."""
        values = (np.arange(self._values.width) < LANES)[None]
        return float(self._program.run({self._values: values})[self._results].sum(dtype=np.float64))
