"""Float32 matrix products on a CPU through oneDNN, which uses the widest vectors of any maker's processor."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 2**16  # below this, setting up a product takes longer than it saves


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`."""
    suits = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.numel() and weight.numel() >= LEAST_WEIGHTS
    if not (suits and torch.backends.mkldnn.is_available()):
        return linear(inputs, weight, bias)
    products: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # with no activation
    return products


class FastProducts(TorchFunctionMode):
    """Within it, `linear` is `product`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (product if function is linear else function)(*args, **kwargs or {})
