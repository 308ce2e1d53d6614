"""What a round costs on this machine, so that a replayed round can be given an estimated time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from statistics import median

import numpy as np

from mtpsim.decoding.drafter import Context, Drafter, check_drafts
from mtpsim.decoding.sampling import Sampler
from mtpsim.replay.walk import Price
from mtpsim.settings import Settings
from mtpsim.targets.model import Model

LEAST_SAMPLES, MOST_SAMPLES, ENOUGH_SECONDS = 5, 25, 10
STRETCH = 96  # tokens over which the context moves while it is timed


def _sampling(settings: Settings) -> str:
    return "sampled" if settings.temperature else "greedy"


@dataclass(frozen=True)
class Costs:
    """Medians, in seconds. Costs grow in a line with the context, so the mean context gives the right total."""

    context: int
    passes: list[float]  # of the target, by the number of drafts
    choosing: dict[str, float]  # one token from the target's logits, greedy or sampled
    drafting: dict[str, dict[str, list[float]]]  # by drafter, greedy or sampled: at depth 1, and at the deepest

    def price(self, drafter: str, settings: Settings) -> Price:
        choosing, deepest = self.choosing[_sampling(settings)], len(self.passes) - 1
        one, most = self.drafting.get(drafter, {}).get(_sampling(settings), (0.0, 0.0))
        each = max(0.0, most - one) / max(1, deepest - 1)
        return lambda depth, drafts, emitted: (
            round(one + each * (depth - 1), 7) if depth else 0.0,
            round(self.passes[drafts] + choosing * emitted, 7),
        )


def time_costs(
    target: Model,
    drafters: Sequence[Drafter],
    settings: Sequence[Settings],
    text: Sequence[int],
    context: int,
    deepest: int,
) -> Costs:
    """Time real drafts and real passes in turns, so that each finds the CPU's caches as it would in decoding."""
    runner, size, window = target.runner, target.tokenizer.size, target.checkpoint.window
    deepest = max(0, min(deepest, window - 3))
    drafters = drafters if deepest else []
    first = max(2, min(context - STRETCH // 2, window - deepest - STRETCH))
    lengths = range(first, max(first + 1, min(first + STRETCH, window - deepest)))
    capacity = min(window, lengths[-1] + deepest + 1)
    tokens, cache = list(islice(cycle(text), capacity)), runner.new_cache(capacity)
    known = runner.forward(tokens[: first - 1], cache, scored=0).states
    states = known.new_empty(capacity, known.shape[1])
    states[: first - 1] = known

    samplers = {_sampling(one): Sampler(one, size, np.random.default_rng(0)) for one in settings}
    ways = cycle([(sampling, depth) for depth in (1, deepest) for sampling in samplers])
    widths = _shuffled([0, *range(deepest + 1)])  # every speedup rests on the plain step
    times: dict[tuple[str | int, ...], list[float]] = defaultdict(list)
    wanted = deepest + 1 + len(samplers) * (1 + len(drafters) * len({1, deepest}))
    turns: list[Drafter | None] = [*drafters] or [None]
    started = target.clock()
    for length in cycle(lengths):
        cache.truncate(length - 1)
        now, (sampling, depth) = Context(tuple(tokens[:length]), states[: length - 1], cache, capacity), next(ways)
        for drafter in turns:
            cache.truncate(length - 1)
            if drafter is not None:
                if length == first:
                    drafter.start(now)
                began = target.clock()
                check_drafts(drafter, list(drafter.propose(now, depth, samplers[sampling])), depth, size)
                times[drafter.name, sampling, depth].append(target.clock() - began)
            drafts, began = next(widths), target.clock()
            result = runner.forward(tokens[length - 1 : length + drafts], cache, scored=drafts + 1)
            passed = target.clock()
            samplers[sampling].verify(result.logits[:1], [])
            times[(sampling,)].append(target.clock() - passed)
            times[(drafts,)].append(passed - began)
            states[length - 1] = result.states[0]
        fewest = min(map(len, times.values())) if len(times) == wanted else 0
        if fewest >= MOST_SAMPLES or (fewest >= LEAST_SAMPLES and target.clock() - started > ENOUGH_SECONDS):
            break
    return Costs(
        context,
        [median(times[(drafts,)]) for drafts in range(deepest + 1)],
        {sampling: median(times[(sampling,)]) for sampling in samplers},
        {
            one.name: {way: [median(times[one.name, way, depth]) for depth in (1, deepest)] for way in samplers}
            for one in drafters
        },
    )


def _shuffled(values: list[int]) -> Iterator[int]:
    for lap in count():
        yield from np.random.default_rng(lap).permutation(values).tolist()
