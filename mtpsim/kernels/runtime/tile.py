"""The inner loop of every product, written in LLVM's vector instructions.

A tile is y[rows, BLOCK] = x[rows, k] @ w[k, BLOCK], for a few rows. Weights are widened
in registers and each sum stays in one lane of one register from first term to last. So a result is
the same chain of fused multiply-adds whatever the number of rows, threads or lanes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mtpsim.kernels.runtime.cpu import (
    FEATURES,
    FETCHES_PAST_CACHES,
    LANES,
    ONE_SWEEP_ROWS,
    PANEL,
    TALL_TILE_ROWS,
    TILE_ROWS,
)

# How weights are held. QUADS (of int8) are for training only: x is rounded too (see int8_gemm.py).
# ROUNDED ones have a loop of their own, in rounded_tile.py.
FP32, BF16, FP16, INT8, QUADS, ROUNDED = range(6)
STEP_BYTES = (4, 2, 2, 1, 4)  # of one column, for one step along k

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(I32, LANES)
QUAD_PRODUCTS = "llvm.x86.avx512.vpdpbusd.512" if "avx512vnni" in FEATURES and LANES == 16 else None
NARROW_QUAD_PRODUCTS = "llvm.x86.avx512.vpdpbusd.256" if "avxvnni" in FEATURES and LANES == 8 else None


class Operands(NamedTuple):
    """LLVM values. Addresses and strides are in bytes."""

    w: Any
    panel_stride: Any
    x: Any
    x_stride: Any
    steps: Any
    y: Any
    y_stride: Any
    ahead: Any  # step i prefetches w + ahead + i * pace / 16, for each panel
    pace: Any


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def pointer_to(b: Any, kind: Any, base: Any, offset: Any) -> Any:
    return b.bitcast(b.gep(b.inttoptr(base, I8.as_pointer()), [offset]), kind.as_pointer())


def load_at(b: Any, kind: Any, base: Any, offset: Any) -> Any:
    return b.load(pointer_to(b, kind, base, offset), align=1)


def broadcast(b: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, WORDS([0] * LANES))


@intrinsic
def fetch(_typing, address):  # type: ignore[no-untyped-def]
    """Into the second-level cache."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        call(b, "llvm.prefetch.p0", ir.VoidType(), b.inttoptr(args[0], I8.as_pointer()), I32(0), I32(2), I32(1))

    return types.void(types.int64), emit


def _panel_step(b: Any, kind: int, panel: Any, step: Any) -> list[Any]:
    """One step of one panel, as two vectors."""
    at = b.mul(step, I64(PANEL * STEP_BYTES[kind]))
    if kind == BF16:  # a word holds columns i and i + LANES, and a bf16 is the top half of a float
        words = load_at(b, WORDS, panel, at)
        halves = b.shl(words, WORDS([16] * LANES)), b.and_(words, WORDS([-65536] * LANES))
        return [b.bitcast(half, FLOATS) for half in halves]
    stored, widen = {
        FP32: (FLOATS, b.bitcast),
        FP16: (ir.VectorType(ir.HalfType(), LANES), b.fpext),
        INT8: (ir.VectorType(I8, LANES), b.sitofp),
        QUADS: (WORDS, lambda quads, _: quads),
    }[kind]
    return [
        widen(load_at(b, stored, panel, b.add(at, I64(half * LANES * STEP_BYTES[kind]))), FLOATS) for half in (0, 1)
    ]


def quad_products(b: Any, total: Any, weights: Any, spread: Any) -> Any:
    """Add to each lane the products of its four bytes. Those of the weights are unsigned, and those of x signed."""
    if instruction := QUAD_PRODUCTS or NARROW_QUAD_PRODUCTS:
        return call(b, instruction, WORDS, total, weights, spread)
    top = WORDS([24] * LANES)
    for shift in (WORDS([bits] * LANES) for bits in (0, 8, 16, 24)):
        total = b.add(total, b.mul(b.lshr(b.shl(weights, shift), top), b.ashr(b.shl(spread, shift), top)))
    return total


def _multiply_add(b: Any, kind: int, word: Any, weights: Any, total: Any) -> Any:
    spread = broadcast(b, word)
    if kind == QUADS:
        return quad_products(b, total, weights, spread)
    return call(b, f"llvm.fma.v{LANES}f32", FLOATS, b.bitcast(spread, FLOATS), weights, total)


class Fetcher:
    """Prefetches for a sweep of some panels.

    With `streams`, fetching that passes the end of a panel goes on in the panel that takes its place in the next tile.
    """

    def __init__(self, b: Any, kind: int, rows: int, panels: list[int], o: Operands, streams: bool) -> None:
        self._b = b
        self._panels = panels
        self._o = o
        self._streams = streams
        self.starts = [b.add(o.w, b.mul(o.panel_stride, I64(panel))) for panel in range(max(2, len(panels)))]
        # A target's weights are used once, at once. A drafter's, in int8, are wanted again by its next step.
        self._is_passing = FETCHES_PAST_CACHES and kind != INT8 and (streams or rows > TILE_ROWS)
        self._is_shared = streams and len(panels) == 1  # each of the two sweeps then fetches half of both panels

    def offset_for(self, step: Any) -> Any:
        b = self._b
        o = self._o
        if self._is_shared:
            progress = b.lshr(b.mul(b.add(step, b.mul(o.steps, I64(self._panels[0]))), o.pace), I64(5))
        else:
            progress = b.lshr(b.mul(step, o.pace), I64(4))
        ahead = b.add(o.ahead, progress)
        if self._streams:
            jump = b.mul(o.panel_stride, I64(len(self.starts) - 1))
            ahead = b.add(ahead, b.select(b.icmp_signed("<", ahead, o.panel_stride), I64(0), jump))
        return ahead

    def fetch(self, offset: Any, size: int) -> None:
        """`size` bytes of each panel."""
        b = self._b
        for start in self.starts if self._is_shared else [self.starts[panel] for panel in self._panels]:
            for line in range(0, size, 64):
                address = pointer_to(b, I8, start, b.add(offset, I64(line)))
                call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(0 if self._is_passing else 3), I32(1))


def _sweep(b: Any, kind: int, rows: int, panels: list[int], o: Operands, streams: bool = False) -> None:
    """One loop along k that computes `rows` rows of the given panels."""
    zero = WORDS([0] * LANES) if kind == QUADS else FLOATS([0.0] * LANES)
    sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2 * len(panels))] for _ in range(rows)]
    fetcher = Fetcher(b, kind, rows, panels, o, streams)

    def take(step: Any) -> None:
        weights = [vector for panel in panels for vector in _panel_step(b, kind, fetcher.starts[panel], step)]
        for row in range(rows):
            if kind == QUADS:  # the rows of a tile are interleaved
                word = load_at(b, I32, o.x, b.add(b.mul(step, I64(4 * TILE_ROWS)), I64(4 * row)))
            else:
                word = load_at(b, I32, b.add(o.x, b.mul(o.x_stride, I64(row))), b.mul(step, I64(4)))
            for weight, total in zip(weights, sums[row], strict=True):
                b.store(_multiply_add(b, kind, word, weight, b.load(total)), total)

    # With few rows, fetching is much of a step's work. So where two steps share a cache line, they share a fetch.
    together = 2 if rows <= 4 and PANEL * STEP_BYTES[kind] < 64 else 1
    whole = b.and_(o.steps, I64(-together))
    with cgutils.for_range_slice(b, I64(0), whole, I64(together)) as (first, _):
        fetcher.fetch(fetcher.offset_for(first), PANEL * STEP_BYTES[kind])
        for later in range(together):
            take(b.add(first, I64(later)))
    if together > 1:
        with b.if_then(b.icmp_signed("<", whole, o.steps)):
            take(whole)
    for row in range(rows):
        for vector, total in enumerate(sums[row], start=2 * panels[0]):
            result = b.sitofp(b.load(total), FLOATS) if kind == QUADS else b.load(total)
            at = b.add(b.mul(o.y_stride, I64(row)), I64(4 * LANES * vector))
            b.store(result, pointer_to(b, FLOATS, o.y, at), align=1)


def _tiles_for(
    *kinds: int,
    sweep: Callable[..., None] = _sweep,
    heights: Sequence[int] = range(1, TILE_ROWS + 1),
    streams: bool = False,
    two_blocks: bool = False,
) -> Any:
    """A numba intrinsic `tile(kind, rows, *operands)` with a loop of its own for each kind and row count."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        done = b.append_basic_block()
        cases = b.switch(b.add(b.mul(args[0], I64(16)), args[1]), done)
        for kind in kinds:
            for rows in heights:
                b.position_at_end(b.append_basic_block())
                cases.add_case(I64(16 * kind + rows), b.block)
                for panels in [[0, 1, 2, 3]] if two_blocks else [[0, 1]] if rows <= ONE_SWEEP_ROWS else [[0], [1]]:
                    sweep(b, kind, rows, panels, Operands(*args[2:]), streams)
                b.branch(done)
        b.position_at_end(done)

    def tile(_typing, kind, rows, w, panel_stride, x, x_stride, steps, y, y_stride, ahead, pace):  # type: ignore[no-untyped-def]
        return types.void(*[types.int64] * 11), emit

    return intrinsic(tile)


class WeightTiles(NamedTuple):
    usual: Any
    lone: Any  # for a product of one tile, which waits on memory: two streams are served faster than one
    tall: Any  # where two tiles would each read and widen the weights, this does so once
    row: Any  # one row leaves registers for two blocks, and narrow vectors need four streams to keep up with memory

    @classmethod
    def of(cls, *kinds: int, sweep: Callable[..., None] = _sweep) -> "WeightTiles":
        return cls(
            usual=_tiles_for(*kinds, sweep=sweep),
            lone=_tiles_for(*kinds, sweep=sweep, streams=True),
            tall=_tiles_for(*kinds, sweep=sweep, heights=range(TILE_ROWS + 1, TALL_TILE_ROWS + 1)),
            row=_tiles_for(*kinds, sweep=sweep, heights=[1], streams=True, two_blocks=True),
        )


FLOAT_TILES = WeightTiles.of(FP32, BF16, FP16, INT8)
lone_weight_tile = FLOAT_TILES.lone
cache_tile = _tiles_for(FP32, FP16)
int8_tile = _tiles_for(QUADS, heights=[TILE_ROWS])
