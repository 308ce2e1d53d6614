"""What the results say, in plain sentences."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

from mtpsim.report.batches import batch_curves, describe_curve
from mtpsim.report.diagnosis import CONFIDENCE_BANDS, KINDS, NOVELTIES, Diagnosis
from mtpsim.report.overlay import Overlay, Result, by_group, fastest_by_series, within_noise_of
from mtpsim.report.predictions import departures
from mtpsim.report.served import paired_with_other_runs, remarks
from mtpsim.report.words import (
    NOISY,
    TENTH,
    category_name,
    counted,
    describe_depths,
    describe_temperatures,
    listed,
    one_line,
    percent_range,
    span,
)
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL
from mtpsim.results.run import Row

MUCH_OUTSIDE = 0.25  # of a head's misses


def findings(overlay: Overlay, brief: bool = False) -> list[str]:
    """A `brief` list leaves out what a table of the results already shows."""
    sentences = []
    for results in by_group(overlay.results):
        series, said = results[0].series, []
        if results[0].run.imported:
            said += [
                f"The figures of {result.drafter} ({_where(result)}) are from {result['method']}." for result in results
            ]
        said += [remark for result in results if result.run.served for remark in remarks(result)]
        ranked = sorted(
            (result for result in overlay.focused if result in results), key=lambda result: -result["acceptance_length"]
        )
        if ranked and not brief:
            said += [_ranking(ranked), *_categories(ranked)]
        said += _differences(ranked)
        said += _best_depths([result for result in results if result in overlay.at_batch], brief)
        several = len({result["temperature"] for result in results}) > 1
        said += [describe_curve(curve, with_temperature=several) for curve in batch_curves(results)]
        said += caveats(ranked, results)
        said += [] if brief else departures(result for result in overlay.by_depth if result in results)
        sentences += [one_line(f"{series.label}: {sentence}" if series.label else sentence) for sentence in said]
    return sentences + [one_line(sentence) for sentence in paired_with_other_runs(overlay)]


def caveats(ranked: list[Result], results: list[Result]) -> list[str]:
    """What a reader must know before trusting the figures, and whether the outputs were plain decoding's."""
    noisy = [NOISY] if any(result["speedup_noisy"] for result in results) else []
    return [*_new_text(ranked), *_loops(ranked), *noisy, *_too_fast(results), *_sameness(results)]


def reasons(diagnoses: Mapping[Result, Diagnosis]) -> list[str]:
    """For each drafter, where its misses fall."""
    sentences = []
    for result, diagnosis in diagnoses.items():
        if not (misses := diagnosis.misses.total()):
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


def differences_of(results: list[Result]) -> list[tuple[Result, Row]]:
    """Each paired difference that these results lead. Only drafters of one run are paired."""
    shown = {result["drafter"] for result in results}
    return [
        (result, row)
        for result in results
        for row in result.run.summary["differences"]
        if all(row[name] == result[name] for name in ("drafter", "depth", "temperature", "mode", "batch"))
        and row["against"] in shown
    ]


def _where(result: Result) -> str:
    return f"{describe_depths([result.named_depth])}, {_temperature_and_batch(result)}"


def _temperature_and_batch(result: Result) -> str:
    temperature = describe_temperatures([result["temperature"]])
    return f"{temperature}, batch {result.named_batch}" if result.named_batch else temperature


def where_all(ranked: list[Result]) -> str:
    """A series with a depth of its own has that in its name."""
    fixed = next((result for result in ranked if not result.own_depth or result["depth"] is None), None)
    return _where(fixed) if fixed else f"each one's own depth, {_temperature_and_batch(ranked[0])}"


def _ranking(ranked: list[Result]) -> str:
    def entry(result: Result) -> str:
        ends = result["acceptance_length_ci95"]
        return f"{result['acceptance_length']:.2f} for {result.drafter}" + (f" ({span(ends)})" if ends else "")

    brackets = " Brackets hold 95% intervals." if any(result["acceptance_length_ci95"] for result in ranked) else ""
    return f"At {where_all(ranked)}, the acceptance length is {listed(map(entry, ranked))}.{brackets}"


def _categories(ranked: list[Result]) -> Iterator[str]:
    for result in ranked:
        rows = sorted((row for row in result["by_category"] if row["rounds"]), key=lambda row: row["acceptance_length"])
        if len(rows) > 1:
            low, high = (
                f"{row['acceptance_length']:.2f} on {category_name(row['category'])} "
                f"({counted(row['prompts'], 'prompt')})"
                for row in (rows[0], rows[-1])
            )
            yield f"By category, {result.drafter} ranges from {low} to {high}."


def _differences(ranked: list[Result]) -> Iterator[str]:
    """Each drafter against the next in rank, and any other pair that cannot be told apart."""
    neighbours = {(high["drafter"], low["drafter"]) for high, low in pairwise(ranked)}
    for result, row in differences_of(ranked):
        if row["prompts"] < LEAST_PROMPTS_TO_TELL:
            yield f"With only {counted(row['prompts'], 'prompt')}, every difference between drafters is within noise."
            return
        if row["within_noise"] or (row["drafter"], row["against"]) in neighbours:
            yield (
                f"At {_where(result)}, {result.drafter} leads {result.series._replace(drafter=row['against']).method} "
                f"by {row['difference']:.2f} in acceptance length (paired 95% interval {span(row['difference_ci95'])})"
                + (": within noise." if row["within_noise"] else ".")
            )


def _best_depths(results: list[Result], brief: bool) -> Iterator[str]:
    several = len({result["temperature"] for result in results}) > 1
    for best, group in fastest_by_series(results):
        speed = f"{'an estimated' if best['speedup_estimated'] else 'a measured'} {best['speedup']:.2f}x"
        if best["speedup_ci95"]:
            speed += f" ({span(best['speedup_ci95'])})"
        if best["speedup"] < 1:
            speed += ", so slower than plain decoding"
        name = f"{best.drafter} ({describe_temperatures([best['temperature']])})" if several else best.drafter
        name += best.at_batch
        if len(group) > 1:
            edge = " It is the deepest tried, so a deeper one may be faster." if best is group[-1] else ""
            ties = [other["depth"] for other in within_noise_of(best, group)]
            noise = f" Within noise of it: {describe_depths(ties)}." if ties else ""
            tried = describe_depths(result["depth"] for result in group)
            yield f"Of {tried}, the best for {name} is {best['depth']}: {speed}.{noise}{edge}"
        elif not brief:
            where = "" if best.own_depth else f" at depth {best['depth']}"
            yield f"The speedup of {name}{where} is {speed}."


def _new_text(ranked: list[Result]) -> Iterator[str]:
    """Copying may be the very job, as in a code edit, so this states it and blames nothing."""
    known = [result for result in ranked if result["acceptance_length_new_text"]]
    shares = [result["copied_share"] for result in known]
    if max(shares, default=0) > TENTH:
        lengths = listed(f"{result['acceptance_length_new_text']:.2f} for {result.drafter}" for result in known)
        yield (
            f"{percent_range(shares)} of the tokens are copied. "
            f"On new text, the length at {where_all(ranked)} is {lengths}."
        )


def _loops(ranked: list[Result]) -> Iterator[str]:
    if not (looping := [result for result in ranked if result["looping_outputs"]]):
        return
    counts = sorted({result["looping_outputs"] for result in looping})
    amount = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    verb = "loops" if counts == [1] else "loop"
    opening = f"{amount} of {counted(looping[0]['prompts'], 'output')} {verb}, which makes drafting easy."
    lengths = {result.drafter: result["acceptance_length_without_loops"] for result in looping}
    clean = [f"{length:.2f} for {name}" for name, length in lengths.items() if length is not None]
    yield opening + (f" Without loops, the length at {where_all(ranked)} is {listed(clean)}." if clean else "")


def _too_fast(results: list[Result]) -> Iterator[str]:
    """A round takes at least a plain step."""
    names = [
        f"{result.drafter} ({_where(result)})"
        for result in results
        if result["depth"] and round(result["speedup"] or 0, 2) > round(result["acceptance_length"] or math.inf, 2)
    ]
    if names:
        yield (
            f"The speedup of {listed(names)} is above its acceptance length, which drafting alone cannot give. "
            "It is shown as it was timed."
        )


def _sameness(results: list[Result]) -> Iterator[str]:
    checked = [result for result in results if result["depth"] != 0 and result["same_as_plain"] is not None]
    for result in (differing := [result for result in checked if result["same_as_plain"] < result["prompts"]]):
        yield (
            f"With {result.drafter} at {describe_depths([result['depth']])}{result.at_batch}, only "
            f"{result['same_as_plain']} of {counted(result['prompts'], 'greedy output')} equal plain decoding's."
        )
    if checked and not differing:
        yield "Every greedy output equals plain decoding's, token for token."
