"""Masks and positions of our own making, for the trees and batches of the transformers runner."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtpsim.targets.base import Feed, ancestor_masks
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.support import layer_types


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """From [rows, positions], or that for each sequence, to the form that every attention of transformers takes."""
    return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype).view(-1, 1, *visible.shape[-2:])


def padded_inputs(
    checkpoint: Checkpoint, feeds: Sequence[Feed], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """For sequences that are lined up where their new rows begin, as `kv_cache.joined` shows them."""
    cached = max(feed.cache.length for feed in feeds)
    rows = max(len(feed.tokens) for feed in feeds)
    positions = torch.zeros(len(feeds), cached + rows, dtype=torch.long)
    is_real = torch.zeros(len(feeds), cached + rows, dtype=torch.bool)
    for sequence, feed in enumerate(feeds):
        own = slice(cached - feed.cache.length, cached + len(feed.tokens))
        is_real[sequence, own] = True
        positions[sequence, own] = _positions(feed)
    inputs: dict[str, Any] = {"position_ids": positions[:, cached:].to(device)}
    if not any(feed.parents for feed in feeds):  # the model makes causal masks and windows from this
        return inputs | {"attention_mask": is_real.long().to(device)}

    visible = is_real[:, None] & torch.ones(rows, cached + rows, dtype=torch.bool).tril(cached)
    for sequence, feed in enumerate(feeds):
        if feed.parents:
            among_nodes = _ancestors(feed.parents)[-len(feed.tokens) :]
            end = cached + len(feed.tokens)
            visible[sequence, : len(feed.tokens), end - among_nodes.shape[1] : end] = among_nodes
    ages = positions[:, cached:, None] - positions[:, None]

    def mask(window: int | None) -> Tensor:
        return additive_mask((visible & (ages < window) if window else visible).to(device), dtype)

    window = getattr(checkpoint.config, "sliding_window", None)
    masks = {kind: mask(window if kind == "sliding_attention" else None) for kind in layer_types(checkpoint.config)}
    if len(masks) > 1:
        return inputs | {"attention_mask": masks}
    return inputs | {"attention_mask": next(iter(masks.values())) if masks else mask(window)}


def _positions(feed: Feed) -> Tensor:
    """Of all that the cache will hold. A node of a tree stands one after its parent."""
    positions = torch.arange(feed.cache.length + len(feed.tokens))
    if feed.parents:
        depths = torch.tensor([mask.bit_count() - 1 for mask in ancestor_masks(feed.parents)])
        positions[-len(depths) :] = len(positions) - len(depths) + depths
    return positions


def _ancestors(parents: Sequence[int]) -> Tensor:
    """[nodes, nodes]: whether the second is the first or one of its ancestors."""
    masks = ancestor_masks(parents)
    return torch.tensor([[bool(mask >> node & 1) for node in range(len(masks))] for mask in masks])
