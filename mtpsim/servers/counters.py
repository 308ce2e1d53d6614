"""A server's Prometheus counters, and what they gain while we use it."""

import re
import time
from collections import Counter
from collections.abc import Callable
from itertools import count, pairwise, takewhile

from mtpsim.importing.figures import BadLineError, Line
from mtpsim.importing.prometheus import GENERATED, NAME, ROUNDING, count_in, counter_key, sample_in
from mtpsim.servers.stream import Counts

LAG_SECONDS = 2  # for which a counter may trail the reply
WANTED = re.compile(rf"\w+(?:{NAME}|[:_](?:generation_tokens|tokens_predicted)_total\b)")

Counters = Counter[str | int]  # summed over their labels, by short name or by position


def counters_in(page: str) -> Counters | None:
    """None if it has no count of generated tokens, or has a counter that is no count."""
    totals = Counters()
    for number, text in enumerate(page.split("\n"), 1):
        if WANTED.match(text):
            line = Line(number, text)
            try:
                sample = sample_in(line)
                totals[counter_key(line, sample)] += count_in(line, sample)
            except BadLineError:
                return None
    return totals if GENERATED in totals else None


def positions(counters: Counters) -> list[int]:
    """How many steps got past each draft."""
    return [counters[at] for at in takewhile(counters.__contains__, count())]


def gained(read: Callable[[], Counters | None], before: Counters, tokens: int) -> tuple[Counts, int] | None:
    """The counts since `before`, once they include our `tokens`, and how many tokens they hold beyond those.

    None if the counters have stopped or started anew.
    """
    deadline = time.monotonic() + LAG_SECONDS
    while (now := read()) is not None:
        rounding = ROUNDING * now[GENERATED] if now[GENERATED] >= 10**6 else 0
        now.subtract(before)
        surplus = now[GENERATED] - tokens
        if surplus >= -rounding:
            passed = [now["drafts"], *positions(now), 0]
            histogram = [more - less for more, less in pairwise(passed)] if positions(now) else None
            counts = Counts(now["drafts"], now["accepted_tokens"], now["draft_tokens"], histogram)
            return counts, surplus if surplus > rounding else 0
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    return None
