"""The MTP layer inside a target's own checkpoint: two normed inputs, a projection, a layer of its kind and a norm.

The layer is transformers' own, so it takes the sequences of a batch in turn.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mtpsim.heads.attention import among
from mtpsim.heads.base import Design, Head, Step, StepOutput
from mtpsim.heads.caches import Group
from mtpsim.targets.hf.masks import additive_mask
from mtpsim.targets.hf.modules import cache_argument, watch_indexer


class NativeDesign(Design, frozen=True, kw_only=True):
    """With `inputs`, it takes the target's states from before its final norm."""

    state_first: bool
    norm_output: bool
    is_sparse: bool  # whether its attention has an indexer
    share_indices: bool  # a round's later steps then attend to the positions that its first step chose
    window: int | None = None  # if it slides
    rounds_at_once: int | None = None  # more than usual, if each step of a replay reads the experts from disk


class NativeLayer(nn.Module):
    """Its weights, and what a pass through them does not return."""

    def __init__(self, decoder: Any, is_sparse: bool, name: str) -> None:
        """`decoder` is a transformers model of one layer."""
        super().__init__()
        width = decoder.config.hidden_size
        with torch.device("meta"):
            self.token_norm = type(decoder.norm)(width, eps=decoder.config.rms_norm_eps)
            self.state_norm = type(decoder.norm)(width, eps=decoder.config.rms_norm_eps)
            self.projection = nn.Linear(2 * width, width, bias=False)
        self.decoder = decoder
        self.cache_argument = cache_argument(decoder)
        self.watched: dict[str, Tensor] = {}  # indices that are put here before a pass replace the indexer's
        decoder.norm.register_forward_pre_hook(lambda _, inputs: self.watched.update(stream=inputs[0][0]))
        if is_sparse:
            indexer = decoder.layers[0].self_attn.indexer
            watch_indexer(name, indexer, partial(self.watched.setdefault, "indices"), lambda: self.watched["visible"])


class NativeHead(Head):
    design: NativeDesign

    def __init__(self, design: NativeDesign, layer: NativeLayer) -> None:
        super().__init__(design)
        self.layer = layer

    def step(self, step: Step) -> StepOutput:
        states = step.raw_hidden if self.design.inputs and not step.index else step.states
        pair = [self.layer.token_norm(step.embeddings), self.layer.state_norm(states)]
        inputs = self.layer.projection(torch.cat(pair[::-1] if self.design.state_first else pair, 1))
        # For each row, where the entries of its round's drafts lie in its sequence's cache: [rows, step.index]
        drafts = step.cache.kept["drafts"] if step.index else step.positions.new_empty(len(inputs), 0)
        parts = [self._through_layer(step, group, inputs, drafts) for group in step.cache.groups(every_row=True)]
        normed, stream, drafts, indices = (torch.cat(column)[step.rounds] for column in zip(*parts, strict=True))
        step.cache.kept["drafts"] = drafts
        step.cache.kept["top-k indices"] = indices
        return StepOutput(normed, normed if self.design.norm_output else stream)

    def _through_layer(self, step: Step, group: Group, inputs: Tensor, drafts: Tensor) -> tuple[Tensor, ...]:
        """One sequence's rows: outputs after and before the norm, `drafts` with their entries, and top-k indices."""
        if group.cache.foreign is None:
            group.cache.foreign = _Entries(self.layer.decoder.config if self.design.is_sparse else None)
        entries = group.cache.foreign
        if not step.index:
            entries.truncate(int(group.starts[0]))
        numbers = torch.arange(entries.length + len(group.starts), device=inputs.device)
        drafts = drafts[group.rows]
        if step.index:
            drafts = torch.cat([drafts, numbers[entries.length :, None]], 1)
        window = self.design.window or len(numbers) + step.index
        ages = (group.starts + step.index)[:, None] - numbers
        visible = ((numbers <= group.starts[:, None]) & (ages < window)) | among(drafts[:, -window:], len(numbers))
        entries.length = len(numbers)

        watched = self.layer.watched
        watched.clear()
        watched["visible"] = visible
        if step.index and self.design.share_indices:
            watched["indices"] = step.cache.kept["top-k indices"][None, group.rows]
        normed = self.layer.decoder(
            inputs_embeds=inputs[None, group.rows],
            attention_mask=None if self.design.is_sparse else additive_mask(visible, inputs.dtype),
            position_ids=step.positions[None, group.rows] - 1,
            use_cache=True,
            **{self.layer.cache_argument: entries.cache},
        ).last_hidden_state[0]
        indices = watched["indices"][0] if self.design.is_sparse else drafts[:, :0]
        return normed, watched["stream"], drafts, indices

    @property
    def has_own_cache(self) -> bool:
        return True

    @property
    def rounds_at_once(self) -> int:
        return self.design.rounds_at_once or super().rounds_at_once


class _Entries:
    """One sequence's cache, in transformers' form: the verified text, and then all rows of a round's later steps."""

    def __init__(self, config: Any) -> None:
        from transformers import DynamicCache

        self.cache = DynamicCache(config=config)
        self.length = 0

    def truncate(self, length: int) -> None:
        if length < self.length:
            self.cache.crop(length - self.length)
        self.length = length
