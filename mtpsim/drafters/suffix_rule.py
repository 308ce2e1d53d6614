"""Suffix decoding's rule (arXiv 2411.04975): match the end of the text, and follow what most often came next.

It gives the drafts of Arctic Inference's suffix trees. It counts a match's occurrences when it needs them, where
those keep every count, so it can draft from any part of a memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from mtpsim.drafters.memory import BOUNDARY


class SuffixRule(Struct, frozen=True, kw_only=True):
    """Arctic's options, under its names and with its defaults."""

    max_tree_depth: Annotated[int, Meta(ge=2, le=1024)] = 64  # the most tokens in a match and its drafts together
    max_spec_factor: Annotated[float, Meta(ge=0, le=1024)] = 1.0  # drafts for each token of the match
    max_spec_offset: Annotated[float, Meta(ge=-1024, le=1024)] = 0.0
    min_token_prob: Annotated[float, Meta(ge=0, le=1)] = 0.1

    def most_drafts(self, match_length: int) -> int:
        by_match = int(match_length * self.max_spec_factor + self.max_spec_offset + 1e-6)
        return min(by_match, self.max_tree_depth - match_length)


class Occurrences(NamedTuple):
    """Where the context's last token stands in a text that begins and ends with a boundary."""

    text: np.ndarray
    positions: np.ndarray


class Continuation(NamedTuple):
    tokens: list[int]
    confidences: list[float]  # of each token, given those before it
    score: float  # the tokens that are expected to be accepted


def best_continuation(
    context: np.ndarray, sources: Sequence[Occurrences], depth: int, rule: SuffixRule
) -> Continuation:
    """The one with the highest score among all lengths of match. Of equal ones, the longest match's."""
    longest = min(len(context), rule.max_tree_depth) - 1
    lengths = [_match_lengths(source, context, longest) for source in sources]
    found = np.flatnonzero(np.bincount(np.concatenate(lengths))).tolist()
    best = Continuation([], [], 0.0)
    # Every match that is longer than `shorter`, and no longer than `length`, has the same occurrences.
    for shorter, length in reversed(list(zip([0, *found], found, strict=False))):
        most = min(depth, max(map(rule.most_drafts, range(shorter + 1, length + 1)), default=0))
        if most <= best.score:
            continue
        following = [
            source.text.take(source.positions[own >= length, None] + np.arange(1, most + 1), mode="clip")
            for source, own in zip(sources, lengths, strict=True)
        ]
        continuation = _commonest_path(np.concatenate(following), rule.min_token_prob)
        if continuation.score > best.score:
            best = continuation
    return best


def _match_lengths(source: Occurrences, context: np.ndarray, longest: int) -> np.ndarray:
    """How many of the context's last tokens end at each position. Few matches are long, so it looks back in stages."""
    lengths = np.full(len(source.positions), min(1, longest))
    matching = np.arange(len(source.positions))
    compared = 1
    while compared < longest and len(matching):
        back = np.arange(compared, min(longest, compared * (2 if len(matching) > 256 else 16)))
        same = source.text.take(source.positions[matching, None] - back, mode="clip") == context[-1 - back]
        unbroken = np.logical_and.accumulate(same, axis=1)
        lengths[matching] += unbroken.sum(axis=1)
        matching = matching[unbroken[:, -1]]
        compared += len(back)
    return lengths


def _commonest_path(following: np.ndarray, least_prob: float) -> Continuation:
    """`following` has a row for each occurrence, oldest first. It is in float32, so that ties fall as Arctic's do."""
    tokens = []
    confidences = []
    prob = np.float32(1)
    score = np.float32(0)
    for step in range(following.shape[1]):
        column = following[:, step]
        candidates, counts = np.unique(column[column != BOUNDARY], return_counts=True)
        if not len(candidates):
            break
        commonest = candidates[counts == counts.max()].tolist()
        confidence = np.float32(counts.max()) / np.float32(len(column))
        prob *= confidence
        if prob < np.float32(least_prob):
            break
        tokens.append(commonest[0] if len(commonest) == 1 else _first_among_equals(column.tolist()))
        confidences.append(float(confidence))
        score += prob
        following = following[column == tokens[-1]]
    return Continuation(tokens, confidences, float(score))


def _first_among_equals(tokens: list[int]) -> int:
    """Arctic's order for ties: a token that led its old count leads its new one, and any other comes last."""
    counts: dict[int, int] = defaultdict(int)
    by_count: dict[int, list[int]] = defaultdict(list)
    for token in tokens:
        if token == BOUNDARY:
            continue
        peers = by_count[counts[token]]
        was_first = peers[:1] == [token]
        if counts[token]:
            peers.remove(token)
        counts[token] += 1
        peers = by_count[counts[token]]
        peers.insert(0 if was_first else len(peers), token)
    return by_count[max(counts.values())][0]
