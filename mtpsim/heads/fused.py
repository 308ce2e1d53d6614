"""A head's norms, gates and attention on the CPU kernels, with their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.attention import attend
from mtpsim.kernels.runtime.cpu import BLOCK, PANEL, padded
from mtpsim.kernels.train import gradients, masked_attention


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = x.new_empty(x.shape)
        scales = x.new_empty(len(x))
        gradients.norm_forward(*_arrays(x, weight), eps, *_arrays(y, scales))
        context.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        dx = dy.new_empty(dy.shape)
        dweights = dy.new_zeros(gradients.SHARES, dy.shape[1])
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


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """As `attend`. Every row must see something."""
    if visible.ndim > 2:
        return attend(queries, keys, values, visible)
    (rows, _, size) = queries.shape
    kv_heads = keys.shape[1]
    grouped = (queries * size**-0.5).view(rows, kv_heads, -1, size).transpose(0, 1).reshape(kv_heads, -1, size)
    attended: Tensor = _Attention.apply(grouped, keys.transpose(0, 1), values.transpose(0, 1), visible)
    return torch.unflatten(attended, 1, (rows, -1)).transpose(0, 1).flatten(1)


def _panels(x: Tensor) -> Tensor:
    """[heads, k, n] as the tile kernel reads it: [heads, panels, k, PANEL]."""
    whole = functional.pad(x, (0, -x.shape[2] % BLOCK)) if x.shape[2] % BLOCK else x
    return torch.unflatten(whole, 2, (-1, PANEL)).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Queries, keys and values are [KV heads, any number, head size]."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        (heads, count, size) = queries.shape
        length = keys.shape[1]
        bias = torch.where(visible, 0.0, -torch.inf)
        reaches = length - visible.flip(1).byte().argmax(1)
        weights, out = (queries.new_empty(heads, count, padded(columns)) for columns in (length, size))
        masked_attention.forward(*_arrays(queries, _panels(keys.mT), _panels(values), bias, reaches, weights, out))
        context.save_for_backward(queries, keys, values, reaches, weights)
        return out[:, :, :size]

    @staticmethod
    def backward(context: Any, dout: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        queries, keys, values, reaches, weights = context.saved_tensors
        (heads, count, size) = queries.shape
        length = keys.shape[1]
        dscores = torch.empty_like(weights)
        dqueries = dout.new_empty(heads, count, padded(size))
        dout = dout.contiguous()
        masked_attention.backward(
            *_arrays(dout, _panels(keys), _panels(values.mT), reaches, weights, dscores, dqueries)
        )
        dkeys = dscores[:, :, :length].mT @ queries if context.needs_input_grad[1] else None
        dvalues = weights[:, :, :length].mT @ dout if context.needs_input_grad[2] else None
        return dqueries[:, :, :size], dkeys, dvalues, None
