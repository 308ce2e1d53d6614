"""Which acceptance length a figure draws: that over all text, or that on new text."""

from collections.abc import Iterable
from typing import NamedTuple

from mtpsim.results.schema import Lengths, Row, columns

LEAST_IN_A_BIN = 20  # the rounds or drafts behind a point that is shown


class Estimate(NamedTuple):
    value: float | None
    interval: list[float] | None


class Length(NamedTuple):
    field: str  # its column in a CSV file
    rounds_field: str  # the column that counts its rounds
    label: str
    meaning: str  # for a caption

    @property
    def short_label(self) -> str:
        """For a low panel."""
        return self.label.replace(" on ", "\non ")

    def of(self, figures: Lengths) -> Estimate:
        if self == NEW_TEXT:
            return Estimate(figures.acceptance_length_new_text, figures.acceptance_length_new_text_ci95)
        return Estimate(figures.acceptance_length, figures.acceptance_length_ci95)

    def is_known(self, figures: Lengths) -> bool:
        return self == ALL_TEXT or figures.rounds_new_text is not None

    def among(self, rows: Iterable[Lengths]) -> "Length":
        """This length, or that over all text if none of the rows has this one."""
        return self if any(map(self.is_known, rows)) else ALL_TEXT

    def csv_columns(self, figures: Lengths) -> Row:
        """A figure's CSV file has both lengths, and names the one that was drawn."""
        low, high = figures.acceptance_length_ci95 or (None, None)
        return {
            **columns(figures, "prompts", "rounds", "acceptance_length"),
            "ci95_low": low,
            "ci95_high": high,
            **columns(figures, "acceptance_length_without_loops", "copied_share"),
            **columns(figures, "acceptance_length_new_text", "acceptance_length_new_text_ci95"),
            "drawn_field": self.field,
        }


ALL_TEXT = Length("acceptance_length", "rounds", "Acceptance length", "")
NEW_TEXT = Length(
    "acceptance_length_new_text",
    "rounds_new_text",
    "Acceptance length on new text",
    "Rounds that start in the midst of repeating the prompt or the answer so far are left out.",
)
LENGTHS = {"all-text": ALL_TEXT, "new-text": NEW_TEXT}
