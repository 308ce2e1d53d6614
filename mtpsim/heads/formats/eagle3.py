"""EAGLE-3 in the forms of its authors, SpecForge and speculators: its loader, and its import for training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from mtpsim.cache import cache_folder
from mtpsim.errors import MtpsimError
from mtpsim.files import digest, owning
from mtpsim.heads.eagle.eagle3 import Eagle3Design, Eagle3Head, usual_layers
from mtpsim.heads.formats.base import OUTPUT, SPARE, Convention, Keys, Loader
from mtpsim.heads.formats.llama import LlamaLoader
from mtpsim.heads.store import save_head
from mtpsim.targets.model import Model

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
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
        tensors = {key.replace("midlayer.", "layers.0."): tensor for key, tensor in tensors.items()}
        config = {**config, **(config.get("eagle_config") or {})}
        super().__init__(name, target, config, tensors)
        targets = target.checkpoint.config
        self.require_same("width", config.get("target_hidden_size") or config["hidden_size"], targets.hidden_size)
        layers = tuple(config.get(LAYER_IDS) or usual_layers(targets.num_hidden_layers))
        reads_layers = config.get("use_aux_hidden_state", True)
        self.stated = Convention(
            layers=layers if reads_layers else None,
            norm_before_residual=bool(config.get("norm_before_residual")),
            norm_output=bool(config.get("norm_output")),
        )
        # vLLM and speculators assume opposite things of an absent switch. Outside speculators, ids have two senses.
        if self._is_speculators and "norm_before_residual" not in config:
            self.doubtful = ["norm_before_residual"]
        elif config.get(LAYER_IDS) and not self._is_speculators:
            self.doubtful = ["layers"]

        self.take_with_tables(config, tensors, SPARE if reads_layers else (*SPARE, "fc.weight"))
        self.tensors["input_sizes"] = torch.ones(len(self.stated.layers or ()))

    def outline(self, convention: Convention) -> Eagle3Head:
        design = Eagle3Design(
            **self.design_fields(convention.layers or ()),
            config=self.config_under(convention) | _switches(convention),
            tensor_names=self._tensor_names,
        )
        with torch.device("meta"):
            return Eagle3Head(design)

    def config_keys(self, convention: Convention) -> Keys:
        is_at_top = LAYER_IDS in self._config and LAYER_IDS not in (self._config.get("eagle_config") or {})
        key = LAYER_IDS if self._is_speculators or is_at_top else f"eagle_config.{LAYER_IDS}"
        return {key: list(convention.layers or ())} | _switches(convention) | super().config_keys(convention)

    def other_conventions(self, convention: Convention, longest: int) -> list[Convention]:
        changes = super().other_conventions(convention, longest)
        usual = tuple(usual_layers(self.target.checkpoint.config.num_hidden_layers))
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
    folder = cache_folder() / "heads" / digest([identity, target.identity["digest"]])
    with owning(folder):
        save_head(folder, head, {"target": target.identity, **identity})
    return folder


def _obstacle_to_training(loader: Loader, outline: Eagle3Head) -> str | None:
    target = loader.target
    config = target.checkpoint.config
    if len(outline.layers) > 1 or outline.layers[0].window:
        return "it has several layers, or a sliding window"
    if not outline.design.inputs or config.num_hidden_layers in outline.design.inputs:
        return "it reads the last layer's output"
    if OUTPUT not in loader.tensors or outline.sizes.width != config.hidden_size:
        return "it has no output matrix, or another width than the target"
    some = range(0, target.tokenizer.size, 7)
    likeness = torch.cosine_similarity(loader.embed(some).flatten(), target.runner.embed(some).flatten(), 0)
    return None if likeness > 0.999 else "it has its own embeddings"
