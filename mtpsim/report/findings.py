"""What the results say, in plain sentences."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations, pairwise

from mtpsim.report.batches import batch_curves, describe_curve
from mtpsim.report.captions import describe_queue
from mtpsim.report.categories import extreme_categories
from mtpsim.report.claims import DEFAULT_MARGIN, claims_of
from mtpsim.report.conditions import had_the_same_requests
from mtpsim.report.damage import describe_damage
from mtpsim.report.diagnosis import CONFIDENCE_BANDS, KINDS, NOVELTIES, Diagnosis
from mtpsim.report.overlay import Overlay
from mtpsim.report.precisions import describe_pairs
from mtpsim.report.predictions import departures
from mtpsim.report.ranking import differences_of, fastest_by_series, lossless_among, ranked_by_length, within_noise_of
from mtpsim.report.scoring import describe_text
from mtpsim.report.series import Result, by_group, by_series
from mtpsim.report.served import describe_diagnosis, diagnoses_of
from mtpsim.report.words import (
    NOISY,
    TENTH,
    category_name,
    counted,
    describe_batches,
    describe_depths,
    describe_temperatures,
    listed,
    one_line,
    percent_range,
    span,
)
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, paired_interval, pooled
from mtpsim.results.schema import ServedSummary, known

MUCH_OUTSIDE = 0.25  # of a head's misses
FIGURE_NAMES = {  # of those that a server may not give
    "depth": "the depth, which --depth can state",
    "acceptance_length_ci95": "intervals",
    "acceptance_rate": "the acceptance rate",
    "position_acceptance": "rates by position",
    "first_token_seconds": "the time to the first token",
}


def findings(overlay: Overlay, brief: bool = False, margin: float = DEFAULT_MARGIN) -> list[str]:
    """A `brief` list leaves out what a table of the results already shows."""
    sentences = []
    for results in by_group(overlay.results):
        ranked = ranked_by_length(result for result in overlay.focused if result in results)
        has_temperatures = len({result.temperature for result in results}) > 1
        said = [
            f"The figures of {result.drafter} ({_where(result)}) are from {result.row.method}."
            for result in results
            if result.run.imported
        ]
        for result in results:
            said += _of_a_server(result)
        if ranked and not brief:
            said += [_ranking(ranked), *_categories(ranked)]
        said += _differences(lossless_among(ranked))
        said += describe_prompts_needed(ranked, margin)
        said += describe_damage(ranked)[: 1 if brief else None]
        said += _best_depths([result for result in results if result in overlay.at_batch], brief)
        said += [describe_curve(curve, has_temperatures) for curve in batch_curves(results)]
        said += caveats(ranked, results)
        if not brief:
            said += departures(result for result in overlay.by_depth if result in results)
        label = results[0].series.label
        sentences += [f"{label}: {sentence}" if label else sentence for sentence in said]
    sentences += describe_pairs(pair for pair in overlay.precision_pairs if pair.after in overlay.focused)
    sentences += _servers_against_other_runs(overlay)
    sentences += map(describe_diagnosis, diagnoses_of(overlay.runs))
    return [one_line(sentence) for sentence in sentences]


def caveats(ranked: list[Result], results: list[Result]) -> list[str]:
    """What a reader must know before trusting the figures, and whether the outputs were plain decoding's."""
    noisy = [NOISY] if any(result.row.speedup_noisy for result in results) else []
    runs = {id(result.run): result.run for result in results}
    text = [sentence for run in runs.values() for sentence in describe_text(run)]
    return [*text, *_new_text(ranked), *_loops(ranked), *noisy, *_too_fast(results), *_sameness(results)]


def reasons(diagnoses: Mapping[Result, Diagnosis]) -> list[str]:
    """For each drafter, where its misses fall."""
    sentences = []
    for result, diagnosis in diagnoses.items():
        misses = diagnosis.misses
        if not misses:
            continue
        missed = {
            group: sum(tested - accepted for accepted, tested in diagnosis.drafts(group).values()) / misses
            for group in (*CONFIDENCE_BANDS, *KINDS, *NOVELTIES)
        }
        unsure, sure = (sum(missed[band] for band in bands) for bands in (CONFIDENCE_BANDS[:2], CONFIDENCE_BANDS[-2:]))
        kind = max(KINDS, key=missed.__getitem__)
        sentence = (
            f"Of {result.series.name}'s misses ({misses:,} in all), {unsure:.0%} came where the target was under 50% "
            f"sure, {sure:.0%} where it was at least 90% sure, and {missed[NOVELTIES[0]]:.0%} where the text repeats "
            "the context."
        )
        if (outside := diagnosis.outside_vocabulary) is not None:
            sentence += f" In {outside / misses:.0%} of them the target's token was outside the head's vocabulary."
        if (outside or 0) > MUCH_OUTSIDE * misses:
            sentence += " So the head cannot draft much of this text; train it on such prompts."
        else:
            sentence += f" The kind of token missed most is {kind} ({missed[kind]:.0%})."
        sentences.append(sentence)
    return sentences


def _where(result: Result) -> str:
    return _place(describe_depths([result.named_depth]), result.temperature, result.named_batch)


def where_all(ranked: list[Result]) -> str:
    """The depth, temperature and batch size of these results. A depth of a series' own stands in its name."""
    fixed = [result for result in ranked if not result.own_depth or result.depth is None]
    depth = describe_depths([fixed[0].named_depth]) if fixed else "each one's own depth"
    return _place(depth, (fixed or ranked)[0].temperature, *(result.named_batch for result in ranked))


def _place(depth: str, temperature: float | None, *batches: int | None) -> str:
    parts = [depth, describe_temperatures([temperature])]
    if any(batches):
        parts.append(describe_batches(filter(None, batches)))
    return ", ".join(parts)


def _ranking(ranked: list[Result]) -> str:
    def entry(result: Result) -> str:
        ends = result.row.acceptance_length_ci95
        return f"{result.acceptance_length:.2f} for {result.drafter}" + (f" ({span(ends)})" if ends else "")

    sentence = f"At {where_all(ranked)}, the acceptance length is {listed(map(entry, ranked))}."
    if any(result.row.acceptance_length_ci95 for result in ranked):
        sentence += " Brackets hold 95% intervals."
    return sentence


def _categories(ranked: list[Result]) -> Iterator[str]:
    for result in ranked:
        if extremes := extreme_categories(result):
            low, high = (
                f"{row.acceptance_length:.2f} on {category_name(row.category)} "
                f"({counted(known(row.prompts), 'prompt')})"
                for row in extremes
            )
            yield f"By category, {result.drafter} ranges from {low} to {high}."


def _differences(ranked: list[Result]) -> Iterator[str]:
    """Each drafter against the next in rank, and any other pair that cannot be told apart."""
    neighbours = {(high.row.drafter, low.row.drafter) for high, low in pairwise(ranked)}
    for result, lead in differences_of(ranked):
        if lead.prompts < LEAST_PROMPTS_TO_TELL:
            yield f"With only {counted(lead.prompts, 'prompt')}, every difference between drafters is within noise."
            return
        if lead.within_noise or (lead.drafter, lead.against) in neighbours:
            yield (
                f"At {_where(result)}, {result.drafter} leads {result.series._replace(drafter=lead.against).method} "
                f"by {lead.difference:.2f} in acceptance length (paired 95% interval {span(lead.difference_ci95)})"
                + (": within noise." if lead.within_noise else ".")
            )


def describe_prompts_needed(results: list[Result], margin: float) -> Iterator[str]:
    if not (claims := list(claims_of(results, margin))):
        return
    needs = listed(
        f"{claim.prompts_needed:,} for {claim.result.drafter}" + (f"'s lead over {claim.rival}" if claim.rival else "")
        for claim in claims
    )
    yield (
        f"At {where_all(results)}, the prompts needed for a 95% interval of plus or minus {margin:g} in acceptance "
        f"length are about {needs}, if they vary as these {claims[0].result.row.prompts:,} do."
    )


def _best_depths(results: list[Result], brief: bool) -> Iterator[str]:
    has_temperatures = len({result.temperature for result in results}) > 1
    for best, group in fastest_by_series(results):
        speed = f"{'an estimated' if best.row.speedup_estimated else 'a measured'} {best.speedup:.2f}x"
        if best.row.speedup_ci95:
            speed += f" ({span(best.row.speedup_ci95)})"
        if best.speedup < 1:
            speed += ", so slower than plain decoding"
        name = f"{best.drafter} ({describe_temperatures([best.temperature])})" if has_temperatures else best.drafter
        name += best.at_batch
        if len(group) > 1:
            edge = " It is the deepest tried, so a deeper one may be faster." if best is group[-1] else ""
            ties = [other.depth for other in within_noise_of(best, group)]
            noise = f" Within noise of it: {describe_depths(ties)}." if ties else ""
            tried = describe_depths(result.depth for result in group)
            yield f"Of {tried}, the best for {name} is {best.depth}: {speed}.{noise}{edge}"
        elif not brief:
            where = "" if best.own_depth else f" at depth {best.depth}"
            yield f"The speedup of {name}{where} is {speed}."


def _new_text(ranked: list[Result]) -> Iterator[str]:
    """Copying may be the very job, as in a code edit, so this states it and blames nothing."""
    results = [result for result in ranked if result.row.acceptance_length_new_text]
    shares = [result.row.copied_share or 0 for result in results]
    if max(shares, default=0) > TENTH:
        lengths = listed(f"{result.row.acceptance_length_new_text:.2f} for {result.drafter}" for result in results)
        yield (
            f"{percent_range(shares)} of the tokens are copied. "
            f"On new text, the length at {where_all(ranked)} is {lengths}."
        )


def _loops(ranked: list[Result]) -> Iterator[str]:
    looping = [result for result in ranked if result.row.looping_outputs]
    if not looping:
        return
    counts = sorted({known(result.row.looping_outputs) for result in looping})
    amount = _from_least_to_most(counts)
    verb = "loops" if counts == [1] else "loop"
    opening = f"{amount} of {counted(known(looping[0].row.prompts), 'output')} {verb}, which makes drafting easy."
    lengths = {result.drafter: result.row.acceptance_length_without_loops for result in looping}
    clean = [f"{length:.2f} for {name}" for name, length in lengths.items() if length is not None]
    yield opening + (f" Without loops, the length at {where_all(ranked)} is {listed(clean)}." if clean else "")


def _from_least_to_most(ascending: list[int]) -> str:
    return f"{ascending[0]} to {ascending[-1]}" if len(ascending) > 1 else str(ascending[0])


def _too_fast(results: list[Result]) -> Iterator[str]:
    """A round takes at least a plain step."""
    names = [
        f"{result.drafter} ({_where(result)})"
        for result in results
        if result.depth and round(result.row.speedup or 0, 2) > round(result.row.acceptance_length or math.inf, 2)
    ]
    if names:
        yield (
            f"The speedup of {listed(names)} is above its acceptance length, which drafting alone cannot give. "
            "It is shown as it was timed."
        )


def _sameness(results: list[Result]) -> Iterator[str]:
    """A lossy rule is meant to differ, and `describe_damage` says by how much."""
    lossless = [result for result in results if not result.row.lossy_rule]
    checked = [result for result in lossless if result.depth != 0 and result.row.same_as_plain is not None]
    differing = [result for result in checked if known(result.row.same_as_plain) < known(result.row.prompts)]
    for group in by_series(differing).values():
        counts = sorted({known(result.row.same_as_plain) for result in group})
        where = describe_depths(result.depth for result in group)
        if batches := [result.named_batch for result in group if result.named_batch]:
            where += f" and {describe_batches(batches)}"
        yield (
            f"With {group[0].drafter} at {where}, only {_from_least_to_most(counts)} of "
            f"{counted(known(group[0].row.prompts), 'greedy output')} equal plain decoding's."
        )
    if checked and not differing:
        opening = "Every" if lossless == results else "Under the lossless rule, every"
        yield f"{opening} greedy output equals plain decoding's, token for token."


def _of_a_server(result: Result) -> Iterator[str]:
    """What can be estimated from a served run's figures, and what they lack."""
    summary = result.run.figures
    if not isinstance(summary, ServedSummary):
        return
    for load in summary.load[1:]:  # the settings have that of the lowest concurrency
        if queue := describe_queue(load):
            yield f"{queue}."
    if summary.shallower_depths:
        lengths = listed(f"{row.acceptance_length:.2f} at depth {row.depth}" for row in summary.shallower_depths)
        yield f"From the rates by position, shallower depths would give an estimated {lengths}."
    if result.depth != 0 and summary.not_given:
        lacking = listed(FIGURE_NAMES.get(name, name) for name in summary.not_given)
        yield f"The server's figures do not give {lacking}."


def _servers_against_other_runs(overlay: Overlay) -> Iterator[str]:
    """A server's run holds one drafter at one depth, so its rivals are in other runs on the same prompts."""
    results = [result for result in overlay.by_depth if result.run.served or result in overlay.focused]
    if not any(result.run.served for result in results) or len(overlay.runs) < 2:
        return
    counts = {result: result.run.counts_by_prompt(result.row) for result in results}
    for high, low in combinations(ranked_by_length(results), 2):
        ours = counts[high]
        theirs = counts[low]
        are_rivals = (high.run.served or low.run.served) and (high.depth == low.depth or high.series == low.series)
        if not are_rivals or ours.keys() != theirs.keys() or not had_the_same_requests(high.run, low.run):
            continue
        if ends := paired_interval(ours, theirs):
            names = [f"{result.series.name} at {describe_depths([result.depth])}" for result in (high, low)]
            verdict = ": within noise." if ends[0] <= 0 or len(ours) < LEAST_PROMPTS_TO_TELL else "."
            lead = (pooled(ours) or 0) - (pooled(theirs) or 0)
            amount = f"{lead:.2f} in acceptance length (paired 95% interval {span(ends)})"
            yield f"{names[0]} leads {names[1]} by {amount}{verdict}"
