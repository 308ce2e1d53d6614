"""What a constant alpha predicts for each drafter, and where the measurement leaves that."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mtpsim.report.lengths import NEW_TEXT
from mtpsim.report.overlay import Result, by_series
from mtpsim.results.alpha import alpha_for, expected_length

LEAST_GAP = 0.02  # of the acceptance length


class Prediction(NamedTuple):
    alpha: float  # at the shallowest depth
    results: list[Result]


def constant_alpha(results: Iterable[Result]) -> list[Prediction]:
    """For chains of a fixed depth. A run that records no alpha gets the one that its length implies."""
    chains = (result for result in results if result["depth"] and not result.own_depth and not result["tree"])
    return [Prediction(_alpha(group[0]), group) for group in by_series(chains).values()]


def _alpha(result: Result) -> float:
    if result.row.get("drawn_field") == NEW_TEXT.field:  # the run's alpha is over all text
        return alpha_for(result[NEW_TEXT.field] or 1, result["depth"])
    return float(result["alpha"] or alpha_for(result["acceptance_length"], result["depth"]))


def departures(results: Iterable[Result]) -> Iterator[str]:
    for alpha, group in (prediction for prediction in constant_alpha(results) if len(prediction.results) > 1):
        opening = f"A constant alpha of {alpha:.2f}, which {group[0].drafter} has at depth {group[0]['depth']},"
        if (first := next((result for result in group if _departs(result, alpha)), None)) is None:
            yield f"{opening} predicts its length at every depth to within the interval or {LEAST_GAP:.0%}."
            continue
        last, is_above = group[-1], first["acceptance_length"] > expected_length(alpha, first["depth"])
        if is_above:
            cause = "drafts that follow an accepted one are accepted more often"
        elif last["proposed"] and last["proposed"] < 0.9 * last["depth"] * last["rounds"]:
            cause = "many rounds draft less than the full depth"
        elif (shares := last["position_acceptance"]) and shares[0] and sum(shares[1:]) < shares[0] * sum(shares[:-1]):
            cause = "later drafts are accepted less often than the first"
        else:
            cause = "deeper rounds more often start just after a miss, where the text is harder"
        yield (
            f"{opening} predicts {expected_length(alpha, last['depth']):.2f} at depth {last['depth']}, where it has "
            f"{last['acceptance_length']:.2f}. The measurement lies {'above' if is_above else 'below'} the prediction "
            f"from depth {first['depth']}: {cause}."
        )


def _departs(result: Result, alpha: float) -> bool:
    length, predicted = result["acceptance_length"], expected_length(alpha, result["depth"])
    low, high = result["acceptance_length_ci95"] or (length, length)
    return bool(not low <= predicted <= high and abs(predicted - length) > LEAST_GAP * length)
