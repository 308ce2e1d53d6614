"""Running a 16-bit model in float32, without a second copy of its weights."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


class InFloat32(TorchDispatchMode):
    """Within it, each operation gets float32 copies of its 16-bit inputs. It is slow, and meant for a few tokens."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (operation.is_view or operation._schema.is_mutable):  # these must keep the tensor itself
            args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        return operation(*args, **kwargs or {})
