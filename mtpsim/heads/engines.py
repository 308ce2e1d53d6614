"""One draft step of a stored head: on the CPU kernels beside the tuned runner, or in torch beside any other."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mtpsim.heads.store import StoredHead
from mtpsim.targets.base import Cache, read_layers


class Engine(Protocol):
    def reset(self, capacity: int) -> None:
        """Get ready for a new sequence."""

    def step(self, states: Tensor, embeddings: Tensor, first: int, target_cache: Cache) -> Tensor:
        """The last row's output, [1, width]. Row j stands at position first + j + 1.

        A head with its own cache keeps the first `first` entries and adds these rows. One without takes one row.
        """

    def set_output_rows(self, first: int, rows: Tensor, scales: Tensor) -> None:
        """Keep the first `first` rows of the trimmed output matrix, and add these int8 ones."""

    def logits(self, output: Tensor) -> np.ndarray:
        """A logit for each row of the trimmed output matrix."""


class TorchEngine:
    def __init__(self, stored: StoredHead, device: torch.device) -> None:
        self._head, self._device = stored.module().to(device), device
        self._output = torch.empty(0, stored.design.width, device=device)

    def reset(self, capacity: int) -> None:
        design = self._head.design
        if design.own_cache:
            self._cache = torch.empty(2, capacity, design.kv_heads, design.head_size, device=self._device)

    def step(self, states: Tensor, embeddings: Tensor, first: int, target_cache: Cache) -> Tensor:
        head, end = self._head, first + len(states)
        positions = torch.arange(first + 1, end + 1, device=self._device)
        stream, queries, keys, values = head.begin(states, embeddings, positions)
        if head.design.own_cache:
            self._cache[0, first:end], self._cache[1, first:end] = keys, values
            (keys, values), visible = self._cache[:, :end], None
        else:
            keys, values, chosen = read_layers(target_cache, head.design.layers)
            visible = None if chosen is None else head.sparse_mask(chosen[-1:], len(keys))
        return head.finish(stream[-1:], head.attend(queries[-1:], keys, values, visible))

    def set_output_rows(self, first: int, rows: Tensor, scales: Tensor) -> None:
        self._output = torch.cat([self._output[:first], rows * scales[:, None]])

    def logits(self, output: Tensor) -> np.ndarray:
        return (self._output @ output[0]).cpu().numpy()
