"""What a head's step attends to, whether its rounds are those of training, of a replay or of a batch.

Entry j of a cache belongs to the target's position j. It is the target's own key and value there, or one that the head
has made from the target's states at j. A round that starts at t sees the entries 0..t, and those of its own drafts.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtpsim.heads.attention import among, attend, indexed_by_target, top_positions
from mtpsim.heads.products import has_kernels

ROWS_AT_ONCE = 160  # of one sequence. Early rounds then skip the keys that only later ones can see.

KeysAndValues = tuple[Tensor, Tensor]  # each [entries, KV heads, head size]


class SequenceCache:
    """The entries of one sequence's verified text."""

    def __init__(self) -> None:
        self.length = 0  # of the text that has been taken in
        self.layers: dict[int, KeysAndValues] = {}
        self.foreign: Any = None  # for a layer from transformers, which has a cache of its own kind

    def write(self, layer: int, first: int, keys: Tensor, values: Tensor) -> None:
        """In place of all entries from `first` on."""
        if first:
            old_keys, old_values = self.layers[layer]
            keys = torch.cat([old_keys[:first], keys])
            values = torch.cat([old_values[:first], values])
        self.layers[layer] = keys, values


class Rows(NamedTuple):
    sequences: Tensor  # [rows]: the index of each one's sequence
    starts: Tensor  # [rows]: the last verified position that it sees

    def picked(self, rows: Tensor) -> "Rows":
        return Rows(self.sequences[rows], self.starts[rows])


class Group(NamedTuple):
    """Neighbouring rows of one sequence."""

    rows: slice
    starts: Tensor
    reach: int  # the verified entries that any of them sees
    cache: SequenceCache
    layers: dict[int, KeysAndValues]  # the cache's

    def entries(self, layer: int) -> KeysAndValues:
        keys, values = self.layers[layer]
        return keys[: self.reach], values[: self.reach]

    @property
    def visible(self) -> Tensor:
        """[rows, reach]"""
        return torch.arange(self.reach, device=self.starts.device) <= self.starts[:, None]


class RoundsCache:
    """The caches of some rounds. A step has a row for each round.

    Only step 0 of a head with its own cache has more: one for every position that the caches have yet to take in.
    """

    def __init__(
        self,
        caches: Sequence[SequenceCache],
        spans: Sequence[range],
        starts: Tensor,
        target_indices: Tensor | None,
        is_training: bool,
    ) -> None:
        """`spans` are each sequence's new positions. `starts` and `target_indices` go by those, joined end to end."""
        device = starts.device
        lengths = torch.tensor([len(span) for span in spans], device=device)
        positions = torch.cat([torch.arange(span.start, span.stop, device=device) for span in spans])
        self.text = Rows(torch.repeat_interleave(lengths), positions)
        self.rounds = self.text.picked(starts)
        self.depth = 0  # the index of the step that is running
        self.kept: dict[str, Tensor] = {}  # whatever a head keeps for its later steps, with a row for each round
        self._caches = caches
        self._spans = spans
        self._drafted: dict[int, list[KeysAndValues]] = {}  # by layer and step, with a row for each round
        self._target_indices = None if target_indices is None else target_indices[starts]
        self._attention = attend
        if is_training and has_kernels(device):
            from mtpsim.heads.fused import attention  # numba is slow to import

            self._attention = attention

    def keep(self, rounds: Tensor) -> None:
        """Go on with the rounds that this mask or these indices pick."""
        self.rounds = self.rounds.picked(rounds)
        self.kept = {name: tensor[rounds] for name, tensor in self.kept.items()}
        for layer, steps in self._drafted.items():
            self._drafted[layer] = [(keys[rounds], values[rounds]) for keys, values in steps]
        if self._target_indices is not None:
            self._target_indices = self._target_indices[rounds]

    def add(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """At step 0, the entries of the new positions. Later, those of each round's draft."""
        if self.depth:
            self._drafted.setdefault(layer, []).append((keys, values))
            return
        lengths = [len(span) for span in self._spans]
        for cache, span, *own in zip(
            self._caches, self._spans, keys.split(lengths), values.split(lengths), strict=True
        ):
            cache.write(layer, span.start, *own)

    def groups(self, every_row: bool = False, most: int | None = None) -> Iterator[Group]:
        """Of the rounds or, with `every_row`, of all rows of a step of a head with its own cache."""
        rows = self.text if every_row and not self.depth else self.rounds
        starts = rows.starts.tolist()
        end = 0
        for sequence, members in groupby(rows.sequences.tolist()):
            first = end
            end += len(list(members))
            size = most or end - first
            cache = self._caches[sequence]
            # Through these views a step's gradients are summed before those of other steps, which fixes their rounding.
            layers = {layer: (keys[:], values[:]) for layer, (keys, values) in cache.layers.items()}
            for top in range(first, end, size):
                part = slice(top, min(top + size, end))
                yield Group(part, rows.starts[part], max(starts[part]) + 1, cache, layers)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        *,
        every_row: bool = False,
        window: int | None = None,
        top_k: int = 0,
        reuse_indices: bool = False,
    ) -> Tensor:
        """Rotated queries [rows, heads, head size] to [rows, heads x head size].

        With a `window`, a row sees only so many of its latest entries. With `top_k`, it sees only so many of the
        verified ones: those with the most attention, or with `reuse_indices` those that step 0 chose.
        """
        groups = list(self.groups(every_row, ROWS_AT_ONCE))
        counts = [len(group.starts) for group in groups]
        steps = self._drafted.get(layer, [])[-(window or 0) :]
        drafted_keys = [keys.split(counts) for keys, _ in steps]
        drafted_values = [values.split(counts) for _, values in steps]
        chooses = top_k and not (reuse_indices and self.depth)
        if chooses:
            longest = max(group.reach for group in groups)
            self.kept["top-k indices"] = self.rounds.starts.new_empty(len(queries), min(top_k, longest))

        attended = []
        for index, (group, asking) in enumerate(zip(groups, queries.split(counts), strict=True)):
            keys, values = group.entries(layer)
            visible = group.visible
            if window:
                ages = (group.starts + self.depth)[:, None] - torch.arange(group.reach, device=keys.device)
                visible = visible & (ages < window)
            if self._target_indices is not None:
                heads_a_group = asking.shape[1] // keys.shape[1]
                visible = visible & indexed_by_target(self._target_indices[group.rows], group.reach, heads_a_group)
            if top_k:
                indices = self.kept["top-k indices"][group.rows]
                if chooses:
                    indices[:] = top_positions(asking, keys, visible, indices.shape[1])
                visible = visible & among(indices, group.reach)
            if steps:  # a round sees its own drafts and no other round's
                keys = torch.cat([keys, *(step[index] for step in drafted_keys)])
                values = torch.cat([values, *(step[index] for step in drafted_values)])
                itself = torch.eye(len(asking), dtype=torch.bool, device=keys.device)
                visible = torch.cat([visible, *[itself] * len(steps)], 1)
            attended.append(self._attention(asking, keys, values, visible))
        return torch.cat(attended)

    def attend_in_blocks(
        self, layer: int, queries: Tensor, own: KeysAndValues, window: int | None, is_causal: bool
    ) -> Tensor:
        """For a block drafter, whose rounds each have a block of rows at the positions that follow their start.

        A row sees the verified entries and its block's `own`. All are [rounds x block, heads, head size].
        """
        size = len(queries) // len(self.rounds.starts)
        attended = []
        for group in self.groups(most=max(1, ROWS_AT_ONCE // size)):
            rows = slice(size * group.rows.start, size * group.rows.stop)
            keys, values = (torch.cat([old, new[rows]]) for old, new in zip(group.entries(layer), own, strict=True))
            numbers = torch.arange(rows.stop - rows.start, device=keys.device)
            rounds = numbers // size
            visible = torch.cat([group.visible[rounds], rounds == rounds[:, None]], 1)
            positions = group.starts[rounds] + 1 + numbers % size
            ages = positions[:, None] - torch.cat([torch.arange(group.reach, device=keys.device), positions])
            if is_causal:
                visible = visible & (ages >= 0)
            if window:
                visible = visible & (ages < window)
            attended.append(self._attention(queries[rows], keys, values, visible))
        return torch.cat(attended)
