"""The answers of earlier requests, indexed by token, and the part of them that one request may see."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.prompts.encoding import Encoded
from mtpsim.prompts.prompt import ASSISTANT, INSTRUCTING, USER, Message, Prompt
from mtpsim.prompts.templating import in_template
from mtpsim.targets.model import Model

BOUNDARY = -1  # it stands before and after each text, and equals no token
MARK = "0451 mark"  # a message that no template writes by itself


class PastAnswer(NamedTuple):
    prompt_keys: tuple[str, ...]  # two answers are to the same prompt if they share any
    tokens: np.ndarray


class PromptKeys:
    """A log may have a prompt as messages, as templated text or as token ids, and under another system message."""

    def __init__(self, target: Model) -> None:
        specials = sorted(target.tokenizer.special_texts, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, specials)) or "$^")
        self._joint = _before_an_answer(target)

    def past_answer(self, prompt: Prompt, encoded: Encoded, tokens: Sequence[int]) -> PastAnswer:
        messages = replace(prompt, prefill=None).conversation
        keys = [[message.text.strip() for message in messages if message.role not in INSTRUCTING], encoded.tokens]
        if self._joint and (turns := encoded.text.split(self._joint)[:-1]):
            keys.append([self._special.split(turn)[-1].strip() for turn in turns])
        return PastAnswer(tuple(map(digest, keys)), np.array(tokens, np.int32))


def _before_an_answer(target: Model) -> str:
    """What the chat template writes between a user's message and its answer. Empty if that is not known."""
    if not target.tokenizer.has_chat_template:
        return ""
    prompt = Prompt(MARK, earlier=(Message(USER, MARK), Message(ASSISTANT, "An answer.")))
    try:
        _, *after = in_template(prompt, target.tokenizer, target.name).text.split(MARK)
    except MtpsimError:  # it takes no second turn
        return ""
    joint = commonprefix(after)  # noqa: RUF071 - these are no paths
    return joint if joint.strip() else ""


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
