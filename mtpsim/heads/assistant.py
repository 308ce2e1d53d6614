"""Gemma 4's assistant: narrow layers that read the target's cache, at one position for the whole round.

The layers are transformers' own, so they take the sequences of a batch in turn.
"""

from typing import Any

import torch
from torch import Tensor

from mtpsim.heads.base import TARGETS_CACHE, Design, Head, Step, StepOutput
from mtpsim.heads.caches import Group
from mtpsim.targets.hf.masks import additive_mask


class AssistantDesign(Design, frozen=True, kw_only=True):
    kv_shapes: dict[str, tuple[int, int]]  # for each kind of layer, the number and size of its KV heads among `reads`


class AssistantHead(Head):
    design: AssistantDesign

    def __init__(self, design: AssistantDesign, module: Any) -> None:
        """`module` is transformers' model of it."""
        super().__init__(design)
        self.module = module

    def step(self, step: Step) -> StepOutput:
        inputs = self.module.pre_projection(torch.cat([step.embeddings, step.states], 1))
        states = torch.cat([self._through_layers(group, inputs[group.rows]) for group in step.cache.groups()])
        return StepOutput(states, self.module.post_projection(states))

    def _through_layers(self, group: Group, inputs: Tensor) -> Tensor:
        shared = {}  # keys and values, each [1, KV heads, positions, head size]
        first = 0
        for kind, (heads, size) in self.design.kv_shapes.items():
            parts = (part[:, first : first + heads, :size] for part in group.entries(TARGETS_CACHE))
            shared[kind] = tuple(part.transpose(0, 1)[None].to(inputs.dtype) for part in parts)
            first += heads
        positions = group.starts + 1
        ages = positions[:, None] - torch.arange(group.reach, device=inputs.device)
        window = self.module.config.get_text_config().sliding_window + 1  # positions, as in transformers
        visible = {"full_attention": group.visible, "sliding_attention": group.visible & (ages <= window)}
        states: Tensor = self.module.model(
            inputs_embeds=inputs[None],
            attention_mask={kind: additive_mask(mask, inputs.dtype) for kind, mask in visible.items()},
            position_ids=positions[None],
            shared_kv_states=shared,
            use_cache=False,
        ).last_hidden_state[0]
        return states

    def logits(self, draft_states: Tensor) -> Tensor:
        module = self.module
        if module.masked_embedding is None:
            logits: Tensor = module.lm_head(draft_states)
            return logits.float()
        # A row at a time, since the tokens outside its chosen clusters get a logit that depends on the whole batch.
        rows = [module.masked_embedding(row[None, None], module.lm_head.weight)[0] for row in draft_states]
        return torch.cat(rows).float()
