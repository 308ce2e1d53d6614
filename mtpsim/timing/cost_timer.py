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
from mtpsim.timing.costs import Costs, PrefillTime, Timing, mean_costs, sampling_of
from mtpsim.timing.harness import Harness, shared_window
from mtpsim.timing.load import LoadMeter

LEAST_LAPS, MOST_LAPS, ENOUGH_SECONDS = 5, 40, 14
ATTEMPTS = 2
PREFILL_SHARE = 0.25  # prefills take about this much time beside the laps, though one is always timed
LEAST_PASS_SHARE = 0.1  # of verifying. The choice of a token is timed apart, and a stall can inflate it.
TIMED_TREE = DraftPolicy(depth=3, tree=6)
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
        self._settings = {sampling_of(each.temperature): each for each in settings}

        longest = window - self._widest - 1
        reach = min(STRETCH // 2, max(context // 2, self._widest + 1))
        last = max(2, min(context + reach, longest))
        lengths = range(max(2, min(context - reach, last - reach)), last + 1)
        self._harness = Harness(target, drafters, text, lengths, self._widest, batch)
        self._rng = np.random.default_rng(0)
        self._clock = target.clock
        self._seconds = 0.0
        self._laps: list[tuple[Costs, float]] = []  # each with its contention
        self._prefills: list[PrefillTime] = []
        self._prompt_length = _length_at_mean_token(prompt_lengths, window)
        self._warm_up()

    def time_up_to(self, share: float) -> None:
        """Run laps until this share of all the timing is done."""
        while (laps := len(self._laps)) < share * LEAST_LAPS or (
            laps < share * MOST_LAPS and self._seconds < share * ENOUGH_SECONDS
        ):
            meter, started = LoadMeter(), self._clock()
            self._laps.append((self._lap(), meter.contention()))
            self._seconds += self._clock() - started
            spent = sum(prefill.target + sum(prefill.drafters.values()) for prefill in self._prefills)
            if self._prompt_length and spent <= PREFILL_SHARE * self._seconds:
                self._prefills.append(self._harness.time_prefill(self._prompt_length))

    def finish(self) -> Timing:
        """Laps that other processes disturbed are left out.

        If too few remain, or the result cannot be, it times again.
        """
        self.time_up_to(1)
        for attempt in range(1, ATTEMPTS + 1):
            quiet = [lap for lap in self._laps if lap[1] <= MOST_CONTENTION]
            laps, contentions = zip(
                *(quiet if len(quiet) >= max(LEAST_LAPS, len(self._laps) / 2) else self._laps), strict=True
            )
            costs, contention = mean_costs(laps), round(fmean(contentions), 3)
            if not (noisy := contention > MOST_CONTENTION or not costs.is_possible) or attempt == ATTEMPTS:
                break
            self._laps.clear()
            self._prefills.clear()
            self._seconds = 0.0
            self.time_up_to(1)
        return Timing(costs.smoothed(), list(laps), contention, noisy, self._prefills)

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
        ways = list(product(self._drafters, self._settings))
        self._rng.shuffle(ways)
        bursts += [
            _Burst(name, sampling, DraftPolicy(min(width, self._deepest)), width)
            for width, (name, sampling) in zip(others, cycle(ways))
        ]
        bursts += [_Burst(name, next(iter(self._settings)), self._tree, 0) for name in self._branching]
        self._rng.shuffle(bursts)
        return bursts

    def _lap(self) -> Costs:
        """Each burst counts by its ratio to the plain steps on either side, since a machine's speed can change."""
        choosing = {
            sampling: median(self._harness.time_choice(settings) for _ in range(3))
            for sampling, settings in self._settings.items()
        }

        def pass_seconds(rounds: list[Round], sampling: str) -> float:
            seconds = fmean(each.verify_seconds for each in rounds)
            emitted = fmean(each.work.emitted for each in rounds)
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
        for burst, rounds, neighbours in zip(bursts, timed, pairwise(plain), strict=True):
            scale = fmean(plain) / fmean(neighbours)
            steps = sum(each.work.steps for each in rounds)
            seconds = scale * sum(each.draft_seconds for each in rounds)
            if burst.policy.tree:
                branching[burst.drafter] = seconds / max(1, steps)
                continue
            passes[burst.width].append(scale * pass_seconds(rounds, burst.sampling))
            for end, depth in enumerate((1, self._deepest)):
                if burst.width == depth:  # the drafter may not go so deep
                    drafting[burst.drafter][burst.sampling][end] = seconds * depth / (steps or depth * len(rounds))
        widths = sorted(passes)
        by_width = np.interp(range(self._widest + 1), widths, [fmean(passes[width]) for width in widths]).tolist()
        lone_steps = {name: self._lone_step(name) for name in self._drafters if self._batch > 1}
        return Costs(self._context, by_width, choosing, drafting, branching, self._deepest, self._batch, lone_steps)

    def _lone_step(self, drafter: str) -> float:
        settings = next(iter(self._settings.values()))
        self._harness.time_drafts(drafter, DraftPolicy(1), settings)  # it catches up with the text
        seconds, steps = self._harness.time_drafts(drafter, DraftPolicy(self._deepest), settings)
        return seconds / max(1, steps)
