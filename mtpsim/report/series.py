"""A row of a run with the series that it is drawn in, and ways to sort such results."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mtpsim.policy import AUTO, FASTEST, DraftPolicy
from mtpsim.report import words
from mtpsim.report.lengths import ALL_TEXT, Estimate, Length
from mtpsim.results.run import Run
from mtpsim.results.schema import DecodedAbout, ResultRow, Row, columns, known


class Series(NamedTuple):
    """One drafter in one mode and under one rule, in one group of runs."""

    drafter: str
    group: int
    label: str  # the group's; empty if there is only one
    mode: str = ""  # empty for chains that a figure can order by depth
    look: int = 0  # tells the series of one drafter apart
    renamed: tuple[tuple[str, str], ...] = ()  # the author's names, for all drafters
    rule: str = ""  # the label of a lossy one

    @property
    def method(self) -> str:
        drafter = dict(self.renamed).get(self.drafter) or words.drafter_name(self.drafter)
        return ", ".join(filter(None, [drafter, words.one_line(self.mode), words.rule_words(self.rule)]))

    @property
    def name(self) -> str:
        return f"{self.method} ({words.one_line(self.label)})" if self.label else self.method

    def qualified(self, words: str) -> "Series":
        """With these words, if any, added to its mode."""
        return self._replace(mode=", ".join(filter(None, [self.mode, words])))


@dataclass(frozen=True, eq=False)
class Result:
    """A row, with the run that it is from and the series that it is drawn in."""

    series: Series
    run: Run
    row: ResultRow
    named_batch: int | None = None  # its batch size, unless all that is shown beside it is of batch 1
    drawn: Length = ALL_TEXT  # the acceptance length that a figure shows of it

    @property
    def drafter(self) -> str:
        return self.series.method

    @property
    def policy(self) -> DraftPolicy:
        return self.row.policy

    @property
    def depth(self) -> int | None:
        return self.row.depth

    @property
    def temperature(self) -> float | None:
        return self.row.temperature

    @property
    def acceptance_length(self) -> float:
        """Only for a result that has one, as all of `Overlay.drafting` do."""
        return known(self.row.acceptance_length)

    @property
    def speedup(self) -> float:
        """Only for a result that was timed beside plain decoding."""
        return known(self.row.speedup)

    @property
    def is_timed(self) -> bool:
        return self.row.speedup is not None

    @property
    def is_drafting(self) -> bool:
        return self.depth != 0 and bool(self.row.acceptance_length)

    @property
    def named_depth(self) -> int | str | None:
        return AUTO if self.row.adaptive else self.depth

    @property
    def own_depth(self) -> bool:
        """Its depth is unknown or was not the user's choice, so it is shown at any and is no point of a curve."""
        return self.depth is None or has_own_depth(self.run, self.row)

    @property
    def rounded_positions(self) -> list[float]:
        """The acceptance rates by position of a fixed chain, which is all that a server can imitate."""
        if not self.policy.is_fixed_chain:
            return []
        return [round(share, 4) for share in self.row.position_acceptance or []]

    @property
    def key(self) -> Row:
        """The columns that name it in a CSV file."""
        key = {
            "run": self.series.label or self.run.name,
            **columns(self.row, "drafter", "depth", "temperature", "mode"),
        }
        if self.named_batch:
            key["batch"] = self.named_batch
        if self.row.lossy_rule:
            key["lossy_rule"] = self.row.lossy_rule
        return key

    @property
    def at_batch(self) -> str:
        """For the end of a phrase."""
        return f" at batch {self.named_batch}" if self.named_batch else ""


def has_own_depth(run: Run, row: ResultRow) -> bool:
    was_chosen = isinstance(run.setup, DecodedAbout) and run.setup.request.settings.depth == FASTEST
    return bool(row.depth) and (was_chosen or row.adaptive)


def drawn_length(result: Result) -> Estimate:
    return result.drawn.of(result.row)


def speedup_of(result: Result) -> Estimate:
    return Estimate(result.row.speedup, result.row.speedup_ci95)


def drawing(length: Length, results: Sequence[Result]) -> tuple[Length, list[Result]]:
    """The length that a figure of these results can draw, and the results marked with it.

    One whose length on new text is not known keeps that over all text, and its name says so.
    """
    length = length.among(result.row for result in results)
    marked = []
    for result in results:
        if length.is_known(result.row):
            marked.append(replace(result, drawn=length))
        else:
            marked.append(replace(result, series=result.series.qualified("all text")))
    return length, marked


def by_series(results: Iterable[Result]) -> dict[Series, list[Result]]:
    series: dict[Series, list[Result]] = {}
    for result in results:
        series.setdefault(result.series, []).append(result)
    return series


def by_group(results: Iterable[Result]) -> list[list[Result]]:
    groups: dict[int, list[Result]] = {}
    for result in results:
        groups.setdefault(result.series.group, []).append(result)
    return list(groups.values())


def speed_word(results: Iterable[Result]) -> str:
    estimated = {result.row.speedup_estimated for result in results}
    if estimated == {True}:
        return "estimated"
    return "measured or estimated" if True in estimated else "measured"
