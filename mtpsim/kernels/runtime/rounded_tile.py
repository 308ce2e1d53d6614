"""The inner loop of a product whose weights and inputs are both rounded, written in LLVM's vector instructions.

A step along k takes a block of 32 values. With 16 bits, both are bfloat16 and the sums are float32. With 8 or 4:

    x's integers = round(x * (127 / the block's largest |x|)),  x's scale = that largest / 127
    y = fma(the exact sum of the integers' products, the weights' scale * x's scale, y), block after block

Each y stays in one lane from first term to last, so it does not depend on the number of rows, threads or lanes.

A panel's step holds any float16 scales, one for each column, and then its words: [words, PANEL]. Integer weights are
unsigned, with half of their range added. A row's step holds its operands, and then any scale, and the word that its
sums start from, which takes that addition out again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mtpsim.kernels.runtime.cpu import LANES, PANEL
from mtpsim.kernels.runtime.dots import SHORTS, Dot, float_products, pick, short_pairs
from mtpsim.kernels.runtime.exponential import ROUNDER
from mtpsim.kernels.runtime.tile import (
    FLOATS,
    I16,
    I32,
    I64,
    WORDS,
    Fetcher,
    Operands,
    broadcast,
    call,
    load_at,
    pointer_to,
)

STEP_VALUES = 32
LARGEST = 127
LEAST_BITS = 27 << 23  # 2^-100, which stands in for a smaller largest value, so that 127 over it is finite
FLOAT = ir.FloatType()
STEP_FLOATS = ir.VectorType(FLOAT, STEP_VALUES)
STEP_WORDS = ir.VectorType(I32, STEP_VALUES)
HALVES = ir.VectorType(ir.HalfType(), LANES)


def _all(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


def _forget_memory(b: Any) -> None:
    """Otherwise LLVM keeps in registers what it could read again, and the sums lose their place there."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


def _on_stack(b: Any, kind: Any, count: int = 1) -> Any:
    """Room that LLVM may not turn into registers."""
    room = cgutils.alloca_once(b, kind, count)
    b.asm(ir.FunctionType(ir.VoidType(), [room.type]), "", "r", [room], True)
    return room


@contextmanager
def _rolled_loop(b: Any, count: int) -> Iterator[Any]:
    """LLVM is not told its length. Unrolled, its sums would be regrouped, and run out of registers."""
    end = b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [I64(count)], False)
    call(b, "llvm.assume", ir.VoidType(), b.icmp_signed(">", end, I64(0)))
    with cgutils.for_range(b, end) as loop:
        yield loop.index


@dataclass(frozen=True)
class Arithmetic:
    bits: int  # of a weight
    dot: Dot

    @property
    def is_scaled(self) -> bool:
        return self.bits < 16

    @property
    def words(self) -> int:
        """Of one column's step."""
        return STEP_VALUES * self.bits // 32

    @property
    def parts(self) -> int:
        """The words of operands that one word of weights unpacks to."""
        return self.dot.operand_bits // self.bits

    @property
    def scale_bytes(self) -> int:
        """Of a panel's step."""
        return 2 * PANEL * self.is_scaled

    @property
    def step_bytes(self) -> int:
        return self.scale_bytes + 4 * PANEL * self.words

    @property
    def operand_bytes(self) -> int:
        """Of a row's step."""
        return 4 * self.words * self.parts

    @property
    def row_step_bytes(self) -> int:
        return self.operand_bytes + 8 * self.is_scaled

    def _operand_order(self) -> list[int]:
        """The values of a step, in the order in which `_unpacked` gives their weights."""
        fields = 32 // self.bits
        order = [
            word * fields + field
            for word in range(self.words)
            for part in range(self.parts)
            for field in range(part, fields, self.parts)
        ]
        return [at // 2 + 16 * (at % 2) for at in order] if self.bits == 4 else order  # as GGUF's Q4_0 has them

    def _unpacked(self, b: Any, words: Any, part: int) -> Any:
        if self.parts == 1:
            return words
        if not self.is_scaled:  # a bfloat16 is the upper half of a float
            return b.and_(words, _all(WORDS, -65536)) if part else b.shl(words, _all(WORDS, 16))
        operand = ir.IntType(max(16, self.dot.operand_bits))  # x86 shifts no bytes
        operands = ir.VectorType(operand, 32 * LANES // operand.width)
        mask = sum(2**self.bits - 1 << at for at in range(0, operand.width, self.dot.operand_bits))
        shifted = b.lshr(b.bitcast(words, operands), _all(operands, part * self.bits))
        fields = b.and_(shifted, _all(operands, mask))
        return b.sitofp(fields, FLOATS) if self.dot.sums is FLOATS else b.bitcast(fields, WORDS)

    def rounder(self) -> Any:
        """A numba intrinsic `round_step(source, into)`, from the address of 32 floats to that of a row's step."""

        def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
            values = load_at(b, STEP_FLOATS, args[0], I64(0))
            operands = self._integers(b, values, args[1]) if self.is_scaled else self._bfloats(b, values)
            ordered = pick(b, operands, operands, self._operand_order())
            b.store(ordered, pointer_to(b, ordered.type, args[1], I64(0)), align=1)

        def round_step(_typing, source, into):  # type: ignore[no-untyped-def]
            return types.void(types.int64, types.int64), emit

        return intrinsic(round_step)

    def _bfloats(self, b: Any, values: Any) -> Any:
        """To the nearest, and a tie to the even one."""
        bits = b.bitcast(values, STEP_WORDS)
        sixteen = _all(STEP_WORDS, 16)
        carry = b.add(b.and_(b.lshr(bits, sixteen), _all(STEP_WORDS, 1)), _all(STEP_WORDS, 0x7FFF))
        is_nan = b.fcmp_unordered("uno", values, values)
        halves = b.select(is_nan, _all(STEP_WORDS, 0x7FC0), b.lshr(b.add(bits, carry), sixteen))
        return b.shl(halves, sixteen) if self.parts == 2 else b.trunc(halves, ir.VectorType(I16, STEP_VALUES))

    def _integers(self, b: Any, values: Any, into: Any) -> Any:
        """It stores the scale and the starting word. Sizes are compared as integers, so a NaN reaches the scale."""
        sizes = b.and_(b.bitcast(values, STEP_WORDS), _all(STEP_WORDS, 2**31 - 1))
        largest = call(b, f"llvm.vector.reduce.smax.v{STEP_VALUES}i32", I32, sizes)
        largest = b.bitcast(call(b, "llvm.smax.i32", I32, largest, I32(LEAST_BITS)), FLOAT)
        factor = b.insert_element(STEP_FLOATS(None), b.fdiv(FLOAT(LARGEST), largest), I32(0))
        rounder = _all(STEP_FLOATS, ROUNDER)
        rounded = b.fadd(b.fmul(values, pick(b, factor, factor, [0] * STEP_VALUES)), rounder)
        integers = b.sub(b.bitcast(rounded, STEP_WORDS), b.bitcast(rounder, STEP_WORDS))
        start = b.mul(call(b, f"llvm.vector.reduce.add.v{STEP_VALUES}i32", I32, integers), I32(-(2 ** (self.bits - 1))))
        if self.dot.sums is FLOATS:
            start = b.sitofp(start, FLOAT)
            operands = b.sitofp(integers, STEP_FLOATS)
        else:
            operands = b.trunc(integers, ir.VectorType(ir.IntType(self.dot.operand_bits), STEP_VALUES))
        if self.dot.sums is SHORTS:  # the first of a lane's two sums takes it all, and may wrap on the way
            start = b.and_(start, I32(0xFFFF))
        b.store(b.fdiv(largest, FLOAT(LARGEST)), pointer_to(b, FLOAT, into, I64(self.operand_bytes)))
        b.store(start, pointer_to(b, start.type, into, I64(self.operand_bytes + 4)))
        return operands

    def _as_floats(self, b: Any, sums: Any) -> Any:
        if self.dot.sums is SHORTS:
            sums = short_pairs(b, sums, _all(SHORTS, 1))
        return sums if self.dot.sums is FLOATS else b.sitofp(sums, FLOATS)

    def sweep(self, b: Any, kind: int, rows: int, panels: list[int], o: Operands, streams: bool = False) -> None:
        """One loop along k that computes `rows` rows of the given panels."""
        fetcher = Fetcher(b, kind, rows, panels, o, streams)
        vectors = [(panel, half) for panel in panels for half in (0, 1)]
        sums = [[cgutils.alloca_once_value(b, self.dot.sums(None)) for _ in vectors] for _ in range(rows)]
        totals = sums
        if self.is_scaled:  # the registers hold a step's sums, and the stack the totals
            stack = _on_stack(b, FLOATS, rows * len(vectors))
            totals = [
                [b.gep(stack, [I32(row * len(vectors) + at)]) for at in range(len(vectors))] for row in range(rows)
            ]
            for total in (total for own in totals for total in own):
                b.store(FLOATS(None), total)

        with cgutils.for_range(b, o.steps) as step:
            weights = {panel: b.add(fetcher.starts[panel], b.mul(step.index, I64(self.step_bytes))) for panel in panels}
            first = b.add(o.x, b.mul(step.index, I64(self.row_step_bytes)))
            inputs = [b.add(first, b.mul(o.x_stride, I64(row))) for row in range(rows)]
            ahead = fetcher.offset_for(step.index)
            if self.is_scaled:
                fetcher.fetch(ahead, self.scale_bytes)
                for x, own in zip(inputs, sums, strict=True):
                    start = broadcast(b, load_at(b, I32, x, I64(self.operand_bytes + 4)))
                    for running in own:
                        b.store(b.bitcast(start, self.dot.sums), running)

            with _rolled_loop(b, self.words) as word:
                at = b.add(b.mul(word, I64(4 * PANEL)), I64(self.scale_bytes))
                fetcher.fetch(b.add(ahead, at), 4 * PANEL)
                for part in reversed(range(self.parts)):  # vdpbf16ps, too, takes the upper half first
                    words = [
                        load_at(b, WORDS, weights[panel], b.add(at, I64(4 * LANES * half))) for panel, half in vectors
                    ]
                    operands = [self._unpacked(b, own, part) for own in words]
                    place = b.add(b.mul(word, I64(4 * self.parts)), I64(4 * part))
                    for x, own in zip(inputs, sums, strict=True):
                        spread = broadcast(b, load_at(b, I32, x, place))
                        for operand, running in zip(operands, own, strict=True):
                            b.store(self.dot.add_products(b, b.load(running), operand, spread), running)
                    _forget_memory(b)

            if self.is_scaled:
                scales = [
                    b.fpext(load_at(b, HALVES, weights[panel], I64(2 * LANES * half)), FLOATS)
                    for panel, half in vectors
                ]
                for x, own, own_totals in zip(inputs, sums, totals, strict=True):
                    x_scale = broadcast(b, load_at(b, FLOAT, x, I64(self.operand_bytes)))
                    for scale, running, total in zip(scales, own, own_totals, strict=True):
                        exact = self._as_floats(b, b.load(running))
                        b.store(float_products(b, b.load(total), b.fmul(scale, x_scale), exact), total)

        for row, own in enumerate(totals):
            for vector, total in enumerate(own, start=2 * panels[0]):
                at = b.add(b.mul(o.y_stride, I64(row)), I64(4 * LANES * vector))
                b.store(b.load(total), pointer_to(b, FLOATS, o.y, at), align=1)
