"""The rows of one or more runs, sorted into the series that a figure draws."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from mtpsim.errors import MtpsimError
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.report import words
from mtpsim.report.grouping import Cell, cell_of, grouped, labels_of
from mtpsim.report.precisions import PrecisionPair, pair_precisions
from mtpsim.report.series import (
    Result,
    Series,
    by_group,
    by_series,
    has_own_depth,
)
from mtpsim.results.run import Run
from mtpsim.results.schema import known
from mtpsim.settings import PLAIN

Setting = TypeVar("Setting", int, float)


class Overlay:
    """Runs that differ only in their drafters, depths, temperatures or batches form one group, like one sweep.

    `depth`, `temperature` and `batch` are the focus: what a figure shows when it has room for only one.
    `results` has every batch size, and the other lists have one for each group, so that no answer counts twice.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        labels: Sequence[str] | None = None,
        depth: int | None = None,
        temperature: float | None = None,
        drafters: Sequence[str] | None = None,
        names: Mapping[str, str] | None = None,
        batch: int | None = None,
    ) -> None:
        if labels is not None and (len(set(labels)) != len(runs) or len(labels) != len(runs) or not all(labels)):
            raise MtpsimError(f"--labels does not fit {words.counted(len(runs), 'run')}; give each its own label")
        self.runs = list(runs)
        self.results = _results_of(runs, labels, drafters, names or {})
        self.at_batch = _at_one_batch(self.results, batch)
        self.drafting = [result for result in self.at_batch if result.is_drafting]

        # An imported row that does not know its temperature or depth is shown at any.
        temperatures = [
            result.temperature
            for result in self.drafting or self.at_batch
            for _ in range(known(result.row.prompts) if result.run.scoring else 1)  # a log's commonest is its own
        ]
        self.temperature = _focus("temperature", temperature, temperatures, lambda value: -value)
        self.by_depth = [result for result in self.drafting if result.temperature in (self.temperature, None)]
        fixed = [result for result in self.by_depth if not result.own_depth] or self.by_depth or self.at_batch
        self.depth = _focus("depth", depth, [result.depth for result in fixed], _default_then_deepest)

        self.by_temperature = [
            result
            for result in self.drafting
            if result.depth and self._at_depth(result) and result.temperature is not None
        ]
        self.focused = [result for result in self.by_depth if self._at_depth(result)]
        self.plain = [
            result for result in self.at_batch if result.row.drafter == PLAIN and result.temperature == self.temperature
        ]

    @cached_property
    def precision_pairs(self) -> list[PrecisionPair]:
        """They take a pass over the large files of the runs that are paired."""
        return pair_precisions(self.runs, self.results)

    def _at_depth(self, result: Result) -> bool:
        return result.own_depth or result.depth == self.depth


def _results_of(
    runs: Sequence[Run], labels: Sequence[str] | None, drafters: Sequence[str] | None, names: Mapping[str, str]
) -> list[Result]:
    """Every row that is shown, in its series. They are ordered by temperature, batch size, series and depth."""
    present = list(dict.fromkeys(row.drafter for run in runs for row in run.rows))
    shown = _shown(present, drafters)
    renamed = _renamed(present, names)
    groups = grouped(runs) if labels is None else [[run] for run in runs]
    has_batches = any((row.batch or 1) > 1 for run in runs for row in run.rows)

    results: dict[tuple[Series, Cell], Result] = {}
    looks: dict[str, dict[tuple[int, str, str], int]] = {}
    for index, (group, label) in enumerate(zip(groups, labels or labels_of(groups), strict=True)):
        for run in group:
            kept = (row for row in run.rows if row.drafter in shown)
            for row in sorted(kept, key=lambda row: shown.index(row.drafter) if drafters else 0):
                mode = words.policy_words(row.policy, with_depth=has_own_depth(run, row))
                if row.drafter == PLAIN and len(group) > 1:  # each run's speedups are over its own
                    mode = f"of {run.name if len({other.name for other in group}) == len(group) else run.folder}"
                taken = looks.setdefault(row.drafter, {})
                rule = row.lossy_rule or ""
                look = taken.setdefault((index, mode, rule), max([index - 1, *taken.values()]) + 1)
                series = Series(row.drafter, index, label, mode, look, renamed, rule)
                results.setdefault((series, cell_of(row)), Result(series, run, row, row.batch if has_batches else None))

    order = list(by_series(results.values()))
    return sorted(
        results.values(),
        key=lambda result: (
            result.temperature or 0,
            result.row.batch or 1,
            order.index(result.series),
            result.depth or 0,
        ),
    )


def _default_then_deepest(depth: int) -> float:
    return math.inf if depth == DEFAULT_DEPTH else depth


def _at_one_batch(results: list[Result], asked: int | None) -> list[Result]:
    """By default, the smallest of the batch sizes that have the most rows.

    A group that lacks that size keeps its own commonest, and then every name says its size. Another engine's rows are
    shown at any.
    """

    def size_among(results: list[Result], asked: int | None) -> int | None:
        return _focus("batch", asked, [result.row.batch for result in results], lambda size: -size)

    focus = size_among(results, asked)
    sizes = {}
    for group in by_group(results):
        has_focus = any(result.row.batch == focus for result in group)
        sizes[group[0].series.group] = focus if asked or has_focus else size_among(group, None)
    kept = [result for result in results if result.row.batch in (sizes[result.series.group], None)]
    if len(set(sizes.values()) - {None}) < 2:
        return kept
    return [
        replace(result, series=result.series.qualified(f"batch {result.row.batch}")) if result.row.batch else result
        for result in kept
    ]


def _require_present(flag: str, named: Iterable[str], present: list[str]) -> None:
    for name in named:
        if name not in present:
            raise MtpsimError(f"{flag} names {name!r}, which the runs do not have; choose from {', '.join(present)}")


def _shown(present: list[str], drafters: Sequence[str] | None) -> list[str]:
    if drafters is None:
        return present
    _require_present("--drafters", drafters or [""], present)
    return [PLAIN, *drafters]


def _renamed(present: list[str], names: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    _require_present("--rename", names, present)
    given = {drafter: words.one_line(str(name)) for drafter, name in names.items()}
    every = [given.get(drafter, words.drafter_name(drafter)) for drafter in present]
    for name in given.values():
        if not name:
            raise MtpsimError("--rename gives an empty name; give each its own")
        if every.count(name) > 1:
            raise MtpsimError(f"--rename gives two drafters the name {name!r}; give each its own")
    return tuple(given.items())


def _focus(
    name: str, asked: Setting | None, values: Iterable[Setting | None], preference: Callable[[Setting], float]
) -> Setting | None:
    """The value that was asked for, or the commonest. `preference` breaks ties."""
    counts = Counter(value for value in values if value is not None)
    if asked is None or not counts:
        return max(counts, key=lambda value: (counts[value], preference(value)), default=None)
    if asked not in counts:
        present = ", ".join(f"{value:g}" for value in sorted(counts))
        raise MtpsimError(f"the runs have nothing at --{name} {asked}; choose from {present}")
    return asked
