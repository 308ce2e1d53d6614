"""The sums over a row that a softmax needs, in vector code."""

from typing import Any

import numpy as np

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.exponential import LARGEST_POWER, exp_into


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def largest(x: Any) -> Any:
    # As integers, floats sort by magnitude; flipping a negative's bits makes that their own order.
    bits, top = x.view(np.int32), np.int32(-(2**31))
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
