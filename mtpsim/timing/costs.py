"""What the parts of a round cost, so that a replayed round can be given an estimated time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from mtpsim.policy import AUTO_DEPTH, USUAL_ACCEPTANCE, CostModel
from mtpsim.results.records import Combination, Output, Work

OUTLIER = 2  # times the median. A lap that took longer counts as that long.
WORST_INVERSION = 0.9  # a wider pass that takes less than this share of a narrower one's time was timed wrongly
RESAMPLES = 200
TIMED_TREE_DEPTH = 3
LEAST_GAIN = 0.02  # tokens a sequence. A smaller gain is within the timing's error, so a batch then drafts nothing.

Price = Callable[[Work], tuple[float, float]]  # the seconds to draft, and to verify


def sampling_of(temperature: float) -> str:
    return "sampled" if temperature else "greedy"


class Costs(msgspec.Struct, frozen=True):
    """In seconds. Costs grow in a line with the context, so the mean context gives the right total."""

    context: int
    passes: list[float]  # of the target, by the number of drafts for each sequence of the batch
    choosing: dict[str, float]  # one token from the target's logits, greedy or sampled
    drafting: dict[str, dict[str, list[float]]]  # by drafter, greedy or sampled: at depth 1, and at the deepest
    branching: dict[str, float] = {}  # by drafter: one step of a tree
    deepest: int | None = None  # if the passes go further
    batch: int = 1
    lone_steps: dict[str, float] = {}  # in a batch, by drafter: a later step for one of its sequences alone

    @property
    def is_possible(self) -> bool:
        return bool((np.array(self.passes) >= WORST_INVERSION * np.maximum.accumulate(self.passes)).all())

    def smoothed(self) -> "Costs":
        """If a wider pass was timed as faster than a narrower one, both get their average."""
        pools: list[list[float]] = []
        for seconds in self.passes:
            pools.append([seconds])
            while len(pools) > 1 and np.mean(pools[-2]) > np.mean(pools[-1]):
                pools[-2:] = [pools[-2] + pools[-1]]
        return msgspec.structs.replace(self, passes=[sum(pool) / len(pool) for pool in pools for _ in pool])

    def cover(self, method: Combination) -> bool:
        """Whether all that this method does was timed."""
        sampling = sampling_of(method.temperature)
        policy = method.policy
        if method.batch != self.batch:
            return False
        if policy.tree:
            return sampling in self.choosing and method.drafter in self.branching and policy.tree < len(self.passes)
        is_timed = sampling in (self.drafting.get(method.drafter, {}) if policy.depth else self.choosing)
        return is_timed and policy.depth <= (self.deepest or len(self.passes) - 1)

    def price(self, method: Combination) -> Price:
        sampling = sampling_of(method.temperature)
        first, later = self._steps(method.drafter, sampling)
        if method.policy.tree:
            once = max(0.0, first - later)  # catching up with the text, and all of a block drafter's pass
            timed_steps = min(TIMED_TREE_DEPTH, self.deepest or TIMED_TREE_DEPTH)
            later = max(0.0, self.branching.get(method.drafter, 0.0) - once / timed_steps)
            first = once + later
        further = self._further_sequence(method.drafter, later)

        def price(work: Work) -> tuple[float, float]:
            verifying = self._pass(work.verified) + self.choosing[sampling] * work.emitted
            if not work.steps:
                return 0.0, verifying
            absent = (self.batch - 1) * work.steps - work.further_sequences  # steps were timed with the whole batch
            return max(0.0, first + later * (work.steps - 1) - further * absent), verifying

        return price

    def cost_model(self, drafter: str) -> CostModel:
        """Seconds become tokens at the best rate that a drafter of usual acceptance would reach at these costs."""
        smoothed = self.smoothed()
        first, step = self._steps(drafter, "greedy")
        further = self._further_sequence(drafter, step)
        depths = range(min(AUTO_DEPTH + 1, len(self.passes)))
        lengths = accumulate(USUAL_ACCEPTANCE**depth for depth in depths)
        rate = self.batch * max(
            length / (smoothed.passes[depth] + depth * step) for depth, length in zip(depths, lengths, strict=True)
        )
        drafts = range(self.batch * (len(self.passes) - 1) + 1)
        # The first step also catches up with the text.
        start = rate * max(0.0, first - step) + LEAST_GAIN * self.batch if self.batch > 1 else 0.0
        return CostModel(
            passes=tuple(round(rate * smoothed._pass(count), 3) for count in drafts),
            step=round(rate * (step - further * (self.batch - 1)), 3),
            further_sequence=round(rate * further, 4),
            start=round(start, 3),
        )

    def _pass(self, drafts: int) -> float:
        """With so many in the whole batch."""
        each, rest = divmod(min(drafts, self.batch * (len(self.passes) - 1)), self.batch)
        if not rest:
            return self.passes[each]
        return self.passes[each] + (self.passes[each + 1] - self.passes[each]) * rest / self.batch

    def _further_sequence(self, drafter: str, step: float) -> float:
        """What each sequence after the first adds to a drafter's step, which takes so long for the whole batch."""
        return max(0.0, step - self.lone_steps[drafter]) / (self.batch - 1) if drafter in self.lone_steps else 0.0

    def _steps(self, drafter: str, sampling: str) -> tuple[float, float]:
        """The first, and each later one."""
        first, deepest = self.drafting.get(drafter, {}).get(sampling, (0.0, 0.0))
        return first, max(0.0, deepest - first) / max(1, (self.deepest or len(self.passes) - 1) - 1)


def mean_costs(laps: Sequence[Costs]) -> Costs:
    """A run's time is a sum, so this is a mean and not a median. Only a stall is cut short."""

    def mean(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {key: mean([lap[key] for lap in values]) for key in values[0]}
        return np.minimum(values, OUTLIER * np.median(values, 0)).mean(0).tolist()

    timed = ("passes", "choosing", "drafting", "branching", "lone_steps")
    return msgspec.structs.replace(laps[0], **{name: mean([getattr(lap, name) for lap in laps]) for name in timed})


class PrefillTime(msgspec.Struct, frozen=True):
    """One timing of how long a prompt takes to read, in seconds."""

    tokens: int
    target: float
    drafters: dict[str, float]  # each one's own reading

    def seconds_with(self, method: Combination) -> float:
        return self.target + self.own_seconds(method)

    def own_seconds(self, method: Combination) -> float:
        return self.drafters.get(method.drafter, 0.0) if method.policy.depth else 0.0


class Timing(msgspec.Struct, frozen=True, dict=True):
    """The costs at one batch size, with the laps behind them."""

    costs: Costs
    laps: list[Costs]  # each a single timing of every part
    contention: float = 0.0
    noisy: bool = False
    prefills: list[PrefillTime] = []  # all of one length. Releases 0.1 and 0.2 timed none.

    def priced(self, output: Output) -> Output:
        price = self.costs.price(output.combination)
        pairs = ((round_, price(round_.work)) for round_ in output.rounds)
        rounds = [
            replace(round_, draft_seconds=round(draft, 9), verify_seconds=round(verify, 9))
            for round_, (draft, verify) in pairs
        ]
        return replace(output, rounds=rounds)

    def spread(self, method: Combination, work: Counter[Work]) -> np.ndarray:
        """For each resample of the laps: how long this work takes at its costs, relative to the estimate."""

        def seconds(costs: Costs) -> float:
            price = costs.price(method)
            return sum(count * sum(price(kind)) for kind, count in work.items())

        return np.divide([seconds(costs) for costs in self._resampled], seconds(self.costs))

    def prefill_in_steps(self, method: Combination, tokens: int) -> float:
        """The time to a prompt's first token, in plain steps; NaN if no prefill was timed.

        The target's pass is a line from one token, which costs a plain pass, through the length that was timed.
        """
        if not self.prefills:
            return math.nan
        timed = self.prefills[0].tokens
        one_token = self.costs.passes[0] / self.costs.batch
        target = fmean(prefill.target for prefill in self.prefills)
        a_further_token = max(0.0, target - one_token) / max(1, timed - 1)
        drafter = fmean(prefill.own_seconds(method) for prefill in self.prefills) * tokens / timed
        step = self.costs.passes[0] + self.costs.batch * self.costs.choosing[sampling_of(method.temperature)]
        return (step / self.costs.batch + a_further_token * (tokens - 1) + drafter) / step

    def prefill_spread(self, method: Combination) -> np.ndarray:
        """For each resample of the prefills: how long one takes, relative to the estimate."""
        seconds = np.array([prefill.seconds_with(method) for prefill in self.prefills] or [1.0])
        picks = np.random.default_rng(0).integers(len(seconds), size=(RESAMPLES, len(seconds)))
        return np.asarray(seconds[picks].mean(1) / seconds.mean())

    @cached_property
    def _resampled(self) -> list[Costs]:
        picks = np.random.default_rng(0).integers(len(self.laps), size=(RESAMPLES, len(self.laps)))
        return [mean_costs([self.laps[index] for index in pick]).smoothed() for pick in picks]
