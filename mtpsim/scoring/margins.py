"""How each token of a saved answer stands among the target's logits, in a form that serves every temperature."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtpsim.engine.sampling import best_index
from mtpsim.errors import MtpsimError
from mtpsim.targets.logits import on_host
from mtpsim.targets.model import Model

BIN_WIDTH = 0.1  # of a gap, in logits
BINS = 320  # a token beyond them has no chance at any temperature that is tried
SCORED_AT_ONCE = 128
ROUNDING_GAP = 1.0  # the most that a server's arithmetic explains
GAP_PER_TEMPERATURE = 5.0  # a token with this gap is 150 times less likely than the first choice


class Margins(NamedTuple):
    """A row for each token. A gap is how far a logit lies below the largest."""

    tokens: Tensor
    gaps: Tensor  # each token's own
    ranks: Tensor  # from 1
    best: Tensor  # the target's first choice
    confidence: Tensor  # the probability of that at temperature 1
    counts: Tensor  # [tokens, BINS]: how many of the vocabulary have each gap

    @property
    def total_gap(self) -> float:
        """Of the text's own tokens, without the end token that follows them."""
        return float(self.gaps[:-1].sum())

    def rows(self, first: int, end: int) -> "Margins":
        return Margins(*(column[first:end] for column in self))


def bin_of(gaps: np.ndarray) -> np.ndarray:
    return np.asarray(np.minimum(gaps / BIN_WIDTH + 0.5, BINS - 1), np.intp)


def gap_limit(temperature: float) -> float:
    """The target hardly ever writes a token with a larger gap."""
    return ROUNDING_GAP + GAP_PER_TEMPERATURE * temperature


def logits_along(target: Model, text: list[int], prompt_length: int, states: Tensor, positions: range) -> np.ndarray:
    """For the tokens at those positions, after the model's own penalties."""
    scores = target.runner.score(states[positions.start - 1 : positions.stop - 1].to(target.device))
    adjusted = target.generation.adjusted(scores, text[: positions.stop - 1], prompt_length)
    return on_host(adjusted)[:, : target.tokenizer.size]


def margins_along(target: Model, text: list[int], prompt_length: int, states: Tensor, first: int) -> Margins:
    """Of the text from position `first` on, and then of the end token that is likeliest to follow it.

    `states` are those of every token of the text.
    """
    size = target.tokenizer.size
    ends = [token for token in sorted(target.generation.end_tokens) if token < size] or [0]
    rows: list[tuple[Any, ...]] = []
    for start in range(first, len(text) + 1, SCORED_AT_ONCE):
        end = min(start + SCORED_AT_ONCE, len(text) + 1)
        logits = logits_along(target, text, prompt_length, states, range(start, end))
        tokens = text[start:end]
        if end > len(text):
            tokens.append(ends[int(logits[-1, ends].argmax())])
        rows += map(_row_of, tokens, logits)
    return Margins(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)))


def _row_of(token: int, logits: np.ndarray) -> tuple[Any, ...]:
    """One row stays in the CPU's cache, which makes this several times as fast as a whole block is."""
    if (best := best_index(logits)) is None:
        raise MtpsimError("the target's logits are not finite; give a wider --dtype, or mend its weights")
    gaps = logits[best] - logits
    rank = 1 + np.count_nonzero(gaps < gaps[token])
    counts = np.bincount(bin_of(gaps), minlength=BINS).astype(np.float32)
    return token, gaps[token], rank, best, 1 / np.exp(-gaps).sum(), counts
