"""The last step of a model, from a final state to logits: cap * tanh((scale * W @ state + bias) / cap)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.targets.base import Runner
from mtpsim.targets.logits import on_host

PROBED_TOKENS = 256
TOLERANCE = 1e-3


class OutputLayer:
    """The scale, bias and cap are found by scoring a few states, since each family spells them in its own way."""

    def __init__(self, name: str, runner: Runner, vocabulary_size: int, dtype: torch.dtype = torch.float32) -> None:
        self._runner = runner
        tokens = range(min(PROBED_TOKENS, vocabulary_size))
        matrix = runner.output_rows(tokens).cpu()
        direction = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0))
        products = matrix @ direction
        largest = min(1e7, torch.finfo(dtype).max / 16)
        eps = torch.finfo(dtype).eps
        sizes = torch.tensor([0, 0.5, 4, largest / 10, largest]) / products.abs().max()
        logits = torch.tensor(on_host(runner.score((sizes[:, None] * direction).to(runner.device)))).double()
        huge, huger = logits[-2:, tokens].abs().amax(1).tolist()
        self.cap: float | None = huger if huger < 1.01 * huge else None

        bias, small = logits[:2] if self.cap is None else self.cap * torch.atanh(logits[:2] / self.cap)
        scale = float((small - bias)[tokens] @ products.double() / (sizes[1] * products.square().sum()))
        self._scale = 1.0 if abs(scale - 1) < max(1e-4, eps) else scale
        self.bias: Tensor | None = bias.float().to(runner.device) if bias.any() else None
        predicted = self.finish((self._scale * sizes[2] * products).to(runner.device), list(tokens)).cpu()
        if not (predicted - logits[2, tokens]).abs().max() <= max(TOLERANCE, 4 * eps) * logits[2, tokens].abs().max():
            raise MtpsimError(
                f"the output layer of {name} is not one that a head can draft through; use draft or lookup"
            )

    def rows(self, tokens: Sequence[int]) -> Tensor:
        """Of scale * W, in float32."""
        rows = self._runner.output_rows(tokens)
        return rows if self._scale == 1 else self._scale * rows

    def logits(self, states: Tensor) -> Tensor:
        """Over the whole vocabulary."""
        return self.finish(self._scale * self._runner.output_products(states), slice(None))

    @property
    def is_linear(self) -> bool:
        return self.bias is None and self.cap is None

    def finish(self, products: Tensor, tokens: Tensor | np.ndarray | list[int] | slice) -> Tensor:
        """The logits of some tokens, from the products of states with their `rows`."""
        logits = products if self.bias is None else products + self.bias[tokens]
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)
