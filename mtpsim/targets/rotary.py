"""How a model rotates its keys with their position."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Coordinate order[i] is rotated towards order[i + size / 2], by frequencies[i] radians a position."""

    order: Tensor  # [head size]
    frequencies: Tensor  # [head size / 2]; 0 for a pair that is not rotated

    @classmethod
    def none(cls, size: int) -> "Rotation":
        return cls(torch.arange(size), torch.zeros(size // 2))


def rotated(heads: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """`heads` is [positions, a multiple of the KV heads, head size], in rotary order.

    `frequencies` is [KV heads, pairs].
    """
    angles = (positions[:, None, None] * frequencies)[:, :, None]
    cos = angles.cos()
    sin = angles.sin()
    (low, high) = torch.unflatten(heads, 1, (len(frequencies), -1)).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).flatten(1, 2)


def rotation_between(keys: Tensor, positions: list[int]) -> Rotation:
    """From the same keys at several positions, [positions, any number, head size]. The positions ascend from 0 and 1.

    A rotation moves weight between the two coordinates of a pair, so their squares change by opposite amounts.
    """
    keys = keys.cpu().double()
    size = keys.shape[-1]
    lengths = keys.square().sum(-1)
    if (lengths - lengths[0]).abs().max() > 1e-3 * lengths.max():  # the position is added to the input
        return Rotation.none(size)
    changes = (keys[1:].square() - keys[0].square()).flatten(0, 1).T  # [head size, samples]
    moved = changes.norm(dim=1) > 1e-3 * keys.square().flatten(0, 1).norm(dim=0)
    mismatch, partners = torch.cdist(changes, -changes).fill_diagonal_(math.inf).min(1)
    paired = moved & (mismatch < 0.1 * changes.norm(dim=1)) & (partners[partners] == torch.arange(size))
    pairs = []
    for low, high in enumerate(partners.tolist()):
        if paired[low] and low < high:
            points = torch.complex(keys[..., low], keys[..., high])
            rate = 0.0
            for position, angle in zip(
                positions[1:], (points[1:] * points[0].conj()).sum(1).angle().tolist(), strict=True
            ):
                rate += math.remainder(angle - rate * position, math.tau) / position  # each position refines the last
            pairs.append((low, high, rate) if rate > 0 else (high, low, -rate))
    still = sorted(set(range(size)) - {coordinate for pair in pairs for coordinate in pair[:2]})
    pairs += [(low, high, 0.0) for low, high in zip(still, still[len(still) // 2 :], strict=False)]
    lows, highs, rates = zip(*pairs, strict=True)
    return Rotation(torch.tensor(lows + highs), torch.tensor(rates))


def rotary_frequencies(config: Any, head_size: int) -> Tensor | None:
    """Those that the tuned runner uses, or None unless the model rotates whole heads at fixed rates."""
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in rope or rope.get("partial_rotary_factor", 1.0) != 1.0:
        return None
    kind = rope.get("rope_type", "default")
    if kind == "default":
        frequencies: Tensor = 1.0 / (rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size))
        return frequencies
    if kind in ("linear", "llama3"):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        return ROPE_INIT_FUNCTIONS[kind](config)[0]
    return None


def scaled_window(config: Any, stated: int) -> int:
    """The positions that a model takes under its rotary scaling. `stated` is its max_position_embeddings."""
    return min((_window_under(scaling, config, stated) for scaling in _scalings(config)), default=stated)


def window_cause(config: Any) -> str:
    """A clause for a message about the window, if that is shorter than the model's makers say."""
    kinds = [scaling["rope_type"] for scaling in _scalings(config) if scaling["rope_type"] in ("longrope", "dynamic")]
    if not kinds:
        return ""
    return f" (past that, its {kinds[0]} rotary scaling depends on a pass's length, so drafting would change the text)"


def _scalings(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [parameters for parameters in rope.values() if isinstance(parameters, dict)]
    return [scaling for scaling in by_layer_type or [rope] if scaling.get("rope_type", "default") != "default"]


def _window_under(scaling: dict[str, Any], config: Any, stated: int) -> int:
    kind = scaling["rope_type"]
    factor = scaling.get("factor") or 1
    original = scaling.get("original_max_position_embeddings") or stated
    if kind == "yarn":  # some configs state the scaled window, and others the original
        return max(stated, int(original * factor))
    if kind == "linear" and "gemma3" not in config.model_type:  # as in vLLM: Gemma 3 states the scaled window
        return max(stated, int(stated * factor))
    # Past its original window under `longrope`, and its stated one under `dynamic`, the length of a pass would change
    # every row's rotation. The other kinds state the scaled window.
    return int(original) if kind == "longrope" else stated
