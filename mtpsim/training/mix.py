"""`--mix`: how often each kind of conversation comes, and which of the user's prompts opens each one."""

import random
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.settings import CORPUS_MIX, names_in, one_of

PROMPTS = "prompts"  # in --mix: all of the user's prompts, or with ":" and a category some of them
OWN = "own prompts"  # their kind, unless the mix weighs their categories
GOLDEN = 0.6180339887498949  # its multiples spread evenly, so even a few conversations follow the mix
T = TypeVar("T")


class Holding(NamedTuple):
    """How many texts are held out: one when there are `least`, and another for every `one_in` more, up to `most`."""

    least: int
    one_in: int
    most: int

    def count_of(self, texts: int) -> int:
        return min(self.most, 1 + (texts - self.least) // self.one_in)


OF_PROMPTS = Holding(least=5, one_in=8, most=40)  # of each kind
OF_BLOCKS = Holding(least=2, one_in=16, most=200)


class OwnPrompt(NamedTuple):
    tokens: list[int]
    text: str  # what the user wrote, by which its copies are known
    category: str | None = None


def weights_of(mix: str | None, has_documents: bool = False, categories: Sequence[str | None] = ()) -> dict[str, int]:
    """The weight of each built-in kind, and of the prompts that a mix such as "math=80,prompts:code=20" names.

    `categories` has that of each of the user's prompts.
    """
    weights = {kind: weight for kind, weight in CORPUS_MIX.items() if has_documents or kind != "document"}
    of_prompts = [PROMPTS, *sorted(set(map(_kind_of, categories)) - {OWN})] if categories else []
    for entry in [] if mix is None else names_in(str(mix)):
        kind, _, weight = (part.strip() for part in entry.rpartition("="))
        if not kind or not re.fullmatch(r"[0-9]{1,6}", weight):
            raise MtpsimError(f"--mix holds {entry!r}; give kinds with whole weights below a million, as in math=80")
        if kind.lower().startswith(PROMPTS) and not of_prompts:
            raise MtpsimError("--mix gives weight to prompts, and there are none; give them with --prompts")
        weights[one_of("a kind in --mix", kind, [*CORPUS_MIX, *of_prompts])] = int(weight)
    if not has_documents and weights.pop("document", 0):
        raise MtpsimError("--mix gives weight to documents, and there are none; give them with --text")
    if not any(weights.values()):
        raise MtpsimError("--mix leaves no kind of conversation; give at least one a weight above 0")
    return weights


def set_apart(items: Sequence[T], text_of: Callable[[T], str], holding: Holding) -> tuple[list[T], list[T]]:
    """The items to train on, and those to hold out. No copy of one that is held out is trained on.

    The choice depends on the texts alone, so a head that is continued with another seed has not seen them either.
    """
    keys = [_key_of(text_of(item)) for item in items]
    distinct = dict(zip(keys, items, strict=True))
    count = holding.count_of(len(distinct))
    held_out = {key: distinct[key] for key in sorted(distinct)[:count]}
    return [item for key, item in zip(keys, items, strict=True) if key not in held_out], list(held_out.values())


class Schedule:
    """An endless row of conversations in the proportions of a mix: each one's kind, and its prompt if it has one."""

    def __init__(self, shares: Mapping[str, float], prompts: Mapping[str, list[OwnPrompt]], repeats: bool) -> None:
        """Unless it `repeats` them, built-in kinds take the place of prompts that have run out."""
        self._shares = {kind: share for kind, share in shares.items() if share}
        self._built_in = {kind: share for kind, share in self._shares.items() if kind in CORPUS_MIX} or {"chat": 1}
        self._prompts = prompts
        self._repeats = repeats
        self._row: list[tuple[str, OwnPrompt | None]] = []
        self._taken = Counter[str]()
        self._replaced = 0

    def __getitem__(self, number: int) -> tuple[str, OwnPrompt | None]:
        while len(self._row) <= number:
            self._row.append(self._next())
        return self._row[number]

    def prompts_before(self, end: int) -> int:
        """How many of the prompts the conversations before that one answer, once or more."""
        answers = Counter(self[number][0] for number in range(end))
        return sum(min(answers[kind], len(prompts)) for kind, prompts in self._prompts.items())

    def _next(self) -> tuple[str, OwnPrompt | None]:
        kind = _evenly(self._shares or self._built_in, len(self._row))
        if kind in CORPUS_MIX:
            return kind, None
        prompts = self._prompts.get(kind, [])
        taken = self._taken[kind]
        if taken < len(prompts) or (self._repeats and prompts):
            self._taken[kind] += 1
            return kind, prompts[taken % len(prompts)]
        self._replaced += 1
        return _evenly(self._built_in, self._replaced), None


class Mix:
    """The schedules of the conversations that are trained on and of those that are held out."""

    def __init__(self, weights: Mapping[str, int], prompts: Sequence[OwnPrompt], seed: int) -> None:
        by_category = any(kind.startswith(f"{PROMPTS}:") for kind in weights)
        groups: dict[str, list[OwnPrompt]] = {}
        for prompt in prompts:
            groups.setdefault(_kind_of(prompt.category) if by_category else OWN, []).append(prompt)

        self.shares: dict[str, float] = {kind: weights[kind] for kind in CORPUS_MIX if kind in weights}
        # Prompts open half of the conversations, and a category that is not named keeps its part of that.
        for_all = weights.get(PROMPTS, sum(self.shares.values()))
        self.shares |= {kind: weights.get(kind, for_all * len(groups[kind]) / len(prompts)) for kind in sorted(groups)}

        self.held_out = {
            kind: set_apart(group, lambda prompt: prompt.text, OF_PROMPTS)[1]
            for kind, group in groups.items()
            if self.shares[kind]
        }
        # A copy of a held-out prompt may stand under another category.
        withheld = {_key_of(prompt.text) for group in self.held_out.values() for prompt in group}
        self.trained: dict[str, list[OwnPrompt]] = {}
        for kind in self.held_out:
            shuffled = random.Random(seed).sample(groups[kind], len(groups[kind]))
            self.trained[kind] = [prompt for prompt in shuffled if _key_of(prompt.text) not in withheld]
        self.repeats = by_category or PROMPTS in weights


def _kind_of(category: str | None) -> str:
    """As --mix can name it, which has no room for a comma."""
    words = (category or "").lower().replace(",", " ").split()
    return f"{PROMPTS}:{' '.join(words)}" if words else OWN


def _key_of(text: str) -> str:
    return digest(text.casefold().split())


def _evenly(shares: Mapping[str, float], number: int) -> str:
    ends = list(accumulate(shares.values()))
    return list(shares)[bisect(ends, number * GOLDEN % 1 * ends[-1])]
