"""A head's chains along a recorded answer: its unrolled pass from every position, while the drafts follow it."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mtpsim.drafters.lookup import as_string
from mtpsim.heads.base import Head
from mtpsim.heads.unrolling import Sequences
from mtpsim.heads.vocabulary import DraftVocabulary
from mtpsim.replay.trace import FIRST_CARRY, Trace, TraceCache
from mtpsim.replay.walk import Propose, from_chains
from mtpsim.targets.base import hidden_sizes, read_heads, read_hidden_states
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model

ROUNDS_AT_ONCE = 128  # bounds the memory of logits and attention masks

Weigh = Callable[[Logits, np.ndarray, str], Logits]  # as HeadDrafter.weigh


class Rounds(Protocol):
    """As heads/unrolling.py has them."""

    starts: Tensor
    depth: int

    def step(self) -> Tensor: ...

    def keep(self, rounds: Tensor) -> None: ...


def as_it_is(logits: Logits, tokens: np.ndarray, text: str) -> Logits:
    return logits


def chains_along(
    trace: Trace,
    deepest: int,
    unroll: Callable[[Tensor], Rounds],
    common: DraftVocabulary,
    weigh: Weigh,
    at_once: int = ROUNDS_AT_ONCE,
) -> Propose:
    text, device, vocabulary = trace.text, trace.target.device, common.copy()
    string, sizes = as_string(text), vocabulary.sizes_along(text)
    chains: dict[int, list[int]] = {length: [] for length in range(len(trace.prompt) + 1, len(text))}
    carries = dict.fromkeys(chains, FIRST_CARRY)
    for first in range(len(trace.prompt) + 1, len(text), at_once):
        rounds = unroll(torch.arange(first, min(first + at_once, len(text)), device=device) - 2)
        while rounds.depth < deepest and len(rounds.starts):
            going_on, rows = [], vocabulary.logits(rounds.step())
            for length, logits in zip((rounds.starts + 2).tolist(), rows, strict=True):
                position, tokens = length + rounds.depth - 1, vocabulary.tokens[: sizes[length]]
                weighed, carry = weigh(logits[: len(tokens)], tokens, string[:position]), carries[length]
                token, carries[length] = trace.drafts_for(position, weighed, tokens, [carry])[carry]
                chains[length].append(token)
                going_on.append(token == text[position] and position + 1 < len(text))
            rounds.keep(torch.tensor(going_on, device=device))
    return from_chains(chains, deepest)


class HeadChains:
    """For a head of our own."""

    def __init__(self, head: Head, target: Model) -> None:
        self._head, self._runner = head, target.runner
        self._common = head.draft_vocabulary(head.state_dict(), target, DraftVocabulary)

    def along(self, trace: Trace, deepest: int, weigh: Weigh = as_it_is) -> Propose:
        text, head, design = trace.text, self._head, self._head.design
        cache = TraceCache(trace, len(text) - 1)
        keys, values, chosen = read_heads(cache, design.reads, design.head_size) if design.reads else (None, None, None)
        hidden = read_hidden_states(cache, design.inputs), hidden_sizes(cache, design.inputs)
        recorded = Sequences(
            [len(text) - 1], self._runner.embed(text[:-1]), trace.states, keys, values, chosen, *hidden
        )
        return chains_along(trace, min(deepest, head.deepest), partial(head.unroll, recorded), self._common, weigh)
