"""Training's small operations, each in one sweep over memory where torch would take several."""

from typing import Any

import numpy as np
from numba import prange

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.exponential import exp_of_negated, swiglu_row

SHARES = 16  # of the rows. Each sums a weight's gradient by itself, so the total does not depend on the threads.


@kernel(parallel=True, fastmath=True)
def norm_forward(x: Any, weight: Any, eps: float, y: Any, scales: Any) -> None:
    for row in prange(len(x)):
        values = x[row]
        out = y[row]
        total = np.float32(0)
        for i in range(len(values)):
            total += values[i] * values[i]
        scales[row] = scale = np.float32(1 / np.sqrt(total / len(values) + eps))
        for i in range(len(values)):
            out[i] = values[i] * scale * weight[i]


@kernel(parallel=True, fastmath=True)
def norm_backward(x: Any, weight: Any, scales: Any, dy: Any, dx: Any, dweights: Any) -> None:
    for share in prange(SHARES):
        index = np.int64(share)
        dweight = dweights[index]
        for row in range(index * len(x) // SHARES, (index + 1) * len(x) // SHARES):
            values = x[row]
            incoming = dy[row]
            out = dx[row]
            scale = scales[row]
            total = np.float32(0)
            for i in range(len(values)):
                total += incoming[i] * weight[i] * values[i]
                dweight[i] += incoming[i] * values[i] * scale
            along = total * scale * scale / np.float32(len(values))
            for i in range(len(values)):
                out[i] = (incoming[i] * weight[i] - values[i] * along) * scale


@kernel(parallel=True)
def swiglu_forward(x: Any, y: Any) -> None:
    for row in prange(len(x)):
        swiglu_row(x[row], y[row])


@kernel(parallel=True)
def swiglu_backward(x: Any, dy: Any, dx: Any) -> None:
    size = dy.shape[1]
    one = np.float32(1)
    for row in prange(len(x)):
        gate = x[row]
        up = x[row, size:]
        incoming = dy[row]
        dgate = dx[row]
        dup = dx[row, size:]
        opened = np.empty(size, np.float32)
        exp_of_negated(gate, opened)
        for i in range(size):  # LLVM makes no vector code of one loop over all these arrays
            opened[i] = one / (one + opened[i])
            dup[i] = incoming[i] * gate[i] * opened[i]
        for i in range(size):
            dgate[i] = incoming[i] * up[i] * opened[i] * (one + gate[i] * (one - opened[i]))


@kernel(parallel=True, fastmath=True)
def adam(gradient: Any, mean: Any, square: Any, keep_mean: float, keep_square: float, correction: float) -> None:
    """Update the two averages, and replace the gradient with the direction. All are flat."""
    a = np.float32(keep_mean)
    b = np.float32(keep_square)
    c = np.float32(correction)
    one = np.float32(1)
    for share in prange(SHARES):
        part = slice(np.int64(share) * len(mean) // SHARES, (np.int64(share) + 1) * len(mean) // SHARES)
        g = gradient[part]
        m = mean[part]
        s = square[part]
        for i in range(len(g)):
            m[i] = a * m[i] + (one - a) * g[i]
            s[i] = b * s[i] + (one - b) * g[i] * g[i]
            g[i] = m[i] / ((np.sqrt(s[i]) + np.float32(1e-10)) * c)
