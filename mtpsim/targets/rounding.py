"""Weights in int8, as heads are stored and as drafters read them."""

import torch
from torch import Tensor


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values, and the scale of each row."""
    scales = matrix.abs().amax(1).clamp(min=1e-30) / 127
    return (matrix / scales[:, None]).round().to(torch.int8), scales
