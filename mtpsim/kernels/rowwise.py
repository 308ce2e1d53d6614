"""The small operations between products. Each treats a row by itself."""

from typing import Any

import numpy as np

from mtpsim.kernels.cpu import kernel
from mtpsim.kernels.scalars import exp


@kernel(fastmath={"reassoc"})
def _mean_square(x: Any) -> Any:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return total / np.float32(len(x))


@kernel()
def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    y = np.empty_like(x)
    for row in range(len(x)):
        scale = np.float32(1) / np.sqrt(_mean_square(x[row]) + np.float32(eps))
        for i in range(x.shape[1]):
            y[row, i] = x[row, i] * scale * weight[i]
    return y


@kernel()
def norm_heads(x: Any, weights: Any, eps: float) -> None:
    """Normalise each of a row's first len(weights) heads by itself, in place."""
    size = weights.shape[1]
    for row in range(len(x)):
        for head in range(len(weights)):
            own = x[row, head * size : (head + 1) * size]
            scale = np.float32(1) / np.sqrt(_mean_square(own) + np.float32(eps))
            for i in range(size):
                own[i] *= scale * weights[head, i]


@kernel()
def add_and_norm(x: Any, update: Any, weight: Any, eps: float) -> Any:
    """Add `update`, whose rows may be padded, to the residual stream `x` in place. Returns the sum's norm."""
    for row in range(len(x)):
        for i in range(x.shape[1]):
            x[row, i] += update[row, i]
    return rms_norm(x, weight, eps)


@kernel()
def swiglu(x: Any, size: int) -> Any:
    """silu(gate) * up, for rows that hold `size` gates and then `size` ups."""
    y = np.empty((len(x), size), np.float32)
    for row in range(len(x)):
        gate, up, out = x[row], x[row, size:], y[row]
        for i in range(size):
            out[i] = gate[i] / (np.float32(1) + exp(-gate[i])) * up[i]
    return y
