"""One request to the target."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from typing import Any


@dataclass(frozen=True)
class Prompt:
    text: str
    category: str | None = None
    origin: str | None = field(default=None, compare=False)  # how an error names it
    _: KW_ONLY
    system: str | None = None
    later: tuple[str, ...] = ()  # the user's next turns
    history: tuple[str, ...] = ()  # earlier turns of the user and the target, in turn
    tools: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    prefill: str | None = None  # the start of the answer, which the target continues

    @property
    def texts(self) -> tuple[str, ...]:
        """The messages that the target reads."""
        return tuple(text for text in (self.system, *self.history, self.text, self.prefill) if text is not None)


def copies_before(texts: Iterable[Hashable]) -> list[int]:
    """For each prompt, how many of the same text come before it."""
    counters = defaultdict[Hashable, Iterator[int]](count)
    return [next(counters[text]) for text in texts]
