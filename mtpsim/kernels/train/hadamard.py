"""Rounding rows to int8 after a Hadamard transform, which spreads each outlier over 16 values.

Both operands of a product are turned in the same way along the summed axis, so the product is unchanged.
The idea is QuaRot's (Ashkboos et al., 2024).
"""

from typing import Any

import numpy as np
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import LANES, TILE_ROWS
from mtpsim.kernels.runtime.scalars import floats_at
from mtpsim.kernels.runtime.tile import FLOATS, I32, I64, WORDS, broadcast, call, fetch, load_at, pointer_to
from mtpsim.kernels.train.int8_no_vnni import LARGEST, LONGEST, NO_VNNI, OFFSET, RUN_STEPS

PARTS = 16  # a row is cut into this many parts, and the values at one place in all of them are mixed
ROWS_AT_ONCE = 96  # whole groups, for tiles and for panels
_IS_LOW = np.tile(np.array([1, 1, 0, 0], np.float32), RUN_STEPS)


@intrinsic
def _mix(_typing, source, source_stride, result, result_stride, length):  # type: ignore[no-untyped-def]
    """Strides are in bytes, between parts of `length` floats. `length` is at least LANES."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        source, source_stride, result, result_stride, length = args
        last = b.sub(length, I64(LANES))
        with cgutils.for_range_slice(b, I64(0), length, I64(LANES)) as (first, _):
            at = b.mul(b.select(b.icmp_signed("<", first, last), first, last), I64(4))
            parts = [load_at(b, FLOATS, source, b.add(at, b.mul(source_stride, I64(i)))) for i in range(PARTS)]
            # These signs leave a constant row flat. Without them it would turn into one outlier.
            parts = [b.fneg(part) if (i & i >> 2 & 3).bit_count() % 2 else part for i, part in enumerate(parts)]
            for bit in (1, 2, 4, 8):
                parts = [(b.fsub if i & bit else b.fadd)(parts[i & ~bit], parts[i | bit]) for i in range(PARTS)]
            for i, part in enumerate(parts):
                b.store(part, pointer_to(b, FLOATS, result, b.add(at, b.mul(result_stride, I64(i)))), align=1)

    return types.void(*[types.int64] * 5), emit


@intrinsic
def _store_alone(_typing, address, word):  # type: ignore[no-untyped-def]
    """LLVM would join plain stores into a scatter, which is several times slower on AMD's cores."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        b.store_atomic(args[1], b.inttoptr(args[0], I32.as_pointer()), "unordered", 4)

    return types.void(types.int64, types.int32), emit


@intrinsic
def _join_four(_typing, source, factors, offset, line, totals):  # type: ignore[no-untyped-def]
    """Round four lines of ROWS_AT_ONCE floats into one of words. numba's own integers would be twice as wide."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        source, factors, offset, line, totals = args
        offsets = broadcast(b, b.trunc(offset, I32))
        for at in range(0, 4 * ROWS_AT_ONCE, 4 * LANES):
            factor = load_at(b, FLOATS, factors, I64(at))
            total = load_at(b, WORDS, totals, I64(at))
            word = WORDS(None)
            for place in range(4):
                scaled = b.fmul(load_at(b, FLOATS, source, I64(at + 4 * ROWS_AT_ONCE * place)), factor)
                value = b.fptosi(call(b, f"llvm.rint.v{LANES}f32", FLOATS, scaled), WORDS)
                byte = b.shl(b.and_(b.add(value, offsets), WORDS([255] * LANES)), WORDS([8 * place] * LANES))
                total = b.add(total, value)
                word = b.or_(word, byte)
            b.store(word, pointer_to(b, WORDS, line, I64(at)), align=1)
            b.store(total, pointer_to(b, WORDS, totals, I64(at)), align=1)

    return types.void(*[types.int64] * 5), emit


@kernel(forceinline=True)
def _deal(line: Any, words: Any, step: int, group: int) -> None:
    for index in range(len(words)):
        into = words[index, step]
        taken = line[index * group :]
        for row in range(group):
            into[row] = taken[row]


@kernel(forceinline=True)
def _magnitude(bits: Any) -> Any:
    """As integers, which LLVM compares in vectors, floats sort by magnitude."""
    return np.int32(bits & 0x7FFFFFFF)


@kernel(fastmath=True)
def _longest_run(x: Any) -> Any:
    """The greatest length of the values that meet in one of int8_no_vnni.py's sums."""
    most = np.float32(0)
    for first in range(0, len(x), 4 * RUN_STEPS):
        run = x[first : first + 4 * RUN_STEPS]
        both = np.float32(0)
        low = np.float32(0)
        for i in range(len(run)):
            both += run[i] * run[i]
            low += run[i] * run[i] * _IS_LOW[i]
        most = max(most, low, both - low)
    return np.sqrt(most)


@kernel(fastmath=True)
def quantise_along(
    source: int, stride: int, rows: int, k: int, offset: int, words: Any, scales: Any, sums: Any
) -> None:
    """For rows whose values lie side by side."""
    steps, group = words.shape[1:]
    padded = np.zeros(4 * steps, np.float32)
    mixed = np.empty(4 * steps, np.float32)
    line = np.empty(4 * steps, np.int8)
    bits = mixed.view(np.int32)
    quads = line.view(np.int32)
    for row in range(rows):
        at = source + 4 * row * stride
        if k < len(padded):
            x = floats_at(at)
            for i in range(k):
                padded[i] = x[i]
            at = padded.ctypes.data
        _mix(at, steps, mixed.ctypes.data, steps, len(mixed) // PARTS)
        for ahead in range(0, 4 * k, 64):  # no CPU foresees reads that jump between the parts
            fetch(source + 4 * (row + 2) * stride + ahead)
        top = np.int32(0)
        for i in range(len(bits)):
            top = max(top, _magnitude(bits[i]))
        scale = max(np.int32(top).view(np.float32), np.float32(1e-18)) / np.float32(LARGEST)
        if NO_VNNI:
            scale = max(scale, _longest_run(mixed) / np.float32(LONGEST))
        factor = np.float32(1) / scale
        total = np.float32(0)
        for i in range(len(mixed)):
            value = np.rint(mixed[i] * factor)
            line[i] = np.int32(value) + offset
            total += value
        scales[row] = scale / np.float32(4)
        sums[row] = total
        column = words[row // group].ctypes.data + 4 * (row % group)
        for step in range(steps):
            _store_alone(column + 4 * group * step, quads[step])


@kernel(fastmath=True)
def _quantise_across(
    source: int, stride: int, rows: int, k: int, offset: int, words: Any, scales: Any, sums: Any
) -> None:
    """For rows that lie side by side, as in a transposed matrix."""
    steps, group = words.shape[1:]
    part = 4 * steps // PARTS
    size = ROWS_AT_ONCE
    gathered = np.zeros((PARTS, size), np.float32)
    mixed = np.empty((4 * steps, size), np.float32)
    bits = mixed.view(np.int32)
    tops = np.zeros(size, np.int32)
    totals = np.zeros(size, np.int32)
    squares = np.zeros((steps // RUN_STEPS * 2, size), np.float32)
    for place in range(part):
        at = source + 4 * place * stride
        apart = 4 * part * stride
        for i in range(PARTS):  # no CPU foresees reads that are so short and far apart
            for ahead in range(0, 4 * size + 64, 64):
                fetch(at + stride * 8 + i * apart + ahead)
        if rows < size or place + (PARTS - 1) * part >= k:
            for i in range(PARTS):
                x = floats_at(at + i * apart)
                inside = place + i * part < k
                gathered[i] = 0
                for row in range(rows * inside):
                    gathered[i, row] = x[row]
            at = gathered.ctypes.data
            apart = 4 * size
        _mix(at, apart, mixed[place].ctypes.data, 4 * part * size, size)
        for i in range(PARTS):
            for row in range(size):
                tops[row] = max(tops[row], _magnitude(bits[place + i * part, row]))
            if NO_VNNI:
                step, within = divmod(place + i * part, 4)
                values = mixed[4 * step + within]
                run = squares[step // RUN_STEPS * 2 + within // 2]
                for row in range(size):
                    run[row] += values[row] * values[row]
    row_scales = np.maximum(tops.view(np.float32), np.float32(1e-18)) / np.float32(LARGEST)
    for index in range(len(squares) * NO_VNNI):
        for row in range(size):
            row_scales[row] = max(row_scales[row], np.sqrt(squares[index, row]) / np.float32(LONGEST))
    factors = np.float32(1) / row_scales
    line = np.empty(size, np.int32)
    for step in range(steps):
        _join_four(mixed[4 * step].ctypes.data, factors.ctypes.data, offset, line.ctypes.data, totals.ctypes.data)
        if group == TILE_ROWS:  # a loop this short is fast only if its length is known
            _deal(line, words, step, TILE_ROWS)
        else:
            _deal(line, words, step, group)
    for row in range(rows):
        scales[row] = row_scales[row] / np.float32(4)
        sums[row] = totals[row]


@kernel(parallel=True)
def quantise_rows(
    source: int, row_stride: int, k_stride: int, rows: int, k: int, group: int, groups: int, unsigned: bool
) -> Any:
    """x[rows, k] as words of four values [groups, steps, group], with each row's scale and sum. Strides count floats.

    `unsigned` adds OFFSET to every value. Rows past the end have a scale of 0.
    """
    steps = max(LANES, (k + PARTS - 1) // PARTS) * PARTS // 4
    offset = OFFSET * unsigned
    steps += -steps % RUN_STEPS * NO_VNNI
    words = np.empty((groups, steps, group), np.int32)
    scales = np.zeros(groups * group, np.float32)
    sums = np.zeros(groups * group, np.float32)
    size = group if k_stride == 1 else ROWS_AT_ONCE
    for index in prange((rows + size - 1) // size):
        first = np.int64(index) * size
        at = source + 4 * first * row_stride
        count = min(size, rows - first)
        run_words = words[first // group :]
        if k_stride == 1:
            quantise_along(at, row_stride, count, k, offset, run_words, scales[first:], sums[first:])
        else:
            _quantise_across(at, k_stride, count, k, offset, run_words[: size // group], scales[first:], sums[first:])
    return words, scales, sums
