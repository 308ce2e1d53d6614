"""What a constant alpha predicts for each drafter, and where the measurement leaves that."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mtpsim.report.lengths import NEW_TEXT
from mtpsim.report.series import Result, by_series
from mtpsim.results.alpha import alpha_for, expected_length
from mtpsim.results.schema import ResultRow

LEAST_GAP = 0.02  # of the acceptance length


class Prediction(NamedTuple):
    alpha: float  # at the shallowest depth
    results: list[Result]


def constant_alpha(results: Iterable[Result]) -> list[Prediction]:
    """For chains of a fixed depth. A run that records no alpha gets the one that its length implies."""
    chains = (result for result in results if result.depth and not result.own_depth and not result.row.tree)
    return [Prediction(_alpha(group[0]), group) for group in by_series(chains).values()]


def _alpha(result: Result) -> float:
    if result.drawn == NEW_TEXT:  # the run's alpha is over all text
        return alpha_for(result.row.acceptance_length_new_text or 1, result.policy.depth)
    return result.row.alpha or alpha_for(result.acceptance_length, result.policy.depth)


def departures(results: Iterable[Result]) -> Iterator[str]:
    for alpha, group in constant_alpha(results):
        if len(group) < 2:
            continue
        opening = f"A constant alpha of {alpha:.2f}, which {group[0].drafter} has at depth {group[0].depth},"
        first = next((result for result in group if _departs(result, alpha)), None)
        if first is None:
            yield f"{opening} predicts its length at every depth to within the interval or {LEAST_GAP:.0%}."
            continue
        last = group[-1]
        is_above = first.acceptance_length > expected_length(alpha, first.policy.depth)
        cause = "drafts that follow an accepted one are accepted more often" if is_above else _why_below(last.row)
        yield (
            f"{opening} predicts {expected_length(alpha, last.policy.depth):.2f} at depth {last.depth}, where it has "
            f"{last.acceptance_length:.2f}. The measurement lies {'above' if is_above else 'below'} the prediction "
            f"from depth {first.depth}: {cause}."
        )


def _why_below(row: ResultRow) -> str:
    if row.proposed and row.proposed < 0.9 * row.policy.depth * (row.rounds or 0):
        return "many rounds draft less than the full depth"
    shares = row.position_acceptance
    if shares and shares[0] and sum(shares[1:]) < shares[0] * sum(shares[:-1]):
        return "later drafts are accepted less often than the first"
    return "deeper rounds more often start just after a miss, where the text is harder"


def _departs(result: Result, alpha: float) -> bool:
    length = result.acceptance_length
    predicted = expected_length(alpha, result.policy.depth)
    low, high = result.row.acceptance_length_ci95 or (length, length)
    return not low <= predicted <= high and abs(predicted - length) > LEAST_GAP * length
