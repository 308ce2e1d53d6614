"""A start from which DSpark already knows the target's last state, and can copy. It is fitted by least squares.

The target's states reach a block only through attention, so with random weights it drafts from the anchor alone until
it has learnt where to look. Here two thirds of the first layer's KV heads find the latest verified positions, on the
coordinates that rotate fast. The others find what followed the anchor before, on the slow ones.
"""

import torch
from torch import Tensor

from mtpsim.heads.base import Sample
from mtpsim.heads.dflash.model import DFlashHead
from mtpsim.heads.fitting import LEAST_ROWS_A_COLUMN, SLOW, STREAM_SIZE, axes, centred, ridge, whitened, with_carried
from mtpsim.heads.products import linear
from mtpsim.heads.rounds import Rounds

SHARPNESS = 1.5  # the gain of the norms on queries and keys
PROJECTED_SIZE = 3.0  # of queries and keys before those norms: so large that the first steps do not wash the fit out
MOST_ROUNDS = 8000  # that the attention's output is fitted to


def fit_first_layer(head: DFlashHead, hidden: Tensor, tokens: Tensor, sample: Sample) -> None:
    """At each position, `hidden` is what `fc` takes, and `tokens` the next token's embedding at unit size.

    With too little text the head is left as it is.
    """
    width = head.design.width
    starts = sample.starts[sample.starts > 1]
    if len(starts) < LEAST_ROWS_A_COLUMN * width:
        return
    hidden = hidden[starts]
    before_last, last, anchor = (tokens[starts + step] for step in (-2, -1, 0))
    wanted = sample.text.states[starts + 1] / head.norm.weight

    # The features predict the next state as far as the anchor does not, and also name the last two tokens.
    of_hidden, of_token = ridge(torch.cat([hidden, anchor], 1), wanted).split([hidden.shape[1], width], 1)
    naming = whitened(axes(centred(anchor))[: width // 6], centred(anchor))
    names = [linear(centred(each), naming) for each in (before_last, last, anchor)]
    predicting = of_hidden / linear(hidden, of_hidden).square().mean().sqrt()
    head.fc.weight.copy_(STREAM_SIZE * with_carried(predicting, hidden, ridge(hidden, torch.cat(names[:2], 1))))
    features = head.features(hidden)[0]

    _fit_markov_head(head, anchor, of_token * head.norm.weight[:, None])
    _fit_attention(head, features, anchor, linear(hidden, of_hidden), last, filed=names[0], sought=names[2])
    _fit_output(head, sample, starts[:: -(-len(starts) // MOST_ROUNDS)], tokens)


def _fit_markov_head(head: DFlashHead, tokens: Tensor, of_token: Tensor) -> None:
    """It gets the largest part of what a token tells of the next state."""
    markov_in = head.get_parameter("markov_in.weight")
    varying = centred(linear(tokens, of_token))
    largest = axes(varying)[: len(markov_in)]
    sizes = linear(varying, largest).square().mean(0).sqrt().clamp(min=1e-4)
    markov_in.copy_(largest @ of_token / sizes[:, None])
    head.get_parameter("markov_out.weight").copy_(largest.T * sizes)


def _fit_attention(
    head: DFlashHead, features: Tensor, tokens: Tensor, predicted: Tensor, last: Tensor, filed: Tensor, sought: Tensor
) -> None:
    """A position is filed under the name of the token before it, and a row looks for the name of its own token."""
    attention = head.layers[0].self_attn
    size = head.design.head_size
    slow = (head.rotary.frequencies < SLOW).repeat(2).to(features.device)
    keys = attention.k_proj.weight.unflatten(0, (-1, size))
    values = attention.v_proj.weight.unflatten(0, (-1, size))
    queries = attention.q_proj.weight.unflatten(0, (len(keys), -1, size))
    recent = len(keys) - len(keys) // 3
    attention.q_norm.weight.fill_(SHARPNESS)
    attention.k_norm.weight.fill_(SHARPNESS)

    # One projection makes the keys of the text and of the block, so each is told apart by its mean.
    masks = head.layers[0].input_layernorm(head.mask_embedding.expand_as(tokens))
    rows = torch.cat([features, tokens, masks])
    is_text = (torch.arange(len(rows), device=rows.device) < len(features)).float()
    of_text, of_block = PROJECTED_SIZE * ridge(rows, torch.stack([is_text, 1 - is_text], 1))
    keys[:recent, ~slow] += of_text
    keys[:recent, slow] += of_block
    queries[:recent, :, ~slow] += of_block
    values[:recent] = _readers(features, predicted, recent * size).view_as(values[:recent])

    filing = PROJECTED_SIZE * ridge(rows, torch.cat([filed, torch.zeros_like(filed), torch.zeros_like(filed)]))
    finding = PROJECTED_SIZE * ridge(tokens, sought)
    for index in range(recent, len(keys)):
        own_part = (index + (len(keys) - recent) * torch.arange(int(slow.sum()))) % len(filing)
        keys[index, slow] += filing[own_part]
        keys[index, ~slow] += of_block
        queries[index, :, slow] += finding[own_part]
    values[recent:] = _readers(features, last, values[recent:].shape[:2].numel()).view_as(values[recent:])


def _readers(features: Tensor, told: Tensor, count: int) -> Tensor:
    """So many weights that read from the features what varies most in `told`, each at unit size."""
    reading = ridge(features, centred(told))
    reading = axes(linear(features, reading))[torch.arange(count) % told.shape[1]] @ reading
    return reading / (features @ reading.T).square().mean(0).sqrt().clamp(min=1e-2)[:, None]


def _fit_output(head: DFlashHead, sample: Sample, starts: Tensor, tokens: Tensor) -> None:
    """From what the rows do attend to, to the part of their states that the Markov head does not give."""
    output = head.layers[0].self_attn.o_proj
    size = head.design.block_size
    attended: list[Tensor] = []
    with output.register_forward_pre_hook(lambda _, inputs: attended.extend(inputs)):
        Rounds(head, sample.text, starts).step()
    offsets = torch.arange(size, device=starts.device)
    at = (starts[:, None] + offsets).flatten().clamp(max=len(tokens) - 2)
    markov = head.get_parameter("markov_out.weight") @ head.get_parameter("markov_in.weight")
    wanted = (sample.text.states[at + 1] - linear(tokens[at], markov)) / head.norm.weight
    weights = 0.5 ** offsets.repeat(len(starts))[:, None]
    fitted = ridge(weights * attended[0], weights * wanted)
    # The embedding, at unit size, is in the stream too, and the final norm undoes a common factor.
    first_rows = linear(attended[0][::size], fitted).square().mean().sqrt().clamp(min=1e-4)
    output.weight.copy_(STREAM_SIZE / first_rows * fitted)
    head.norm.weight.mul_(first_rows)
