"""A head's chains along a recorded answer: a round from every position, for as long as its drafts follow the text."""

from collections.abc import Sequence

import numpy as np
import torch

from mtpsim.engine.drafter import Context
from mtpsim.heads.caches import SequenceCache
from mtpsim.heads.dflash.drafting import BlockRounds, LoadedBlockHead
from mtpsim.heads.loaded import LoadedHead
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.vocabulary import DraftVocabulary, LogitsProcessor, as_string
from mtpsim.replay.trace import FIRST_CARRY, Trace, TraceCache
from mtpsim.replay.walk import Propose, from_chains
from mtpsim.targets.logits import Logits


def unchanged(logits: Logits, tokens: np.ndarray, text: str) -> Logits:
    return logits


@torch.no_grad()
def chains_along(trace: Trace, head: LoadedHead, deepest: int, process: LogitsProcessor = unchanged) -> Propose:
    """A chain goes by the length of the text before its first draft."""
    text = trace.text
    string = as_string(text)
    deepest = min(deepest, head.outline.deepest)
    vocabulary = head.replay_vocabulary.copy()
    sizes = vocabulary.sizes_along(text)
    lengths = range(len(trace.prompt) + 1, len(text))
    chains: dict[int, list[int]] = {length: [] for length in lengths}
    carries = dict.fromkeys(lengths, FIRST_CARRY)
    cache = SequenceCache()
    for first in range(0, len(lengths), head.outline.rounds_at_once):
        drafting = list(lengths[first : first + head.outline.rounds_at_once])
        rounds = head.torch_stepper.rounds([cache], [_context(trace, drafting[-1])], len(drafting))
        steps = _steps_of(head, rounds, vocabulary)
        for step in range(deepest):
            going_on = []
            for row, logits in enumerate(steps.step([text[length + step - 1] for length in drafting])):
                length = drafting[row]
                position = length + step
                tokens = vocabulary.tokens[: sizes[length]]
                processed = process(logits[: len(tokens)], tokens, string[:position])
                carry = carries[length]
                token, carries[length] = trace.drafts_for(position, processed, tokens, [carry])[carry]
                chains[length].append(token)
                if token == text[position] and position + 1 < len(text):
                    going_on.append(row)
            if not going_on:
                break
            drafting = [drafting[row] for row in going_on]
            steps.keep(going_on)
    return from_chains(chains, deepest)


class _StepByStep:
    """The rounds of a head that takes a step for each draft, with the methods of BlockRounds."""

    def __init__(self, head: LoadedHead, rounds: Rounds, vocabulary: DraftVocabulary) -> None:
        self._head = head
        self._rounds = rounds
        self._vocabulary = vocabulary

    def keep(self, rounds: list[int]) -> None:
        self._rounds.keep(torch.tensor(rounds, device=self._head.target.device))

    def step(self, previous: Sequence[int]) -> Logits:
        embeddings = self._head.embed(previous) if self._rounds.depth else None
        return self._vocabulary.logits(self._rounds.step(embeddings))


def _steps_of(head: LoadedHead, rounds: Rounds, vocabulary: DraftVocabulary) -> BlockRounds | _StepByStep:
    if isinstance(head, LoadedBlockHead):
        return BlockRounds(rounds.step(), vocabulary, head.corrector, at_once=False)
    return _StepByStep(head, rounds, vocabulary)


def _context(trace: Trace, length: int) -> Context:
    cache = TraceCache(trace, length - 1)
    return Context(trace.text[:length], trace.states[: length - 1], cache, trace.capacity, trace.target)
