"""`theory`: what a constant alpha gives, with no model."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.files import require_writable
from mtpsim.results.alpha import alpha_for, expected_length, expected_speedup
from mtpsim.settings import FIGURE_SIZES, THEORY_DEPTHS, as_real, depth_list, one_of, whole_number

DEEPEST, DEAREST = 256, 1000


def theory(
    alpha: float | None = None,
    *,
    acceptance_length: float | None = None,
    at_depth: int | None = None,
    draft_cost: float = 0.0,
    verify_cost: float = 0.0,
    depths: str | int | Iterable[int] = THEORY_DEPTHS,
    out: str | os.PathLike[str] | None = None,
    size: str = "column",
) -> dict[str, Any]:
    """Expected length and speedup at each depth, for an alpha or for the one that gives a length at some depth."""
    if (alpha is None) == (acceptance_length is None) or (acceptance_length is None) != (at_depth is None):
        raise MtpsimError("give either --alpha, such as 0.8, or --acceptance-length with --at-depth")
    if at_depth is not None:
        at_depth = whole_number("--at-depth", at_depth, 1, DEEPEST)
        alpha = alpha_for(
            _between(f"at depth {at_depth}, --acceptance-length", acceptance_length, 1, at_depth + 1), at_depth
        )
    alpha, size = _between("--alpha", alpha, 0, 1), one_of("--size", size, FIGURE_SIZES)
    costs = {
        "draft_cost": _between("--draft-cost", draft_cost, 0, DEAREST),
        "verify_cost": _between("--verify-cost", verify_cost, 0, DEAREST),
    }
    rows = [
        {
            "depth": depth,
            "acceptance_length": expected_length(alpha, depth),
            "speedup": expected_speedup(alpha, depth, **costs),
        }
        for depth in depth_list(depths, DEEPEST)
    ]
    best = max(rows, key=lambda row: row["speedup"])
    answer = {"format": 1, "alpha": alpha, **costs, "best_depth": best["depth"], "results": rows}
    if out is not None:
        require_writable(folder := Path(out).expanduser())
        from mtpsim.report.theory_figures import write_theory

        write_theory(answer, folder, size)
    return answer


def _between(flag: str, value: object, least: float, most: float) -> float:
    if not least <= as_real(value) <= most:
        raise MtpsimError(f"{flag} is {value!r}; give a number from {least} to {most}")
    return as_real(value)
