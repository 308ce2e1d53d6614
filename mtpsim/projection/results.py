"""The answers: a row for each context, batch and depth, and what follows from them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mtpsim.policy import MAX_DEPTH
from mtpsim.projection.acceptance import Acceptance
from mtpsim.projection.passes import error_factors
from mtpsim.projection.server import Server
from mtpsim.results.schema import Row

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
        return {depth: self.acceptance.length(depth) for depth in self.depths}

    @cached_property
    def rows(self) -> list[Row]:
        return [self._row(at, batch, depth) for at in self.contexts for batch in self.batches for depth in self.depths]

    def speedup(self, context: int, batch: int, depth: int) -> float:
        drafting = self.server.tokens_per_second(batch, context, depth, self.acceptance.length(depth), self.tree)
        return drafting / self.server.tokens_per_second(batch, context, 0, 1)

    def _row(self, context: int, batch: int, depth: int) -> Row:
        server, length, fits = self.server, self.lengths[depth], batch <= self.server.largest_batch(context)
        has_experts = server.target.model.experts.layers
        plain, speedup = server.tokens_per_second(batch, context, 0, 1), self.speedup(context, batch, depth)
        hourly = None if self.gpu_price is None else self.gpu_price * server.target.gpus
        timed = {
            "plain_tokens_per_second": plain,
            "tokens_per_second": plain * speedup,
            "speedup": speedup,
            "speedup_range": [speedup * factor for factor in error_factors()["speedup"]],
            "plain_tokens_per_second_range": [plain * factor for factor in error_factors()["plain"]],
            "plain_ms_per_token": 1000 * batch / plain,
            "ms_per_token": 1000 * batch / (plain * speedup),
            "plain_cost_per_million_tokens": hourly and 1e6 * hourly / (3600 * plain),
            "cost_per_million_tokens": hourly and 1e6 * hourly / (3600 * plain * speedup),
            "round_seconds": server.round_seconds(batch, context, depth, length, self.tree),
        }
        return {
            **{"depth": depth, "batch": batch, "context": context, "acceptance_length": length},
            "extrapolated": self.acceptance.extrapolated(depth),
            **(timed if fits else dict.fromkeys(timed)),
            "experts_touched": server.target.experts_touched(batch, self.tree or depth + 1) if has_experts else None,
            "cache_gb_per_gpu": batch * server.cache_bytes(context) / 1e9,
            "drafter_cache_gb_per_gpu": batch * server.drafter_cache_bytes(context) / 1e9,
            "fits": fits,
            "gpus_needed": None if fits else server.gpus_needed(batch, context),
        }

    def best_depths(self) -> list[Row]:
        """Depth 0 where no depth pays."""
        best: dict[tuple[int, int], Row] = {}
        for row in (row for row in self.rows if row["fits"]):
            plain = {
                "context": row["context"],
                "batch": row["batch"],
                "depth": 0,
                "speedup": 1.0,
                "extrapolated": False,
            }
            if row["speedup"] > best.setdefault((row["context"], row["batch"]), plain)["speedup"]:
                best[row["context"], row["batch"]] = {name: row[name] for name in plain}
        return [row | {"at_edge": self._unlisted_beats(row["speedup"], *key)} for key, row in best.items()]

    def _unlisted_beats(self, speedup: float, context: int, batch: int) -> bool:
        """Whether a depth that was not asked for would do better."""
        unlisted = [] if self.tree else [depth for depth in range(1, MAX_DEPTH + 1) if depth not in self.depths]
        return any(self.speedup(context, batch, depth) > speedup for depth in unlisted)

    def break_even(self, context: int) -> Row:
        """The batch from which no depth pays any more; None if one still pays at the largest that fits."""
        largest = min(LARGEST_BATCH, self.server.largest_batch(context))
        by_depth = [{"depth": depth, "batch": self._stops_paying(context, depth, largest)} for depth in self.depths]
        stops = [row["batch"] for row in by_depth]
        batch = None if None in stops else max(filter(None, stops))
        at_edge = batch is not None and self._unlisted_beats(1, context, batch)
        return {"context": context, "batch": batch, "at_edge": at_edge, "largest_batch": largest, "by_depth": by_depth}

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
