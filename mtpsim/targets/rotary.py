"""A model's rotary frequencies, read from its config."""

from typing import Any

import torch


def cached_frequencies(config: Any, head_size: int) -> torch.Tensor | None:
    """Those of the keys that `Cache.read` gives. Of a latent key, only the rotary part turns."""
    if not getattr(config, "kv_lora_rank", None):
        return rotary_frequencies(config, head_size)
    turned = rotary_frequencies(config, config.qk_rope_head_dim)
    return None if turned is None else torch.cat([turned, torch.zeros(head_size // 2 - len(turned))])


def rotary_frequencies(config: Any, head_size: int) -> torch.Tensor | None:
    """[head size / 2] radians a position, or None unless the model turns whole heads at fixed rates."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in rope or rope.get("partial_rotary_factor", 1.0) != 1.0:
        return None
    kind = rope.get("rope_type", "default")
    if kind == "default":
        frequencies: torch.Tensor = 1.0 / (rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size))
        return frequencies
    if kind in ("linear", "llama3"):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[kind](config)[0]
    return None
