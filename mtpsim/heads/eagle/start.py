"""A start from which an EAGLE-3 head already knows the last token, and can copy. It is fitted by least squares.

The token's embedding reaches the stream only through attention, so a head with random weights drafts blind until it
has learnt to attend to its own row. Here the values hold each row's token. The first query of each group finds its
own row, on the coordinates that rotate fast. The others find the rows that followed the same token before, on the slow
ones.
"""

import torch
from torch import Tensor

from mtpsim.heads.base import Sample
from mtpsim.heads.fitting import LEAST_ROWS_A_COLUMN, SLOW, STREAM_SIZE, axes, centred, ridge, whitened, with_carried
from mtpsim.heads.llama import LlamaHead
from mtpsim.heads.products import linear

# The scores of the row that a query is meant to find, where others score about 0.
OWN_SCORE = 25.0
COPIED_SCORE = 8.0
COPIED_SHARE = 0.6  # the trust in a copied token, which is right only some of the time


def fit_for_copying(head: LlamaHead, hidden: Tensor, sample: Sample) -> None:
    """`hidden` is what its `fc` takes at each position. With too little text the head is left as it is."""
    text = sample.text
    starts = sample.starts
    layer = head.layers[0]
    fc = head.get_submodule("fc")
    width = head.design.width
    if len(starts) < LEAST_ROWS_A_COLUMN * width:
        return
    hidden = hidden[starts]
    tokens = layer.input_layernorm(text.embeddings)
    before, given, coming = (tokens[starts + step] for step in (-1, 0, 1))
    wanted = text.states[starts + 1] / head.get_parameter("norm.weight")

    # The features predict the next state as far as the given token does not, and also name the token before it.
    of_hidden, of_token = ridge(torch.cat([hidden, given], 1), wanted).split([hidden.shape[1], width], 1)
    scale = (linear(hidden, of_hidden) + linear(given, of_token)).square().mean().rsqrt()
    naming = whitened(axes(centred(before))[: width // 4], centred(before))
    names = linear(centred(before), naming), linear(centred(given), naming)
    head.get_parameter("fc.weight").copy_(
        STREAM_SIZE * with_carried(scale * of_hidden, hidden, ridge(hidden, names[0]))
    )
    features, inputs = layer.inputs(fc(hidden), text.embeddings[starts], False)

    _fit_values(head, of_token, given, coming, STREAM_SIZE * wanted - features)
    _fit_scores(head, inputs, *names)
    layer.mlp.down_proj.weight.zero_()


def _fit_values(head: LlamaHead, of_token: Tensor, given: Tensor, coming: Tensor, missing: Tensor) -> None:
    """Values hold what a token tells most about the next state. `missing` is the part of it that the features lack."""
    attention = head.layers[0].self_attn
    width = head.design.width
    size = head.design.head_size
    count = len(attention.v_proj.weight)
    told = axes(centred(linear(given, of_token)))[torch.arange(count) % width] @ of_token
    told /= linear(given, told).square().mean(0).sqrt().clamp(min=1e-4)[:, None]
    attention.v_proj.weight.zero_()[:, :width] = told
    own = ridge(linear(given, told), missing)
    copied = ridge(centred(linear(coming, told)), missing - linear(linear(given, told), own))
    out = attention.o_proj.weight.view(width, count // size, -1, size)
    out[:] = COPIED_SHARE / max(1, out.shape[2] - 1) * copied.view(width, -1, 1, size)
    out[:, :, 0] = own.view(width, -1, size)


def _fit_scores(head: LlamaHead, inputs: Tensor, before: Tensor, given: Tensor) -> None:
    """A row is filed under the name of the token `before`, and looks for that of the `given` one."""
    attention = head.layers[0].self_attn
    size = head.design.head_size
    frequencies = head.design.config["rope_theta"] ** -(torch.arange(0, size, 2, device=inputs.device) / size)
    slow = (frequencies < SLOW).repeat(2)
    keys = attention.k_proj.weight.unflatten(0, (-1, size))
    queries = attention.q_proj.weight.mul_(0.3).unflatten(0, (len(keys), -1, size))
    filing = ridge(inputs, before)
    finding = ridge(inputs, given)
    for index in range(len(keys)):
        keys[index, ~slow] = whitened(keys[index, ~slow], inputs)
        queries[index, 0, ~slow] += OWN_SCORE * size**0.5 / (~slow).sum() * keys[index, ~slow]
        own_part = (index + len(keys) * torch.arange(int(slow.sum()))) % len(filing)
        keys[index, slow] = filing[own_part]
        queries[index, 1:, slow] += COPIED_SCORE * size**0.5 / slow.sum() * finding[own_part]
