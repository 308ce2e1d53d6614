"""The drafters' compiled loops over logits. Without numba they are slower, and give the same results."""

from typing import Any

import numpy as np

try:
    from mtpsim.kernels.runtime.compiler import kernel
    from mtpsim.kernels.runtime.exponential import largest, total_weight

    compiled = kernel()
except (ImportError, OSError):
    largest = np.max

    def compiled(function: Any) -> Any:
        return function

    def total_weight(x: Any, top: Any, scale: Any) -> Any:
        return np.exp((x - top) * scale).sum()


__all__ = ["compiled", "largest", "likeliest", "total_weight"]

LEAST_SHARE = 1e-3  # of the greatest probability. Less is worth neither sorting nor a row of the target's pass.


@compiled
def likeliest(logits: Any, vocabulary: Any, temperature: float, count: int) -> Any:
    """What a node of a tree could branch into: up to `count` tokens with their probabilities, the likeliest first."""
    top = largest(logits)
    scale = np.float32(1 / temperature)
    total = total_weight(logits, top, scale)
    bar = top + np.log(LEAST_SHARE) * temperature
    places = np.empty(count + 1, np.int64)
    found = 0
    for place in range(len(logits)):
        if logits[place] >= bar:
            at = found
            while at and logits[places[at - 1]] < logits[place]:
                places[at] = places[at - 1]
                at = at - 1
            places[at] = place
            found = min(found + 1, count)
    return [(int(vocabulary[at]), float(np.exp((logits[at] - top) * scale) / total)) for at in places[:found]]
