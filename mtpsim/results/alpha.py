"""If each tested draft is accepted with one probability, alpha (Leviathan et al., 2023)."""

from collections.abc import Sequence

ROUNDING = 0.002  # of the rates that engines print


def expected_length(alpha: float, depth: int) -> float:
    """(1 - alpha^(depth + 1)) / (1 - alpha), as a sum so that alpha may be 1."""
    return sum(alpha**accepted for accepted in range(depth + 1))


def expected_speedup(alpha: float, depth: int, draft_cost: float, verify_cost: float) -> float:
    """Both costs are for one draft, relative to a plain step."""
    return expected_length(alpha, depth) / (1 + depth * (draft_cost + verify_cost))


def alpha_for(length: float, depth: int) -> float:
    low = 0.0
    high = 1.0
    for _ in range(50):
        middle = (low + high) / 2
        if expected_length(middle, depth) < length:
            low = middle
        else:
            high = middle
    return round(low, 12)


def alpha_from_positions(shares: Sequence[float] | None, rate: float | None) -> float | None:
    """Rates by position tell how many drafts were tested only if every round drafted a chain to the full depth."""
    if not shares or rate is None or abs(rate - sum(shares) / len(shares)) > ROUNDING:
        return None
    return float(sum(shares) / (1 + sum(shares[:-1])))
