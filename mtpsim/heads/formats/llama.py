"""What the loaders of Llama-style heads share: their rotary settings and window as conventions."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mtpsim.heads.formats.base import Convention, Keys, Loader
from mtpsim.heads.llama import Sizes
from mtpsim.targets.model import Model

DEFAULT_THETA = 10_000.0
USUAL_THETAS = (DEFAULT_THETA, 1_000_000.0)  # what Llama's and Qwen's layers fall back on
USUAL_WINDOWS = (128, 512, 2048)
SLIDING = "sliding_attention"


def _rotary_of(config: Mapping[str, Any]) -> tuple[float, Keys]:
    """Its base, and its scaling if it has any."""
    rope = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    theta = rope.pop("rope_theta", None) or config.get("rope_theta") or DEFAULT_THETA
    rope.pop("partial_rotary_factor", None)
    is_scaled = rope.get("rope_type", rope.get("type")) not in (None, "default", "mrope")
    return float(theta), rope if is_scaled else {}


class LlamaLoader(Loader):
    """A convention that leaves `rope_theta`, `rope_scaling` or `window` at None takes the config's."""

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, target)
        self._config = dict(config)
        self._tensor_names = tuple(tensors)
        self._is_speculators = "speculators_model_type" in config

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
        count = self._config.get("num_hidden_layers", 1)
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
