"""What every reader returns, and the parts of reading that they share."""

from dataclasses import dataclass
from typing import NamedTuple

NUMBER = r"(\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|nan)"


class Line(NamedTuple):
    number: int
    text: str


class BadLineError(Exception):
    def __init__(self, line: Line, cause: str) -> None:
        super().__init__(f"line {line.number} {cause}")


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one model at one depth. None is what the source does not give."""

    method: str  # how its lines were combined
    model: str | None = None
    depth: int | None = None
    rounds: int | None = None
    proposed: int | None = None
    accepted: int | None = None
    acceptance_length: float | None = None
    acceptance_rate: float | None = None
    position_acceptance: list[float] | None = None
    round_length_histogram: list[int] | None = None
