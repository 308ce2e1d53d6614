"""A start from which a head can already copy from its context, fitted by least squares.

Gradient descent finds that skill slowly: queries only pay once values are read, and values once queries are right.
Here each query predicts the key that the token to be drafted will be filed under. It then finds the earlier
positions that were filed alike, and their values tell what came there.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mtpsim.heads.module import Head
from mtpsim.targets.base import Runner
from mtpsim.training.batch import Batch
from mtpsim.training.products import linear
from mtpsim.training.scripts import GIVEN
from mtpsim.training.writer import Conversation

TOKENS, LEAST_ROWS_A_COLUMN = 40_000, 4
SLOW = 0.01  # radians a position. Faster coordinates of a key cannot be matched from far away.
STREAM_SIZE = 2.0  # so large that the optimiser's first steps do not wash the fit out


def fit_for_copying(head: Head, runner: Runner, conversations: Sequence[Conversation], chance: torch.Generator) -> None:
    """With too little text, the head is left as it is."""
    totals = accumulate((len(talk.tokens) for talk in conversations), initial=0)
    batch = Batch.of([talk for talk, total in zip(conversations, totals, strict=False) if total < TOKENS], head, runner)
    text, design = batch.text, head.design
    starts = ((batch.roles[1:-1] != GIVEN) & (batch.roles[2:] != GIVEN)).nonzero()[:, 0]
    if len(starts) < LEAST_ROWS_A_COLUMN * design.width:
        return
    joined, wanted = head.joined(text.states, text.embeddings.roll(-1, 0)), text.states[starts + 1]
    wanted = wanted / head.final_norm.weight
    head.merge.weight.copy_(_ridge(joined[starts], wanted))
    head.merge.weight.mul_(STREAM_SIZE / linear(joined[starts], head.merge.weight).square().mean().sqrt())
    stream = linear(joined, head.merge.weight)
    normed, slow = head.attention_norm(stream), (head.frequencies < SLOW).repeat(2)
    if not slow.any():
        return

    if text.keys is None or text.values is None:
        tokens = joined[starts, design.width :]
        keys, values = _fit_own_cache(head, normed[starts], normed[starts + 1], tokens, slow, chance)
    else:
        positions = torch.cat([torch.arange(length, device=runner.device) for length in text.lengths])
        keys, values = head.rotate(text.keys[starts + 2], -positions[starts + 2]), text.values[starts + 2]
    _fit_queries(head, normed[starts], _centred(keys[:, :, slow]), slow)
    out = _ridge(_centred(values.flatten(1)), STREAM_SIZE * wanted - stream[starts]) / design.group
    by_head = design.width, design.kv_heads, -1, design.head_size
    head.attention_out.weight.view(by_head).copy_(out.reshape(by_head))


def _fit_own_cache(
    head: Head, now: Tensor, following: Tensor, tokens: Tensor, slow: Tensor, chance: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Keys hold what the row before can best predict, and values the row's token. Returns those of `following`."""

    def mixtures(rows: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.randn(*shape[:-1], len(rows), generator=chance).to(rows.device) @ rows * len(rows) ** -0.5

    design = head.design
    own = head.attention_in.weight[design.query_size :]
    keys, values = own.view(2, design.kv_heads, design.head_size, design.width)
    keys[:, slow] = mixtures(_predictable(now, _centred(following), 2 * int(slow.sum())), keys[:, slow].shape)
    values.copy_(mixtures(_ridge(now, _centred(tokens)), values.shape))
    made = linear(following, own).unflatten(1, (2, design.kv_heads, design.head_size))
    return made[:, 0], made[:, 1]


def _fit_queries(head: Head, normed: Tensor, keys: Tensor, slow: Tensor) -> None:
    """Two thirds of each group are fitted, ever less sharply. The rest stay random."""
    design, guess = head.design, _ridge(normed, keys.flatten(1))
    errors = keys - linear(normed, guess).view_as(keys)
    spread = _damped(torch.einsum("nhi,nhj->hij", errors, errors) / len(errors), 0.05)
    # Under Gaussian errors, this query's score for a key grows with the likelihood that it is the one predicted.
    matched = design.head_size**0.5 * torch.linalg.solve(spread, guess.unflatten(0, keys.shape[1:]))
    queries = head.attention_in.weight[: design.query_size].view(design.kv_heads, design.group, -1, design.width)
    for index in range(max(1, design.group * 2 // 3)):
        queries[:, index] *= 0.3
        queries[:, index, slow] += matched * 0.5**index


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(0)


def _damped(squares: Tensor, share: float = 0.01) -> Tensor:
    size = squares.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    return squares + (share * size + 1e-12) * torch.eye(squares.shape[-1], device=squares.device)


def _ridge(x: Tensor, y: Tensor) -> Tensor:
    """The weight for which x @ weight.T is near y."""
    weight: Tensor = torch.linalg.solve(_damped(x.T @ x), x.T @ y).T
    return weight


def _predictable(before: Tensor, after: Tensor, count: int) -> Tensor:
    """[count, width]: the directions of `after` that `before` predicts best, each at unit size."""
    whiten = torch.linalg.inv(torch.linalg.cholesky(_damped(after.T @ after / len(after))))
    predicted = linear(before, whiten @ _ridge(before, after))
    directions: Tensor = torch.linalg.eigh(predicted.T @ predicted)[1].T[-count:] @ whiten
    return directions
