"""`theory`: what a constant alpha gives, with no model."""

from pathlib import Path
from typing import Any

from mtpsim.api.requests import TheoryRequest, takes
from mtpsim.errors import MtpsimError
from mtpsim.files import require_writable
from mtpsim.results.alpha import alpha_for, expected_length, expected_speedup
from mtpsim.settings import FIGURE_SIZES, as_real, depth_list, one_of, whole_number

DEEPEST = 256
HIGHEST_COST = 1000


@takes(TheoryRequest)
def theory(request: TheoryRequest) -> dict[str, Any]:
    """Expected length and speedup at each depth, for an alpha or for the one that gives a length at some depth."""
    alpha = _alpha(request)
    size = one_of("--size", request.size, FIGURE_SIZES)
    costs = {
        "draft_cost": _between("--draft-cost", request.draft_cost, 0, HIGHEST_COST),
        "verify_cost": _between("--verify-cost", request.verify_cost, 0, HIGHEST_COST),
    }
    rows = [
        {
            "depth": depth,
            "acceptance_length": expected_length(alpha, depth),
            "speedup": expected_speedup(alpha, depth, **costs),
        }
        for depth in depth_list(request.depths, DEEPEST)
    ]
    best = max(rows, key=lambda row: row["speedup"])
    answer = {"format": 1, "alpha": alpha, **costs, "best_depth": best["depth"], "results": rows}
    if request.out is not None:
        folder = Path(request.out).expanduser()
        require_writable(folder)
        from mtpsim.report.figures.theory import write_theory

        write_theory(answer, folder, size)
    return answer


def _alpha(request: TheoryRequest) -> float:
    length = request.acceptance_length
    if (request.alpha is None) == (length is None) or (length is None) != (request.at_depth is None):
        raise MtpsimError("give either --alpha, such as 0.8, or --acceptance-length with --at-depth")
    if request.at_depth is None:
        return _between("--alpha", request.alpha, 0, 1)
    depth = whole_number("--at-depth", request.at_depth, 1, DEEPEST)
    return alpha_for(_between(f"at depth {depth}, --acceptance-length", length, 1, depth + 1), depth)


def _between(flag: str, value: object, least: float, most: float) -> float:
    if not least <= as_real(value) <= most:
        raise MtpsimError(f"{flag} is {value!r}; give a number from {least} to {most}")
    return as_real(value)
