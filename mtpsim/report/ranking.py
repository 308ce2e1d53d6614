"""Which result is best, and which cannot be told from it."""

from collections.abc import Iterable, Sequence

from mtpsim.report.series import Result, Series
from mtpsim.results.schema import Difference


def lossless_among(results: Sequence[Result]) -> list[Result]:
    """Drafters are ranked under the lossless rule, if they ran under it. A lossy rule can buy any acceptance."""
    return [result for result in results if not result.row.lossy_rule] or list(results)


def ranked_by_length(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -result.acceptance_length)


def fastest_by_series(results: Iterable[Result]) -> list[tuple[Result, list[Result]]]:
    """For each series at each temperature and batch size: its fastest depth, and all of its depths."""
    groups: dict[tuple[float | None, int | None, Series], list[Result]] = {}
    for result in results:
        if result.depth and result.is_timed:
            groups.setdefault((result.temperature, result.row.batch, result.series), []).append(result)
    return [(max(group, key=lambda result: result.speedup), group) for group in groups.values()]


def differences_of(results: list[Result]) -> list[tuple[Result, Difference]]:
    """Each paired difference that these results lead. Only drafters of one run are paired."""
    shown = {result.row.drafter for result in results}
    return [
        (result, lead)
        for result in results
        for lead in result.run.figures.differences
        if lead.combination == result.row.combination and lead.against in shown
    ]


def overlap(higher: list[float] | None, lower: list[float] | None) -> bool:
    """Whether the intervals of a higher and a lower figure meet."""
    return bool(higher and lower and lower[1] >= higher[0])


def within_noise_of(best: Result, others: Iterable[Result]) -> list[Result]:
    """Depths of one run are compared prompt by prompt.

    Between runs, intervals that overlap are all there is to go by.
    """

    def is_close(other: Result) -> bool:
        if other.run is best.run and best.row.depths_within_noise is not None:
            return other.depth in best.row.depths_within_noise
        return overlap(best.row.speedup_ci95, other.row.speedup_ci95)

    return [other for other in others if other is not best and is_close(other)]
