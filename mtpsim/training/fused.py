"""A head's norms and gates on the CPU kernels, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from mtpsim.kernels import gradients


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, scales = x.new_empty(x.shape), x.new_empty(len(x))
        gradients.norm_forward(*_arrays(x, weight), eps, *_arrays(y, scales))
        context.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        dx, dweights = dy.new_empty(dy.shape), dy.new_zeros(gradients.SHARES, dy.shape[1])
        gradients.norm_backward(*_arrays(*context.saved_tensors, dy, dx, dweights))
        return dx, dweights.sum(0), None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        gradients.swiglu_forward(*_arrays(x, y))
        context.save_for_backward(x)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        dx = dy.new_empty(len(dy), 2 * dy.shape[1])
        gradients.swiglu_backward(*_arrays(*context.saved_tensors, dy, dx))
        return dx
