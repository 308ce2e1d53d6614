"""A head's attention in torch, for one sequence. Queries are [rows, heads, head size], and so are keys and values."""

import torch
from torch import Tensor
from torch.nn import functional


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """[rows, heads x head size]. `visible` is [rows, positions], or that for each query head."""
    q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    return functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1).flatten(1)


def among(indices: Tensor, length: int) -> Tensor:
    """A mask [..., length] from positions [..., count]. Those outside it are left out."""
    inside = torch.where((indices >= 0) & (indices < length), indices, length).long()
    return indices.new_zeros(*indices.shape[:-1], length + 1, dtype=torch.bool).scatter_(-1, inside, True)[..., :length]


def indexed_by_target(indices: Tensor, length: int, group: int) -> Tensor:
    """A mask [query heads, rows, length], from the top-k indices of the target's indexer: [rows, KV heads, top k]."""
    return among(indices, length).transpose(0, 1).repeat_interleave(group, 0)


@torch.no_grad()
def top_positions(queries: Tensor, keys: Tensor, visible: Tensor, count: int) -> Tensor:
    """For each row, the `count` positions that get the most attention from all heads together; -1 if there are too few.

    DeepSeek's sparse attention trains an indexer to imitate this very choice.
    """
    grouped = queries.unflatten(1, (keys.shape[1], -1)) * keys.shape[2] ** -0.5
    scores = torch.einsum("rhgd,phd->hgrp", grouped, keys).flatten(0, 1).masked_fill_(~visible, -torch.inf)
    seen = visible if visible.ndim == 2 else visible.any(0)
    mass, positions = scores.softmax(-1).sum(0).masked_fill_(~seen, -1).topk(min(count, len(keys)))
    return functional.pad(positions.masked_fill_(mass < 0, -1), (0, count - positions.shape[1]), value=-1)
