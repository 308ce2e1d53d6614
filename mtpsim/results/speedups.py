"""Speedups over plain decoding, of the rounds alone and of whole requests, with their intervals."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, RESAMPLES, ends_of, resampled
from mtpsim.results.records import Combination, Work, ratio
from mtpsim.results.tally import Tally

STRETCHES = 11


class TimedCosts(Protocol):
    def cover(self, method: Combination) -> bool: ...


class ReplayTiming(Protocol):
    """What a summary asks of the timings that priced a replay. `timing.costs.Timing` describes each part."""

    @property
    def costs(self) -> TimedCosts: ...

    @property
    def contention(self) -> float: ...

    @property
    def noisy(self) -> bool: ...

    def spread(self, method: Combination, work: Counter[Work]) -> np.ndarray: ...

    def prefill_in_steps(self, method: Combination, tokens: int) -> float: ...

    def prefill_spread(self, method: Combination) -> np.ndarray: ...


class Speedup(NamedTuple):
    value: float
    draws: np.ndarray  # its value in each resample. All methods of a run get the same resamples.
    prompts: int

    @property
    def interval(self) -> list[float] | None:
        if self.prompts < 2:
            return None
        low, high = ends_of(self.draws[np.isfinite(self.draws)], self.prompts)
        return [min(low, self.value), max(high, self.value)]

    def is_within_noise_of(self, other: "Speedup") -> bool:
        if self.prompts < LEAST_PROMPTS_TO_TELL:
            return True
        leads = self.draws - other.draws
        low, high = ends_of(leads[np.isfinite(leads)], self.prompts)
        return low <= 0 <= high


class Speedups(NamedTuple):
    decoding: Speedup
    request: Speedup | None  # with the prefill, if that was timed


class _Totals(NamedTuple):
    """Of a method and of plain decoding. Each is a number, or an array with one for each resample."""

    tokens: np.ndarray
    seconds: np.ndarray
    prefill_seconds: np.ndarray
    plain_tokens: np.ndarray
    plain_seconds: np.ndarray
    plain_prefill_seconds: np.ndarray

    @property
    def plain_seconds_for_our_tokens(self) -> np.ndarray:
        """Sampled answers differ in length, and a shorter answer is no speedup."""
        return np.asarray(self.plain_seconds * (self.tokens / self.plain_tokens))

    @property
    def decoding_speedup(self) -> np.ndarray:
        return np.asarray(self.plain_seconds_for_our_tokens / self.seconds)

    @property
    def request_speedup(self) -> np.ndarray:
        plain = self.plain_prefill_seconds + self.plain_seconds_for_our_tokens
        return np.asarray(plain / (self.prefill_seconds + self.seconds))


def speedups_of(
    method: Combination, plain: Combination, tallies: Mapping[Combination, Sequence[Tally]], timing: ReplayTiming | None
) -> Speedups | None:
    """They are what the clock said, even if that is above the acceptance length. A replay comes with its `timing`."""
    step = ratio(sum(tally.seconds for tally in tallies[plain]), sum(tally.rounds for tally in tallies[plain]))
    if not step or not sum(tally.seconds for tally in tallies[method]):
        return None
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(_Totals._fields)))
    for ours, theirs in zip(tallies[method], tallies[plain], strict=True):
        sums[ours.prompt] += (
            *(ours.tokens, ours.seconds, _prefill_seconds(method, ours, timing, step)),
            *(theirs.tokens, theirs.seconds, _prefill_seconds(plain, theirs, timing, step)),
        )
    by_prompt = [sums[prompt].tolist() for prompt in sorted(sums)]
    whole = _Totals(*np.sum(by_prompt, 0))
    drawn = _Totals(*resampled(by_prompt))
    if timing:
        drawn = _with_scatter_of(timing, drawn, method, plain, tallies)
    elif method.batch > 1:
        drawn = drawn._replace(
            seconds=drawn.seconds * _scatter_of_steps(tallies[method]),
            plain_seconds=drawn.plain_seconds * _scatter_of_steps(tallies[plain]),
        )
    with np.errstate(divide="ignore", invalid="ignore"):  # a resample may have no rounds
        decoding = Speedup(float(whole.decoding_speedup), drawn.decoding_speedup, len(sums))
        request = Speedup(float(whole.request_speedup), drawn.request_speedup, len(sums))
    return Speedups(decoding, None if np.isnan(request.value) else request)


def _prefill_seconds(method: Combination, tally: Tally, timing: ReplayTiming | None, step: float) -> float:
    """What a request loses to prefills, or NaN if that is not known. `step` is the time of a plain step.

    A prefill, the target's and the drafter's together, holds up the whole batch. So on average a request waits for
    as many as the batch has places.
    """
    if timing is not None:
        return method.batch * step * timing.prefill_in_steps(method, tally.prompt_tokens)
    return np.nan if tally.first_token_seconds is None else method.batch * tally.first_token_seconds


def _scatter_of_steps(tallies: Sequence[Tally]) -> np.ndarray:
    """For each resample: a live batch's mean step, relative to the measured one.

    The prompts of a batch share their steps, so resampling the prompts does not show how the steps' times vary. The
    run is cut into stretches instead, and every method gets the same ones, since the methods took turns.
    """
    steps = np.array(list(dict.fromkeys(seconds for tally in tallies for seconds in tally.shared_steps)))
    stretches = np.array_split(steps, STRETCHES)
    seconds, counts = resampled([(stretch.sum(), len(stretch)) for stretch in stretches])
    with np.errstate(invalid="ignore"):  # in a very short run, a resample may have no steps
        return np.asarray(seconds / counts / steps.mean())


def _with_scatter_of(
    timing: ReplayTiming,
    drawn: _Totals,
    method: Combination,
    plain: Combination,
    tallies: Mapping[Combination, Sequence[Tally]],
) -> _Totals:
    """Each resample of the prompts is priced by a resample of the timings."""

    def of_rounds(whose: Combination) -> np.ndarray:
        return np.resize(timing.spread(whose, sum((tally.work for tally in tallies[whose]), Counter())), RESAMPLES)

    return drawn._replace(
        seconds=drawn.seconds * of_rounds(method),
        plain_seconds=drawn.plain_seconds * of_rounds(plain),
        prefill_seconds=drawn.prefill_seconds * np.resize(timing.prefill_spread(method), RESAMPLES),
        plain_prefill_seconds=drawn.plain_prefill_seconds * np.resize(timing.prefill_spread(plain), RESAMPLES),
    )
