"""What the loaders of Llama-style heads share: sizes by their tensors, and rotation and window as conventions."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mtpsim.heads.formats.base import Convention, Keys, Loader
from mtpsim.heads.llama import DEFAULT_THETA, GEMMA_NORM, Sizes, rope_settings
from mtpsim.targets.model import Model

USUAL_THETAS = (DEFAULT_THETA, 1_000_000.0)  # what Llama's and Qwen's layers fall back on
USUAL_WINDOWS = (128, 512, 2048)
SLIDING = "sliding_attention"
QUERY_NORM = "self_attn.q_norm.weight"
BIASES = {"attention_bias": "self_attn.q_proj.bias", "mlp_bias": "mlp.up_proj.bias"}


def _rotary_of(config: Mapping[str, Any]) -> tuple[float, Keys]:
    """Its base, and its scaling if it has any."""
    rope = rope_settings(config)
    theta = rope.pop("rope_theta")
    if rope["rope_type"] != "proportional":
        rope.pop("partial_rotary_factor", None)
    return theta, {} if rope["rope_type"] == "default" else rope


def _stored_sizes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """What the shapes of its tensors say, under the keys of a config."""
    layers = {int(found[1]) for name in tensors if (found := re.match(r"layers\.(\d+)\.", name))}
    sizes = {"num_hidden_layers": max(layers) + 1} if layers else {}
    rows = {name.removeprefix("layers.0."): len(tensor) for name, tensor in tensors.items() if tensor.ndim == 2}
    if "mlp.up_proj.weight" in rows:
        sizes["intermediate_size"] = rows["mlp.up_proj.weight"]
    if "self_attn.q_proj.weight" in rows and "self_attn.k_proj.weight" in rows:
        heads = config["num_attention_heads"]
        if len(tensors.get(f"layers.0.{QUERY_NORM}", ())) == config.get("head_dim"):
            heads = rows["self_attn.q_proj.weight"] // config["head_dim"]
        sizes["num_attention_heads"] = heads
        sizes["head_dim"] = rows["self_attn.q_proj.weight"] // heads
        sizes["num_key_value_heads"] = rows["self_attn.k_proj.weight"] // sizes["head_dim"]
    return sizes


def _layer_types(stated: list[str], count: int) -> list[str]:
    """For the layers that its tensors hold."""
    if len(stated) >= count:
        return stated[:count]
    if len(set(stated)) > 1:
        raise ValueError(f"its layer_types name {len(stated)} layers of several kinds, and its tensors hold {count}")
    return stated[:1] * count


class LlamaLoader(Loader):
    """A convention that leaves `rope_theta`, `rope_scaling` or `window` at None takes the config's."""

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, target)
        stored = _stored_sizes(config, tensors)
        self._config = {**config, **stored}
        self._layer_count: int = self._config.get("num_hidden_layers", 1)
        if config.get("layer_types"):
            self._config["layer_types"] = _layer_types(config["layer_types"], self._layer_count)
        if f"layers.0.{GEMMA_NORM}" in tensors:  # its config has the sizes of Gemma's sliding layers, and it has none
            self.embedding_scale = config["hidden_size"] ** 0.5
            stored = {"num_hidden_layers": self._layer_count}
        self.follow_tensors(config, stored)
        # Several trainers' classes have no biases, whatever the config says.
        self.follow_tensors(config, {key: False for key, bias in BIASES.items() if f"layers.0.{bias}" not in tensors})
        self._tensor_names = tuple(tensors)
        self._is_speculators = "speculators_model_type" in config

    def require_query_norms(self) -> None:
        """In every layer. The norms of its keys are then required with the rest of its outline."""
        for layer in range(self._layer_count):
            self.require_part("norms on queries and keys", f"layers.{layer}.{QUERY_NORM}", self._tensor_names)

    @property
    def options(self) -> list[str]:
        return [*super().options, "rope_theta", "rope_scaling", "window"]

    def config_under(self, convention: Convention) -> dict[str, Any]:
        config = self._config
        if convention.rope_theta is not None or convention.rope_scaling is not None:
            config = config | self._rotary_keys(convention)
        if convention.window is not None:
            config = config | self._window_keys(convention.window)
        return config

    def config_keys(self, convention: Convention) -> Keys:
        window = self._stated_window if convention.window is None else convention.window
        keys = self._rotary_keys(convention) | self._window_keys(window)
        prefix = "transformer_layer_config." if self._is_speculators else ""
        return {prefix + key: value for key, value in keys.items()}

    def other_conventions(self, convention: Convention, longest: int) -> list[Convention]:
        targets = self.target.checkpoint.config.to_dict()
        theta, scaling = _rotary_of(self._config)
        target_theta, target_scaling = _rotary_of(targets)
        changes = super().other_conventions(convention, longest)
        changes += [Convention(rope_theta=other) for other in (target_theta, *USUAL_THETAS) if other != theta]
        if scaling:
            changes.append(Convention(rope_scaling="none"))
        if target_scaling and target_scaling != scaling:
            changes.append(Convention(rope_scaling="target"))

        stated = self._stated_window
        named = (self._config.get("sliding_window"), targets.get("sliding_window"))  # even if they are turned off
        windows = [window for window in (*named, *USUAL_WINDOWS) if window and window < longest and window != stated]
        if 0 < stated < longest:
            windows.append(0)
        return changes + [Convention(window=window) for window in windows]

    @property
    def _stated_window(self) -> int:
        """0 for none."""
        return max(window or 0 for window in Sizes.of(self._config).windows)

    def _window_keys(self, window: int) -> Keys:
        """It is for the layers that slide, or for all if none does."""
        count = self._layer_count
        kinds = self._config.get("layer_types") or []
        if not window:
            kinds = ["full_attention"] * count
        elif SLIDING not in kinds:
            kinds = [SLIDING] * count
        return {"sliding_window": window or None, "use_sliding_window": bool(window), "layer_types": kinds}

    def _rotary_keys(self, convention: Convention) -> Keys:
        theta, scaling = _rotary_of(self._config)
        theta = convention.rope_theta or theta
        if convention.rope_scaling == "none":
            scaling = {}
        elif convention.rope_scaling == "target":
            _, scaling = _rotary_of(self.target.checkpoint.config.to_dict())
        if not (stated := self._config.get("rope_parameters")):
            return {"rope_theta": theta, "rope_scaling": scaling or None}
        share = {key: value for key, value in stated.items() if key == "partial_rotary_factor"}
        parameters = {**(scaling or {"rope_type": "default"}), **share, "rope_theta": theta}
        return {"rope_parameters": parameters, "rope_scaling": None}
