"""transformers' caches: one sequence's, which can roll back, and several joined for a step."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from mtpsim.targets.base import EVERY_HEAD, check_truncation
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.support import INDEXED, layer_types


class TransformersCache:
    def __init__(self, checkpoint: Checkpoint, hidden_layers: Collection[int], device: torch.device) -> None:
        """Whatever is read from it comes in float32, on `device`."""
        self._device = device
        self._is_latent, is_sparse = checkpoint.is_latent, INDEXED in layer_types(checkpoint.config)
        # Without a config every layer keeps every position, so even a sliding window can roll back.
        self.inner: Any = DynamicCache(config=checkpoint.config if is_sparse else None)
        self.indices: dict[int, torch.Tensor] = {}  # by the layer whose indexer chose them
        self._hidden_states: dict[int, list[torch.Tensor]] = {layer: [] for layer in hidden_layers}

    @property
    def length(self) -> int:
        return int(self.inner.get_seq_length())

    def truncate(self, length: int) -> None:
        check_truncation(self, length)
        if length < self.length:
            self.inner.crop(length - self.length)
            self.indices = {layer: chosen[:length] for layer, chosen in self.indices.items()}
            self._keep_hidden_states(slice(length))

    def keep_path(self, first: int, rows: Sequence[int]) -> None:
        kept = [*range(first), *(first + row for row in rows)]
        for layer in self.inner.layers:
            layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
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
        (low, high), (turned_low, turned_high) = keys.chunk(2, -1), values.chunk(2, -1)
        joined = torch.cat([turned_low, low, turned_high, high], -1)
        return joined, joined

    def chosen(self, layer: int) -> torch.Tensor | None:
        """A layer with no indexer uses the last one's choice."""
        layer %= len(self.inner.layers)
        return self.indices[max(index for index in self.indices if index <= layer)] if self.indices else None

    def hidden_states(self, layer: int) -> torch.Tensor:
        self._hidden_states[layer][:] = [torch.cat(self._hidden_states[layer])]
        return self._hidden_states[layer][0]

    def add_hidden_states(self, hidden_states: Sequence[torch.Tensor], row: int) -> None:
        for layer, parts in self._hidden_states.items():
            parts.append(hidden_states[layer][row].to(self._device, torch.float32, copy=True))


class _JoinedLayer(DynamicLayer):
    """Each sequence keeps its own keys and values. The model is shown them padded on the left."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self._layers = layers

    def get_seq_length(self) -> int:
        return int(max(layer.get_seq_length() for layer in self._layers))

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        rows = zip(self._layers, key_states.split(1), value_states.split(1), strict=True)
        grown, longest = [layer.update(keys, values) for layer, keys, values in rows], self.get_seq_length()
        padded = [new.new_empty(*new.shape[:2], longest, new.shape[3]) for new in (key_states, value_states)]
        for row, pair in enumerate(grown):
            for whole, part in zip(padded, pair, strict=True):
                whole[row, :, : longest - part.shape[2]] = 0
                whole[row, :, longest - part.shape[2] :] = part[0]
        return tuple(padded)


def joined(caches: Sequence[TransformersCache]) -> Any:
    together: Any = DynamicCache()
    together.layers = [_JoinedLayer(layers) for layers in zip(*(cache.inner.layers for cache in caches), strict=True)]
    return together
