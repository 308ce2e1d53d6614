"""How a method's figures change from one run to another on the same prompts. Both get the same resamples of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, by_prompt, ends_of, paired_interval, resampled
from mtpsim.results.schema import ResultRow, known
from mtpsim.results.tally import Tally, length_sums


class Answers(NamedTuple):
    """A row, with its answers and those of plain decoding in the same run, in the order of the prompts."""

    row: ResultRow
    tallies: Sequence[Tally]
    plain: Sequence[Tally]


class Change(NamedTuple):
    value: float
    interval: list[float] | None
    prompts: int

    @property
    def within_noise(self) -> bool:
        return not self.interval or self.prompts < LEAST_PROMPTS_TO_TELL or self.interval[0] <= 0 <= self.interval[1]


def length_change(before: Answers, after: Answers) -> Change:
    sums = length_sums(after.tallies)
    value = known(after.row.acceptance_length) - known(before.row.acceptance_length)
    return Change(value, paired_interval(sums, length_sums(before.tallies)), len(sums))


def speedup_change(before: Answers, after: Answers) -> Change:
    """A speedup's own interval also holds the scatter of its run's timings, which pairing the prompts cannot cancel.

    That part of each interval is what resampling the prompts does not explain, and it widens the paired interval.
    """
    value = known(after.row.speedup) - known(before.row.speedup)
    prompts = sorted({tally.prompt for tally in after.tallies})
    if not (before.row.speedup_ci95 and after.row.speedup_ci95):
        return Change(value, None, len(prompts))

    def ends(draws: np.ndarray) -> list[float]:
        return ends_of(draws[np.isfinite(draws)], len(prompts))

    draws = [_resampled_speedups(side, prompts) for side in (before, after)]
    unexplained = 0.0
    for side, own in zip((before, after), draws, strict=True):
        unexplained += max(0.0, _half_width(known(side.row.speedup_ci95)) ** 2 - _half_width(ends(own)) ** 2)
    below, above = (math.sqrt((end - value) ** 2 + unexplained) for end in ends(draws[1] - draws[0]))
    return Change(value, [value - below, value + above], len(prompts))


def _half_width(ends: Sequence[float]) -> float:
    return (ends[1] - ends[0]) / 2


def _resampled_speedups(answers: Answers, prompts: Sequence[str]) -> np.ndarray:
    def seconds_a_token(tallies: Sequence[Tally]) -> np.ndarray:
        pairs = zip(answers.tallies, tallies, strict=True)
        sums = by_prompt((ours.prompt, tally.seconds, tally.tokens) for ours, tally in pairs)
        seconds, tokens = resampled([sums.get(prompt, (0, 0)) for prompt in prompts])
        return np.asarray(seconds / tokens)

    with np.errstate(invalid="ignore"):  # a resample may have no rounds
        return np.asarray(seconds_a_token(answers.plain) / seconds_a_token(answers.tallies))
