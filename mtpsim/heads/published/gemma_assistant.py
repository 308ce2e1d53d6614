"""Gemma 4's assistant: narrow layers that read the target's cache, at one position for the whole round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mtpsim.engine.drafter import Context, Needs
from mtpsim.errors import MtpsimError
from mtpsim.heads.published.base import Reading, Rows, Speculator
from mtpsim.targets.hf.masks import additive_mask
from mtpsim.targets.hf.modules import load_from_tensors
from mtpsim.targets.model import Model


@dataclass
class _Shared:
    by_kind: dict[str, tuple[Tensor, ...]] = field(default_factory=dict)  # the target's keys and values


class GemmaAssistant(Speculator):
    kind = "assistant"

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        from transformers import AutoConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

        super().__init__(name, target)
        whole, checkpoint, self.reading = AutoConfig.for_model(**config), target.checkpoint, {}
        self._config = own = whole.get_text_config()
        self.require_same("width", whole.backbone_hidden_size, checkpoint.config.hidden_size)
        self.require_same("vocabulary size", own.vocab_size, checkpoint.config.vocab_size)
        kinds = (getattr(checkpoint.config, "layer_types", None) or [])[: len(checkpoint.kv_shapes)]
        self._reads = {kind: layer for layer, kind in enumerate(kinds)}  # the last of each kind
        if self._reads.keys() != {"full_attention", "sliding_attention"}:
            raise MtpsimError(
                f"{name} reads a full and a sliding layer, and {target.name} lacks one; give its Gemma 4 --model"
            )
        for kind, layer in zip(own.layer_types, own.per_layer_config, strict=True):
            shape = layer.num_key_value_heads, layer.head_dim
            self.require_same(f"KV heads' number and size in {kind}", shape, checkpoint.kv_shapes[self._reads[kind]])
        self.module = load_from_tensors(name, MODEL_FOR_CAUSAL_LM_MAPPING[type(whole)], whole, tensors, target.dtype)

    def needs(self, reading: Reading) -> Needs:
        shapes = self.target.checkpoint.kv_shapes
        return Needs(kv_heads=[(layer, head) for layer in self._reads.values() for head in range(shapes[layer][0])])

    def load(self) -> None:
        self.to(self.target.device)

    def logits(self, guesses: Tensor) -> Tensor:
        module = self.module
        if module.masked_embedding is None:
            return module.lm_head.forward(guesses).float()  # type: ignore[no-any-return]
        # A row at a time, since the tokens outside its chosen clusters get a logit that depends on the whole batch.
        return torch.cat(
            [module.masked_embedding(row[None, None], module.lm_head.weight)[0] for row in guesses]
        ).float()

    def new_cache(self) -> _Shared:
        return _Shared()

    def begin(self, cache: _Shared, context: Context, starts: Tensor) -> Rows:
        dtype = self.target.dtype
        for kind, layer in self._reads.items():
            cache.by_kind[kind] = tuple(part[None].to(dtype) for part in context.cache.read(layer))
        visible = torch.arange(context.cache.length, device=starts.device) <= starts[:, None]
        states = context.states[starts].to(dtype)
        return self.extend(
            cache, Rows(states, states, starts + 1, visible), [context.tokens[at + 1] for at in starts.tolist()]
        )

    def extend(self, cache: _Shared, parents: Rows, tokens: Sequence[int]) -> Rows:
        inputs = self.module.pre_projection(torch.cat([self.embedded(tokens), parents.carried], 1))
        window = self._config.sliding_window + 1  # positions, as in transformers
        ages = parents.positions[:, None] - torch.arange(parents.visible.shape[1], device=inputs.device)
        seen = {
            "full_attention": parents.visible,
            "sliding_attention": parents.visible & (ages <= window),
        }
        guesses = self.module.model(
            inputs_embeds=inputs[None],
            attention_mask={kind: additive_mask(visible, inputs.dtype) for kind, visible in seen.items()},
            position_ids=parents.positions[None],
            shared_kv_states=dict(cache.by_kind),
            use_cache=False,
        ).last_hidden_state[0]
        return parents._replace(guesses=guesses, carried=self.module.post_projection(guesses))
