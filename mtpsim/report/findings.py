"""What the results say, in plain sentences."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from mtpsim.report.diagnosis import CONFIDENCE_BANDS, KINDS, NOVELTIES, Diagnosis
from mtpsim.report.overlay import Overlay, Result, by_group, fastest_by_series
from mtpsim.report.words import (
    category_name,
    counted,
    describe_depths,
    describe_temperatures,
    listed,
    one_line,
    span,
)
from mtpsim.results.metrics import LEAST_PROMPTS_TO_TELL
from mtpsim.results.run import Row


def findings(overlay: Overlay, brief: bool = False) -> list[str]:
    """A `brief` list leaves out what a table of the results already shows."""
    sentences = []
    for results in by_group(overlay.results):
        series, own = results[0].series, []
        if results[0].run.imported:
            own += [f"The figures of {one.drafter} ({_where(one)}) are from {one['method']}." for one in results]
        ranked = sorted((one for one in overlay.focused if one in results), key=lambda one: -one["acceptance_length"])
        if ranked and not brief:
            own += [_ranking(ranked), *_categories(ranked)]
        own += [*_differences(ranked), *_best_depths(results, brief), *_loops(ranked), *_sameness(results)]
        sentences += [one_line(f"{series.label}: {one}" if series.label else one) for one in own]
    return sentences


def reasons(diagnoses: Mapping[Result, Diagnosis]) -> list[str]:
    """For each drafter, where its misses fall."""
    sentences = []
    for one, diagnosis in diagnoses.items():
        if not (misses := diagnosis.misses.total()):
            continue
        missed = {
            group: sum(tested - accepted for accepted, tested in diagnosis.drafts(group).values()) / misses
            for group in (*CONFIDENCE_BANDS, *KINDS, *NOVELTIES)
        }
        unsure, sure = (sum(missed[band] for band in own) for own in (CONFIDENCE_BANDS[:2], CONFIDENCE_BANDS[-2:]))
        kind = max(KINDS, key=missed.__getitem__)
        sentences.append(
            f"Of {one.series.name}'s misses ({misses:,} in all), {unsure:.0%} came where the target was under 50% "
            f"sure, {sure:.0%} where it was at least 90% sure, and {missed[NOVELTIES[0]]:.0%} where the text repeats "
            f"the context. The kind of token missed most is {kind} ({missed[kind]:.0%})."
        )
    return sentences


def differences_of(results: list[Result]) -> list[tuple[Result, Row]]:
    """Each paired difference that these results lead. Only drafters of one run are paired."""
    return [
        (one, row)
        for one in results
        for row in one.run.summary["differences"]
        if all(row[name] == one[name] for name in ("drafter", "depth", "temperature", "mode"))
    ]


def _where(one: Result) -> str:
    return f"{describe_depths([one.named_depth])}, {describe_temperatures([one['temperature']])}"


def _where_all(ranked: list[Result]) -> str:
    """A series with a depth of its own has that in its name."""
    fixed = next((one for one in ranked if not one.own_depth or one["depth"] is None), None)
    return _where(fixed) if fixed else f"each one's own depth, {describe_temperatures([ranked[0]['temperature']])}"


def _ranking(ranked: list[Result]) -> str:
    def entry(one: Result) -> str:
        ends = one["acceptance_length_ci95"]
        return f"{one['acceptance_length']:.2f} for {one.drafter}" + (f" ({span(ends)})" if ends else "")

    brackets = " Brackets hold 95% intervals." * any(one["acceptance_length_ci95"] for one in ranked)
    return f"At {_where_all(ranked)}, the tokens per pass of the target are {listed(map(entry, ranked))}.{brackets}"


def _categories(ranked: list[Result]) -> Iterator[str]:
    for one in ranked:
        rows = sorted((row for row in one["by_category"] if row["rounds"]), key=lambda row: row["acceptance_length"])
        if len(rows) > 1:
            low, high = (
                f"{row['acceptance_length']:.2f} on {category_name(row['category'])} "
                f"({counted(row['prompts'], 'prompt')})"
                for row in (rows[0], rows[-1])
            )
            yield f"By category, {one.drafter} ranges from {low} to {high}."


def _differences(ranked: list[Result]) -> Iterator[str]:
    """Each drafter against the next in rank, and any other pair that cannot be told apart."""
    neighbours = {(high["drafter"], low["drafter"]) for high, low in pairwise(ranked)}
    for one, row in differences_of(ranked):
        if row["prompts"] < LEAST_PROMPTS_TO_TELL:
            yield f"With only {counted(row['prompts'], 'prompt')}, every difference between drafters is within noise."
            return
        if row["within_noise"] or (row["drafter"], row["against"]) in neighbours:
            yield (
                f"At {_where(one)}, {one.drafter} leads {one.series._replace(drafter=row['against']).method} "
                f"by {row['difference']:.2f} tokens a pass (paired 95% interval {span(row['difference_ci95'])})"
                + (": within noise." if row["within_noise"] else ".")
            )


def _best_depths(results: list[Result], brief: bool) -> Iterator[str]:
    several = len({one["temperature"] for one in results}) > 1
    for best, own in fastest_by_series(results):
        speed = f"{'an estimated' if best['speedup_estimated'] else 'a measured'} {best['speedup']:.2f}x"
        speed += ", so slower than plain decoding" * (best["speedup"] < 1)
        name = best.drafter + f" ({describe_temperatures([best['temperature']])})" * several
        if len(own) > 1:
            edge = " It is the deepest tried, so a deeper one may be faster." * (best is own[-1])
            tried = describe_depths(one["depth"] for one in own)
            yield f"Of {tried}, the best for {name} is {best['depth']}: {speed}.{edge}"
        elif not brief:
            where = f" at depth {best['depth']}" * (not best.own_depth)
            yield f"The speedup of {name}{where} is {speed}."


def _loops(ranked: list[Result]) -> Iterator[str]:
    if not (looping := [one for one in ranked if one["looping_outputs"]]):
        return
    counts = sorted({one["looping_outputs"] for one in looping})
    amount = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    verb = "loops" if counts == [1] else "loop"
    opening = f"{amount} of {counted(looping[0]['prompts'], 'output')} {verb}, which makes drafting easy."
    clean = [
        f"{one['acceptance_length_without_loops']:.2f} for {one.drafter}"
        for one in looping
        if one["acceptance_length_without_loops"] is not None
    ]
    yield opening + (f" Without loops, the length at {_where_all(ranked)} is {listed(clean)}." if clean else "")


def _sameness(results: list[Result]) -> Iterator[str]:
    checked = [one for one in results if one["depth"] and one["same_as_plain"] is not None]
    for one in (differing := [one for one in checked if one["same_as_plain"] < one["prompts"]]):
        yield (
            f"With {one.drafter} at depth {one['depth']}, only {one['same_as_plain']} of "
            f"{counted(one['prompts'], 'greedy output')} equal plain decoding's."
        )
    if checked and not differing:
        yield "Every greedy output equals plain decoding's, token for token."
