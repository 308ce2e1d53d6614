"""What run.json and summary.json must hold, so that a damaged one is named before anything is drawn from it."""

import math
from typing import Any

# A shape is a type, a dict of shapes, a list of one shape, or a tuple of shapes of which one must fit.
_NUMBER = (float, None)
_ENDS = ([float], None)
_LENGTHS = {
    **dict.fromkeys(("prompts", "rounds"), int),
    **dict.fromkeys(("acceptance_length", "acceptance_length_without_loops"), _NUMBER),
    "acceptance_length_ci95": _ENDS,
}
_COMBINATION = {"drafter": str, "depth": int, "temperature": float}
_ROW = {
    **_COMBINATION,
    **_LENGTHS,
    **dict.fromkeys(("acceptance_rate", "tokens_per_second", "speedup", "same_as_plain"), _NUMBER),
    **dict.fromkeys(("first_token_seconds", "draft_seconds_per_round"), _NUMBER),
    **{"position_acceptance": ([float], None), "conditional_acceptance": ([_NUMBER], None)},
    **{"looping_outputs": int, "round_length_histogram": [int], "speedup_estimated": bool},
    "by_category": [{"category": (str, None), **_LENGTHS}],
}
_DIFFERENCE = {"against": str, "prompts": int, "difference": float, "difference_ci95": _ENDS, "within_noise": bool}
_SUMMARY = {"results": [_ROW], "differences": [_COMBINATION | _DIFFERENCE]}
_SETTINGS = {"max_new_tokens": int, "top_p": float, "top_k": int, "seed": int, "greedy_drafts": bool, "raw": bool}
_ABOUT = {
    "prompt_source": (str, None),
    "request": {
        **{"mode": str, "runner": str, "settings": _SETTINGS},
        **{"model": {"name": str}, "prompts": {"count": int}, "drafters": [{"name": str}]},
    },
    "machine": {"processor": str, "threads": int, "vector_instructions": (str, None), "accelerator": (str, None)},
}
_IMPORTED_ABOUT = {"prompt_source": str, "request": {"source": str, "model": {"name": (str, None)}}, "machine": None}
_IMPORTED_ROW = {
    **{name: (shape, None) for name, shape in _ROW.items()},
    **{"drafter": str, "method": str, "speedup": None, "by_category": [None]},
}
_IMPORTED_SUMMARY = {"results": [_IMPORTED_ROW], "differences": [None]}


def check_shapes(about: dict[str, Any], summary: dict[str, Any]) -> None:
    """Raises ValueError. Fields that are not named here may hold anything."""
    imported = isinstance(about.get("request"), dict) and about["request"].get("mode") == "import"
    about_shape, summary_shape = (_IMPORTED_ABOUT, _IMPORTED_SUMMARY) if imported else (_ABOUT, _SUMMARY)
    if where := _misfit(about, about_shape, "run.json:") or _misfit(summary, summary_shape, "summary.json:"):
        raise ValueError(f"{where.replace(':.', ': ', 1)} is missing or of the wrong type")
    if not summary["results"]:
        raise ValueError("summary.json has no results")
    for index, row in enumerate(summary["results"]):
        if not isinstance(row.get("mode", ""), str) or not (_consistent_import if imported else _consistent)(row):
            raise ValueError(f"summary.json: the figures of results[{index}] do not fit together")


def _consistent(row: dict[str, Any]) -> bool:
    counts, parts = row["round_length_histogram"], [row, *row["by_category"]]
    by_position = (row["position_acceptance"], row["conditional_acceptance"])
    return (
        (len(counts), sum(counts)) == (row["depth"] + 1, row["rounds"])
        and (not row["rounds"] or all(own is not None and len(own) == row["depth"] for own in by_position))
        and all((part["acceptance_length"] is None) == (part["rounds"] == 0) for part in parts)
        and all(len(part["acceptance_length_ci95"] or "lh") == 2 for part in parts)
        and (not row["speedup"] or bool(row["tokens_per_second"]))
    )


def _consistent_import(row: dict[str, Any]) -> bool:
    shares, conditional, counts = (
        row[name] for name in ("position_acceptance", "conditional_acceptance", "round_length_histogram")
    )
    by_position = shares is None or len(shares) == len(conditional or []) == row["depth"]
    return by_position and (counts is None or (len(counts) - 1, sum(counts) or -1) == (row["depth"], row["rounds"]))


def _misfit(value: Any, shape: Any, where: str) -> str | None:
    if isinstance(shape, tuple):
        return where if all(_misfit(value, one, where) for one in shape) else None
    if isinstance(shape, dict) and isinstance(value, dict):
        parts = (_misfit(value.get(name, ...), own, f"{where}.{name}") for name, own in shape.items())
    elif isinstance(shape, list) and isinstance(value, list):
        parts = (_misfit(one, shape[0], f"{where}[{index}]") for index, one in enumerate(value))
    elif shape is float:
        return None if type(value) in (int, float) and math.isfinite(value) else where
    else:
        return None if value is shape or type(value) is shape else where
    return next(filter(None, parts), None)
