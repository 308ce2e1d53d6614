"""What this CPU offers, and the sizes of the kernels' tiles on it."""

import os

import numba
from numba.core.registry import cpu_target

_TRIPLE, _, _FLAGS = cpu_target.target_context.codegen().magic_tuple()
FEATURES = {flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+")}


def _instruction_set() -> str | None:
    if numba.config.DISABLE_JIT:
        return None
    if _TRIPLE.startswith(("aarch64", "arm64")):
        return "NEON"
    if {"avx512f", "avx512bw"} <= FEATURES:
        return "AVX-512"
    return "AVX2" if {"avx2", "fma", "f16c"} <= FEATURES else None


INSTRUCTION_SET = _instruction_set()

# NEON's 32 registers of 4 floats hold what AVX2's 16 of 8 do, and LLVM splits each vector in two.
# It does the same for MTPSIM_LANES=16, which lets any CPU test the AVX-512 layout.
LANES = int(os.environ.get("MTPSIM_LANES") or (16 if INSTRUCTION_SET == "AVX-512" else 8))
PANEL = 2 * LANES  # columns that lie together in memory
BLOCK = 2 * PANEL  # columns that one tile computes
TILE_ROWS = 6  # rows that one tile computes
ROWS_IN_CACHE = 16 * TILE_ROWS  # rows that go through one block of weights together
ONE_SWEEP_ROWS = 6 if LANES == 16 else 2  # with more, the registers hold the sums of one panel at a time
TALL_TILE_ROWS = 12 if LANES == 16 else TILE_ROWS  # the most whose sums for one panel fit in the registers
# Non-temporal prefetches leave the drafter and the KV cache in the outer caches. They have only been timed on AMD's
# CPUs with AVX-512, which SSE4a tells from Intel's.
FETCHES_PAST_CACHES = INSTRUCTION_SET == "AVX-512" and LANES == 16 and "sse4a" in FEATURES


def padded(size: int) -> int:
    """`size`, rounded up to whole blocks."""
    return -(-size // BLOCK) * BLOCK
