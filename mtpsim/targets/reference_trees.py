"""A tree's pass on the transformers runner: a mask and positions of our own making."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtpsim.targets.base import lines_of
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.reference_cache import layer_types


def tree_inputs(checkpoint: Checkpoint, parents: Sequence[int], length: int, device: torch.device) -> dict[str, Any]:
    """For rows that follow `length` cached positions."""
    lines, config = lines_of(parents), checkpoint.config
    positions = torch.tensor([length + line.bit_count() - 1 for line in lines], device=device)
    own = torch.tensor([[bool(line >> row & 1) for row in range(len(lines))] for line in lines], device=device)
    visible = torch.cat([own.new_ones(len(lines), length), own], 1)
    ages = positions[:, None] - torch.cat([torch.arange(length, device=device), positions])

    def mask(window: int | None) -> Tensor:
        return torch.where(visible & (ages < (window or 2**40)), 0.0, torch.finfo(torch.float32).min)[None, None]

    window, kinds = getattr(config, "sliding_window", None), layer_types(checkpoint)
    masks = {kind: mask(window if kind == "sliding_attention" else None) for kind in kinds}
    one_for_all = next(iter(masks.values())) if masks else mask(window)
    return {"attention_mask": masks if len(masks) > 1 else one_for_all, "position_ids": positions[None]}
