"""Training's large matrix products, by the fastest means that this machine has."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mtpsim.targets.support import has_bfloat16

Product = Callable[[Tensor, Tensor], Tensor]


def _bf16(x: Tensor, w: Tensor) -> Tensor:
    return (x.bfloat16() @ w.bfloat16().T).float()


def _int8(x: Tensor, w: Tensor) -> Tensor:
    from mtpsim.kernels.train.int8_gemm import int8_product, int8_weights

    y = x.new_empty(len(x), len(w))
    int8_product(x.detach().numpy(), int8_weights(w.detach().numpy()), y.numpy())
    return y


PRODUCTS: dict[str, Product] = {"fp32": lambda x, w: x @ w.T, "bf16": _bf16, "int8": _int8}


@cache
def precision(device: torch.device) -> str:
    if device.type != "cpu":
        return "bf16" if has_bfloat16(device) else "fp32"
    try:
        from mtpsim.kernels.runtime.cpu import FEATURES
        from mtpsim.kernels.train.int8_gemm import INT8_PAYS
    except (ImportError, OSError):
        return "fp32"
    return "bf16" if "amx-bf16" in FEATURES else "int8" if INT8_PAYS else "fp32"


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor) -> Tensor:
        context.save_for_backward(x, w)
        return PRODUCTS[precision(x.device)](x, w)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, w) = context.saved_tensors
        (x_needs, w_needs) = context.needs_input_grad
        product = PRODUCTS[precision(x.device)]
        return product(gradient, w.T) if x_needs else None, product(gradient.T, x.T) if w_needs else None


def linear(x: Tensor, w: Tensor) -> Tensor:
    """x @ w.T, with gradients."""
    y: Tensor = _Linear.apply(x, w)
    return y


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" and precision(device) != "fp32"
