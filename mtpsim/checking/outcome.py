"""What one check found."""

from typing import NamedTuple

PASSED, ROUNDING, FAILED, SKIPPED = "passed", "rounding", "failed", "skipped"
# Of the larger logit. Float32 sums in another order move a logit by about a hundredth of this.
TOLERANCE = 2e-4


class Outcome(NamedTuple):
    check: str
    drafter: str | None
    status: str
    detail: str
    position: int | None = None  # of the first token that differs, from 0 in the answer
    margin: float | None = None  # between the two logits there


def within_rounding(first: float, second: float) -> bool:
    return abs(first - second) <= TOLERANCE * max(1.0, abs(first), abs(second))
