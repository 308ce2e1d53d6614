"""A tree's pass on the transformers runner: a mask and positions of our own making."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtpsim.targets.base import ancestor_masks
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.support import layer_types


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """From [rows, positions] to the form that every attention of transformers takes."""
    return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)[None, None]


def tree_inputs(
    checkpoint: Checkpoint, parents: Sequence[int], rows: int, cached: int, device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """For the tree's last `rows` rows, which follow `cached` positions."""
    length = cached + rows - len(parents) - 1  # of the text before the tree
    ancestors, config = ancestor_masks(parents), checkpoint.config
    positions = torch.tensor([length + ancestor_mask.bit_count() - 1 for ancestor_mask in ancestors], device=device)
    among_rows = torch.tensor(
        [[bool(ancestor_mask >> row & 1) for row in range(len(ancestors))] for ancestor_mask in ancestors],
        device=device,
    )
    visible = torch.cat([among_rows.new_ones(len(ancestors), length), among_rows], 1)
    ages = positions[:, None] - torch.cat([torch.arange(length, device=device), positions])

    def mask(window: int | None) -> Tensor:
        return additive_mask((visible & (ages < (window or 2**40)))[-rows:], dtype)

    window, kinds = getattr(config, "sliding_window", None), layer_types(checkpoint.config)
    masks = {kind: mask(window if kind == "sliding_attention" else None) for kind in kinds}
    one_for_all = next(iter(masks.values())) if masks else mask(window)
    return {"attention_mask": masks if len(masks) > 1 else one_for_all, "position_ids": positions[None, -rows:]}
