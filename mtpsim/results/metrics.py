"""The summary. docs/metrics.md defines each figure."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, pairwise
from statistics import fmean

from msgspec.structs import asdict, replace

from mtpsim.policy import NO_DRAFTS, DraftPolicy
from mtpsim.results.break_even import break_evens
from mtpsim.results.damage import damage_of
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, Sums, by_prompt, interval, paired_interval, pooled
from mtpsim.results.order import by_order
from mtpsim.results.records import IMPOSSIBLE_SPEEDUP, MOST_CONTENTION, Combination, Output, ratio
from mtpsim.results.schema import (
    BestDepth,
    CategoryRow,
    DecodedSummary,
    Difference,
    Lengths,
    ResultRow,
    TiedPolicy,
    TimingQuality,
)
from mtpsim.results.speedups import ReplayTiming, Speedup, Speedups, speedups_of
from mtpsim.results.tally import Tally, length_sums
from mtpsim.settings import HYBRID, PLAIN, Settings

Tallies = dict[Combination, list[Tally]]


def summarise(outputs: Iterable[Output], settings: Settings, timings: Sequence[ReplayTiming] = ()) -> DecodedSummary:
    """A row for each combination, in the order in which they first come, and the comparisons between rows.

    A replay comes with the `timings` that priced its rounds: one for each batch size, and more if it was extended.
    Without them its rounds have no seconds, and its rows no speeds.
    """
    tallies = tally_by_method(outputs)
    timed: dict[Combination, Speedups] = {}
    for method in tallies:
        plain = plain_for(method)
        if plain in tallies and (both := speedups_of(method, plain, tallies, _timing_for(method, timings))):
            timed[method] = both
    speedups = {method: both.decoding for method, both in timed.items()}
    replayed = any(tally.replayed for ours in tallies.values() for tally in ours)
    quality = None
    if timings:
        quality = TimingQuality(max(timing.contention for timing in timings), any(timing.noisy for timing in timings))
    elif not replayed:
        quality = _live_quality(tallies, speedups)

    has_lossy_rule = any(method.lossy_rule for method in tallies)
    rows = []
    for method, ours in tallies.items():
        row = replace(
            row_of(method, ours),
            verify=ours[0].verify,
            greedy_drafts=settings.greedy_drafts,
            speedup_estimated=replayed,
            speedup_noisy=quality is not None and quality.noisy,
            # A replay equals plain decoding by construction.
            same_as_plain=None if replayed else _same_as_plain(method, tallies),
        )
        if method in timed:
            ties = [policy.depth for policy in _within_noise(method, speedups) if policy.mode == method.policy.mode]
            row = replace(
                with_request_speedup(row, timed[method].request),
                speedup=speedups[method].value,
                speedup_ci95=speedups[method].interval,
                depths_within_noise=ties,
            )
        if has_lossy_rule and method.policy.depth:
            lossless = tallies.get(method._replace(lossy_rule=None))
            row = replace(row, damage=damage_of(ours, lossless, tallies.get(plain_for(method))))
        rows.append(row)
    return DecodedSummary(
        results=rows,
        differences=list(_differences(tallies)),
        best_depths=list(_best_depths(speedups, replayed)),
        timing=quality,
        break_even=list(break_evens(rows)),
        by_order=list(by_order(tallies)),
    )


def tally_by_method(outputs: Iterable[Output]) -> Tallies:
    tallies: Tallies = defaultdict(list)
    for output in outputs:
        tallies[output.combination].append(Tally.of(output))
    return tallies


def row_of(method: Combination, tallies: Sequence[Tally]) -> ResultRow:
    """The figures that need no other method's answers."""
    histogram = [sum(counts) for counts in zip(*(tally.lengths for tally in tallies), strict=True)]
    rounds = sum(histogram)
    tokens = sum(tally.tokens for tally in tallies)
    accepted = tokens - rounds
    at_least = [sum(histogram[count:]) for count in range(len(histogram))]  # the rounds that accepted so many drafts
    speed = ratio(tokens, sum(tally.seconds for tally in tallies))
    timed_rounds = rounds if speed else None
    waits = [tally.first_token_seconds for tally in tallies if tally.first_token_seconds is not None]
    return ResultRow(
        **method.fields,
        **asdict(lengths_of(tallies)),
        hybrid=method.drafter.endswith(HYBRID),
        proposed=sum(tally.proposed for tally in tallies),
        accepted=accepted,
        alpha=ratio(accepted, accepted + sum(tally.rejected for tally in tallies)),
        acceptance_length_without_loops_ci95=interval(length_sums(tally for tally in tallies if not tally.loops)),
        position_acceptance=[passed / rounds for passed in at_least[1:]] if rounds else None,
        conditional_acceptance=[ratio(passed, reached) for reached, passed in pairwise(at_least)] if rounds else None,
        round_length_histogram=histogram,
        tokens_per_second=speed,
        total_tokens_per_second=speed and speed * method.batch,  # every timed step has a full batch
        first_token_seconds=fmean(waits) if waits else None,
        draft_seconds_per_round=ratio(sum(tally.draft_seconds for tally in tallies), timed_rounds),
        verify_seconds_per_round=ratio(sum(tally.verify_seconds for tally in tallies), timed_rounds),
        fault=next((tally.fault for tally in tallies if tally.fault), None),
        by_category=_by_category(tallies),
    )


def lengths_of(tallies: Sequence[Tally]) -> Lengths:
    rounds = sum(tally.rounds for tally in tallies)
    tokens = sum(tally.tokens for tally in tallies)
    new_text = by_prompt((tally.prompt, tally.new_text_tokens, tally.new_text_rounds) for tally in tallies)
    return Lengths(
        prompts=len(tallies),
        rounds=rounds,
        tokens=tokens,
        acceptance_length=ratio(tokens, rounds),
        acceptance_length_ci95=interval(length_sums(tallies)),
        acceptance_rate=ratio(tokens - rounds, sum(tally.proposed for tally in tallies)),
        looping_outputs=sum(tally.loops for tally in tallies),
        acceptance_length_without_loops=pooled(length_sums(tally for tally in tallies if not tally.loops)),
        copied_share=ratio(sum(tally.copied_tokens for tally in tallies), tokens),
        rounds_new_text=sum(tally.new_text_rounds for tally in tallies),
        acceptance_length_new_text=pooled(new_text),
        acceptance_length_new_text_ci95=interval(new_text),
    )


def with_request_speedup(row: ResultRow, request: Speedup | None) -> ResultRow:
    if request is None:
        return row
    return replace(row, request_speedup=request.value, request_speedup_ci95=request.interval)


def _timing_for(method: Combination, timings: Sequence[ReplayTiming]) -> ReplayTiming | None:
    return next((timing for timing in timings if timing.costs.cover(method)), timings[-1]) if timings else None


def plain_for(method: Combination) -> Combination:
    return Combination(PLAIN, NO_DRAFTS, method.temperature, method.batch)


def _live_quality(tallies: Tallies, speedups: dict[Combination, Speedup]) -> TimingQuality:
    every = [tally for same_method in tallies.values() for tally in same_method]
    contention = ratio(
        sum((tally.contention or 0) * tally.seconds for tally in every), sum(tally.seconds for tally in every)
    )
    too_fast = any(
        speedup.value > IMPOSSIBLE_SPEEDUP * (pooled(length_sums(tallies[method])) or 1)
        for method, speedup in speedups.items()
    )
    noisy = (contention or 0) > MOST_CONTENTION or too_fast
    return TimingQuality(contention and round(contention, 3), noisy)


def _same_as_plain(method: Combination, tallies: Tallies) -> int | None:
    plain = tallies.get(plain_for(method))
    if not plain or method.temperature:
        return None
    return sum(ours.answer == theirs.answer for ours, theirs in zip(tallies[method], plain, strict=True))


def _by_category(tallies: Sequence[Tally]) -> list[CategoryRow]:
    groups: dict[str | None, list[Tally]] = defaultdict(list)
    for tally in tallies:
        groups[tally.category].append(tally)
    if list(groups) == [None]:
        return []
    return [CategoryRow(category=category, **asdict(lengths_of(group))) for category, group in groups.items()]


def _differences(tallies: Tallies) -> Iterator[Difference]:
    """Each pair of drafters that ran in the same way, the one with the greater length first."""
    rivals: dict[Combination, list[tuple[float, Combination]]] = defaultdict(list)
    for method, ours in tallies.items():
        if method.policy.depth and (length := pooled(length_sums(ours))):
            rivals[method._replace(drafter="")].append((length, method))
    for drafters in rivals.values():
        ranked = sorted(drafters, key=lambda drafter: -drafter[0])
        for (high, winner), (low, loser) in combinations(ranked, 2):
            first, second = _paired_sums(tallies[winner], tallies[loser])
            ends = paired_interval(first, second)
            prompts = min(len(first), len(second))
            yield Difference(
                **winner.fields,
                against=loser.drafter,
                prompts=prompts,
                difference=high - low,
                difference_ci95=ends,
                within_noise=ends is None or prompts < LEAST_PROMPTS_TO_TELL or ends[0] <= 0,
            )


def _paired_sums(first: Sequence[Tally], second: Sequence[Tally]) -> tuple[Sums, Sums]:
    """If one drafter remembers earlier requests, both are resampled by its stretches of the run."""
    clusters = [tally.prompt for tally in (first if second[0].remembered_tokens is None else second)]

    def sums(tallies: Sequence[Tally]) -> Sums:
        pairs = zip(clusters, tallies, strict=True)
        return by_prompt((cluster, tally.tokens, tally.rounds) for cluster, tally in pairs)

    return sums(first), sums(second)


def _siblings(method: Combination, speedups: dict[Combination, Speedup]) -> list[Combination]:
    """The same drafter at the same temperature, batch size and rule, under every policy that drafts."""
    return [other for other in speedups if other._replace(policy=method.policy) == method and other.policy.depth]


def _within_noise(method: Combination, speedups: dict[Combination, Speedup]) -> list[DraftPolicy]:
    others = [other for other in _siblings(method, speedups) if other != method] if method in speedups else []
    return [other.policy for other in others if speedups[method].is_within_noise_of(speedups[other])]


def _best_depths(speedups: dict[Combination, Speedup], replayed: bool) -> Iterator[BestDepth]:
    """For each drafter, temperature, batch size and rule, the policy with the greatest speedup."""
    for method, speedup in speedups.items():
        if method == max(_siblings(method, speedups), key=lambda other: speedups[other].value, default=None):
            yield BestDepth(
                **method.fields,
                speedup=speedup.value,
                speedup_ci95=speedup.interval,
                speedup_estimated=replayed,
                within_noise=[TiedPolicy(**policy.fields) for policy in _within_noise(method, speedups)],
            )
