"""Timing the costs of a round in laps, which a caller can spread over its own work.

A lap runs short bursts of real steps with each drafter and width of pass, and a burst of plain steps between any two.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, pairwise, product
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from mtpsim.engine.drafter import BaseDrafter
from mtpsim.policy import DraftPolicy
from mtpsim.results.records import MOST_CONTENTION, Round
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.timing.costs import TIMED_TREE_DEPTH, Costs, PrefillTime, Timing, mean_costs, sampling_of
from mtpsim.timing.harness import Harness, shared_window
from mtpsim.timing.load import LoadMeter

LEAST_LAPS = 5
MOST_LAPS = 40
ENOUGH_SECONDS = 14
ATTEMPTS = 2
PREFILL_SHARE = 0.25  # prefills take about this much time beside the laps, though one is always timed
LEAST_PASS_SHARE = 0.1  # of verifying. The choice of a token is timed apart, and a stall can inflate it.
TIMED_TREE = DraftPolicy(depth=TIMED_TREE_DEPTH, tree=6)
STRETCH = 192  # tokens over which the context moves while it is timed
FINELY_TIMED_ROWS = 40  # past these, a pass costs in proportion, and only a few widths are timed


def _length_at_mean_token(lengths: Sequence[int], window: int) -> int:
    """A token's cost grows in a line with its prompt's length, so a prompt of this length gives the right total."""
    return min(round(fmean(lengths, weights=lengths)), window - 2) if lengths else 0


class _Burst(NamedTuple):
    drafter: str
    sampling: str
    policy: DraftPolicy
    width: int  # the drafts that each chain is verified with


class _Lap(NamedTuple):
    costs: Costs
    contention: float


class CostTimer:
    def __init__(
        self,
        target: Model,
        drafters: Sequence[BaseDrafter],
        settings: Sequence[Settings],
        text: Sequence[int],
        context: int,
        widest: DraftPolicy,
        prompt_lengths: Sequence[int] = (),
        batch: int = 1,
    ) -> None:
        """It times chains as deep as `widest`, and if that has a tree, trees and passes as wide.

        With `prompt_lengths` it also times a prefill.
        """
        window = shared_window(target, drafters)
        self._context = context
        self._batch = batch
        self._deepest = max(0, min(widest.depth, window - 3))
        self._widest = max(self._deepest, min(widest.tree, window - 3))
        drafters = drafters if self._deepest else []
        self._drafters = [drafter.name for drafter in drafters]
        self._branching = [drafter.name for drafter in drafters if drafter.drafts_trees and widest.tree]
        self._settings = {sampling_of(asked.temperature): asked for asked in settings}

        longest = window - self._widest - 1
        reach = min(STRETCH // 2, max(context // 2, self._widest + 1))
        last = max(2, min(context + reach, longest))
        lengths = range(max(2, min(context - reach, last - reach)), last + 1)
        self._harness = Harness(target, drafters, text, lengths, self._widest, batch)
        self._rng = np.random.default_rng(0)
        self._clock = target.clock
        self._seconds = 0.0
        self._laps: list[_Lap] = []
        self._prefills: list[PrefillTime] = []
        self._prompt_length = _length_at_mean_token(prompt_lengths, window)
        self._warm_up()

    def time_up_to(self, share: float) -> None:
        """Run laps until this share of all the timing is done."""
        while self._needs_a_lap(share):
            meter = LoadMeter()
            started = self._clock()
            self._laps.append(_Lap(self._time_lap(), meter.contention()))
            self._seconds += self._clock() - started
            spent = sum(prefill.target + sum(prefill.drafters.values()) for prefill in self._prefills)
            if self._prompt_length and spent <= PREFILL_SHARE * self._seconds:
                self._prefills.append(self._harness.time_prefill(self._prompt_length))

    def _needs_a_lap(self, share: float) -> bool:
        if len(self._laps) < share * LEAST_LAPS:
            return True
        return len(self._laps) < share * MOST_LAPS and self._seconds < share * ENOUGH_SECONDS

    def finish(self) -> Timing:
        """Laps that other processes disturbed are left out.

        If too few remain, or the result cannot be, it times again.
        """
        self.time_up_to(1)
        for attempt in range(1, ATTEMPTS + 1):
            counted = [lap for lap in self._laps if lap.contention <= MOST_CONTENTION]
            if len(counted) < max(LEAST_LAPS, len(self._laps) / 2):
                counted = self._laps
            laps = [lap.costs for lap in counted]
            costs = mean_costs(laps)
            contention = round(fmean(lap.contention for lap in counted), 3)
            is_noisy = contention > MOST_CONTENTION or not costs.is_possible
            if not is_noisy or attempt == ATTEMPTS:
                break
            self._laps.clear()
            self._prefills.clear()
            self._seconds = 0.0
            self.time_up_to(1)
        return Timing(costs.smoothed(), laps, contention, is_noisy, self._prefills)

    def _warm_up(self) -> None:
        for settings, name in product(self._settings.values(), [None, *self._drafters]):
            self._harness.burst(settings, name, DraftPolicy(min(2, self._deepest)))
        for name in self._branching:
            self._harness.burst(next(iter(self._settings.values())), name, self._tree)

    @property
    def _tree(self) -> DraftPolicy:
        return DraftPolicy(min(self._deepest, TIMED_TREE.depth), min(self._widest, TIMED_TREE.tree))

    def _bursts(self) -> list[_Burst]:
        """Each drafter at depth 1 and at the deepest, then the other widths, in random order."""
        if not self._drafters:
            return []
        ends = sorted({1, self._deepest})
        bursts = [
            _Burst(name, sampling, DraftPolicy(depth), depth)
            for name, sampling, depth in product(self._drafters, self._settings, ends)
        ]
        fine = range(1, min(self._widest, FINELY_TIMED_ROWS // self._batch) + 1)
        others = sorted({*fine, self._widest} - {*ends})
        drafters_and_samplings = list(product(self._drafters, self._settings))
        self._rng.shuffle(drafters_and_samplings)
        bursts += [
            _Burst(name, sampling, DraftPolicy(min(width, self._deepest)), width)
            for width, (name, sampling) in zip(others, cycle(drafters_and_samplings))
        ]
        bursts += [_Burst(name, next(iter(self._settings)), self._tree, 0) for name in self._branching]
        self._rng.shuffle(bursts)
        return bursts

    def _time_lap(self) -> Costs:
        """Each burst counts by its ratio to the plain steps on either side, since a machine's speed can change."""
        choosing = {
            sampling: median(self._harness.time_choice(settings) for _ in range(3))
            for sampling, settings in self._settings.items()
        }

        def pass_seconds(rounds: list[Round], sampling: str) -> float:
            seconds = fmean(round_.verify_seconds for round_ in rounds)
            emitted = fmean(round_.work.emitted for round_ in rounds)
            return max(LEAST_PASS_SHARE * seconds, seconds - choosing[sampling] * emitted)

        def plain_pass(sampling: str) -> float:
            return pass_seconds(self._harness.burst(self._settings[sampling]), sampling)

        bursts = self._bursts()
        plain = [plain_pass(next(iter(self._settings)))]
        timed = []
        for burst in bursts:
            timed.append(self._harness.burst(self._settings[burst.sampling], burst.drafter, burst.policy, burst.width))
            plain.append(plain_pass(burst.sampling))

        passes = defaultdict[int, list[float]](list, {0: plain})
        drafting = {name: {sampling: [0.0, 0.0] for sampling in self._settings} for name in self._drafters}
        branching = {}
        reached = {}
        for burst, rounds, neighbours in zip(bursts, timed, pairwise(plain), strict=True):
            scale = fmean(plain) / fmean(neighbours)
            steps = sum(round_.work.steps for round_ in rounds)
            seconds = scale * sum(round_.draft_seconds for round_ in rounds)
            if burst.policy.tree:
                branching[burst.drafter] = seconds / max(1, steps)
                continue
            passes[burst.width].append(scale * pass_seconds(rounds, burst.sampling))
            for end, depth in enumerate((1, self._deepest)):
                if burst.width == depth:
                    drafting[burst.drafter][burst.sampling][end] = seconds / len(rounds)
            if burst.width == self._deepest:
                reached[burst.drafter, burst.sampling] = steps / len(rounds)
        for (name, sampling), mean_steps in reached.items():
            ends = drafting[name][sampling]
            if 1 < mean_steps < self._deepest:  # it does not go so deep, and its first step may cost far the most
                ends[1] = ends[0] + (ends[1] - ends[0]) * (self._deepest - 1) / (mean_steps - 1)
        widths = sorted(passes)
        by_width = np.interp(range(self._widest + 1), widths, [fmean(passes[width]) for width in widths]).tolist()
        lone_steps = {name: self._lone_step(name) for name in self._drafters if self._batch > 1}
        return Costs(self._context, by_width, choosing, drafting, branching, self._deepest, self._batch, lone_steps)

    def _lone_step(self, drafter: str) -> float:
        settings = next(iter(self._settings.values()))
        self._harness.time_drafts(drafter, DraftPolicy(1), settings)  # it catches up with the text
        seconds, steps = self._harness.time_drafts(drafter, DraftPolicy(self._deepest), settings)
        return seconds / max(1, steps)
