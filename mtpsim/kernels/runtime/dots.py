"""The one step of a rounded product that differs from CPU to CPU: adding a few products to each lane of a sum.

A lane is a 32-bit word of one, two or four operands. With 8-bit or 4-bit weights, which are unsigned, every dot gives
the same exact integers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from mtpsim.kernels.runtime.cpu import FEATURES, INSTRUCTION_SET, LANES
from mtpsim.kernels.runtime.tile import (
    FLOATS,
    I8,
    I16,
    I32,
    NARROW_QUAD_PRODUCTS,
    QUAD_PRODUCTS,
    WORDS,
    call,
    quad_products,
)

IS_X86 = INSTRUCTION_SET in ("AVX2", "AVX-512")
FITS_REGISTER = LANES == 8 or INSTRUCTION_SET == "AVX-512"  # on x86, a vector does
PAIR_PRODUCTS = "llvm.x86.avx512bf16.dpbf16ps.512" if "avx512bf16" in FEATURES and LANES == 16 else None
BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)


class Dot(NamedTuple):
    name: str
    operand_bits: int
    sums: Any  # their LLVM type
    add_products: Callable[[Any, Any, Any, Any], Any]  # (builder, sums, words of weights, words of x)


def pick(b: Any, first: Any, second: Any, places: list[int]) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(places))(places))


def _x86_pairs(b: Any, narrow: str, wide: str, result: Any, first: Any, second: Any) -> Any:
    """LLVM does not split an x86 instruction as it does its own, so MTPSIM_LANES=16 on AVX2 needs that done here."""
    if FITS_REGISTER:
        return call(b, narrow if LANES == 8 else wide, result, first, second)
    count = first.type.count // 2
    half = ir.VectorType(result.element, result.count // 2)
    places = [[*range(at, at + count)] for at in (0, count)]
    low, high = (call(b, narrow, half, pick(b, first, first, own), pick(b, second, second, own)) for own in places)
    return pick(b, low, high, [*range(result.count)])


def byte_pairs(b: Any, unsigned: Any, signed: Any) -> Any:
    """Each two neighbouring products of bytes, added in 16 bits."""
    names = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx512.pmaddubs.w.512"
    return _x86_pairs(b, *names, SHORTS, b.bitcast(unsigned, BYTES), b.bitcast(signed, BYTES))


def short_pairs(b: Any, first: Any, second: Any) -> Any:
    """Each two neighbouring products of 16-bit values, added in 32 bits."""
    names = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"
    return _x86_pairs(b, *names, WORDS, b.bitcast(first, SHORTS), b.bitcast(second, SHORTS))


def settled(b: Any, sums: Any) -> Any:
    """Otherwise LLVM regroups the sums of several steps, and runs out of registers."""
    if not FITS_REGISTER:
        return sums
    return b.asm(ir.FunctionType(sums.type, [sums.type]), "", "=x,0" if LANES == 8 else "=v,0", [sums], True)


def float_products(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    return call(b, f"llvm.fma.v{LANES}f32", FLOATS, b.bitcast(x, FLOATS), b.bitcast(weights, FLOATS), sums)


def _bfloat_products(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    if PAIR_PRODUCTS:
        return call(b, PAIR_PRODUCTS, FLOATS, sums, weights, x)
    upper = WORDS([-65536] * LANES)
    sums = float_products(b, sums, b.and_(weights, upper), b.and_(x, upper))
    return float_products(b, sums, b.shl(weights, WORDS([16] * LANES)), b.shl(x, WORDS([16] * LANES)))


def _byte_products(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    return settled(b, b.add(sums, byte_pairs(b, weights, x)))


def _short_products(b: Any, sums: Any, weights: Any, x: Any) -> Any:
    return settled(b, b.add(sums, short_pairs(b, weights, x)))


# Where the CPU lacks their instruction, these two run slowly on a stand-in, so that any CPU can test all around it.
VNNI = Dot("vnni", 8, WORDS, quad_products)
BFLOAT_PAIRS = Dot("bfloat_pairs", 16, FLOATS, _bfloat_products)
# For 4-bit weights only. A block's sum is at most 32 x 8 x 127, which 16 bits hold.
BYTE_PAIRS = Dot("byte_pairs", 8, SHORTS, _byte_products)
SHORT_PAIRS = Dot("short_pairs", 16, WORDS, _short_products)
# For any CPU. A block's sums of integers stay below 2^24, so float32 holds them exactly.
PORTABLE = Dot("portable", 32, FLOATS, float_products)


def fastest_dot(bits: int) -> Dot:
    """For weights of 16 bits (bfloat16), 8 or 4."""
    if bits == 16:
        return BFLOAT_PAIRS if PAIR_PRODUCTS else PORTABLE
    if QUAD_PRODUCTS or NARROW_QUAD_PRODUCTS:
        return VNNI
    if IS_X86:
        return BYTE_PAIRS if bits == 4 else SHORT_PAIRS
    return PORTABLE
