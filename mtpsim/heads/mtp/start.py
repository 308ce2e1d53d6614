"""A start from which a head can already copy from its context, fitted by least squares.

Gradient descent finds that skill slowly: queries only pay once values are read, and values once queries are right.
Here each query predicts the key that the token to be drafted will be filed under. It then finds the earlier
positions that were filed alike, and their values tell what came there. A head with a cache of its own also
gets keys that imitate the target's best two for copying, and values that hold each row's token.
"""

import torch
from torch import Tensor, nn

from mtpsim.heads.base import Sample
from mtpsim.heads.fitting import (
    LEAST_ROWS_A_COLUMN,
    SLOW,
    STREAM_SIZE,
    axes,
    centred,
    matching_queries,
    ridge,
    with_carried,
)
from mtpsim.heads.mtp.block import Block, MtpDesign
from mtpsim.heads.products import linear
from mtpsim.targets.model import Model
from mtpsim.targets.rotary import rotated

KEYS_IMITATED = 2


def randomise(block: Block, fuse: nn.Linear | None, state_sizes: Tensor) -> None:
    """The weights that the fit sets out from."""
    for layer in (block.merge, block.attention_in, block.ffn_in):
        nn.init.normal_(layer.weight, std=0.5 * layer.in_features**-0.5)
    for empty in (block.attention_out, block.ffn_out, fuse):
        if empty is not None:
            nn.init.zeros_(empty.weight)
    # A state's coordinates differ widely in size. The two norms at the ends even that out for the block.
    sizes = state_sizes.clamp(min=1e-3)
    block.state_norm.weight.copy_(sizes.square().mean().sqrt() / sizes)
    block.final_norm.weight.copy_(sizes)


def own_frequencies(design: MtpDesign, target: Model) -> Tensor:
    """The keys of a head's own cache need positions, even if the target's have none."""
    for rotation in target.rotations:
        if rotation.frequencies.any():
            return rotation.frequencies
    return 10_000 ** -(torch.arange(0, design.head_size, 2) / design.head_size)


def fit_for_copying(
    design: MtpDesign, block: Block, fuse: nn.Linear | None, head_frequencies: Tensor, target: Model, sample: Sample
) -> None:
    """With too little text, or no coordinate that rotates slowly, the weights are left as they are."""
    text = sample.text
    starts = sample.starts
    rotations = [target.rotations[layer] for layer, _ in sample.kv_heads]
    order, frequencies = (torch.stack(parts).to(target.device) for parts in zip(*rotations, strict=True))
    slow = (torch.cat([frequencies, head_frequencies]) < SLOW).all(0).repeat(2)  # a mask over a head's coordinates
    if len(starts) < LEAST_ROWS_A_COLUMN * design.width or not slow.any():
        return
    inputs = block.joined(text.states, text.embeddings)
    if text.hidden is not None:
        inputs = torch.cat([inputs, text.hidden.flatten(1)], 1)  # [positions, (2 + layers) x width]
    now = inputs[starts]
    wanted = text.states[starts + 1] / block.final_norm.weight
    positions = torch.cat([torch.arange(length) for length in text.lengths]).to(target.device)[starts + 2]
    keys = sample.keys[starts + 2].float()
    keys = centred(rotated(keys.gather(2, order.expand_as(keys)), -positions, frequencies)[:, :, slow])

    merge = ridge(now, wanted)
    merge /= linear(now, merge).square().mean().sqrt()
    if text.values is None:
        following = inputs[starts + 1]
        tokens = centred(now[:, design.width : 2 * design.width])
        merge = _also_carrying(merge, now, following, keys[:, :KEYS_IMITATED].flatten(1), tokens)
    merge *= STREAM_SIZE
    block.merge.weight.copy_(merge[:, : 2 * design.width])
    if fuse is not None:
        fuse.weight.copy_(merge[:, 2 * design.width :])
    stream = linear(now, merge)
    normed = block.attention_norm(stream)

    if text.values is None:
        imitated = keys[:, [index % min(KEYS_IMITATED, keys.shape[1]) for index in range(design.kv_heads)]]
        normed_following = block.attention_norm(linear(following, merge))
        keys, values = _fit_own_cache(design, block, normed, normed_following, imitated, tokens, slow)
    else:
        values = text.values[starts + 2]
    _fit_queries(design, block, normed, keys, slow)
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
    design: MtpDesign, block: Block, now: Tensor, following: Tensor, imitated: Tensor, tokens: Tensor, slow: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the keys' slow part and the values of the rows `following`, which hold the tokens to be drafted."""
    cache_weights = block.attention_in.weight[design.query_size :]
    keys, values = cache_weights.view(2, design.kv_heads, design.head_size, design.width)
    keys[:, slow] = ridge(following, imitated.flatten(1) / imitated.square().mean().sqrt()).view_as(keys[:, slow])
    reading = ridge(now, tokens)
    reading = axes(linear(now, reading))[torch.arange(len(cache_weights) // 2) % design.width] @ reading
    reading /= linear(now, reading).square().mean(0).sqrt().clamp(min=1e-2)[:, None]
    values.copy_(reading.view(design.head_size, design.kv_heads, -1).transpose(0, 1))
    made = linear(following, cache_weights).unflatten(1, (2, design.kv_heads, design.head_size))
    return centred(made[:, 0, :, slow]), made[:, 1]


def _fit_queries(design: MtpDesign, block: Block, normed: Tensor, keys: Tensor, slow: Tensor) -> None:
    """Two thirds of each group are fitted, ever less sharply. The rest stay random."""
    matched = matching_queries(normed, keys, design.head_size)
    queries = block.attention_in.weight[: design.query_size].view(design.kv_heads, design.group, -1, design.width)
    for index in range(max(1, design.group * 2 // 3)):
        queries[:, index] *= 0.3
        queries[:, index, slow] += matched * 0.5**index
