"""How each token of a saved answer stands among the target's logits, in a form that serves every temperature."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.targets.model import Model

BIN_WIDTH = 0.1  # of a gap, in logits
BINS = 320  # a token beyond them has no chance at any temperature that is tried
SCORED_AT_ONCE = 128
COUNTED_AT_ONCE = 16  # rows, which then stay in the CPU's cache


class Margins(NamedTuple):
    """A row for each token. A gap is how far a logit lies below the largest."""

    tokens: Tensor
    gaps: Tensor  # each token's own
    ranks: Tensor  # from 1
    best: Tensor  # the target's first choice
    confidence: Tensor  # the probability of that at temperature 1
    counts: Tensor  # [tokens, BINS]: how many of the vocabulary have each gap

    def rows(self, first: int, end: int) -> "Margins":
        return Margins(*(column[first:end] for column in self))


def bin_of(gaps: Tensor) -> Tensor:
    return (gaps / BIN_WIDTH).add_(0.5).clamp_(max=BINS - 1).long()


def margins_along(target: Model, text: list[int], prompt_length: int, states: Tensor, first: int) -> Margins:
    """Of the text from position `first` on, and then of the end token that is likeliest to follow it.

    `states` are those of every token of the text.
    """
    size = target.tokenizer.size
    ends = [token for token in sorted(target.generation.end_tokens) if token < size] or [0]
    parts: list[Margins] = []
    for start in range(first, len(text) + 1, SCORED_AT_ONCE):
        end = min(start + SCORED_AT_ONCE, len(text) + 1)
        scores = target.runner.score(states[start - 1 : end - 1].to(target.device))
        logits = torch.as_tensor(target.generation.adjusted(scores, text[: end - 1], prompt_length))[:, :size]
        tokens = text[start:end]
        if end > len(text):
            tokens.append(ends[int(logits[-1, ends].argmax())])
        blocks = torch.tensor(tokens, device=logits.device).split(COUNTED_AT_ONCE)
        parts += map(_margins, blocks, logits.split(COUNTED_AT_ONCE))
    return Margins(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def _margins(tokens: Tensor, logits: Tensor) -> Margins:
    largest, best = logits.max(1, keepdim=True)
    if not largest.isfinite().all():
        raise MtpsimError("the target's logits are not finite; give a wider --dtype, or mend its weights")
    gaps = largest - logits
    own = gaps.gather(1, tokens[:, None])
    ranks = 1 + (gaps < own).sum(1)
    bins = bin_of(gaps)
    counts = gaps.new_zeros(len(gaps), BINS).scatter_add_(1, bins, gaps.new_ones(1).expand_as(bins))
    return Margins(tokens, own[:, 0], ranks, best[:, 0], 1 / gaps.neg_().exp_().sum(1), counts)
