"""The transformers runner: the tuned runner's oracle, and the way to other layouts and devices."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils import logging

from mtpsim.errors import MtpsimError
from mtpsim.targets.base import Cache, Pass, check_truncation
from mtpsim.targets.checkpoint import Checkpoint

INDEXED = "indexed_attention"
ROLLS_BACK = {"full_attention", "sliding_attention", "chunked_attention", INDEXED}


def _layer_types(checkpoint: Checkpoint) -> set[str]:
    return set(getattr(checkpoint.config, "layer_types", None) or ())


def load_module(checkpoint: Checkpoint, **options: Any) -> Any:
    """The model as transformers builds it. In float32, since bf16 activations change the greedy text."""
    bars_were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.whole_folder,
            **{"dtype": torch.float32, **options},
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    finally:
        if bars_were_on:
            logging.enable_progress_bar()
    module, report = loaded
    if report["missing_keys"]:  # transformers would fill them at random
        raise MtpsimError(
            f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}; give a whole causal model"
        )
    return module.eval().requires_grad_(False)


class TransformersCache:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._is_latent, is_sparse = checkpoint.is_latent, INDEXED in _layer_types(checkpoint)
        # Without a config every layer keeps every position, so even a sliding window can roll back.
        self.inner: Any = DynamicCache(config=checkpoint.config if is_sparse else None)
        self.indices: dict[int, torch.Tensor] = {}  # by the layer whose indexer chose them

    @property
    def length(self) -> int:
        return int(self.inner.get_seq_length())

    def truncate(self, length: int) -> None:
        check_truncation(self, length)
        if length < self.length:
            self.inner.crop(length - self.length)
            self.indices = {layer: own[:length] for layer, own in self.indices.items()}

    def read(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.inner.layers[layer].keys[0], self.inner.layers[layer].values[0]
        if not self._is_latent:
            return keys, values
        # These are the compressed vector and the rotary key. Rotated pairs go half a head apart, as in other models.
        (low, high), (turned_low, turned_high) = keys.chunk(2, -1), values.chunk(2, -1)
        joined = torch.cat([turned_low, low, turned_high, high], -1)
        return joined, joined

    def chosen(self, layer: int) -> torch.Tensor | None:
        """A layer with no indexer uses the last one's choice."""
        layer %= len(self.inner.layers)
        return self.indices[max(own for own in self.indices if own <= layer)] if self.indices else None


class TransformersRunner:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.device, self.module = device, load_module(checkpoint).to(device)
        # transformers is renaming this argument.
        self._cache_argument = (
            "cache" if "cache" in inspect.signature(self.module.forward).parameters else "past_key_values"
        )
        self._checkpoint, self._latest_indices = checkpoint, dict[int, torch.Tensor]()
        for name, part in self.module.named_modules():
            if name.endswith(".indexer"):
                part.register_forward_hook(
                    lambda own, _, chosen: self._latest_indices.update({own.layer_idx: chosen[0]})
                )
        if _layer_types(checkpoint) - ROLLS_BACK or not self._caches():
            raise MtpsimError(
                f"{checkpoint.name} has no plain KV cache to roll back after a rejected draft; "
                "give a decoder-only transformer with full, sliding-window, latent or sparse attention"
            )

    def _caches(self) -> bool:
        cache = self.new_cache(1)
        with suppress(AttributeError, IndexError):  # a recurrent layer asks the cache for a state that it lacks
            self.forward([0], cache, scored=1)
            return cache.length == 1
        return False

    def new_cache(self, capacity: int) -> TransformersCache:
        return TransformersCache(self._checkpoint)

    @torch.no_grad()
    def forward(self, tokens: Sequence[int], cache: Cache, scored: int) -> Pass:
        assert isinstance(cache, TransformersCache)
        result = self.module(
            input_ids=self._tensor(tokens)[None],
            **{self._cache_argument: cache.inner},
            use_cache=True,
            output_hidden_states=True,
            logits_to_keep=max(scored, 1),
        )
        for layer, chosen in self._latest_indices.items():
            cache.indices[layer] = torch.cat([cache.indices.get(layer, chosen[:0]), chosen])
        logits = result.logits[0]
        return Pass(result.hidden_states[-1][0], logits.cpu().numpy()[len(logits) - scored :])

    def forward_batch(self, batch: Sequence[tuple[Sequence[int], Cache]]) -> list[Pass]:
        return [self.forward(tokens, cache, scored=1) for tokens, cache in batch]

    @torch.no_grad()
    def score(self, states: torch.Tensor) -> np.ndarray:
        # Some models scale or cap their logits, so the states go through the model's own last steps.
        def swap(_decoder: Any, _inputs: Any, output: Any) -> None:
            output["last_hidden_state"] = states[None]

        with self.module.get_decoder().register_forward_hook(swap):
            logits: np.ndarray = self.module(input_ids=self._tensor([0])[None], use_cache=False).logits[0].cpu().numpy()
        return logits

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        rows: torch.Tensor = self.module.get_input_embeddings().weight[self._tensor(tokens)]
        return rows

    def output_rows(self, tokens: Sequence[int]) -> torch.Tensor:
        rows: torch.Tensor = self.module.get_output_embeddings().weight[self._tensor(tokens)]
        return rows

    def _tensor(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self.device)
