"""The transformers runner: the tuned runner's oracle, and the way to other layouts and devices."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch

from mtpsim.errors import MtpsimError, first_line, is_out_of_memory
from mtpsim.policy import MAX_TREE
from mtpsim.targets.base import Feed, Pass, Runner, padded_to
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.hf.float32 import InFloat32
from mtpsim.targets.hf.kv_cache import TransformersCache, joined
from mtpsim.targets.hf.masks import padded_inputs
from mtpsim.targets.hf.modules import DeviceMap, cache_argument, layers_of, load_module, watch_indexer, weight_of
from mtpsim.targets.hf.recurrent_cache import RecurrentCache
from mtpsim.targets.logits import Logits, as_logits, on_host
from mtpsim.targets.rotary import Rotation, rotation_between
from mtpsim.targets.support import LINEAR, decoder_of, layer_types, rollback_refusal

PADDABLE = {"full_attention", "sliding_attention"}
PROBED_POSITIONS = (0, 1, 61, 4001)
PROBED_TOKENS = 4
MOST_PADDED_ROWS = MAX_TREE + 1  # of a sequence. Any more are a prompt, which would pad all the others.


class TransformersRunner(Runner):
    """Whatever the model's dtype and devices, what it returns is in float32 and on `device`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        hidden_layers: Collection[int] = (),
        dtype: torch.dtype = torch.float32,
        device_map: DeviceMap | None = None,
    ) -> None:
        self.device = device
        self._hidden_layers = hidden_layers
        self._dtype = dtype
        self.module = load_module(
            checkpoint, dtype=dtype, device_map=device_map or (None if device.type == "cpu" else device)
        )
        self._cache_argument = cache_argument(self.module)
        self._takes_positions = "position_ids" in inspect.signature(self.module.forward).parameters
        self._can_pad = self._takes_positions and layer_types(checkpoint.config) <= PADDABLE
        self._checkpoint = checkpoint
        self._latest_indices = dict[int, torch.Tensor]()
        self.embedding_scale = float(getattr(self.module.get_input_embeddings(), "embed_scale", 1))
        for name, part in self.module.named_modules():
            if name.endswith(".indexer"):
                watch_indexer(checkpoint.name, part, partial(self._keep_indices, part.layer_idx))
        try:
            rolls_back = self._rolls_back()
        except (AttributeError, IndexError, TypeError) as error:
            raise MtpsimError(
                f"a pass of {checkpoint.name} with a KV cache fails in transformers, with {type(error).__name__}: "
                f"{first_line(error)}; give another model, or another release of transformers"
            ) from error
        if not rolls_back:
            raise rollback_refusal(checkpoint.name)

    def _keep_indices(self, layer: int, chosen: torch.Tensor) -> None:
        self._latest_indices[layer] = chosen[0].to(self.device)

    def _rolls_back(self) -> bool:
        cache = self.new_cache(4)
        self.forward([0], cache, scored=1)
        if LINEAR not in layer_types(self._checkpoint.config):
            return cache.length == 1
        wanted = self.forward([1, 2, 0], cache, scored=3).logits[1]
        cache.truncate(2)
        return self._agree(self.forward([2], cache, scored=1).logits[0], wanted)

    def _agree(self, logits: Logits, wanted: Logits) -> bool:
        error = np.abs(on_host(logits) - on_host(wanted)).max()
        size = np.abs(on_host(wanted)).max()
        return bool(error <= max(1e-4, 8 * torch.finfo(self._dtype).eps) * size)

    def new_cache(self, capacity: int) -> TransformersCache:
        if LINEAR in layer_types(self._checkpoint.config):
            return RecurrentCache(self._checkpoint, self._hidden_layers, self.device, partial(self.forward, scored=0))
        return TransformersCache(self._checkpoint, self._hidden_layers, self.device)

    @cached_property
    def tree_obstacle(self) -> str | None:
        """Some models work out positions or masks by themselves, so a small tree is tried against its chain."""
        if not self._can_pad:
            return "its attention takes no mask of ours"
        wanted = self.forward([1, 2, 0], self.new_cache(3), scored=3).logits
        try:
            logits = self.forward([1, 0, 0, 2, 0], self.new_cache(5), 5, parents=[0, 1, 0, 3]).logits[[0, 3, 4]]
        except Exception as error:  # each model fails on such a mask in its own way
            if is_out_of_memory(error):
                raise
            return f"it fails on a mask and positions of ours ({type(error).__name__}: {first_line(error)})"
        return None if self._agree(logits, wanted) else "it does not follow a mask and positions of ours"

    @property
    def batch_obstacle(self) -> str | None:
        return None if self._can_pad else "its attention cannot be padded"

    def forward_batch(self, feeds: Sequence[Feed]) -> list[Pass]:
        together = [
            index
            for index, feed in enumerate(feeds)
            if self._can_pad and feed.cache.length and len(feed.tokens) <= MOST_PADDED_ROWS
        ]
        passes: dict[int, Pass] = {}
        if len(together) > 1:
            passes.update(zip(together, self._padded([feeds[index] for index in together]), strict=True))
        return [passes[index] if index in passes else self._alone(feed) for index, feed in enumerate(feeds)]

    @torch.no_grad()
    def _alone(self, feed: Feed, **inputs: Any) -> Pass:
        cache = feed.cache
        assert isinstance(cache, TransformersCache)
        if feed.parents:
            inputs = padded_inputs(self._checkpoint, [feed], self.device, self._dtype)
        cache.before_pass(feed.tokens)
        hidden_states, states, logits = self._run(
            input_ids=self._tensor(feed.tokens)[None],
            **{self._cache_argument: cache.inner},
            logits_to_keep=max(feed.scored, 1),
            **inputs,
        )
        for layer, chosen in self._latest_indices.items():
            cache.indices[layer] = torch.cat([cache.indices.get(layer, chosen[:0]), chosen])
        cache.add_hidden_states(hidden_states, 0, len(feed.tokens))
        return Pass(states[0], logits[0, logits.shape[1] - feed.scored :])

    @torch.no_grad()
    def _padded(self, feeds: Sequence[Feed]) -> list[Pass]:
        """Every sequence gets as many rows as the one with the most."""
        caches: list[Any] = [feed.cache for feed in feeds]
        rows = [len(feed.tokens) for feed in feeds]
        tokens = [[*feed.tokens, *[feed.tokens[-1]] * (max(rows) - len(feed.tokens))] for feed in feeds]
        hidden_states, states, logits = self._run(
            input_ids=torch.tensor(tokens, device=self.device),
            **padded_inputs(self._checkpoint, feeds, self.device, self._dtype),
            **{self._cache_argument: joined(caches, rows)},
        )
        passes = []
        for sequence, (feed, count) in enumerate(zip(feeds, rows, strict=True)):
            caches[sequence].add_hidden_states(hidden_states, sequence, count)
            passes.append(Pass(states[sequence, :count], logits[sequence, count - feed.scored : count]))
        return passes

    def _run(self, **inputs: Any) -> tuple[list[torch.Tensor], torch.Tensor, Logits]:
        """What enters each layer and, if that is kept, the final norm; the final states; and the logits."""
        last: list[torch.Tensor] = []
        with ExitStack() as hooks:
            if self._checkpoint.layer_count in self._hidden_layers:
                layer = layers_of(decoder_of(self.module), self._checkpoint)[-1]
                hooks.enter_context(
                    layer.register_forward_hook(
                        lambda _, __, out: last.append(out[0] if isinstance(out, tuple) else out)
                    )
                )
            result = self.module(**inputs, use_cache=True, output_hidden_states=True)
        *entering, states = result.hidden_states
        return (
            [*entering, *last],
            states.to(self.device, torch.float32),
            as_logits(result.logits.to(self.device, torch.float32)),
        )

    @torch.no_grad()
    def score(self, states: torch.Tensor) -> Logits:
        # Some models scale or cap their logits, so the states go through the model's own last steps.
        def swap(_decoder: Any, _inputs: Any, output: Any) -> None:
            output["last_hidden_state"] = states[None].to(output["last_hidden_state"])

        with decoder_of(self.module).register_forward_hook(swap):
            logits = self.module(input_ids=self._tensor([0])[None], use_cache=False).logits[0]
        return as_logits(logits.to(self.device, torch.float32))

    def rotations(self) -> list[Rotation]:
        """A token that stands alone attends only to itself, so its position changes nothing but its keys' rotation."""
        shapes = self._checkpoint.kv_shapes
        size = self._checkpoint.kv_shape[1]
        if not self._takes_positions:
            return [Rotation.none(size) for _ in shapes]
        positions = sorted({min(position, self._checkpoint.window - 2) for position in PROBED_POSITIONS})
        tokens = torch.linspace(3, self._checkpoint.config.vocab_size // 2, PROBED_TOKENS).long().tolist()
        keys: list[list[torch.Tensor]] = [[] for _ in shapes]
        for position, token in product(positions, tokens):
            # Rounding to 16 bits moves a key by more than its slow pairs turn.
            with nullcontext() if self._dtype == torch.float32 else InFloat32():
                cache = self.new_cache(1)
                self._alone(Feed([token], cache, 0), position_ids=self._tensor([position])[None])
            for layer in (layer for layer, (heads, _) in enumerate(shapes) if heads):
                keys[layer].append(padded_to(size, cache.read(layer)[0][:, 0]))
        return [
            rotation_between(torch.cat(rows).view(len(positions), -1, size), positions) if rows else Rotation.none(size)
            for rows in keys
        ]

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        with weight_of(self.module.get_input_embeddings()) as weight:
            return weight[self._tensor(tokens).to(weight.device)].to(self.device, torch.float32)

    def output_rows(self, tokens: Sequence[int]) -> torch.Tensor:
        with weight_of(self.module.get_output_embeddings()) as weight:
            return weight[self._tensor(tokens).to(weight.device)].to(self.device, torch.float32)

    def output_products(self, states: torch.Tensor) -> torch.Tensor:
        with weight_of(self.module.get_output_embeddings()) as weight:
            return (states.to(weight) @ weight.T).to(self.device, torch.float32)

    def _tensor(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self.device)
