"""torch's layers, but in training mode they use the fastest arithmetic that this machine has."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mtpsim.heads.products import has_kernels, linear


class Linear(nn.Linear):
    _packed: Callable[[np.ndarray], np.ndarray] | None = None

    def freeze_on_kernels(self) -> None:
        """For drafting with weights that change no more. torch's own float32 product is slower on some CPUs."""
        from mtpsim.kernels.decode.linear import Matrix

        if self.weight.dtype == torch.float32:
            self._packed = Matrix.exact(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self._packed and x.numel():
            products = self._packed(x.detach().reshape(-1, self.in_features).contiguous().numpy())
            y = torch.from_numpy(products.copy()).view(*x.shape[:-1], self.out_features)
            return y if self.bias is None else y + self.bias
        if not self.training:
            return super().forward(x)
        return linear(x, self.weight) if self.bias is None else linear(x, self.weight) + self.bias


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and has_kernels(x.device)):
            return super().forward(x)
        from mtpsim.heads.fused import Norm

        normed: Tensor = Norm.apply(x, self.weight, self.eps)
        return normed


class SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and has_kernels(x.device):
            from mtpsim.heads.fused import Gate

            gated: Tensor = Gate.apply(x)
            return gated
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up
