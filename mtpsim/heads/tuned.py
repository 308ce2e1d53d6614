"""A head's draft step on the CPU kernels, with its weights left in int8."""

import numpy as np
import torch
from torch import Tensor

from mtpsim.heads.store import StoredHead
from mtpsim.kernels.attention import PanelCache
from mtpsim.kernels.block import Block, Rotary
from mtpsim.kernels.linear import Matrix
from mtpsim.kernels.rowwise import rms_norm
from mtpsim.targets.base import Cache
from mtpsim.targets.tuned import TunedCache


class TunedEngine:
    def __init__(self, stored: StoredHead) -> None:
        design = self._design = stored.design

        def matrix(name: str) -> Matrix:
            return Matrix.exact(stored.tensors[f"{name}.weight"], stored.tensors[f"{name}.weight_scales"])

        def norm(name: str) -> np.ndarray:
            return stored.tensors[f"{name}_norm.weight"].numpy().copy()

        layers = design.layers or (0,)
        per_layer = design.kv_heads // len(layers)
        self._state_norm, self._token_norm, self._attention_norm = norm("state"), norm("token"), norm("attention")
        self._merge, self._rotary = matrix("merge"), Rotary(stored.tensors["frequencies"].numpy())
        self._block = Block(
            attention_in=matrix("attention_in"),
            attention_out=matrix("attention_out"),
            ffn_norm=norm("ffn"),
            ffn_in=matrix("ffn_in"),
            ffn_out=matrix("ffn_out"),
            next_norm=norm("final"),
            slots=np.array([layer * per_layer + head for layer in layers for head in range(per_layer)]),
            head_size=design.head_size,
            eps=design.eps,
        )
        self._output = Matrix.exact(torch.zeros(1, design.width, dtype=torch.int8))

    def reset(self, capacity: int) -> None:
        if self._design.own_cache:
            self._cache = PanelCache(self._design.kv_heads, self._design.head_size, capacity)

    def step(self, states: Tensor, embeddings: Tensor, first: int, target_cache: Cache) -> Tensor:
        design, rows = self._design, len(states)
        inputs = (states, self._state_norm), (embeddings, self._token_norm)
        joined = np.concatenate([rms_norm(x.numpy(), weight, design.eps) for x, weight in inputs], 1)
        stream = np.ascontiguousarray(self._merge(joined)[:, : design.width])
        if design.own_cache:
            written, read = self._cache.span(0, rows, first), self._cache.span(0, 1, first + rows - 1)
        else:
            assert isinstance(target_cache, TunedCache)
            written = read = target_cache.panels.span(0, 1, target_cache.length - 1)  # the block writes nothing
        turns = self._rotary.at(np.arange(first + 1, first + rows + 1))
        queries = self._block.project(rms_norm(stream, self._attention_norm, design.eps), turns, np.array([written]))
        return torch.from_numpy(self._block.finish(stream[-1:], queries[-1:], np.array([read])))

    def set_output_rows(self, first: int, rows: Tensor, scales: Tensor) -> None:
        self._output = self._output.with_rows(first, rows, scales)

    def logits(self, output: Tensor) -> np.ndarray:
        return self._output(output.numpy())[0, : self._output.n]
