"""The summary. docs/metrics.md defines each figure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, pairwise
from statistics import fmean
from typing import TYPE_CHECKING, Any

import msgspec

from mtpsim.policy import NO_DRAFTS, DraftPolicy
from mtpsim.results.break_even import break_evens
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, Sums, by_prompt, interval, paired_interval, pooled
from mtpsim.results.records import IMPOSSIBLE_SPEEDUP, MOST_CONTENTION, Combination, Output, ratio
from mtpsim.results.schema import BestDepth, CategoryRow, Difference, Lengths, ResultRow, Row, Summary, TimingQuality
from mtpsim.results.speedups import Speedup, speedups_of
from mtpsim.results.tally import Tally
from mtpsim.settings import HYBRID, PLAIN, Settings

if TYPE_CHECKING:
    from mtpsim.timing.costs import Timing

Tallies = dict[Combination, list[Tally]]


def _sums(tallies: Iterable[Tally]) -> Sums:
    return by_prompt((tally.prompt, tally.tokens, tally.rounds) for tally in tallies)


def copying_figures(tallies: Sequence[Tally]) -> Row:
    new_text = by_prompt((tally.prompt, tally.new_text_tokens, tally.new_text_rounds) for tally in tallies)
    return {
        "copied_share": ratio(sum(tally.copied_tokens for tally in tallies), sum(tally.tokens for tally in tallies)),
        "rounds_new_text": sum(tally.new_text_rounds for tally in tallies),
        "acceptance_length_new_text": pooled(new_text),
        "acceptance_length_new_text_ci95": interval(new_text),
    }


def acceptance(tallies: Sequence[Tally]) -> Row:
    lengths = [sum(counts) for counts in zip(*(tally.lengths for tally in tallies), strict=True)]
    rounds = sum(lengths)
    tokens = sum(tally.tokens for tally in tallies)
    proposed = sum(tally.proposed for tally in tallies)
    at_least = [sum(lengths[accepted:]) for accepted in range(len(lengths))]
    clean = _sums(tally for tally in tallies if not tally.loops)
    conditional = [ratio(passed, reached) for reached, passed in pairwise(at_least)]
    return {
        "prompts": len(tallies),
        "rounds": rounds,
        "tokens": tokens,
        "proposed": proposed,
        "accepted": tokens - rounds,
        "acceptance_length": ratio(tokens, rounds),
        "acceptance_length_ci95": interval(_sums(tallies)),
        **copying_figures(tallies),
        "looping_outputs": sum(tally.loops for tally in tallies),
        "acceptance_length_without_loops": pooled(clean),
        "acceptance_length_without_loops_ci95": interval(clean),
        "acceptance_rate": ratio(tokens - rounds, proposed),
        "alpha": ratio(tokens - rounds, tokens - rounds + sum(tally.rejected for tally in tallies)),
        "position_acceptance": [passed / rounds for passed in at_least[1:]] if rounds else None,
        "conditional_acceptance": conditional if rounds else None,
        "round_length_histogram": lengths,
    }


def summarise(outputs: Iterable[Output], settings: Settings, timings: "Sequence[Timing]" = ()) -> dict[str, Any]:
    """A row for each combination, in the order in which they first come, and the comparisons between rows.

    A replay comes with the `timings` that priced its rounds: one, and more for each time that it was extended.
    """
    tallies: Tallies = defaultdict(list)
    for output in outputs:
        tallies[output.combination].append(Tally.of(output))
    timed = {
        method: both
        for method in tallies
        if plain_for(method) in tallies
        and (both := speedups_of(method, plain_for(method), tallies, _timing_for(method, timings)))
    }
    speedups = {method: both.decoding for method, both in timed.items()}
    requests = {method: both.request for method, both in timed.items()}
    quality = (
        TimingQuality(max(timing.contention for timing in timings), any(timing.noisy for timing in timings))
        if timings
        else _live_quality(tallies, speedups)
    )
    rows = [
        _row(method, tallies, speedups, requests.get(method), settings, bool(timings), quality.noisy)
        for method in tallies
    ]
    best_depths = list(_best_depths(speedups, bool(timings)))
    summary = Summary(rows, list(_differences(tallies)), best_depths, quality, list(break_evens(rows)))
    return dict(msgspec.to_builtins(summary))


def _timing_for(method: Combination, timings: "Sequence[Timing]") -> "Timing | None":
    return next((timing for timing in timings if timing.costs.cover(method)), timings[-1]) if timings else None


def plain_for(method: Combination) -> Combination:
    return Combination(PLAIN, NO_DRAFTS, method.temperature, method.batch)


def _live_quality(tallies: Tallies, speedups: dict[Combination, Speedup]) -> TimingQuality:
    every = [tally for same_method in tallies.values() for tally in same_method]
    contention = ratio(
        sum((tally.contention or 0) * tally.seconds for tally in every), sum(tally.seconds for tally in every)
    )
    too_fast = any(
        speedup.value > IMPOSSIBLE_SPEEDUP * (pooled(_sums(tallies[method])) or 1)
        for method, speedup in speedups.items()
    )
    noisy = (contention or 0) > MOST_CONTENTION or too_fast
    return TimingQuality(contention and round(contention, 3), noisy)


def _row(
    method: Combination,
    tallies: Tallies,
    speedups: dict[Combination, Speedup],
    request: Speedup | None,
    settings: Settings,
    replayed: bool,
    noisy: bool,
) -> ResultRow:
    ours, plain, speedup = tallies[method], tallies.get(plain_for(method)), speedups.get(method)
    figures = acceptance(ours)
    waits = [tally.first_token_seconds for tally in ours if tally.first_token_seconds is not None]
    same = None
    if plain and method.temperature == 0 and not replayed:  # a replay equals plain decoding by construction
        same = sum(tally.answer == other.answer for tally, other in zip(ours, plain, strict=True))
    ties = [policy.depth for policy in _within_noise(method, speedups) if policy.mode == method.policy.mode]
    speed = ratio(figures["tokens"], sum(tally.seconds for tally in ours))
    return ResultRow(
        **method.fields,
        **figures,
        verify=settings.verify,
        hybrid=method.drafter.endswith(HYBRID),
        greedy_drafts=settings.greedy_drafts,
        tokens_per_second=speed,
        total_tokens_per_second=speed and speed * method.batch,  # every timed step has a full batch
        speedup=speedup.value if speedup else None,
        speedup_ci95=speedup.interval if speedup else None,
        **request_figures(request),
        speedup_estimated=replayed,
        speedup_noisy=noisy,
        depths_within_noise=ties if speedup else None,
        first_token_seconds=fmean(waits) if waits else None,
        draft_seconds_per_round=ratio(sum(tally.draft_seconds for tally in ours), figures["rounds"]),
        verify_seconds_per_round=ratio(sum(tally.verify_seconds for tally in ours), figures["rounds"]),
        same_as_plain=same,
        fault=next((tally.fault for tally in ours if tally.fault), None),
        by_category=_by_category(ours),
    )


def request_figures(request: Speedup | None) -> Row:
    return {
        "request_speedup": request.value if request else None,
        "request_speedup_ci95": request.interval if request else None,
    }


def empty_row() -> Row:
    """Every field of a row, for a source that gives only some."""
    usual: Row = {
        **DraftPolicy().fields,
        "depth": None,
        "speedup_estimated": False,
        "speedup_noisy": False,
        "by_category": [],
    }
    return dict.fromkeys(ResultRow.__struct_fields__) | usual


def _by_category(tallies: Sequence[Tally]) -> list[CategoryRow]:
    groups: dict[str | None, list[Tally]] = defaultdict(list)
    for tally in tallies:
        groups[tally.category].append(tally)
    if list(groups) == [None]:
        return []
    figures = {category: acceptance(group) for category, group in groups.items()}
    return [
        CategoryRow(category=category, **{name: row[name] for name in Lengths.__struct_fields__})
        for category, row in figures.items()
    ]


def _differences(tallies: Tallies) -> Iterator[Difference]:
    """Each pair of drafters at each policy, temperature and batch size, the one with the greater length first."""
    rivals: dict[tuple[DraftPolicy, float, int], list[tuple[float, Combination, Sums]]] = defaultdict(list)
    for method, ours in tallies.items():
        if method.policy.depth and (length := pooled(sums := _sums(ours))):
            rivals[method.policy, method.temperature, method.batch].append((length, method, sums))
    for drafters in rivals.values():
        ranked = sorted(drafters, key=lambda drafter: -drafter[0])
        for (high, winner, first), (low, loser, second) in combinations(ranked, 2):
            ends, prompts = paired_interval(first, second), min(len(first), len(second))
            yield Difference(
                **winner.fields,
                against=loser.drafter,
                prompts=prompts,
                difference=high - low,
                difference_ci95=ends,
                within_noise=ends is None or prompts < LEAST_PROMPTS_TO_TELL or ends[0] <= 0,
            )


def _siblings(method: Combination, speedups: dict[Combination, Speedup]) -> list[Combination]:
    """The same drafter at the same temperature and batch size, under every policy that drafts."""
    return [other for other in speedups if other._replace(policy=method.policy) == method and other.policy.depth]


def _within_noise(method: Combination, speedups: dict[Combination, Speedup]) -> list[DraftPolicy]:
    others = [other for other in _siblings(method, speedups) if other != method] if method in speedups else []
    return [other.policy for other in others if speedups[method].is_within_noise_of(speedups[other])]


def _best_depths(speedups: dict[Combination, Speedup], replayed: bool) -> Iterator[BestDepth]:
    """For each drafter, temperature and batch size, the policy with the greatest speedup."""
    for method, speedup in speedups.items():
        if method == max(_siblings(method, speedups), key=lambda other: speedups[other].value, default=None):
            yield BestDepth(
                **method.fields,
                speedup=speedup.value,
                speedup_ci95=speedup.interval,
                speedup_estimated=replayed,
                within_noise=[policy.fields for policy in _within_noise(method, speedups)],
            )
