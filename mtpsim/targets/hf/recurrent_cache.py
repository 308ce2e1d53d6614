"""The cache of a model with linear attention, whose state sums up the text and cannot be cut back as keys can."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from transformers import DynamicCache

from mtpsim.policy import MAX_DEPTH
from mtpsim.targets.base import check_truncation
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.hf.kv_cache import TransformersCache
from mtpsim.targets.support import LINEAR


class RecurrentCache(TransformersCache):
    """A pass as short as a round keeps the state after each of its tokens, so rolling back into it costs nothing.

    To go back further, it restores a copy of the state, and `rerun` takes in the tokens from there. It keeps
    a copy from the end of the prompt, and one from the last place that it went back to in that way.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        hidden_layers: Collection[int],
        device: torch.device,
        rerun: Callable[[list[int], "RecurrentCache"], object],
    ) -> None:
        super().__init__(checkpoint, hidden_layers, device)
        self._config = checkpoint.config
        self._rerun = rerun
        self._tokens = list[int]()
        self._linear = [index for index, kind in enumerate(self._config.layer_types) if kind == LINEAR]
        self.inner = DynamicCache(config=self._config)
        self._recorded = 0
        self._copies = dict[int, list[Any]]()

    @property
    def length(self) -> int:
        return len(self._tokens)

    def copy(self) -> Self:
        twin = super().copy()
        twin._tokens = list(self._tokens)
        twin._copies = dict(self._copies)
        return twin

    def before_pass(self, tokens: Sequence[int]) -> None:
        self._settle(0)
        if self._tokens and not self._copies:
            self._copy()
        if self._tokens and 1 < len(tokens) <= MAX_DEPTH + 1:
            self._recorded = len(tokens)
            for index in self._linear:
                self.inner.layers[index].activate_past_recording(len(tokens))
        self._tokens += tokens

    def truncate(self, length: int) -> None:
        check_truncation(self, length)
        if length == self.length:
            return
        self._copies = {at: states for at, states in self._copies.items() if at <= length}
        if self.length - length <= self._recorded:
            self._settle(self.length - length)
            self._cut(length)
            return
        start = max(self._copies, default=0)
        self._recorded = 0
        again = self._tokens[start:length]
        fresh = DynamicCache(config=self._config).layers
        states = deepcopy(self._copies[start]) if start else [fresh[index] for index in self._linear]
        for index, state in zip(self._linear, states, strict=True):
            self.inner.layers[index] = state
        self._cut(start)
        if again:
            self._rerun(again, self)
            self._settle(0)
            self._copy()

    def _copy(self) -> None:
        self._copies = {at: self._copies[at] for at in sorted(self._copies)[:1]}
        self._copies[self.length] = deepcopy([self.inner.layers[index] for index in self._linear])

    def _settle(self, dropped: int) -> None:
        """Take the state from before the last pass's final `dropped` tokens, and forget the others."""
        for index in self._linear if self._recorded else ():
            self.inner.layers[index].crop(-dropped)
            self.inner.layers[index].record_past = False
        self._recorded = 0

    def _cut(self, length: int) -> None:
        for index, layer in enumerate(self.inner.layers):
            if index not in self._linear:
                layer.crop(length - self.length)
        self._keep_hidden_states(slice(length))
        del self._tokens[length:]
