"""A transformer head's draft steps in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.attention import among, attend, chosen_by_target, top_positions
from mtpsim.heads.steppers import MOST_DRAFT_ROWS, parent_of
from mtpsim.heads.transformer.model import TransformerHead
from mtpsim.targets.base import read_heads, read_hidden_states


class TransformerStepper:
    def __init__(self, head: TransformerHead, context: Context) -> None:
        self._head, self._design, self._device, self._embed = head, head.design, context.states.device, context.embed
        self._length = 0  # the verified positions that the last round saw
        if head.design.own_cache:
            shape = context.capacity + MOST_DRAFT_ROWS, head.design.kv_heads, head.design.head_size
            self._keys, self._values = torch.empty(2, *shape, device=self._device)
            self.begin(context)

    def begin(self, context: Context) -> Tensor:
        """A head with its own cache drops the keys of its drafts, and makes them anew from the target's states."""
        design, end = self._design, len(context.states)
        first = min(self._length, end - 1) if design.own_cache else end - 1
        self._length = self._end = end
        positions = torch.arange(first + 1, end + 1, device=self._device)
        hidden = read_hidden_states(context.cache, design.inputs, first)
        stream, queries, keys, values = self._head.begin(
            0, context.states[first:], self._embed(context.tokens[first + 1 :]), positions, hidden
        )
        self._allowed = torch.ones(1, end, dtype=torch.bool, device=self._device)
        if design.own_cache:
            self._keys[first:end], self._values[first:end] = keys, values
        else:
            keys, self._values, chosen = read_heads(context.cache, design.reads, design.head_size)
            self._keys = self._head.ordered(keys)
            if chosen is not None:
                self._allowed = chosen_by_target(chosen[-1:], end, design.group)
        visible = self._visible(queries[-1:])
        if design.reuse_indices:
            self._allowed = visible
        guesses = self._head.block(0).finish(
            stream[-1:], attend(queries[-1:], self._keys[:end], self._values[:end], visible)
        )
        self._guesses = {0: guesses[0]}
        return guesses

    def extend(self, tokens: Sequence[int], ancestors: Sequence[int]) -> Tensor:
        step, states = ancestors[0].bit_count(), torch.stack([self._guesses[parent_of(mask)] for mask in ancestors])
        positions = torch.full((len(states),), self._length + step, device=self._device)
        stream, queries, keys, values = self._head.begin(step, states, self._embed(tokens), positions)
        visible = self._visible(queries)
        if self._design.cache == "growing":
            first, self._end = self._end, self._end + len(states)
            self._keys[first : self._end], self._values[first : self._end] = keys, values
            drafts = [[bool(mask >> bit & 1) for bit in range(self._end - self._length)] for mask in ancestors]
            visible = torch.cat([visible.expand(len(states), -1), torch.tensor(drafts, device=self._device)], 1)
        attended = attend(queries, self._keys[: self._end], self._values[: self._end], visible)
        guesses = self._head.block(step).finish(stream, attended)
        self._guesses.update(zip(ancestors, guesses, strict=True))
        return guesses

    def _visible(self, queries: Tensor) -> Tensor:
        """Among the verified positions."""
        if not (count := min(self._design.attention_top_k, self._length)):
            return self._allowed
        chosen = top_positions(queries, self._keys[: self._length], self._allowed, count)
        return self._allowed & among(chosen, self._length)
