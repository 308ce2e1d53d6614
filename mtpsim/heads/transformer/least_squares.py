"""A start from which a head can already copy from its context, fitted by least squares.

Gradient descent finds that skill slowly: queries only pay once values are read, and values once queries are right.
Here each query predicts the key that the token to be drafted will be filed under. It then finds the earlier
positions that were filed alike, and their values tell what came there. A head with a cache of its own also
gets keys that imitate the target's best two for copying, and values that hold each row's token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtpsim.heads.fitting import (
    LEAST_ROWS_A_COLUMN,
    SLOW,
    STREAM_SIZE,
    axes,
    centred,
    matching_queries,
    ridge,
    sample_of,
    with_carried,
)
from mtpsim.heads.products import linear
from mtpsim.heads.transformer.model import TransformerHead
from mtpsim.targets.model import Model
from mtpsim.targets.rotary import rotated
from mtpsim.training.conversation import Conversation

KEYS_IMITATED = 2


def fit_for_copying(head: TransformerHead, target: Model, conversations: Sequence[Conversation]) -> None:
    """With too little text, or no coordinate that rotates slowly, the head is left as it is."""
    talks, batch, starts = sample_of(conversations, head, target)
    text, design, block = batch.text, head.design, head.block(0)
    rotations = [target.rotations[layer] for layer, _ in talks[0].kv_heads]
    order, frequencies = (torch.stack(parts).to(target.device) for parts in zip(*rotations, strict=True))
    slow = (torch.cat([frequencies, head.frequencies]) < SLOW).all(0).repeat(2)
    if len(starts) < LEAST_ROWS_A_COLUMN * design.width or not slow.any():
        return
    inputs = block.joined(text.states, text.embeddings.roll(-1, 0))
    inputs = inputs if text.hidden is None else torch.cat([inputs, text.hidden.flatten(1)], 1)
    now, wanted = inputs[starts], text.states[starts + 1] / block.final_norm.weight
    positions = torch.cat([torch.arange(length) for length in text.lengths]).to(target.device)[starts + 2]
    keys = torch.cat([talk.keys for talk in talks]).to(target.device)[starts + 2].float()
    keys = centred(rotated(keys.gather(2, order.expand_as(keys)), -positions, frequencies)[:, :, slow])

    merge = ridge(now, wanted)
    merge /= linear(now, merge).square().mean().sqrt()
    if text.values is None:
        following, tokens = inputs[starts + 1], centred(now[:, design.width : 2 * design.width])
        merge = _also_carrying(merge, now, following, keys[:, :KEYS_IMITATED].flatten(1), tokens)
    merge *= STREAM_SIZE
    block.merge.weight.copy_(merge[:, : 2 * design.width])
    if head.fuse is not None:
        head.fuse.weight.copy_(merge[:, 2 * design.width :])
    stream = linear(now, merge)
    normed = block.attention_norm(stream)

    if text.values is None:
        imitated = keys[:, [index % min(KEYS_IMITATED, keys.shape[1]) for index in range(design.kv_heads)]]
        keys, values = _fit_own_cache(
            head, normed, block.attention_norm(linear(following, merge)), imitated, tokens, slow
        )
    else:
        values = text.values[starts + 2]
    _fit_queries(head, normed, keys, slow)
    out = ridge(centred(values.flatten(1)), STREAM_SIZE * wanted - stream) / design.group
    by_head = design.width, design.kv_heads, -1, design.head_size
    block.attention_out.weight.view(by_head).copy_(out.reshape(by_head))


def _also_carrying(merge: Tensor, now: Tensor, following: Tensor, keys: Tensor, tokens: Tensor) -> Tensor:
    """An own cache is made from the stream. So its least used directions carry a query, a key and the token."""
    width = len(merge)
    carried = torch.cat(
        [ridge(following, keys), ridge(now, torch.cat([keys, tokens @ axes(tokens)[: width // 3].T], 1))]
    )
    return with_carried(merge, now, carried[: 2 * width // 3])


def _fit_own_cache(
    head: TransformerHead, now: Tensor, following: Tensor, imitated: Tensor, tokens: Tensor, slow: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the keys' slow part and the values of the rows `following`, which hold the tokens to be drafted."""
    design = head.design
    cache_weights = head.block(0).attention_in.weight[design.query_size :]
    keys, values = cache_weights.view(2, design.kv_heads, design.head_size, design.width)
    keys[:, slow] = ridge(following, imitated.flatten(1) / imitated.square().mean().sqrt()).view_as(keys[:, slow])
    reading = ridge(now, tokens)
    reading = axes(linear(now, reading))[torch.arange(len(cache_weights) // 2) % design.width] @ reading
    reading /= linear(now, reading).square().mean(0).sqrt().clamp(min=1e-2)[:, None]
    values.copy_(reading.view(design.head_size, design.kv_heads, -1).transpose(0, 1))
    made = linear(following, cache_weights).unflatten(1, (2, design.kv_heads, design.head_size))
    return centred(made[:, 0, :, slow]), made[:, 1]


def _fit_queries(head: TransformerHead, normed: Tensor, keys: Tensor, slow: Tensor) -> None:
    """Two thirds of each group are fitted, ever less sharply. The rest stay random."""
    design, matched = head.design, matching_queries(normed, keys, head.design.head_size)
    queries = (
        head.block(0).attention_in.weight[: design.query_size].view(design.kv_heads, design.group, -1, design.width)
    )
    for index in range(max(1, design.group * 2 // 3)):
        queries[:, index] *= 0.3
        queries[:, index, slow] += matched * 0.5**index
