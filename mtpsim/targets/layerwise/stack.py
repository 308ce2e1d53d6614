"""One text through one layer, by way of the model's own forward pass.

That pass makes the masks, the positions and whatever else a family gives its layers. The layer before returns what it
returned in its own turn, and the pass is stopped after the layer whose turn it is. Earlier layers return NaN, so a
model that still needs their outputs is found out.
"""

import inspect
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import DynamicCache, DynamicLayer

from mtpsim.errors import MtpsimError
from mtpsim.targets.base import KVHead
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.hf.kv_cache import TransformersCache
from mtpsim.targets.hf.modules import cache_argument, layers_of, watch_indexer
from mtpsim.targets.layerwise.products import FastProducts
from mtpsim.targets.layerwise.spill import TextState
from mtpsim.targets.layerwise.tensors import HOST

CHUNK = 512  # tokens in a pass. It keeps the memory of attention linear in the length of a text.
SHARED_KV = "shared_kv_states"  # the argument in which Gemma's layers leave keys and values for later ones


class Stop(Exception):
    """Ends a chunk's pass early."""


@dataclass(frozen=True)
class Parts:
    """What is kept of each text, beside its final states."""

    kv_heads: Sequence[KVHead]
    hidden_layers: Sequence[int]


def moved(value: Any, device: torch.device) -> Any:
    """With a copy of each tensor in it, since a model may change them in place."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)


@contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    original = module.forward
    module.forward = forward
    try:
        yield
    finally:
        module.forward = original


class _OneLayerCache(DynamicCache):
    """Only one layer fills it. The model makes its masks from the length of another."""

    past = 0

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.layers = [DynamicLayer() if getattr(layer, "is_sliding", False) else layer for layer in self.layers]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.past + query_length, 0


class Stack:
    def __init__(self, checkpoint: Checkpoint, decoder: Any, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self._decoder = decoder
        self._cache_argument = cache_argument(decoder)
        self._takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters
        self.layers: Sequence[nn.Module] = layers_of(decoder, checkpoint)
        if not self.layers:
            raise self._refusal("its layers are not one list")
        self._forwards = [layer.forward for layer in self.layers]
        for index, layer in enumerate(self.layers):
            layer.forward = partial(self._call_layer, index)
        self._chosen: list[Tensor] = []
        for name, part in decoder.named_modules():
            if name.endswith(".indexer"):
                watch_indexer(checkpoint.name, part, lambda chosen: self._chosen.append(chosen[0].cpu()))

    def through_layer(self, text: list[int], state: TextState, parts: Parts) -> list[Any]:
        """What the text's next layer returns for each chunk. `state` gains what is kept of that layer."""
        cache = TransformersCache(self.checkpoint, (), HOST)
        cache.inner = _OneLayerCache(self.checkpoint.config)
        self._chosen.clear()
        self._entering: list[Tensor] = []
        self._outputs: list[Any] = []
        self._passes(text, state, cache.inner)
        if state.layer in parts.hidden_layers:
            state.kept[f"hidden.{state.layer}"] = torch.cat(self._entering).to(HOST, torch.float32)
        if self._chosen and parts.kv_heads:
            state.chosen = torch.cat(self._chosen)
        for layer, head in parts.kv_heads:
            if layer % len(self.checkpoint.kv_shapes) == state.layer:
                keys, values = cache.read(state.layer, slice(head, head + 1))
                state.kept[f"keys.{layer}.{head}"] = keys[0].clone()
                state.kept[f"values.{layer}.{head}"] = values[0].clone()
                if state.chosen is not None:
                    state.kept[f"chosen.{layer}"] = state.chosen.clone()
        return self._outputs

    def finished(self, text: list[int], state: TextState, parts: Parts) -> dict[str, Tensor]:
        """The final states and all that was kept, of a text that has passed every layer."""
        results = self._passes(text, state, _OneLayerCache(self.checkpoint.config))
        states = torch.cat([result.last_hidden_state[0] for result in results]).to(HOST, torch.float32)
        self._require_no_stand_in(states)
        tensors = {"states": states, **state.kept}
        if state.layer in parts.hidden_layers:
            tensors[f"hidden.{state.layer}"] = torch.cat([tree_leaves(out)[0][0] for out in state.outputs]).float()
        return tensors

    @torch.no_grad()
    def _passes(self, text: list[int], state: TextState, cache: _OneLayerCache) -> list[Any]:
        """The results of those chunks that nothing stopped."""
        self._state = state
        self._earlier_kv = dict(state.shared_kv)
        results = []
        for chunk, first in enumerate(range(0, len(text), CHUNK)):
            tokens = torch.tensor([text[first : first + CHUNK]], device=self.device)
            self._end = first + tokens.shape[1]
            self._handed = moved(state.outputs[chunk], self.device) if state.layer else None
            self._stand_in = tree_map_only(Tensor, _not_a_number, self._handed)
            self._next_layer = 0
            cache.past = first
            inputs: dict[str, Any] = {self._cache_argument: cache}
            if self._takes_positions:
                inputs["position_ids"] = torch.arange(first, self._end, device=self.device)[None]
            with suppress(Stop):
                results.append(self._decoder(input_ids=tokens, use_cache=True, **inputs))
        return results

    def _call_layer(self, index: int, *args: Any, **kwargs: Any) -> Any:
        if index != self._next_layer:
            raise self._refusal("it does not run each layer once and in order")
        self._next_layer += 1
        if index < self._state.layer:
            return self._handed if index == self._state.layer - 1 else self._stand_in
        if index:
            self._require_no_stand_in([args, kwargs])
        self._entering.append(tree_leaves([args, kwargs])[0][0].clone())
        shared = kwargs.get(SHARED_KV, {})
        for kind, tensors in self._earlier_kv.items():
            shared[kind] = tuple(tensor[..., : self._end, :].to(self.device) for tensor in tensors)
        given = dict(shared)
        sizes = _container_sizes(kwargs)
        try:
            with FastProducts():
                self._outputs.append(moved(self._forwards[index](*args, **kwargs), HOST))
        finally:
            self._state.shared_kv |= {
                kind: moved(new, HOST) for kind, new in shared.items() if new is not given.get(kind)
            }
        if changed := [name for name, size in _container_sizes(kwargs).items() if size != sizes[name]]:
            raise self._refusal(f"its layers leave something for later ones in {changed[0]}")
        raise Stop

    def _require_no_stand_in(self, value: Any) -> None:
        if any(leaf.isnan().any() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)):
            raise self._refusal("it uses a layer's output again after the next layer")

    def _refusal(self, cause: str) -> MtpsimError:
        return MtpsimError(
            f"{self.checkpoint.name} cannot run a layer at a time, since {cause}; run it where it fits in memory"
        )


def _not_a_number(tensor: Tensor) -> Tensor:
    return tensor.new_full((), torch.nan).expand_as(tensor) if tensor.is_floating_point() else tensor


def _container_sizes(arguments: dict[str, Any]) -> dict[str, int]:
    return {
        name: len(value)
        for name, value in arguments.items()
        if name != SHARED_KV and isinstance(value, MutableMapping | MutableSequence)
    }
