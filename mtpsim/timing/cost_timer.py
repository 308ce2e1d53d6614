"""Timing the costs of a round in laps, which a caller can spread over its own work."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from mtpsim.engine.drafter import BaseDrafter
from mtpsim.policy import DraftPolicy
from mtpsim.results.records import MOST_CONTENTION
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.timing.costs import Costs, Prefill, Timing, mean_costs, sampling_of
from mtpsim.timing.harness import Harness, shared_window
from mtpsim.timing.load import LoadMeter

LEAST_LAPS, MOST_LAPS, ENOUGH_SECONDS = 5, 40, 14
ATTEMPTS = 2
PREFILL_SHARE = 0.25  # prefills take about this much time beside the laps, though one is always timed
TIMED_TREE = DraftPolicy(depth=3, tree=6)
STRETCH = 96  # tokens over which the context moves while it is timed


def _length_at_mean_token(lengths: Sequence[int], window: int) -> int:
    """A token's cost grows in a line with its prompt's length, so a prompt of this length gives the right total."""
    return min(round(fmean(lengths, weights=lengths)), window - 2) if lengths else 0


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
    ) -> None:
        """It times chains as deep as `widest`, and if that has a tree, trees and passes as wide.

        With `prompt_lengths` it also times a prefill.
        """
        window = shared_window(target, drafters)
        self._context, self._deepest = context, max(0, min(widest.depth, window - 3))
        self._widest = max(self._deepest, min(widest.tree, window - 3))
        self._drafters = [drafter.name for drafter in drafters] if self._deepest else []
        self._branching = [
            drafter.name for drafter in drafters if drafter.drafts_trees and widest.tree and self._deepest
        ]
        first = max(2, min(context - STRETCH // 2, window - self._widest - STRETCH))
        lengths = range(first, max(first + 1, min(first + STRETCH, window - self._widest)))
        self._harness = Harness(target, drafters if self._deepest else [], text, lengths, self._widest)
        self._samplers = {sampling_of(each.temperature): self._harness.sampler(each) for each in settings}
        self._rng, self._clock, self._seconds = np.random.default_rng(0), target.clock, 0.0
        self._laps: list[tuple[Costs, float]] = []  # each with its contention
        self._prefills: list[Prefill] = []
        self._prompt_length = _length_at_mean_token(prompt_lengths, window)
        self._lap()  # it only warms up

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

    def _lap(self) -> Costs:
        """Every part once. A pass follows each draft, as in decoding."""
        harness, widths = self._harness, self._rng.permutation(self._widest + 1).tolist()
        passes, choosing, turn = defaultdict[int, list[float]](list), defaultdict[str, list[float]](list), 0

        def drafts(drafter: str, policy: DraftPolicy, sampling: str) -> tuple[float, int]:
            nonlocal turn
            timed, width = harness.time_drafts(drafter, policy, self._samplers[sampling]), widths[turn % len(widths)]
            passes[width].append(harness.time_pass(width))
            turn += 1
            return timed

        def step(sampling: str) -> None:
            passes[0].append(harness.time_step())  # every speedup rests on this, so it is timed most often
            choosing[sampling].append(harness.time_choice(self._samplers[sampling]))

        drafting: dict[str, dict[str, list[float]]] = {
            name: {way: [] for way in self._samplers} for name in self._drafters
        }
        for depth in (1, self._deepest):
            for sampling in self._samplers:
                step(sampling)
                for name in self._drafters:
                    seconds, steps = drafts(name, DraftPolicy(depth), sampling)
                    drafting[name][sampling].append(seconds * depth / (steps or depth))  # it may not go so deep
        branching, tree = {}, DraftPolicy(min(self._deepest, TIMED_TREE.depth), TIMED_TREE.tree)
        if self._branching:
            step(next(iter(self._samplers)))
        for name in self._branching:
            seconds, steps = drafts(name, tree, next(iter(self._samplers)))
            branching[name] = seconds / steps
        for width in widths[turn:]:
            passes[width].append(harness.time_pass(width))
        by_width = [fmean(passes[width]) for width in sorted(passes)]
        by_sampling = {way: fmean(choosing[way]) for way in choosing}
        return Costs(self._context, by_width, by_sampling, drafting, branching, self._deepest)
