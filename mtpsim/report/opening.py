"""How the page opens: at most five findings."""

from collections.abc import Iterator
from itertools import pairwise

from mtpsim.report.batches import batch_curves, describe_break_even
from mtpsim.report.captions import common_to
from mtpsim.report.categories import extreme_categories
from mtpsim.report.conditions import by_conditions, describe_unlike
from mtpsim.report.damage import describe_damage
from mtpsim.report.findings import caveats, where_all
from mtpsim.report.overlay import Overlay
from mtpsim.report.precisions import describe_pairs
from mtpsim.report.ranking import (
    differences_of,
    fastest_by_series,
    lossless_among,
    overlap,
    ranked_by_length,
    within_noise_of,
)
from mtpsim.report.series import Result, by_group, by_series
from mtpsim.report.words import (
    category_name,
    describe_depths,
    describe_temperatures,
    listed,
    one_line,
    prefill_matters,
    sentences,
    span,
)

MOST_FINDINGS = 5


def key_findings(overlay: Overlay) -> list[str]:
    alike = by_conditions(overlay.by_depth)
    if not alike:
        return []
    groups = {group[0].series.label: group for group in by_group(overlay.results)}
    warned = {label: caveats(_ranked(overlay, group), group) for label, group in groups.items()}
    warnings = common_to(list(warned.values()))
    for label, own in warned.items():
        if rest := sentences(*(warning for warning in own if warning not in warnings)):
            warnings.append(f"{label}: {rest}" if label else rest)
    room = MOST_FINDINGS - bool(warnings)
    if len(alike) == 1:
        ranked = _ranked(overlay, alike[0])
        said = [*_winner(ranked), *_fastest(alike[0]), *describe_damage(overlay.focused)[:1], *_break_evens(overlay)]
        said += [*_sampling(overlay, ranked), *_ties(ranked), *_range(ranked)]
    else:
        said = _of_unlike_runs(overlay, alike, room)
    return [one_line(finding) for finding in [*said[:room], sentences(*warnings)] if finding]


def _ranked(overlay: Overlay, results: list[Result]) -> list[Result]:
    return ranked_by_length(lossless_among([result for result in overlay.focused if result in results]))


def _of_unlike_runs(overlay: Overlay, alike: list[list[Result]], room: int) -> list[str]:
    """Each set of like results gets a finding of its own, and those for which there is no room share the last."""
    paired = [pair.before for pair in overlay.precision_pairs]
    leaders = [best for results in alike for best in _ranked(overlay, [one for one in results if one in paired])[:1]]
    pairs = [pair for pair in overlay.precision_pairs if pair.before in leaders]
    said = [sentences(describe_unlike([results[0] for results in alike]), *describe_pairs(pairs))]
    said += [sentences(*_winner(_ranked(overlay, results)), *_fastest(results)) for results in alike]
    said = list(filter(None, said))
    return [*said[: room - 1], *filter(None, [sentences(*said[room - 1 :])]), *_break_evens(overlay)]


def _with_interval(value: float | None, ends: list[float] | None, unit: str = "") -> str:
    return f"{value:.2f}{unit}" + (f" (95% interval {span(ends)})" if ends else "")


def _are_tied(high: Result, low: Result) -> bool:
    """Within a run they are compared prompt by prompt. Between runs, intervals that overlap are all there is."""
    if high.run is low.run and high.row.mode == low.row.mode:
        for result, lead in differences_of([high, low]):
            if result is high:
                return lead.within_noise
    return overlap(high.row.acceptance_length_ci95, low.row.acceptance_length_ci95)


def _winner(ranked: list[Result]) -> Iterator[str]:
    if not ranked:
        return
    best = ranked[0]
    length = _with_interval(best.acceptance_length, best.row.acceptance_length_ci95)
    if len(ranked) == 1:
        yield f"At {where_all(ranked)}, {best.series.name} emits {length} tokens for each pass of the target."
        return
    lead = best.acceptance_length - ranked[1].acceptance_length
    yield (
        f"At {where_all(ranked)}, {best.series.name} has the most drafts accepted: "
        f"{length} tokens for each pass of the target, {lead:.2f} more than {ranked[1].series.name}"
        + (", which is within noise." if _are_tied(best, ranked[1]) else ".")
    )


def _fastest(results: list[Result]) -> Iterator[str]:
    ranked = sorted(fastest_by_series(lossless_among(results)), key=lambda pair: -pair[0].speedup)
    if not ranked:
        return
    best, group = ranked[0]
    row = best.row
    speed = _with_interval(row.speedup, row.speedup_ci95, "x")
    speed = f"an estimated {speed}" if row.speedup_estimated else f"a measured {speed}"
    opening = f"Nothing beats plain decoding{best.at_batch or ' here'}. " if best.speedup < 1 else ""
    where = "" if best.own_depth else f" at depth {best.depth}"
    sentence = (
        f"{opening}The fastest{best.at_batch} is {best.series.name}{where}, with {speed} the speed of plain decoding."
    )
    if prefill_matters(row):
        of_a_request = _with_interval(row.request_speedup, row.request_speedup_ci95, "x")
        sentence += f" With the prefill counted, a request gets {of_a_request}."
    if ties := [other.depth for other in within_noise_of(best, group)]:
        sentence += f" Its speed at {describe_depths(ties)} is within noise of that."
    if len(ranked) > 1:
        second, _ = ranked[1]
        close = ", and their intervals overlap" if overlap(row.speedup_ci95, second.row.speedup_ci95) else ""
        sentence += f" Next is {second.series.name}{second.at_batch}, at {second.speedup:.2f}x{close}."
    yield sentence


def _break_evens(overlay: Overlay) -> Iterator[str]:
    curves = batch_curves(result for result in overlay.results if result.temperature == overlay.temperature)
    if curves:
        yield " ".join(describe_break_even(curve, curve.series.name) for curve in curves)


def _sampling(overlay: Overlay, ranked: list[Result]) -> Iterator[str]:
    groups = by_series(overlay.by_temperature)
    pairs = [(group[0], group[-1]) for result in ranked if len(group := groups.get(result.series, [])) > 1]
    if not pairs:
        return
    temperatures = [result.temperature for result in pairs[0]]
    pairs = [pair for pair in pairs if [result.temperature for result in pair] == temperatures]
    changes = listed(
        f"{high.acceptance_length / low.acceptance_length - 1:+.0%} for {low.series.name}" for low, high in pairs
    )
    before, after = (ranked_by_length(side)[0].series for side in zip(*pairs, strict=True))
    first, second = (describe_temperatures([value]) for value in temperatures)
    lead = "" if before == after else f" The lead passes to {after.name}."
    yield f"From {first} to {second}, the acceptance length changes by {changes}.{lead}"


def _ties(ranked: list[Result]) -> Iterator[str]:
    if len(ranked) < 3 or not all(result.row.acceptance_length_ci95 for result in ranked):
        return
    ties = [f"{high.series.name} and {low.series.name}" for high, low in pairwise(ranked) if _are_tied(high, low)]
    order = ", ".join(f"{result.series.name} {result.acceptance_length:.2f}" for result in ranked)
    noise = f"Within noise of each other: {'; '.join(ties)}." if ties else "Each gap is larger than the noise."
    yield f"By acceptance length, the order is {order}. {noise}"


def _range(ranked: list[Result]) -> Iterator[str]:
    if ranked and (extremes := extreme_categories(ranked[0])):
        low, high = (f"{row.acceptance_length:.2f} on {category_name(row.category)}" for row in extremes)
        yield f"By kind of prompt, {ranked[0].series.name} ranges from {low} to {high}."
