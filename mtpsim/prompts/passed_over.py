"""A count of the rows and files that are not used, by cause."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from mtpsim.errors import MtpsimError, notice

MOST_CAUSES = 20  # that are named
UNUSABLE = "that cannot be used"
# What differs between two errors of one kind: numbers, quoted values and details in brackets.
PARTICULARS = re.compile(r"[0-9][0-9,]*|'[^']*'|\(.*\)")


class Passed(NamedTuple):
    number: int
    noun: str
    cause: str
    first: str  # where it is, or its error

    def __str__(self) -> str:
        return f"{self.number:,} {self.noun}{'' if self.number == 1 else 's'} {self.cause} (first: {self.first})"


class PassedOver:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, Passed] = {}

    def add(self, cause: str, where: object, noun: str = "row") -> None:
        self._count(f"{noun} {cause}", Passed(1, noun, cause, str(where)))

    def add_error(self, where: str, error: MtpsimError) -> None:
        """For a row that would have stopped the reading."""
        self._count(PARTICULARS.sub("", str(error).replace(where, "")), Passed(1, "row", UNUSABLE, str(error)))

    def _count(self, kind: str, one: Passed) -> None:
        self._counts[kind] += 1
        self._firsts.setdefault(kind, one)

    def __iter__(self) -> Iterator[Passed]:
        """The commonest cause first."""
        return (self._firsts[kind]._replace(number=count) for kind, count in self._counts.most_common())

    def tell(self) -> None:
        for passed in list(self)[:MOST_CAUSES]:
            notice(f"Passed over: {passed}.")

    @property
    def unusable(self) -> int:
        return sum(passed.number for passed in self if passed.cause == UNUSABLE)

    def refusal(self, usable: int) -> MtpsimError:
        """For a log in which most rows have an error. The rest are no sample of it, and a flag may be wrong."""
        first = next(passed.first for passed in self if passed.cause == UNUSABLE)
        share = f"{self.unusable:,} of {self.unusable + usable:,} rows cannot be used, as " if self.unusable > 1 else ""
        return MtpsimError(share + first)
