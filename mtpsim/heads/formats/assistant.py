"""Gemma 4's assistant, as transformers stores it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.heads.assistant import AssistantDesign, AssistantHead
from mtpsim.heads.formats.base import Convention, Loader
from mtpsim.heads.vocabulary import DraftVocabulary, FixedVocabulary
from mtpsim.targets.hf.modules import load_from_tensors
from mtpsim.targets.model import Model


class AssistantLoader(Loader):
    kind = "assistant"
    stated = Convention()

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        from transformers import AutoConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

        super().__init__(name, target)
        checkpoint = target.checkpoint
        whole = AutoConfig.for_model(**config)
        own = whole.get_text_config()
        self.require_same("width", whole.backbone_hidden_size, checkpoint.config.hidden_size)
        self.require_same("vocabulary size", own.vocab_size, checkpoint.config.vocab_size)
        kinds = (getattr(checkpoint.config, "layer_types", None) or [])[: len(checkpoint.kv_shapes)]
        layers = {kind: layer for layer, kind in enumerate(kinds)}  # the last of each kind
        if layers.keys() != {"full_attention", "sliding_attention"}:
            raise MtpsimError(
                f"{name} reads a full and a sliding layer, and {target.name} lacks one; give its Gemma 4 --model"
            )
        kv_shapes = {kind: checkpoint.kv_shapes[layer] for kind, layer in layers.items()}
        for kind, layer in zip(own.layer_types, own.per_layer_config, strict=True):
            shape = layer.num_key_value_heads, layer.head_dim
            self.require_same(f"KV heads' number and size in {kind}", shape, kv_shapes[kind])
        reads = tuple((layer, head) for kind, layer in layers.items() for head in range(kv_shapes[kind][0]))
        module = load_from_tensors(name, MODEL_FOR_CAUSAL_LM_MAPPING[type(whole)], whole, tensors, target.dtype)
        self._head = AssistantHead(AssistantDesign(**self.design_fields(), reads=reads, kv_shapes=kv_shapes), module)

    def outline(self, convention: Convention) -> AssistantHead:
        return self._head

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        return FixedVocabulary(self.target, self._head.logits)
