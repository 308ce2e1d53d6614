"""How many prompts it takes to state each acceptance length, and each lead, to within a chosen margin."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from mtpsim.errors import MtpsimError
from mtpsim.report.drafter_notes import drafter_record
from mtpsim.report.ranking import differences_of, lossless_among, ranked_by_length
from mtpsim.report.series import Result
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, prompts_needed
from mtpsim.settings import as_real

DEFAULT_MARGIN = 0.1  # in acceptance length: half the width of a 95% interval
MARGINS = (0.001, 10)


class Claim(NamedTuple):
    result: Result
    rival: str | None  # the name of the drafter that it leads, if the claim is of a lead
    value: float
    interval: list[float]
    prompts_needed: int


def checked_margin(margin: object) -> float:
    if margin is None:
        return DEFAULT_MARGIN
    if not MARGINS[0] <= as_real(margin) <= MARGINS[1]:
        raise MtpsimError(f"--margin is {margin!r}; give a number from {MARGINS[0]} to {MARGINS[1]}, such as 0.05")
    return as_real(margin)


def claims_of(results: Sequence[Result], margin: float) -> Iterator[Claim]:
    """Each one's length, and then its lead over the next in rank in its own run.

    A drafter that remembers earlier requests is left out, since its length grows with the number of prompts.
    """
    ranked = [
        result
        for result in ranked_by_length(results)
        if (result.row.prompts or 0) >= LEAST_PROMPTS_TO_TELL
        and not drafter_record(result.run, result.row.drafter).memory
    ]

    def claim(result: Result, rival: str | None, value: float, ends: list[float]) -> Claim:
        needed = prompts_needed(ends, result.row.prompts or 0, margin)
        return Claim(result, rival, value, ends, int(float(f"{needed:.2g}")))  # it is not known to more digits

    for result in ranked:
        if ends := result.row.acceptance_length_ci95:
            yield claim(result, None, result.acceptance_length, ends)
    for high, low in pairwise(lossless_among(ranked)):
        for result, lead in differences_of([high, low]):
            if result is high and low.run is high.run and lead.difference_ci95:
                yield claim(
                    high, high.series._replace(drafter=lead.against).method, lead.difference, lead.difference_ci95
                )
