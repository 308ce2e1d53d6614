"""A tile of int8 products for x86 CPUs without VNNI, which can only sum them in 16 bits.

A column has two 16-bit sums, for the first and the last two values of each word. They are widened after every run of
steps. hadamard.py rounds so that none can overflow: a pair of products is at most 2 x (2 x LARGEST) x LARGEST, and
the values that meet in one sum have a length of at most LONGEST in each operand, which bounds it by Cauchy-Schwarz.

Weights are unsigned, with OFFSET added. A sum starts at minus all that the offset will add, and may wrap on the way.
"""

from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mtpsim.kernels.runtime.cpu import BLOCK, INSTRUCTION_SET, LANES, ONE_SWEEP_ROWS, PANEL, TILE_ROWS
from mtpsim.kernels.runtime.dots import BYTES, SHORTS, byte_pairs, pick, settled, short_pairs
from mtpsim.kernels.runtime.tile import (
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    QUAD_PRODUCTS,
    WORDS,
    Operands,
    broadcast,
    call,
    load_at,
    pointer_to,
)

NO_VNNI = (INSTRUCTION_SET, LANES) in (("AVX2", 8), ("AVX-512", 8), ("AVX-512", 16)) and not QUAD_PRODUCTS
LARGEST, OFFSET = (90, 90) if NO_VNNI else (127, 128)
STEPS_A_FETCH = 4  # they are written out in full, between two fetches of the next block
RUN_STEPS = 16
LONGEST = 178  # rounding lengthens the 32 values by less than 3, and 181 x 181 fits


@intrinsic
def store_starts(_typing, x, into):  # type: ignore[no-untyped-def]
    """A word for each row of a tile, with the two sums that it starts the run at `x` from."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        if not NO_VNNI:
            return
        offsets = BYTES([OFFSET] * BYTES.count)
        vectors = RUN_STEPS * TILE_ROWS // LANES
        added = [byte_pairs(b, offsets, load_at(b, BYTES, args[0], I64(4 * LANES * index))) for index in range(vectors)]
        low, middle, high = (reduce(b.add, added[index::3]) for index in range(3))  # three vectors hold whole steps
        halves = pick(b, low, middle, [*range(2 * PANEL)]), pick(b, high, high, [*range(2 * PANEL)])
        steps = [pick(b, *halves, [*range(at, at + 2 * TILE_ROWS)]) for at in range(0, 3 * PANEL, 2 * TILE_ROWS)]
        words = b.neg(reduce(b.add, steps))
        b.store(words, pointer_to(b, words.type, args[1], I64(0)), align=4)

    return types.void(types.int64, types.int64), emit


def _spread(b: Any, base: Any, offset: Any, kind: Any) -> Any:
    """The word at an address, in every lane."""
    return b.bitcast(broadcast(b, load_at(b, I32, base, offset)), kind)


def _run(b: Any, o: Operands, panels: list[int], first: Any, starts: Any) -> None:
    """Add the panels' run from step `first` to y, which holds int32."""
    sums = [[cgutils.alloca_once(b, SHORTS) for _ in range(2 * len(panels))] for _ in range(TILE_ROWS)]
    for row, row_sums in enumerate(sums):
        for total in row_sums:
            b.store(_spread(b, starts, I64(4 * row), SHORTS), total)
    tops = [b.add(o.w, b.mul(o.panel_stride, I64(panel))) for panel in panels]
    with cgutils.for_range(b, I64(RUN_STEPS // STEPS_A_FETCH)) as loop:
        base = b.add(first, b.mul(loop.index, I64(STEPS_A_FETCH)))
        for w, line in product(tops, range(0, 4 * PANEL, 64)):
            address = pointer_to(b, I8, b.add(w, o.ahead), b.add(b.lshr(b.mul(base, o.pace), I64(4)), I64(line)))
            call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
        for step in (b.add(base, I64(more)) for more in range(STEPS_A_FETCH)):
            at = b.mul(step, I64(4 * PANEL))
            weights = [load_at(b, BYTES, w, b.add(at, I64(half))) for w, half in product(tops, (0, 4 * LANES))]
            for row, row_sums in enumerate(sums):
                values = _spread(b, o.x, b.add(b.mul(step, I64(4 * TILE_ROWS)), I64(4 * row)), BYTES)
                for weight, total in zip(weights, row_sums, strict=True):
                    b.store(settled(b, b.add(b.load(total), byte_pairs(b, weight, values))), total)
    for row, row_sums in enumerate(sums):
        for vector, total in enumerate(row_sums, start=2 * panels[0]):
            widened = short_pairs(b, b.load(total), SHORTS([I16(1)] * PANEL))
            into = _result(b, o, row, vector)
            b.store(b.add(b.load(into, align=1), widened), into, align=1)


def _result(b: Any, o: Operands, row: int, vector: int) -> Any:
    return pointer_to(b, WORDS, o.y, b.add(b.mul(o.y_stride, I64(row)), I64(4 * LANES * vector)))


@intrinsic
def no_vnni_tile(_typing, w, panel_stride, x, starts, steps, y, y_stride, ahead, pace):  # type: ignore[no-untyped-def]
    """As tile.py's int8_tile, but the offset is already taken out. `steps` makes whole runs, each with `starts`."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        if not NO_VNNI:
            return
        w, panel_stride, x, all_starts, *others = args
        o = Operands(w, panel_stride, x, None, *others)  # the rows of a tile are interleaved, and have no stride
        results = [_result(b, o, row, vector) for row in range(TILE_ROWS) for vector in range(BLOCK // LANES)]
        for result in results:
            b.store(WORDS(None), result, align=1)
        with cgutils.for_range_slice(b, I64(0), o.steps, I64(RUN_STEPS)) as (first, run):
            starts = b.add(all_starts, b.mul(run, I64(4 * TILE_ROWS)))
            for panels in [[0, 1]] if TILE_ROWS <= ONE_SWEEP_ROWS else [[0], [1]]:
                _run(b, o, panels, first, starts)
        for result in results:
            b.store(b.bitcast(b.sitofp(b.load(result, align=1), FLOATS), WORDS), result, align=1)

    return types.void(*[types.int64] * 9), emit
