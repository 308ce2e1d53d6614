"""The head on recorded text: many rounds at once, each fed the tokens that really came next."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtpsim.heads.module import Head


class Recorded(NamedTuple):
    """Sequences, joined end to end."""

    lengths: Sequence[int]
    embeddings: Tensor  # [positions, width]
    states: Tensor  # [positions, width]
    keys: Tensor | None  # [positions, KV heads, head size], from the target's cache; None for eagle
    values: Tensor | None
    chosen: Tensor | None = None  # [positions, layers, top k], by the target's indexer; each counts within its sequence


class Unrolling:
    """Rounds that start at `starts`, ascending indices into `text`. `step` takes them all one draft further."""

    def __init__(self, head: Head, text: Recorded, starts: Tensor) -> None:
        self._head, self._text, self.starts, self.depth = head, text, starts, 0
        lengths = torch.tensor(text.lengths, device=starts.device)
        self._ends = lengths.cumsum(0)
        self._positions = torch.cat([torch.arange(length, device=starts.device) for length in text.lengths])
        self._states = text.states[starts]
        self._keys, self._values = text.keys, text.values
        self._drafted: list[tuple[Tensor, Tensor]] = []  # eagle's keys and values from later steps, a row a round

    def keep(self, rounds: Tensor) -> None:
        """Go on with the rounds that this mask picks."""
        self.starts, self._states = self.starts[rounds], self._states[rounds]
        self._drafted = [(keys[rounds], values[rounds]) for keys, values in self._drafted]

    def step(self) -> Tensor:
        """The guesses at `states[starts + depth]`, where `depth` counts this step too."""
        head, text, starts = self._head, self._text, self.starts
        self.depth += 1
        if head.design.own_cache and self.depth == 1:
            # The roll pairs each sequence's last state with a stranger's token, but no round starts there.
            stream, queries, self._keys, self._values = head.begin(
                text.states, text.embeddings.roll(-1, 0), self._positions + 1
            )
            stream, queries = stream[starts], queries[starts]
        else:
            positions = self._positions[starts] + self.depth
            stream, queries, *own = head.begin(self._states, text.embeddings[starts + self.depth], positions)
            if head.design.own_cache:
                self._drafted.append((own[0], own[1]))
        self._states = head.finish(stream, self._attend(queries))
        return self._states

    def _attend(self, queries: Tensor) -> Tensor:
        assert self._keys is not None
        assert self._values is not None
        lengths = list(self._text.lengths)
        counts = torch.searchsorted(self.starts, self._ends).diff(prepend=self._ends.new_zeros(1)).tolist()
        contexts = zip(self._keys.split(lengths), self._values.split(lengths), strict=True)
        drafted = [(keys.split(counts), values.split(counts)) for keys, values in self._drafted]
        rows = zip(queries.split(counts), self._positions[self.starts].split(counts), contexts, strict=True)
        attended = []
        for sequence, (own_queries, starts, (keys, values)) in enumerate(rows):
            if len(starts) == 0:
                continue
            visible = torch.arange(len(keys), device=starts.device) <= starts[:, None]
            if self._text.chosen is not None:
                first = int(self._ends[sequence]) - len(keys)
                visible = visible & self._head.sparse_mask(self._text.chosen[first + starts], len(keys))
            if drafted:  # a round sees its own drafts and no other round's
                keys = torch.cat([keys, *(step[0][sequence] for step in drafted)])
                values = torch.cat([values, *(step[1][sequence] for step in drafted)])
                own = torch.eye(len(starts), dtype=torch.bool, device=starts.device)
                visible = torch.cat([visible, *[own] * len(drafted)], 1)
            attended.append(self._head.attend(own_queries, keys, values, visible))
        return torch.cat(attended)
