"""EAGLE-3 and P-EAGLE, in the form of each trainer: their loader, and the import of EAGLE-3 for training."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest, owning
from mtpsim.heads.base import Head
from mtpsim.heads.eagle.eagle3 import Eagle3Design, Eagle3Head, usual_layers
from mtpsim.heads.formats.base import OUTPUT, SPARE, Convention, Keys, Loader
from mtpsim.heads.formats.llama import QUERY_NORM, LlamaLoader
from mtpsim.heads.llama import DEFAULT_THETA, GEMMA_NORM, rope_settings
from mtpsim.heads.store import save_head
from mtpsim.targets.model import Model

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
OUTPUT_IDS = "target_layer_ids"  # DeepSpec's, which name the layers whose outputs it reads
TRAINERS_LAYER = "midlayer."  # a converter for vLLM renames it
# Of its config, when it becomes a head of our own
KEPT = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
    *("attention_bias", "mlp_bias", "norm_before_fc", "fc_norm"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("norm_before_residual", "norm_output"),
)


class Eagle3Loader(LlamaLoader):
    kind = "eagle3"

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        is_unconverted = any(key.startswith(TRAINERS_LAYER) for key in tensors)
        tensors = {key.replace(TRAINERS_LAYER, "layers.0."): tensor for key, tensor in tensors.items()}
        config = {**config, **(config.get("eagle_config") or {})}
        config["fc_norm"] = "fc_norm.0.weight" in tensors or config.get("fc_norm")
        config["norm_before_fc"] = "input_norm.weight" in tensors or config.get("norm_before_fc")
        super().__init__(name, target, config, tensors)
        width = config.get("target_hidden_size") or config["hidden_size"]
        self.require_same("width", width, target.checkpoint.config.hidden_size)
        self.require_same("number of layers", config.get("num_target_layers"), target.checkpoint.layer_count)
        reads_layers = config.get("use_aux_hidden_state", True)
        self.stated = Convention(
            layers=self._stated_layers() if reads_layers else None,
            norm_before_residual=bool(config.get("norm_before_residual")),
            norm_output=bool(config.get("norm_output")),
        )
        self.doubtful = self._left_open()
        if is_unconverted:
            self.trained = self._as_trained()
        self._require_named_parts()
        self._mask_token = None
        if "mask_hidden" in tensors:
            self.kind = "peagle"
            self._mask_token = self._peagle_mask_token()
            notice(f"{name} is run a draft at a time. Its acceptance is P-EAGLE's, but not its speed.")

        self.take_with_tables(config, tensors, SPARE if reads_layers else (*SPARE, "fc.weight"))
        self.expect_tables(OUTPUT)
        self.tensors["input_sizes"] = torch.ones(len(self.stated.layers or ()))

    def _require_named_parts(self) -> None:
        config = self._config
        names = self._tensor_names
        architecture = str(config.get("architectures"))
        if "peagle" in f"{architecture} {config.get('speculators_model_type')}".lower():
            self.require_part("P-EAGLE's mask", "mask_hidden", names)
        if re.search("(Qwen3|Gemma4)Eagle3Model", architecture) or any(name.endswith(QUERY_NORM) for name in names):
            self.require_query_norms()
        elif self._is_speculators and config.get("model_type") == "qwen3":  # a converter may copy the target's type
            remark = f"The config of {self.name} gives Qwen3's layer, but it has no norms on queries and keys."
            self.overrule("model_type", "llama", f"{remark} It runs with Llama's.")

    def _stated_layers(self) -> tuple[int, ...]:
        if outputs := self._config.get(OUTPUT_IDS):
            return tuple(layer + 1 for layer in outputs)
        return tuple(self._config.get(LAYER_IDS) or usual_layers(self.target.checkpoint.layer_count))

    def _left_open(self) -> list[str]:
        config = self._config
        if self._is_speculators:  # vLLM and speculators assume opposite things of an absent switch
            return [] if "norm_before_residual" in config else ["norm_before_residual"]
        # Elsewhere an id may name a layer's input or its output, and the switch has two senses too.
        return [field for field, key in (("layers", LAYER_IDS), ("norm_output", "norm_output")) if config.get(key)]

    def _as_trained(self) -> Convention:
        """Where the code of SpecForge, TorchSpec or AngelSlim does otherwise than an engine does with their config."""
        config = self._config
        architecture = str(config.get("architectures"))
        layers = None
        if self.stated.layers and LAYER_IDS in (config.get("eagle_config") or {}):  # they name a layer's output
            layers = tuple(layer + 1 for layer in self.stated.layers)
        scaling = str([config.get("rope_scaling"), config.get("rope_parameters")])
        is_angelslim = "Eagle3Llama" in architecture and ("target_model_type" in config or "CosyVoice" in architecture)
        drops_theta = is_angelslim and "mrope" not in scaling and rope_settings(config)["rope_theta"] != DEFAULT_THETA
        return Convention(
            layers=layers if layers and max(layers) <= self.target.checkpoint.layer_count else None,
            norm_output=False if self.stated.norm_output else None,  # SpecForge's is the norm before the logits
            rope_theta=DEFAULT_THETA if drops_theta else None,
        )

    def _peagle_mask_token(self) -> int:
        """SpecForge does not record it. It takes the tokenizer's own, or else the first row that no token has."""
        tokenizer = self.target.tokenizer
        size = self._config["vocab_size"]
        choices = (self._config.get("mask_token_id"), tokenizer.inner.mask_token_id, tokenizer.size)
        token = next(choice for choice in choices if choice is not None)
        if not 0 <= token < size:
            raise ValueError("its mask_token_id is missing, or is not one of the target's")
        if self._config.get("mask_token_id") is None:
            remark = f"The config of {self.name} has no mask_token_id. It is taken to be {token}, SpecForge's default."
            self.overrule("mask_token_id", token, remark)
        return int(token)

    def outline(self, convention: Convention) -> Eagle3Head:
        design = Eagle3Design(
            **self.design_fields(convention.layers or ()),
            config=self.config_under(convention) | _switches(convention),
            tensor_names=self._tensor_names,
            mask_token=self._mask_token,
        )
        with torch.device("meta"):
            return Eagle3Head(design)

    def with_weights(self, outline: Head) -> Head:
        if self._mask_token is not None:
            outline.mask_embedding = self.embed([self._mask_token])[0].to(self.target.dtype)
        return super().with_weights(outline)

    def config_keys(self, convention: Convention) -> Keys:
        layers = list(convention.layers or ())
        keys = _switches(convention) | super().config_keys(convention)
        if OUTPUT_IDS in self._config:
            return {OUTPUT_IDS: [layer - 1 for layer in layers]} | keys
        is_at_top = LAYER_IDS in self._config and LAYER_IDS not in (self._config.get("eagle_config") or {})
        key = LAYER_IDS if self._is_speculators or is_at_top else f"eagle_config.{LAYER_IDS}"
        return {key: layers} | keys

    def other_conventions(self, convention: Convention, longest: int) -> list[Convention]:
        changes = super().other_conventions(convention, longest)
        usual = tuple(usual_layers(self.target.checkpoint.layer_count))
        if len(usual) == len(convention.layers or ()):
            changes.insert(sum(change.layers is not None for change in changes), Convention(layers=usual))
        return changes


def _switches(convention: Convention) -> Keys:
    return {"norm_before_residual": convention.norm_before_residual, "norm_output": convention.norm_output}


def imported(loader: Loader, convention: Convention, identity: dict[str, Any]) -> Path:
    """A published head as a folder of our own in the cache, for `train --from`."""
    target = loader.target
    outline = loader.outline(convention)
    if not isinstance(outline, Eagle3Head):
        raise MtpsimError(
            f"{loader.name} is a {loader.kind} head, and of published heads only EAGLE-3 can be continued"
        )
    if obstacle := _obstacle_to_training(loader, outline):
        raise MtpsimError(f"{loader.name} cannot be trained here, since {obstacle}; train a new eagle3 head")
    known = loader.tokens < target.tokenizer.size
    config = outline.design.config
    design = msgspec.structs.replace(
        outline.design,
        vocabulary_size=int(known.sum()),
        config={key: config[key] for key in KEPT if config.get(key) is not None},
        own_output=True,
    )
    head = Eagle3Head(design)
    weights = {name: loader.tensors[name] for name, _ in head.named_parameters()}
    output = loader.logit_scale * loader.tensors[OUTPUT][known].float()
    head.load_state_dict(head.state_dict() | weights | {"vocabulary": loader.tokens[known], "output": output})
    folder = target.checkpoint.cache_folder / "heads" / digest([identity, target.identity["digest"]])
    with owning(folder):
        save_head(folder, head, {"target": target.identity, **identity})
    return folder


def _obstacle_to_training(loader: Loader, outline: Eagle3Head) -> str | None:
    target = loader.target
    config = target.checkpoint.config
    if len(outline.layers) > 1 or outline.layers[0].window:
        return "it has several layers, or a sliding window"
    if outline.sizes.latent or f"layers.0.{GEMMA_NORM}" in loader.tensors or outline.design.mask_token is not None:
        return "it is P-EAGLE, or has latent attention or Gemma's layer"
    if not outline.design.inputs or target.checkpoint.layer_count in outline.design.inputs:
        return "it reads the last layer's output"
    if OUTPUT not in loader.tensors or outline.sizes.width != config.hidden_size:
        return "it has no output matrix, or another width than the target"
    some = range(0, target.tokenizer.size, 7)
    likeness = torch.cosine_similarity(loader.embed(some).flatten(), target.runner.embed(some).flatten(), 0)
    return None if likeness > 0.999 else "it has its own embeddings"
