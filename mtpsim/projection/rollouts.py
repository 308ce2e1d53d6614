"""A reinforcement-learning batch: generations of long-tailed lengths, in a batch that drains as they finish."""

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Mapping
from statistics import NormalDist

from mtpsim.errors import MtpsimError
from mtpsim.projection.answer import DepthTokens, RolloutRow, Rollouts
from mtpsim.projection.server import Server

SPREAD = 1.0  # the deviation of the lengths' logarithm
LONGEST = 8  # in medians
GRID = 1.03  # batches and contexts are priced to within this ratio


def rollout_lengths(count: int, median: int) -> list[int]:
    """Evenly spaced quantiles of a log-normal distribution, so that no seed changes the answer."""
    quantiles = (NormalDist(0, SPREAD).inv_cdf((index + 0.5) / count) for index in range(count))
    lengths = [max(1, round(median * min(math.exp(quantile), LONGEST))) for quantile in quantiles]
    random.Random(0).shuffle(lengths)
    return lengths


def _gridded(value: float) -> int:
    return round(GRID ** round(math.log(value, GRID)))


def schedule(server: Server, lengths: list[int], prompt: int) -> Counter[tuple[int, int]]:
    """The tokens written at each batch size and mean context. A generation starts once its whole cache has room."""
    tokens: Counter[tuple[int, int]] = Counter()
    waiting = deque(lengths)
    running: list[tuple[int, int]] = []  # a heap of (the step at which it ends, its length)
    free = server.free_bytes()
    step = 0
    starts = 0
    while waiting or running:
        while waiting and (needed := server.cache_bytes(prompt + waiting[0])) <= free:
            heapq.heappush(running, (step + waiting[0], waiting.popleft()))
            free = free - needed
            starts = starts + step
        if not running:
            raise MtpsimError(f"a rollout of {waiting[0]:,} tokens does not fit; add --gpus or lower --rollout-length")
        batch = len(running)
        (end, length) = heapq.heappop(running)
        if end > step:
            tokens[_gridded(batch), _gridded(prompt + (step + end) / 2 - starts / batch)] += batch * (end - step)
        free = free + server.cache_bytes(prompt + length)
        starts = starts - (end - length)
        step = end
    return tokens


def time_rollouts(
    server: Server, lengths_by_depth: Mapping[int, float], tree: int | None, count: int, median: int, prompt: int
) -> Rollouts:
    lengths = rollout_lengths(count, median)
    plan = schedule(server, lengths, prompt)
    acceptance_lengths = {0: 1.0, **lengths_by_depth}
    fixed_seconds = dict.fromkeys(acceptance_lengths, 0.0)
    adaptive_seconds = 0.0
    tokens_by_best_depth: Counter[int] = Counter()
    for (batch, context), tokens in plan.items():
        times = {
            depth: tokens / server.tokens_per_second(batch, context, depth, length, tree if depth else None)
            for depth, length in acceptance_lengths.items()
        }
        for depth, seconds in times.items():
            fixed_seconds[depth] += seconds
        best = min(times, key=times.__getitem__)
        adaptive_seconds += times[best]
        tokens_by_best_depth[best] += tokens

    def row(strategy: str, depth: int | None, seconds: float) -> RolloutRow:
        return RolloutRow(strategy, depth, seconds, sum(lengths) / seconds, fixed_seconds[0] / seconds)

    fixed = [row("fixed" if depth else "plain", depth, seconds) for depth, seconds in fixed_seconds.items()]
    return Rollouts(
        count=count,
        median_length=median,
        longest=max(lengths),
        tokens=sum(lengths),
        prompt=prompt,
        largest_batch=min(count, max(batch for batch, _ in plan)),
        results=[*fixed, row("adaptive", None, adaptive_seconds)],
        adaptive_tokens_by_depth=[DepthTokens(*pair) for pair in sorted(tokens_by_best_depth.items())],
    )
