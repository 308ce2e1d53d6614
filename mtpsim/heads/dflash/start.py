"""A start from which DSpark already knows the target's last state, and can copy. It is fitted by least squares.

The target's states reach a block only through attention, so with random weights it drafts from the anchor alone until
it has learnt where to look. Here the first layer's KV heads have three tasks. Some find the latest verified positions
and some their own row, both on the coordinates that rotate fast. The rest find what followed the anchor before, on the
slow ones.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.base import Sample
from mtpsim.heads.dflash.model import DFlashHead
from mtpsim.heads.fitting import LEAST_ROWS_A_COLUMN, SLOW, STREAM_SIZE, axes, centred, ridge, whitened, with_carried
from mtpsim.heads.products import linear
from mtpsim.heads.rounds import Rounds

SHARPNESS = 1.5  # the gain of the norms on queries and keys
PROJECTED_SIZE = 3.0  # of queries and keys before those norms: so large that the first steps do not wash the fit out
ATTENDED_SIZE = 4.0  # of what attention adds to the stream, where an embedding has 1
MOST_ROUNDS = 5000  # that the attention's output is fitted to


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

    _fit_markov_head(head, anchor, sample.text.states[starts + 1])
    _fit_scores(head, features, anchor, filed=names[0], sought=names[2])
    recent, own, copying = _by_task(head, head.layers[0].self_attn.v_proj.weight)
    for values, inputs, told in (
        (recent, features, linear(hidden, of_hidden)),
        (own, anchor, linear(anchor, of_token)),
        (copying, features, last),
    ):
        values.copy_(_readers(inputs, told, values.shape[:3].numel()).view_as(values))
    _fit_output(head, sample, starts[:: -(-len(starts) // MOST_ROUNDS)], tokens)


def _by_task(head: DFlashHead, weight: Tensor) -> tuple[Tensor, ...]:
    """Views [KV heads, heads of each, head size, width]: for recent positions, for their own row, and for copying."""
    count = head.sizes.kv_heads
    own = count // 4
    copying = count // 3
    by_head = weight.view(count, -1, head.sizes.head_size, head.design.width)
    return tuple(torch.split(by_head, [count - own - copying, own, copying]))


def _fit_markov_head(head: DFlashHead, tokens: Tensor, following: Tensor) -> None:
    """It gets the largest part of what a token alone tells of the next state, and the backbone the mean state."""
    markov_in = head.get_parameter("markov_in.weight")
    usual = functional.normalize(tokens.mean(0), dim=0)
    of_token = ridge(tokens - torch.outer(tokens @ usual, usual), centred(following))
    told = linear(tokens, of_token)
    largest = axes(told)[: len(markov_in)]
    sizes = linear(told, largest).square().mean(0).sqrt().clamp(min=1e-4)
    markov_in.copy_(largest @ of_token / sizes[:, None])
    head.get_parameter("markov_out.weight").copy_(largest.T * sizes)


def _fit_scores(head: DFlashHead, features: Tensor, tokens: Tensor, filed: Tensor, sought: Tensor) -> None:
    """For copying, a position is filed under the name of the token before it, and a row seeks that of its own token."""
    attention = head.layers[0].self_attn
    slow = (head.rotary.frequencies < SLOW).repeat(2).to(features.device)
    recent_keys, own_keys, copying_keys = _by_task(head, attention.k_proj.weight)
    recent_queries, own_queries, copying_queries = _by_task(head, attention.q_proj.weight)
    attention.q_norm.weight.fill_(SHARPNESS)
    attention.k_norm.weight.fill_(SHARPNESS)

    # One projection makes the keys of the text and of the block, so each is told apart by its mean.
    masks = head.layers[0].input_layernorm(head.mask_embedding.expand_as(tokens))
    rows = torch.cat([features, tokens, masks])
    is_text = (torch.arange(len(rows), device=rows.device) < len(features)).float()
    of_text, of_block = PROJECTED_SIZE * ridge(rows, torch.stack([is_text, 1 - is_text], 1))
    for keys, queries, found, hidden in (
        (recent_keys, recent_queries, of_text, of_block),
        (own_keys, own_queries, of_block, of_text),
    ):
        keys[:, :, ~slow] += found
        keys[:, :, slow] += hidden
        queries[:, :, ~slow] += of_block

    filing = PROJECTED_SIZE * ridge(rows, functional.pad(filed, (0, 0, 0, 2 * len(filed))))
    finding = PROJECTED_SIZE * ridge(tokens, sought)
    copying_keys[:, :, ~slow] += of_block
    for index in range(len(copying_keys)):
        own_part = (index + len(copying_keys) * torch.arange(int(slow.sum()))) % len(filing)
        copying_keys[index, 0, slow] += filing[own_part]
        copying_queries[index, :, slow] += finding[own_part]


def _readers(inputs: Tensor, told: Tensor, count: int) -> Tensor:
    """So many weights that read from the inputs what varies most in `told`, each at unit size."""
    reading = ridge(inputs, centred(told))
    reading = axes(linear(inputs, reading))[torch.arange(count) % told.shape[1]] @ reading
    return reading / (inputs @ reading.T).square().mean(0).sqrt().clamp(min=1e-2)[:, None]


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
    embeddings = torch.where(
        (offsets == 0).repeat(len(starts))[:, None], sample.text.embeddings[at], head.mask_embedding
    )
    embeddings = embeddings / head.get_buffer("embedding_size")
    to_wanted, to_embeddings = ridge(weights * attended[0], weights * torch.cat([wanted, embeddings], 1)).chunk(2)
    fitted_size = linear(attended[0], to_wanted).square().mean().sqrt().clamp(min=1e-4)
    output.weight.copy_(ATTENDED_SIZE / fitted_size * to_wanted - to_embeddings)
    head.norm.weight.mul_(fitted_size)
