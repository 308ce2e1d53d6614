"""Where logits are kept.

On a CPU numpy is the quicker for small arrays. A GPU keeps its own, and sends what is chosen.
"""

import numpy as np
from torch import Tensor

Logits = np.ndarray | Tensor  # float32


def as_logits(scores: Tensor) -> Logits:
    """MPS shares the host's memory, and has no float64 to sample in."""
    return scores if scores.is_cuda else scores.cpu().numpy()


def on_host(values: np.ndarray | Tensor) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.cpu().numpy()
