"""Which categories of prompts have enough behind them to be shown."""

from collections.abc import Sequence
from typing import NamedTuple

from mtpsim.report.series import Result
from mtpsim.results.schema import CategoryRow, known

MOST_CATEGORIES = 30  # in a figure, and in the terminal


class Categories(NamedTuple):
    shown: list[str | None]  # in the order of the prompts
    left_out: str  # a sentence on the others, if there are any


def large_categories(result: Result) -> list[CategoryRow]:
    """One prompt says nothing of its kind, and has no interval."""
    return [row for row in result.row.by_category if all(result.drawn.of(row))]


def categories_of(results: Sequence[Result], most: int | None = None) -> Categories:
    every = {row.category for result in results for row in result.row.by_category}
    sizes = {row.category: known(row.prompts) for result in results for row in large_categories(result)}
    largest = sorted(sizes, key=lambda category: -sizes[category])[:most]
    shown = [category for category in sizes if category in largest]
    if len(shown) == len(every):
        return Categories(shown, "")
    which = "the largest" if len(shown) < len(sizes) else "those that rest on several prompts"
    return Categories(shown, f"This shows {len(shown):,} of {len(every):,} categories: {which}.")


def extreme_categories(result: Result) -> list[CategoryRow]:
    """Those with the lowest and the highest acceptance length. It is empty unless there are several."""
    rows = sorted(large_categories(result), key=lambda row: known(row.acceptance_length))
    return [rows[0], rows[-1]] if len(rows) > 1 else []
