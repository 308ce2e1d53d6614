"""Throughput and concurrency, from when each request of a pass ran."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

LEAST_HELD = 0.05  # of the time, for a concurrency to count as reached. Replies overlap a little on their way to us.
LEAST_STALL_SECONDS = 0.5
LEAST_STALL_RATIO = 5  # to the longest pause of a usual request
LEAST_STALL_SHARE = 0.02  # of the pass's time


def stalls(pauses: Sequence[float], seconds: float) -> list[int]:
    """Of the requests in a pass of so many seconds, those whose longest pause stands out and would change its speed."""
    least = max(LEAST_STALL_SECONDS, LEAST_STALL_RATIO * median_low(pauses), LEAST_STALL_SHARE * seconds)
    return [index for index, pause in enumerate(pauses) if pause > least]


class Span(NamedTuple):
    """A request, on the clock."""

    first_sent: float
    last_sent: float
    first_token: float | None
    end: float
    tokens: int
    was_resent: bool


class Timeline:
    """From a request's failed attempt until it is answered at last, the load is not the one that was asked for."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._start = min(span.first_sent for span in spans)
        self._end = max(span.end for span in spans)
        self._outages: list[tuple[float, float]] = []
        for start, end in sorted((span.first_sent, span.end) for span in spans if span.was_resent):
            if self._outages and start <= self._outages[-1][1]:
                start, earlier_end = self._outages.pop()
                end = max(end, earlier_end)
            self._outages.append((start, end))

    @property
    def seconds(self) -> float:
        return self._end - self._start

    @property
    def undisturbed_seconds(self) -> float:
        return self.seconds - self._lost(self._start, self._end)

    @property
    def undisturbed_tokens(self) -> float:
        """A request is taken to write its tokens evenly over its time."""
        return sum(
            span.tokens * (1 - self._lost(span.last_sent, span.end) / (span.end - span.last_sent))
            for span in self._spans
        )

    def is_disturbed(self, span: Span) -> bool:
        return self._lost(span.last_sent, span.end) > 0

    @property
    def concurrency_reached(self) -> int | None:
        """The most requests that were past their first token at once. One that waits in a queue has none yet."""
        changes = sorted(
            change
            for span in self._spans
            if span.first_token is not None
            for change in ((span.first_token, 1), (span.end, -1))
        )
        if not changes:
            return None
        times, steps = np.array(changes).T
        seconds_at = np.bincount(np.cumsum(steps[:-1]).astype(int).clip(0), np.diff(times))
        seconds_at_least = np.cumsum(seconds_at[::-1])[::-1]
        return max(1, int(np.flatnonzero(seconds_at_least >= LEAST_HELD * seconds_at[1:].sum())[-1]))

    def _lost(self, start: float, end: float) -> float:
        return sum(max(0.0, min(end, last) - max(start, first)) for first, last in self._outages)
