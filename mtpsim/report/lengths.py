"""Which acceptance length a figure draws: that over all text, or that on new text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mtpsim.report.overlay import Result
from mtpsim.results.run import Row

DRAWN = "drawn_length"  # the field that `Length.drawn` adds to a row, beside DRAWN + "_ci95"


class Length(NamedTuple):
    field: str
    rounds: str  # the field that counts its rounds
    label: str
    meaning: str  # for a caption

    @property
    def short_label(self) -> str:
        """For a low panel."""
        return self.label.replace(" on ", "\non ")

    def drawn(self, results: Iterable[Result]) -> list[Result]:
        """A result whose length on new text is not known keeps that over all text, and its name says so."""
        return [self._drawn(result) for result in results]

    def _drawn(self, result: Result) -> Result:
        length = self if self.is_known(result) else ALL_TEXT
        series = result.series
        if length != self:
            series = series._replace(mode=", ".join(filter(None, [series.mode, "all text"])))
        categories = [length._marked(row) for row in result["by_category"]]
        return replace(result, series=series, row=length._marked(result.row) | {"by_category": categories})

    def _marked(self, row: Row) -> Row:
        figures = {DRAWN: row[self.field], f"{DRAWN}_ci95": row[f"{self.field}_ci95"], "drawn_rounds": row[self.rounds]}
        return row | figures | {"drawn_field": self.field}

    def is_known(self, result: Result) -> bool:
        return self == ALL_TEXT or result[self.rounds] is not None

    def among(self, results: Sequence[Result]) -> "Length":
        """Itself, unless it is known for none of these."""
        return self if any(map(self.is_known, results)) else ALL_TEXT


ALL_TEXT = Length("acceptance_length", "rounds", "Acceptance length", "")
NEW_TEXT = Length(
    "acceptance_length_new_text",
    "rounds_new_text",
    "Acceptance length on new text",
    "Rounds that start in the midst of repeating the prompt or the answer so far are left out.",
)
LENGTHS = {"all-text": ALL_TEXT, "new-text": NEW_TEXT}


def length_row(key: Row, figures: Row) -> Row:
    """For a figure's CSV file, which has both lengths and names the one that was drawn."""
    low, high = figures["acceptance_length_ci95"] or (None, None)
    others = (
        "acceptance_length_without_loops",
        "copied_share",
        NEW_TEXT.field,
        f"{NEW_TEXT.field}_ci95",
        "drawn_field",
    )
    return {
        **key,
        **{name: figures[name] for name in ("prompts", "rounds", "acceptance_length")},
        "ci95_low": low,
        "ci95_high": high,
        **{name: figures[name] for name in others},
    }
