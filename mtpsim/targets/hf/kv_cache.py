"""transformers' caches: one sequence's, which can roll back, and several joined for a batch."""

from collections.abc import Collection, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import torch
from transformers import DynamicCache, DynamicLayer

from mtpsim.targets.base import EVERY_HEAD, check_truncation
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.support import INDEXED, layer_types


class TransformersCache:
    def __init__(self, checkpoint: Checkpoint, hidden_layers: Collection[int], device: torch.device) -> None:
        """Whatever is read from it comes in float32, on `device`."""
        self._device = device
        self._is_latent = checkpoint.is_latent
        is_sparse = INDEXED in layer_types(checkpoint.config)
        # Without a config every layer keeps every position, so even a sliding window can roll back.
        self.inner: Any = DynamicCache(config=checkpoint.config if is_sparse else None)
        self.indices: dict[int, torch.Tensor] = {}  # by the layer whose indexer chose them
        self._hidden_states: dict[int, list[torch.Tensor]] = {layer: [] for layer in hidden_layers}

    @property
    def length(self) -> int:
        return int(self.inner.get_seq_length())

    def copy(self) -> Self:
        twin = copy(self)
        twin.inner = deepcopy(self.inner)
        twin.indices = dict(self.indices)
        twin._hidden_states = {layer: list(parts) for layer, parts in self._hidden_states.items()}
        return twin

    def truncate(self, length: int) -> None:
        check_truncation(self, length)
        if length < self.length:
            self.inner.crop(length - self.length)
            self.indices = {layer: chosen[:length] for layer, chosen in self.indices.items()}
            self._keep_hidden_states(slice(length))

    def keep_path(self, first: int, rows: Sequence[int]) -> None:
        kept = [*range(first), *(first + row for row in rows)]
        for layer in self.inner.layers:
            layer.keys = layer.keys[:, :, kept]
            layer.values = layer.values[:, :, kept]
        self._keep_hidden_states(kept)

    def before_pass(self, tokens: Sequence[int]) -> None:
        """The runner is about to add these."""

    def _keep_hidden_states(self, positions: slice | list[int]) -> None:
        self._hidden_states = {layer: [self.hidden_states(layer)[positions]] for layer in self._hidden_states}

    def read(self, layer: int, heads: slice = EVERY_HEAD) -> tuple[torch.Tensor, torch.Tensor]:
        stored = self.inner.layers[layer]
        keys, values = (part[0, heads].to(self._device, torch.float32) for part in (stored.keys, stored.values))
        if not self._is_latent:
            return keys, values
        # These are the compressed vector and the rotary key. Rotated pairs go half a head apart, as in other models.
        (low, high) = keys.chunk(2, -1)
        (turned_low, turned_high) = values.chunk(2, -1)
        joined = torch.cat([turned_low, low, turned_high, high], -1)
        return joined, joined

    def chosen(self, layer: int) -> torch.Tensor | None:
        """A layer with no indexer uses the last one's choice."""
        layer %= len(self.inner.layers)
        return self.indices[max(index for index in self.indices if index <= layer)] if self.indices else None

    def hidden_states(self, layer: int) -> torch.Tensor:
        self._hidden_states[layer][:] = [torch.cat(self._hidden_states[layer])]
        return self._hidden_states[layer][0]

    def add_hidden_states(self, hidden_states: Sequence[torch.Tensor], sequence: int, rows: int) -> None:
        for layer, parts in self._hidden_states.items():
            parts.append(hidden_states[layer][sequence, :rows].to(self._device, torch.float32, copy=True))


class _JoinedLayer(DynamicLayer):
    """Each sequence keeps its own keys and values. The model is shown them lined up where the new rows begin.

    So a short cache is padded on the left, and a sequence with few new rows on the right.
    """

    def __init__(self, layers: Sequence[Any], rows: Sequence[int]) -> None:
        super().__init__()
        self._layers = layers
        self._rows = rows
        self._longest = int(max(layer.get_seq_length() for layer in layers))

    def get_seq_length(self) -> int:
        return self._longest

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        length = self._longest + key_states.shape[2]
        padded = [new.new_empty(*new.shape[:2], length, new.shape[3]) for new in (key_states, value_states)]
        for sequence, (layer, rows) in enumerate(zip(self._layers, self._rows, strict=True)):
            own = slice(sequence, sequence + 1)
            grown = layer.update(key_states[own, :, :rows], value_states[own, :, :rows])
            end = self._longest + rows
            for whole, part in zip(padded, grown, strict=True):
                first = end - part.shape[2]
                whole[sequence, :, :first] = 0
                whole[sequence, :, first:end] = part[0]
                whole[sequence, :, end:] = 0
        return tuple(padded)


def joined(caches: Sequence[TransformersCache], rows: Sequence[int]) -> Any:
    """For a pass that adds so many rows to each."""
    together: Any = DynamicCache()
    by_layer = zip(*(cache.inner.layers for cache in caches), strict=True)
    together.layers = [_JoinedLayer(layers, rows) for layers in by_layer]
    return together
