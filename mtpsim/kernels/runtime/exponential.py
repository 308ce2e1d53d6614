"""e^x for a row of floats, written in LLVM's vector instructions, and the gate and softmax that are made from it.

Left to itself, LLVM takes one narrow vector at a time and waits on each step of the polynomial.
A value's result does not depend on its place in the row, or on the number of lanes.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import PANEL
from mtpsim.kernels.runtime.tile import I32, I64, call, pointer_to

# Each fills two registers, which hide each other's waits.
FLOATS = ir.VectorType(ir.FloatType(), PANEL)
WORDS = ir.VectorType(I32, PANEL)
LARGEST_POWER = 87
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits
LN2_PARTS = 0.693359375, -2.1219444005469057e-4  # the first is exact


def _spread(b: Any, kind: Any, scalar: Any) -> Any:
    return b.shuffle_vector(b.insert_element(kind(None), scalar, I32(0)), kind(None), WORDS(None))


def _exp(b: Any, x: Any) -> Any:
    """2^n times a Taylor polynomial of what is left."""

    def fma(*terms: Any) -> Any:
        vectors = (FLOATS([term] * PANEL) if isinstance(term, float) else term for term in terms)
        return call(b, f"llvm.fma.v{PANEL}f32", FLOATS, *vectors)

    rounded = fma(x, math.log2(math.e), ROUNDER)
    n = b.fsub(rounded, FLOATS([ROUNDER] * PANEL))
    for part in LN2_PARTS:
        x = fma(n, -part, x)
    total = 1 / math.factorial(7)
    for power in reversed(range(7)):
        total = fma(total, x, 1 / math.factorial(power))
    exponent = b.add(b.bitcast(rounded, WORDS), WORDS([127] * PANEL))
    return b.fmul(total, b.bitcast(b.shl(exponent, WORDS([23] * PANEL)), FLOATS))


@intrinsic
def _exp_along(_typing, source, result, length, shift, scale, least):  # type: ignore[no-untyped-def]
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        source, result, length = args[:3]
        shift, scale, least = (_spread(b, FLOATS, scalar) for scalar in args[3:])
        most = FLOATS([LARGEST_POWER] * PANEL)
        whole = b.and_(length, I64(-PANEL))

        def results(values: Any) -> Any:
            x = b.fmul(b.fsub(values, shift), scale)
            counts = b.fcmp_ordered(">", x, least)
            x = b.select(counts, x, least)
            return b.select(counts, _exp(b, b.select(b.fcmp_ordered("<", x, most), x, most)), FLOATS(None))

        def places(first: Any) -> list[Any]:
            return [pointer_to(b, FLOATS, base, b.mul(first, I64(4))) for base in (source, result)]

        with cgutils.for_range_slice(b, I64(0), whole, I64(PANEL)) as (first, _):
            taken, into = places(first)
            b.store(results(b.load(taken, align=1)), into, align=1)
        with b.if_then(b.icmp_signed("<", whole, length)):
            (taken, into) = places(whole)
            left = b.trunc(b.sub(length, whole), I32)
            inside = b.icmp_signed("<", WORDS(list(range(PANEL))), _spread(b, WORDS, left))
            values = call(b, f"llvm.masked.load.v{PANEL}f32.p0", FLOATS, taken, I32(4), inside, shift)
            call(b, f"llvm.masked.store.v{PANEL}f32.p0", ir.VoidType(), results(values), into, I32(4), inside)

    return types.void(*[types.int64] * 3, *[types.float32] * 3), emit


@kernel()
def exp_into(x: Any, shift: Any, scale: Any, least: Any, out: Any) -> None:
    """out = e^((x - shift) * scale), within a unit in the last place. `out` sets the length, and may be `x`.

    A power that is not above `least`, which is -LARGEST_POWER or more, gives 0. Past LARGEST_POWER the result is level.
    """
    _exp_along(x.ctypes.data, out.ctypes.data, len(out), shift, scale, least)


@kernel(forceinline=True)
def exp_of_negated(x: Any, out: Any) -> None:
    exp_into(x, np.float32(0), np.float32(-1), np.float32(-LARGEST_POWER), out)


@kernel()
def swiglu_row(gates_then_ups: Any, out: Any) -> None:
    """out = silu(gate) * up"""
    exp_of_negated(gates_then_ups, out)
    ups = gates_then_ups[len(out) :]
    for i in range(len(out)):
        out[i] = gates_then_ups[i] / (np.float32(1) + out[i]) * ups[i]


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def largest(x: Any) -> Any:
    # As integers, floats sort by magnitude; flipping a negative's bits makes that their own order.
    bits = x.view(np.int32)
    top = np.int32(-(2**31))
    for i in range(len(bits)):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
    return np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(np.float32)


@kernel(fastmath={"reassoc"})
def sum_of(x: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i]
    return total


@kernel()
def total_weight(x: Any, top: Any, scale: Any) -> Any:
    """The sum of exp((x - top) * scale)."""
    weights = np.empty(len(x), np.float32)
    exp_into(np.ascontiguousarray(x), top, scale, np.float32(-LARGEST_POWER), weights)
    return sum_of(weights)
