"""What every reader returns, and the parts of reading that they share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from mtpsim.results.records import ratio

NUMBER = r"(\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|nan)"
SHORTEST_ANSWERS = 20  # tokens, on average, where a source does not count its requests


class Line(NamedTuple):
    number: int
    text: str


class BadLineError(Exception):
    def __init__(self, line: Line, cause: str) -> None:
        super().__init__(f"line {line.number} {cause}")


class Setup(NamedTuple):
    """What a server logs of itself as it starts."""

    model: str | None = None
    drafter: str | None = None
    depth: int | None = None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one model and drafter at one depth. None is what the source does not give."""

    method: str  # how its lines were combined
    model: str | None = None
    drafter: str | None = None
    depth: int | None = None
    rounds: int | None = None
    proposed: int | None = None
    accepted: int | None = None
    acceptance_length: float | None = None
    acceptance_rate: float | None = None
    position_acceptance: list[float] | None = None
    round_length_histogram: list[int] | None = None
    tokens_per_second: float | None = None


def parsed(pattern: re.Pattern[str], line: Line) -> re.Match[str]:
    if not (match := pattern.search(line.text)):
        raise BadLineError(line, "is cut off or in an unknown form")
    return match


def require_fit(line: Line, fits: object) -> None:
    if not fits:
        raise BadLineError(line, "has figures that do not fit together")


class Stretch(NamedTuple):
    """An interval, a request or a benchmark."""

    accepted: int
    proposed: int
    rounds: float | None
    shares: list[float]  # of rounds, that got past each position


def pooled(stretches: Sequence[Stretch], depth: int | None, method: str) -> Figures:
    accepted = sum(each.accepted for each in stretches)
    proposed = sum(each.proposed for each in stretches)
    known = [(each, each.rounds) for each in stretches if each.rounds]
    # One that does not tell its rounds, as when nothing was accepted, is taken to draft as deep as the others.
    rounds = ratio(proposed * sum(count for _, count in known), sum(each.proposed for each, _ in known))
    shares = None
    if rounds and depth and all(each.shares for each, _ in known):
        padded = [[*each.shares, *[0.0] * depth] for each, _ in known]
        weights = [count for _, count in known]
        shares = [fmean([row[at] for row in padded], weights) * sum(weights) / rounds for at in range(depth)]
    return Figures(
        method=method,
        depth=depth,
        rounds=round(rounds) if rounds else None,
        proposed=proposed,
        accepted=accepted,
        acceptance_length=1 + accepted / rounds if rounds else None,
        acceptance_rate=accepted / proposed,
        position_acceptance=shares,
    )


def with_undrafted_steps(figures: Figures, generated: int | None, requests: int | None) -> Figures:
    """Engines count only the steps that had a draft. Every other token but a request's first took a step too."""
    if not generated or not figures.rounds or figures.accepted is None:
        return figures
    undrafted = generated - (requests or 0) - figures.accepted - figures.rounds
    if undrafted <= (generated / SHORTEST_ANSWERS if requests is None else 0):
        return figures
    rounds = figures.rounds + undrafted
    shares = figures.position_acceptance
    histogram = figures.round_length_histogram
    doubt = ", among them each request's first token" if requests is None else ""
    return replace(
        figures,
        method=f"{figures.method}; {undrafted:,} steps without a draft count as rounds{doubt}",
        rounds=rounds,
        acceptance_length=1 + figures.accepted / rounds,
        position_acceptance=shares and [share * figures.rounds / rounds for share in shares],
        round_length_histogram=histogram and [histogram[0] + undrafted, *histogram[1:]],
    )


def is_falling(shares: Sequence[float]) -> bool:
    return list(shares) == sorted(shares, reverse=True) and all(0 <= share <= 1 for share in shares)


def blocks(lines: Sequence[Line], pattern: re.Pattern[str]) -> list[tuple[Line, dict[str, float]]]:
    """Reports of a name and a number on each line, with the line that each starts on.

    A repeated name starts the next.
    """
    found: list[tuple[Line, dict[str, float]]] = []
    for line in lines:
        name, value = parsed(pattern, line).groups()
        if not found or name in found[-1][1]:
            found.append((line, {}))
        found[-1][1][name] = float(value)
    return found
