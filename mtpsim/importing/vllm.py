"""vLLM's log lines."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from mtpsim.importing.figures import (
    NUMBER,
    BadLineError,
    Figures,
    Line,
    Setup,
    Stretch,
    is_falling,
    parsed,
    pooled,
    require_fit,
    with_undrafted_steps,
)

METRICS = re.compile(
    rf"Mean acceptance length: {NUMBER},.*Accepted: (\d+) tokens, Drafted: (\d+) tokens, (?:\w+: \d+ tokens, )*"
    r"Per-position acceptance rate: ((?:(?:\d\.\d+|nan)(?:, |\s*$))*)(Avg)?"
)
COUNTS_ONLY = re.compile(r"metrics: Draft acceptance rate: \S+%, Accepted: (\d+) tokens, Drafted: (\d+) tokens\s*$")
V0_METRICS = re.compile(
    r"Number of speculative tokens: (\d+),.*Number of draft tokens: (\d+), "
    r"Number of emitted tokens(?: tokens)?: (\d+)\."
)
THROUGHPUT = re.compile(rf"(Engine \d+)?:? ?Avg prompt throughput.*Avg generation throughput: {NUMBER}")
CLOCK = re.compile(r"\b\d\d-\d\d (\d\d):(\d\d):(\d\d)\b")
DAY_SECONDS = 24 * 3600
START = re.compile(
    r"with config: model='(?P<model>[^']*)', speculative_config="
    r"(?:SpeculativeConfig\(method='(?P<method>[^']*)', model=(?:'(?P<head>[^']*)'|None), "
    r"num_spec_tokens=(?P<depth>\d+))?"
)


def read_log(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """A server that was restarted with another depth gives a row for each."""
    by_depth: dict[int, list[Stretch]] = defaultdict(list)
    for line in lines:
        if counts := COUNTS_ONLY.search(line.text):  # release 0.8
            stretch = Stretch(int(counts[1]), int(counts[2]), None, [])
            require_fit(line, stretch.accepted <= stretch.proposed)
            if stretch.proposed:
                by_depth[0].append(stretch)
            continue
        match = parsed(METRICS, line)
        length = float(match[1])
        accepted = int(match[2])
        proposed = int(match[3])
        shares = [float(share) for share in re.findall(NUMBER, match[4])]
        if not proposed:  # an idle interval
            continue
        is_older = "Draft acceptance rate" in line.text[: match.start()]
        if is_older and abs(sum(shares) - length) < 0.02:  # the first of those left out the target's own token
            length += 1
        require_fit(
            line, shares and is_falling(shares) and accepted <= proposed and abs(1 + sum(shares) - length) < 0.02
        )
        if not match[5] and not is_older:
            raise BadLineError(line, "is cut off or in an unknown form")
        rounds = proposed / len(shares)  # exact if every round had the full depth
        if abs(1 + accepted / rounds - length) > 0.0051 and any(shares):
            rounds = accepted / sum(shares)
        by_depth[len(shares)].append(Stretch(accepted, proposed, rounds, shares))
    method = "{:,} of its lines, weighted by their counts; its steps with a draft are worked out from rounded figures"
    return [pooled(found, depth or None, method.format(len(found))) for depth, found in sorted(by_depth.items())]


def v0_stretch(line: Line, depth: int, proposed: int, emitted: int) -> Stretch:
    """V0 counted a draft as accepted even after an earlier one was rejected, so only the emitted count will do."""
    rounds = proposed // max(depth, 1)
    require_fit(line, depth and rounds <= emitted <= rounds + proposed)
    return Stretch(emitted - rounds, proposed, rounds, [])


def read_v0_log(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """Its counts run from the server's start, so each start counts by its last line."""
    matches = ((line, parsed(V0_METRICS, line)) for line in lines)
    counts = [(line, int(match[1]), int(match[2]), int(match[3])) for line, match in matches]
    by_depth: dict[int, list[Stretch]] = defaultdict(list)
    for (line, drafts, proposed, emitted), following in pairwise([*counts, (lines[-1], 0, 0, 0)]):
        if proposed and (following[1] != drafts or following[2] < proposed):
            by_depth[drafts].append(v0_stretch(line, drafts, proposed, emitted))
    return [
        pooled(found, drafts, "its counts of emitted tokens, summed over restarts")
        for drafts, found in by_depth.items()
    ]


def setup_in(line: Line, earlier: Setup) -> Setup | None:
    if not (start := START.search(line.text)):
        return None
    drafter = " ".join(filter(None, (start["method"], start["head"])))
    return Setup(start["model"], drafter or None, int(start["depth"]) if start["depth"] else None)


def with_speeds(figures: Figures, lines: Sequence[Line]) -> Figures:
    """Each engine logs its throughput at a fixed interval, which also gives the tokens that it generated."""
    by_engine = defaultdict[str, list[re.Match[str]]](list)
    for match in filter(None, (THROUGHPUT.search(line.text) for line in lines)):
        by_engine[match[1]].append(match)
    speed = 0.0
    generated = 0.0
    for matches in by_engine.values():
        if busy := [float(match[2]) for match in matches if float(match[2]) > 0]:
            speed += fmean(busy)
            generated += sum(busy) * _interval([match.string for match in matches])
    return replace(with_undrafted_steps(figures, round(generated), None), tokens_per_second=speed or None)


def _interval(texts: Sequence[str]) -> int:
    """In seconds, or 0 if the lines do not tell. It is the shortest gap, since an idle engine leaves lines out."""
    clocks = filter(None, map(CLOCK.search, texts))
    times = [int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3]) for clock in clocks]
    return min(((later - earlier) % DAY_SECONDS for earlier, later in pairwise(times)), default=0)
