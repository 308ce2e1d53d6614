"""What one check found."""

from typing import NamedTuple

import torch

PASSED = "passed"
ROUNDING = "rounding"
FAILED = "failed"
SKIPPED = "skipped"
# Of the larger logit. Float32 sums in another order move a logit by about a hundredth of this.
TOLERANCE = 2e-4


class Outcome(NamedTuple):
    check: str
    drafter: str | None
    status: str
    detail: str
    position: int | None = None  # of the first token that differs, from 0 in the answer
    margin: float | None = None  # between the two logits there


def tolerance(dtype: torch.dtype) -> float:
    """In 16 bits, a logit is itself rounded, and so is all that it comes from."""
    return max(TOLERANCE, 4 * torch.finfo(dtype).eps)


def within_rounding(first: float, second: float, dtype: torch.dtype) -> bool:
    return abs(first - second) <= tolerance(dtype) * max(1.0, abs(first), abs(second))
