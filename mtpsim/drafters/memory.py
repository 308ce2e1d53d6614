"""The answers of earlier requests, indexed by token, and the part of them that one request may see."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mtpsim.files import digest
from mtpsim.prompts.prompt import INSTRUCTING, Prompt

BOUNDARY = -1  # it stands before and after each text, and equals no token


class PastAnswer(NamedTuple):
    prompt_keys: tuple[str, ...]  # two answers are to the same prompt if they share any
    tokens: np.ndarray

    @classmethod
    def to(cls, prompt: Prompt, prompt_tokens: Sequence[int], tokens: Sequence[int]) -> "PastAnswer":
        """A log may keep only a prompt's token ids, or have it under another system message or template."""
        texts = [message.text.strip() for message in prompt.conversation if message.role not in INSTRUCTING]
        return cls((digest(texts), digest(list(prompt_tokens))), np.array(tokens, np.int32))


def joined(texts: Iterable[np.ndarray]) -> np.ndarray:
    boundary = np.array([BOUNDARY], np.int32)
    return np.concatenate([boundary, *(part for text in texts for part in (text, boundary))])


class Memory:
    """It never changes. Each request has a `Recollection` of it, so no retry or other depth can leave a trace."""

    def __init__(self, answers: Sequence[PastAnswer]) -> None:
        self.text = joined(answer.tokens for answer in answers)
        self.lengths = np.array([len(answer.tokens) for answer in answers], np.int64)
        self.starts = np.cumsum([1, *(self.lengths + 1)])
        self._totals = np.cumsum([0, *self.lengths])
        self._positions = np.argsort(self.text, kind="stable")
        self._sorted = self.text[self._positions]
        self._by_prompt: dict[str, list[int]] = defaultdict(list)
        for number, answer in enumerate(answers):
            for key in answer.prompt_keys:
                self._by_prompt[key].append(number)

    def positions_of(self, token: int) -> np.ndarray:
        """In ascending order."""
        first, end = self._sorted.searchsorted(np.array([token, token + 1], np.int32))
        return self._positions[first:end]

    def recall(self, count: int, most_tokens: int, hidden_prompt: Sequence[str] = ()) -> "Recollection":
        """Of the first `count` answers, the latest that fit in so many tokens, less those to the hidden prompt."""
        first = int(self._totals.searchsorted(self._totals[count] - most_tokens))
        same = {number for key in hidden_prompt for number in self._by_prompt.get(key, ())}
        return Recollection(self, first, count, sorted(number for number in same if first <= number < count))


class Recollection(NamedTuple):
    """The answers of a memory from `first` to before `end`, less the hidden ones."""

    memory: Memory
    first: int
    end: int
    hidden: list[int]

    @property
    def tokens(self) -> int:
        lengths = self.memory.lengths
        return int(lengths[self.first : self.end].sum() - lengths[self.hidden].sum())

    def positions_of(self, token: int) -> np.ndarray:
        starts = self.memory.starts
        positions = self.memory.positions_of(token)
        low, high = positions.searchsorted(starts[[self.first, self.end]])
        positions = positions[low:high]
        if self.hidden:
            answers = starts.searchsorted(positions, side="right") - 1
            positions = positions[~np.isin(answers, self.hidden)]
        return positions
