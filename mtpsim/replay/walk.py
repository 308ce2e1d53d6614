"""The one walk over rounds: follow a recorded answer as the live loop would have.

An average over all start positions would be too high: real rounds start after a miss, where text is harder.
"""

from collections.abc import Callable
from typing import NamedTuple

from mtpsim.engine.sequence import usable_depth
from mtpsim.replay.trace import Trace
from mtpsim.results.records import Round


class Proposed(NamedTuple):
    drafts: list[int]  # at least as far as the first that leaves the record
    verified: int  # how many there were in all
    steps: int  # that the drafter took
    fault: str | None = None


Propose = Callable[[int, int], Proposed]  # for a round after so many tokens of text, at some depth


def from_chains(chains: dict[int, list[int]], deepest: int) -> Propose:
    """For a drafter that always drafts to the full depth, and whose chains are known by the length of the text."""
    return lambda length, depth: Proposed(chains[length][:depth], min(depth, deepest), min(depth, deepest))


class Walk:
    """The rounds along one answer so far. They take no time yet: timing/costs.py prices them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.length = len(trace.prompt) + 1  # of the text before the next round
        self.rounds: list[Round] = []

    @property
    def is_finished(self) -> bool:
        return self.length >= len(self.trace.text)

    def room(self, depth: int) -> int:
        return usable_depth(depth, self.length, self.trace.capacity)

    def verify(self, made: Proposed) -> None:
        """A draft is accepted if it is the saved token: that is what the target chose, in the arithmetic of its run."""
        text = self.trace.text
        drafts = made.drafts
        proposed = made.verified
        end = self.length
        for draft in made.drafts:
            if draft != text[end]:
                break
            if end == len(text) - 1:  # a token that ends the answer counts as the bonus token
                proposed = end - self.length
                drafts = drafts[:proposed]
                break
            end += 1
        tokens = text[self.length : end + 1]
        self.rounds.append(Round(drafts, tokens, proposed, 0.0, 0.0, made.steps, made.verified, made.fault))
        self.length = end + 1


def walk(trace: Trace, depth: int, propose: Propose | None) -> list[Round]:
    under_way = Walk(trace)
    while not under_way.is_finished:
        room = under_way.room(depth)
        under_way.verify(propose(under_way.length, room) if propose and room else Proposed([], 0, 0))
    return under_way.rounds
