"""The user's turns of each kind of conversation: text that we give, passages to read, and gaps for the target."""

import random
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from mtpsim.targets.tokenizer import BROKEN, Tokenizer
from mtpsim.training.conversation import ASKED
from mtpsim.training.documents import Block

OPENERS = (resources.files("mtpsim") / "data" / "openers.toml").read_text(encoding="utf-8")
# The lengths of passages, in tokens.
WRITTEN_PASSAGES = (80, 120, 180, 260, 400, 550, 800)
READ_PASSAGES = (60, 120, 200, 300, 450, 650, 900, 1300)
SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n+")  # noqa: RUF001 - the marks of Chinese and Japanese


@dataclass(frozen=True)
class Gap:
    """Up to `most` tokens. From `least` on, an end token or a token that ends in one of `stops` closes it."""

    role: int
    temperature: float
    least: int
    most: int
    stops: tuple[str, ...] = ()


class Passage(str):
    """Given text that a head learns from too."""


Turn = list[str | Gap]


def _ask(least: int, most: int, *stops: str) -> Gap:
    return Gap(ASKED, 0.9, least, most, stops)


class Turns:
    def __init__(self, tokenizer: Tokenizer, window: int) -> None:
        self._tokenizer = tokenizer
        self._window = window
        self._lists = tomllib.loads(OPENERS)

    def of(self, kind: str, rng: random.Random, blocks: Sequence[Block]) -> list[Turn]:
        self._rng = rng
        if kind == "translation":
            source = rng.choice(["german", "german", "french", "spanish", "english"])
            target = rng.choice(["German", "French", "Spanish"]) if source == "english" else "English"
            order = self._pick("tasks", "translate", source=source.title(), target=target)
            return [[order + self._pick("openers", source), _ask(rng.randint(8, 30), 60, ".", "?", "!", "\n")]]
        if kind == "passage":
            length = rng.choice(WRITTEN_PASSAGES)
            return self._about([self._pick("openers", kind), _ask(length, length + 40, ".")], 2 + length // 200)
        if kind == "document":
            return self._on_document(rng.choice(blocks))
        if kind == "function":
            opener = self._pick("openers", kind)
            docstring = _ask(rng.randint(15, 90), 130, '"""')
            return [[opener, _ask(3, 28, ":"), '\n    """', docstring, "\n```" if "```" in opener else "\n"]]
        gaps = {"fact": _ask(4, 24, "?", "\n"), "math": _ask(16, 90, "?"), "language": _ask(8, 50, "?", "\n")}
        later = 0 if kind == "language" else rng.choices([0, 1, 2, 3], [80, 12, 5, 3])[0]
        first: Turn = [self._pick("openers", kind), gaps.get(kind, _ask(6, 90, "?"))]
        return [first, *(self._request("follow_up") for _ in range(later))]

    def _on_document(self, block: Block) -> list[Turn]:
        rng = self._rng
        length = min(self._rng.choice(READ_PASSAGES), self._window // 2)
        if block.language:
            code = Passage(self._excerpt(block.text, min(length, 450), re.compile(r"\n+")))
            return [[f"```{block.language}\n", code, "\n```\n\n", *self._request("on_code")]]
        passage = Passage(self._excerpt(block.text, length, SENTENCE))
        is_foreign = 100 * sum(char.isalpha() and not char.isascii() for char in passage) > len(passage)
        if is_foreign and rng.random() < 0.6:
            sentence = Passage(self._excerpt(passage, rng.randint(40, 120), SENTENCE))
            return [[self._pick("tasks", "into_english"), sentence]]
        return self._about([passage], 1 + min(3, len(passage) // 1000))

    def _excerpt(self, text: str, tokens: int, boundary: re.Pattern[str]) -> str:
        """About so many tokens, from one boundary to another."""
        starts = [0, *(mark.end() for mark in boundary.finditer(text, 0, max(0, len(text) - 4 * tokens)))]
        rest = text[self._rng.choice(starts) :][: 12 * tokens]
        cut = self._tokenizer.decode(self._tokenizer.encode(rest)[:tokens]).rstrip(BROKEN)
        if cut.strip() == rest.strip():
            return cut
        return cut[: max((mark.start() for mark in boundary.finditer(cut, len(cut) // 2)), default=len(cut))]

    def _about(self, passage: Turn, turns: int) -> list[Turn]:
        first, *later = (self._request(self._rng.choice(["on_passage", "question"])) for _ in range(turns))
        if self._rng.random() < 0.4:
            return [[self._pick("tasks", "summary_first"), *passage], *later]
        return [[self._pick("tasks", "before_passage"), *passage, self._rng.choice(["\n", "\n\n"]), *first], *later]

    def _request(self, name: str) -> Turn:
        text = self._pick("tasks", name)
        return [text] if text.endswith((".", "?")) else [text, _ask(3, 30, "?", "\n")]

    def _pick(self, table: str, name: str, **given: str) -> str:
        def word(match: re.Match[str]) -> str:
            key = match[1]
            return given.get(key) or (str(self._rng.randint(10, 99)) if key == "n" else self._pick("words", key))

        return re.sub(r"\{(\w+)\}", word, self._rng.choice(self._lists[table][name]))
