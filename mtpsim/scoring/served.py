"""A server's counts on its answers, beside those that a head gets on the same answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import msgspec
import numpy as np

from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Propose, Walk, walk
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, Sums, by_prompt, interval, paired_interval, pooled
from mtpsim.results.schema import Evidence, ResultRow, known
from mtpsim.servers.replies import Reply

TOLERANCE = 0.03  # of an acceptance length: what a server's rounding may cost
LEAST_ROUNDS = 100  # for agreement
RESPELT_SHARE = 0.05  # by which an answer's text may have more or fewer tokens here than it had on the server


class Counts(NamedTuple):
    """Of one answer."""

    conversation: str
    tokens: int  # that rounds emitted
    rounds: int
    passed: list[int] | None  # the rounds that got past each position


def within(reply: Reply, limit: int) -> Reply:
    """With the counts of its first so many tokens, if it has the rounds to tell them by."""
    if reply.new_tokens <= limit or not reply.steps or reply.rounds is None:
        return reply
    starts = accumulate((tokens for tokens, _ in reply.steps), initial=0)
    steps = [
        (min(tokens, limit - start), characters)
        for start, (tokens, characters) in zip(starts, reply.steps, strict=False)
        if start < limit
    ]
    lengths = np.array([tokens for tokens, _ in steps[1:]], int)
    histogram = np.bincount(lengths)[1:].tolist()
    return msgspec.structs.replace(
        reply, new_tokens=limit, steps=steps, rounds=len(lengths), round_length_histogram=histogram
    )


def is_whole(reply: Reply, tokens: int) -> bool:
    """Whether the server's counts are of these tokens."""
    return abs(tokens - reply.new_tokens) <= 1 + RESPELT_SHARE * reply.new_tokens


def _passed(histogram: Sequence[int], depth: int) -> list[int]:
    return [sum(histogram[position:]) for position in range(1, depth + 1)]


def length_sums(counts: Sequence[Counts]) -> Sums:
    return by_prompt((answer.conversation, answer.tokens, answer.rounds) for answer in counts)


def _position_sums(counts: Sequence[Counts], index: int) -> Sums:
    return by_prompt((answer.conversation, known(answer.passed)[index], answer.rounds) for answer in counts)


@dataclass
class Comparison:
    """One reading of a head against the server. `add` every answer before asking for a figure.

    A miss is a round of the server's in which the head accepts another number of drafts. That tells two readings
    apart long before their lengths do. Without the rounds, it is each draft by which an answer's counts differ.
    """

    row: ResultRow  # the server's
    ours: list[Counts] = field(default_factory=list)
    served: list[Counts] = field(default_factory=list)  # empty if it gave only totals
    misses: list[int] = field(default_factory=list)  # for each round or answer
    chances: int = 0  # to miss. Rounds in which neither accepts a draft have none, or all broken heads would match.
    followed: int = 0  # answers whose rounds were compared one by one

    def add(self, reply: Reply, trace: Trace, propose: Propose) -> None:
        depth = known(self.row.depth)
        accepted = [len(round_.tokens) - 1 for round_ in walk(trace, depth, propose)]
        passed = _passed(np.bincount(np.array(accepted, int)).tolist(), depth)
        self.ours.append(Counts(reply.conversation, len(trace.tokens) - 1, len(accepted), passed))
        if reply.rounds is None:
            return
        histogram = reply.round_length_histogram or ([reply.rounds] if reply.rounds == reply.tokens else None)
        served_passed = _passed(histogram, depth) if histogram else None
        self.served.append(Counts(reply.conversation, reply.tokens, reply.rounds, served_passed))

        if reply.steps and reply.new_tokens == len(trace.tokens):
            self._follow([tokens for tokens, _ in reply.steps], trace, propose)
            return
        both = np.array([served_passed, passed] if served_passed else [[reply.tokens - reply.rounds], [sum(passed)]])
        self.misses.append(int(np.ptp(both, axis=0).sum()))
        self.chances += int(both.max(0).sum())

    def _follow(self, steps: list[int], trace: Trace, propose: Propose) -> None:
        """Each round starts where the server's did, so one miss does not put the later ones out of step."""
        under_way = Walk(trace)
        for written, emitted in zip(accumulate(steps), steps[1:], strict=False):
            under_way.length = len(trace.prompt) + written
            under_way.verify(propose(under_way.length, under_way.room(known(self.row.depth))))
            ours = len(under_way.rounds[-1].tokens)
            self.misses.append(int(ours != emitted))
            self.chances += max(ours, emitted) > 1
        self.followed += 1

    @property
    def evidence(self) -> Evidence:
        if len(self.served) < len(self.ours):
            return "totals"
        return "rounds" if 2 * self.followed > len(self.ours) else "requests"

    @cached_property
    def sums(self) -> Sums:
        return length_sums(self.ours)

    @property
    def length(self) -> float:
        return pooled(self.sums) or 1.0

    @property
    def served_length(self) -> float:
        return (self.row.acceptance_length if self.evidence == "totals" else pooled(length_sums(self.served))) or 1.0

    @property
    def served_rounds(self) -> int:
        return (self.row.rounds or 0) if self.evidence == "totals" else sum(answer.rounds for answer in self.served)

    @cached_property
    def difference_interval(self) -> list[float] | None:
        """Of ours less the server's. Totals cannot be paired, so they get the wider interval of our own length."""
        if self.evidence != "totals":
            return paired_interval(self.sums, length_sums(self.served))
        ends = interval(self.sums)
        return ends and [end - self.served_length for end in ends]

    @property
    def positions(self) -> list[float]:
        return self._shares(self.ours)

    @property
    def served_positions(self) -> list[float] | None:
        if self.evidence == "totals":
            return self.row.position_acceptance
        return self._shares(self.served) if self._has_served_positions else None

    @property
    def position_intervals(self) -> list[list[float]] | None:
        if not self._has_served_positions or self.difference_interval is None:
            return None
        return [
            known(paired_interval(_position_sums(self.ours, index), _position_sums(self.served, index)))
            for index in range(known(self.row.depth))
        ]

    @property
    def _has_served_positions(self) -> bool:
        return self.evidence != "totals" and all(answer.passed for answer in self.served)

    def _shares(self, counts: Sequence[Counts]) -> list[float]:
        return [pooled(_position_sums(counts, index)) or 0.0 for index in range(known(self.row.depth))]

    @property
    def reproduced_share(self) -> float | None:
        return 1 - sum(self.misses) / self.chances if self.chances and self.evidence != "totals" else None

    @property
    def differs(self) -> bool:
        """Surely, and by more than rounding would make it."""
        if len(self.sums) < LEAST_PROMPTS_TO_TELL or not self.difference_interval:
            return False
        low, high = self.difference_interval
        return not low <= 0 <= high and abs(self.length - self.served_length) > TOLERANCE * self.length

    @property
    def agrees(self) -> bool:
        """Surely. An interval that merely holds 0 may come from too few answers."""
        if len(self.sums) < LEAST_PROMPTS_TO_TELL or self.served_rounds < LEAST_ROUNDS or not self.difference_interval:
            return False
        return max(map(abs, self.difference_interval)) <= TOLERANCE * self.length

    def lead_over(self, other: "Comparison") -> float:
        """In having fewer misses, in standard errors. On rounds this is McNemar's test."""
        fewer = np.array(other.misses) - np.array(self.misses)
        return float(fewer.sum() / np.sqrt(np.square(fewer).sum())) if fewer.any() else 0.0
