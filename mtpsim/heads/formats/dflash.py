"""DFlash, in the forms of z-lab, speculators and transformers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtpsim.heads.base import Head
from mtpsim.heads.dflash.model import DFlashHead
from mtpsim.heads.formats.base import Convention, Keys
from mtpsim.heads.formats.llama import SLIDING, LlamaLoader
from mtpsim.heads.llama import BlockDesign
from mtpsim.targets.model import Model

RENAMED = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}  # in transformers


def _sliding_layers(config: Mapping[str, Any]) -> list[bool]:
    return [kind == SLIDING for kind in config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]]


def _windows(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    sliding_layers = _sliding_layers(config)
    window = config.get("swa_window_size", config.get("sliding_window"))
    all_have_windows = bool(config.get("use_swa")) and not any(sliding_layers)
    return tuple(window if slides or all_have_windows else None for slides in sliding_layers)


class DFlashLoader(LlamaLoader):
    kind = "dflash"

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        tensors = {RENAMED.get(key, key): tensor for key, tensor in tensors.items()}
        config = {**config, **(config.get("dflash_config") or {})}
        super().__init__(name, target, config, tensors)
        targets = target.checkpoint.config
        self.require_same("width", config.get("target_hidden_size") or config["hidden_size"], targets.hidden_size)
        self.require_same("number of layers", config.get("num_target_layers"), targets.num_hidden_layers)
        layers = config.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in config["target_layer_ids"]]
        self.stated = Convention(layers=tuple(layers), sample_from_anchor=bool(config.get("sample_from_anchor")))
        self._block_size = int(config["block_size"])
        self._mask_token = int(config["mask_token_id"])
        if self._block_size < 2 or not 0 <= self._mask_token < targets.vocab_size:
            raise ValueError("its block_size is under 2, or its mask_token_id is not one of the target's")
        self.take_with_tables(config, tensors)

    def outline(self, convention: Convention) -> DFlashHead:
        config = self.config_under(convention)
        sliding_layers = _sliding_layers(config)
        # Within the block, sliding layers are causal and the others are not, unless the config says otherwise.
        causal = config.get("is_causal", config.get("causal"))
        sees_ahead = config.get("sliding_window_non_causal") or config.get("model_type") == "muse_glimmer_assistant"
        design = BlockDesign(
            **self.design_fields(convention.layers or ()),
            config=config,
            tensor_names=self._tensor_names,
            block_size=self._block_size,
            mask_token=self._mask_token,
            first_draft=0 if convention.sample_from_anchor else 1,
            windows=_windows(config),
            causal_layers=tuple(slides and not sees_ahead if causal is None else causal for slides in sliding_layers),
        )
        with torch.device("meta"):
            return DFlashHead(design)

    def config_keys(self, convention: Convention) -> Keys:
        layers = list(convention.layers or ())
        prefix = "dflash_config." if "dflash_config" in self._config else ""
        keys: Keys = {f"{prefix}target_layer_ids": [layer - 1 for layer in layers]}
        if self._config.get("aux_hidden_state_layer_ids"):
            keys = {"aux_hidden_state_layer_ids": layers}
        keys[f"{prefix}sample_from_anchor"] = convention.sample_from_anchor
        for key, value in super().config_keys(convention).items():
            name = key.rpartition(".")[2]
            keys[prefix + name if name in ("use_swa", "swa_window_size") else key] = value
        return keys

    @property
    def _stated_window(self) -> int:
        return max(window or 0 for window in _windows(self._config))

    def _window_keys(self, window: int) -> Keys:
        """The layers' types stay, since they also say which layers are causal."""
        if any(_sliding_layers(self._config)) and "swa_window_size" not in self._config:
            return {"sliding_window": window or None}
        return {"use_swa": bool(window), "swa_window_size": window or None}

    def with_weights(self, outline: Head) -> Head:
        outline.mask_embedding = self.embed([self._mask_token])[0].to(self.target.dtype)
        return super().with_weights(outline)
