"""A head's trial on a short text, by which two checkpoint conventions are compared."""

from collections.abc import Sequence
from math import log
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from mtpsim.drafters.head import DraftingHead, HeadDrafter
from mtpsim.policy import DEFAULT_DEPTH, DraftPolicy
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.trace import Trace
from mtpsim.results.records import Round
from mtpsim.targets.logits import Logits

NEAR_CHANCE = 1.2  # an acceptance length
CLEAR_GAIN = 0.2  # as a share of the accepted drafts a round
LEAST_GAIN = 0.1  # in accepted drafts a round
LEAST_RANK_GAIN = 0.02  # in the mean log rank. A long text makes far smaller gains sure, and they are worth nothing.
SURE = 3  # standard errors


class Trial(NamedTuple):
    length: float  # greedy, at the default depth
    ranks: dict[str, int]  # by its place in the text: the rank, from 1, that a first draft gave to the target's token
    fault: str | None = None

    def lead_over(self, other: "Trial") -> float:
        """In standard errors. Ranks show a shift of layers that moves the length by less than chance does."""
        gains = self._rank_gains(other)
        return fmean(gains) * len(gains) ** 0.5 / stdev(gains) if len(set(gains)) > 1 else 0.0

    def _rank_gains(self, other: "Trial") -> list[float]:
        return [log(other.ranks[place] / rank) for place, rank in self.ranks.items() if place in other.ranks]

    def outranks(self, other: "Trial") -> bool:
        is_ahead = self.lead_over(other) >= SURE and fmean(self._rank_gains(other)) >= LEAST_RANK_GAIN
        return is_ahead and self.length >= NEAR_CHANCE and self.length - other.length > -LEAST_GAIN

    def shows_promise_over(self, other: "Trial") -> bool:
        """Enough to be tried on a longer text."""
        return self.lead_over(other) >= 1 or self.length - other.length >= LEAST_GAIN / 2

    def beats(self, other: "Trial", is_doubtful: bool = False) -> bool:
        """Where the files leave the convention in doubt, the other has no better claim than this one."""
        gain = self.length - other.length
        lead = self.lead_over(other)
        return (
            gain >= max(LEAST_GAIN, CLEAR_GAIN * (other.length - 1))
            or self.outranks(other)
            or (is_doubtful and lead > -SURE and gain >= LEAST_GAIN / 2)
        )


class _Ranking(HeadDrafter):
    def __init__(self, head: DraftingHead, trace: Trace) -> None:
        super().__init__(head)
        self._text = trace.text
        self.ranks = dict[int, int]()

    def process_logits(self, logits: Logits, tokens: np.ndarray, text: str) -> Logits:
        for place in np.flatnonzero(tokens == self._text[len(text)]).tolist():
            self.ranks[len(text)] = 1 + int((logits > logits[place]).sum())
        return logits


def first_draft_ranks(head: DraftingHead, trace: Trace) -> dict[int, int]:
    """By the position in the text."""
    ranking = _Ranking(head, trace)
    replay_rounds(ranking, trace, [DraftPolicy(1)])
    return ranking.ranks


def trial_of(head: DraftingHead, traces: Sequence[Trace]) -> Trial:
    rounds: list[Round] = []
    ranks: dict[str, int] = {}
    for index, trace in enumerate(traces):
        rounds += replay_rounds(HeadDrafter(head), trace, [DraftPolicy(DEFAULT_DEPTH)])[0]
        ranks |= {f"{index} {position}": rank for position, rank in first_draft_ranks(head, trace).items()}
    length = fmean(len(round_.tokens) for round_ in rounds) if rounds else 1.0
    return Trial(length, ranks, next((round_.fault for round_ in rounds if round_.fault), None))
