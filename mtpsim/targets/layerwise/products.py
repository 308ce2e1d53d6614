"""Float32 matrix products on a CPU through oneDNN, which uses the widest vectors of any maker's processor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 2**16  # below this, setting up a product takes longer than it saves
USUAL_ROWS = 256


def _suits(weight: Tensor) -> bool:
    is_large = weight.numel() >= LEAST_WEIGHTS
    return is_large and weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def pack_matrices(layer: nn.Module) -> None:
    """Put those of its plain linear parts in oneDNN's own order, which it would otherwise do in every product."""
    for part in layer.modules():
        if type(part) is nn.Linear and _suits(part.weight):
            packed = torch.ops.mkldnn._reorder_linear_weight(part.weight, USUAL_ROWS)
            part.weight = nn.Parameter(packed, requires_grad=False)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`."""
    if not _suits(weight):
        return linear(inputs, weight, bias)
    products: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # with no activation
    return products


class FastProducts(TorchFunctionMode):
    """Within it, `linear` is `product`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (product if function is linear else function)(*args, **kwargs or {})
