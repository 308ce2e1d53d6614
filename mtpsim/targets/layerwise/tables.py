"""The two matrices with a row for each token, which are too large to hold in float32."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mtpsim.targets.layerwise.products import product
from mtpsim.targets.layerwise.tensors import StoredTensors

VALUES_AT_ONCE = 2**22  # of the output matrix


class Table:
    def __init__(self, tensors: StoredTensors, key: str, dtype: torch.dtype, device: torch.device) -> None:
        self._tensors = tensors
        self._key = key
        self._dtype = dtype
        self._device = device

    def rows(self, tokens: Sequence[int]) -> Tensor:
        size = self._tensors.shape(self._key)[0]
        if not all(0 <= token < size for token in tokens):
            raise IndexError(f"a token is outside the {size} rows of {self._key}")
        return self._tensors.stored(self._key, tokens).to(self._device, self._dtype)

    def products(self, states: Tensor) -> Tensor:
        """With every row. From the first call on the matrix stays in memory, in the dtype in which it is stored."""
        states = states.to(self._dtype)
        blocks = self._whole.split(max(1, VALUES_AT_ONCE // self._whole.shape[1]))
        out = states.new_empty(*states.shape[:-1], len(self._whole))
        for block, part in zip(blocks, out.split(len(blocks[0]), -1), strict=True):
            part.copy_(product(states, block.to(self._dtype)))
        return out

    @cached_property
    def _whole(self) -> Tensor:
        return self._tensors.stored(self._key).to(self._device)

    @property
    def bytes_to_come(self) -> int:
        """That `products` will take."""
        return 0 if "_whole" in vars(self) else self._tensors.stored_bytes(self._key)

    def serve_embedding(self, embedding: nn.Embedding) -> None:
        """Each call gets a table of just its own tokens, so a family's own scaling of the rows still applies."""

        def before(_: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
            tokens, places = inputs[0].unique(return_inverse=True)
            embedding.weight = nn.Parameter(self.rows(tokens.tolist()), requires_grad=False)
            return (places,)

        embedding.padding_idx = None
        embedding.register_forward_pre_hook(before)

    def serve_output(self, output: Any) -> None:
        def forward(states: Tensor) -> Tensor:
            products = self.products(states)
            return products if output.bias is None else products + output.bias

        output.forward = forward
