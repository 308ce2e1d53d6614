"""A projection: a row for each context, batch and depth, and what follows from them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from mtpsim.policy import MAX_DEPTH
from mtpsim.projection.acceptance import Acceptance
from mtpsim.projection.answer import TIE, BestDepth, BreakEven, DepthLimit, ProjectedRow
from mtpsim.projection.passes import error_factors
from mtpsim.projection.server import Server

LARGEST_BATCH = 2**16  # that the search for a break-even point tries


@dataclass(frozen=True)
class Projection:
    server: Server
    acceptance: Acceptance
    contexts: Sequence[int]
    batches: Sequence[int]
    depths: Sequence[int]
    tree: int | None = None
    gpu_price: float | None = None  # for an hour

    @cached_property
    def lengths(self) -> dict[int, float]:
        """At the depths that the drafter can reach."""
        return {depth: self.acceptance.length(depth) for depth in self.depths if depth <= self.acceptance.most_drafts}

    @cached_property
    def rows(self) -> list[ProjectedRow]:
        return [self._row(at, batch, depth) for at in self.contexts for batch in self.batches for depth in self.depths]

    def speedup(self, context: int, batch: int, depth: int) -> float:
        drafting = self.server.tokens_per_second(batch, context, depth, self.acceptance.length(depth), self.tree)
        return drafting / self.server.tokens_per_second(batch, context, 0, 1)

    def _row(self, context: int, batch: int, depth: int) -> ProjectedRow:
        server = self.server
        length = self.acceptance.length(depth)
        fits = batch <= server.largest_batch(context)
        has_experts = server.target.model.experts.layers
        row = ProjectedRow(
            depth=depth,
            batch=batch,
            context=context,
            acceptance_length=length,
            extrapolated=self.acceptance.extrapolated(depth),
            experts_touched=server.target.experts_touched(batch, self.tree or depth + 1) if has_experts else None,
            cache_gb_per_gpu=batch * server.cache_bytes(context) / 1e9,
            drafter_cache_gb_per_gpu=batch * server.drafter_cache_bytes(context) / 1e9,
            fits=fits,
            gpus_needed=None if fits else server.gpus_needed(batch, context),
        )
        if not fits:
            return row
        plain = server.tokens_per_second(batch, context, 0, 1)
        speedup = self.speedup(context, batch, depth)
        return replace(
            row,
            plain_tokens_per_second=plain,
            tokens_per_second=plain * speedup,
            speedup=speedup,
            speedup_range=[speedup * factor for factor in error_factors()["speedup"]],
            plain_tokens_per_second_range=[plain * factor for factor in error_factors()["plain"]],
            plain_ms_per_token=1000 * batch / plain,
            ms_per_token=1000 * batch / (plain * speedup),
            plain_cost_per_million_tokens=self._cost_per_million(plain),
            cost_per_million_tokens=self._cost_per_million(plain * speedup),
            round_seconds=server.round_seconds(batch, context, depth, length, self.tree),
        )

    def _cost_per_million(self, tokens_per_second: float) -> float | None:
        if self.gpu_price is None:
            return None
        return 1e6 * (self.gpu_price * self.server.target.gpus) / (3600 * tokens_per_second)

    def fastest(self, context: int, batch: int, depths: Sequence[int]) -> tuple[int, float]:
        """The best of these depths and its speedup, or depth 0 if none of them pays."""
        possible = (depth for depth in depths if depth <= self.acceptance.most_drafts)
        speedups = {0: 1.0} | {depth: self.speedup(context, batch, depth) for depth in possible}
        return max(speedups.items(), key=lambda pair: pair[1])

    def best_depths(self) -> list[BestDepth]:
        """For each context and batch size that fits."""
        best = []
        for context, batch in dict.fromkeys((row.context, row.batch) for row in self.rows if row.fits):
            depth, speedup = self.fastest(context, batch, self.depths)
            extrapolated = depth > 0 and self.acceptance.extrapolated(depth)
            at_edge = self._unlisted_beats(speedup, context, batch)
            others = (other for other in self.lengths if depth and other != depth)
            ties = [other for other in others if self.speedup(context, batch, other) >= (1 - TIE) * speedup]
            best.append(BestDepth(context, batch, depth, speedup, extrapolated, at_edge, ties))
        return best

    def _unlisted_beats(self, speedup: float, context: int, batch: int) -> bool:
        """Whether a depth that was not asked for would do better."""
        unlisted = [] if self.tree else [depth for depth in range(1, MAX_DEPTH + 1) if depth not in self.depths]
        return self.fastest(context, batch, unlisted)[1] > speedup

    def largest_batch(self, context: int) -> int:
        return min(LARGEST_BATCH, self.server.largest_batch(context))

    def break_even(self, context: int) -> BreakEven:
        largest = self.largest_batch(context)
        by_depth = [DepthLimit(depth, self._stops_paying(context, depth, largest)) for depth in self.depths]
        stops = [limit.batch for limit in by_depth]
        batch = None if None in stops else max(filter(None, stops))
        at_edge = batch is not None and self._unlisted_beats(1, context, batch)
        return BreakEven(context, batch, at_edge, largest, by_depth)

    def _stops_paying(self, context: int, depth: int, largest: int) -> int | None:
        """With experts, speedup can dip and rise again, so the search comes down from the top."""

        def loses(batch: int) -> bool:
            return self.speedup(context, batch, depth) <= 1

        if not largest or not loses(largest):
            return None
        high = largest
        while (low := high * 7 // 8) and loses(low):
            high = low
        return low + 1 + bisect_left(range(low + 1, high), True, key=loses)
