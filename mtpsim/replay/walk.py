"""The one walk over rounds: follow a recorded answer as the live loop would have.

An average over all start positions would be too high: real rounds start after a miss, where text is harder.
"""

from collections.abc import Callable
from typing import NamedTuple

from mtpsim.engine.decoder import usable_depth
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


def walk(trace: Trace, depth: int, propose: Propose | None) -> list[Round]:
    """The rounds take no time yet: timing/costs.py prices them."""
    text, length, rounds = trace.text, len(trace.prompt) + 1, []
    while length < len(text):
        room = usable_depth(depth, length, trace.capacity)
        drafts, verified, steps, fault = propose(length, room) if propose and room else Proposed([], 0, 0)
        accepted, proposed = 0, verified
        while accepted < len(drafts) and drafts[accepted] == text[length + accepted]:
            if length + accepted == len(text) - 1:  # a token that ends the answer counts as the target's own
                drafts, proposed = drafts[:accepted], accepted
                break
            accepted += 1
        rounds.append(Round(drafts, text[length : length + accepted + 1], proposed, 0.0, 0.0, steps, verified, fault))
        length += accepted + 1
    return rounds
