"""The rows of one or more runs, sorted into the series that a figure draws."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from mtpsim.errors import MtpsimError
from mtpsim.policy import AUTO, DEFAULT_DEPTH, FASTEST, DraftPolicy
from mtpsim.report import words
from mtpsim.report.drafter_notes import drafter_notes
from mtpsim.report.lengths import ALL_TEXT, Estimate, Length
from mtpsim.results.records import falls_short
from mtpsim.results.run import Run
from mtpsim.results.schema import DecodedAbout, LoadRow, ResultRow, Row, columns, known
from mtpsim.settings import PLAIN

Setting = TypeVar("Setting", int, float)
Cell = tuple[str, int | None, str, float | None, int, str | None]  # as `_cell` lists them

SWEPT = ("depth", "depths", "temperature", "temperatures", "tree", "batches", "chosen")
MOST_LISTED = 4  # request speedups in a caption. More are given as a range.
# The parts of a request that follow from its drafters, depths, batch sizes and rules.
BY_METHOD = ("drafters", "cost_models", "policies", "lossy_rules", "right_answers")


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
        return self.depth is None or _own_depth(self.run, self.row)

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

    def _at_depth(self, result: Result) -> bool:
        return result.own_depth or result.depth == self.depth


def _results_of(
    runs: Sequence[Run], labels: Sequence[str] | None, drafters: Sequence[str] | None, names: Mapping[str, str]
) -> list[Result]:
    """Every row that is shown, in its series. They are ordered by temperature, batch size, series and depth."""
    present = list(dict.fromkeys(row.drafter for run in runs for row in run.rows))
    shown = _shown(present, drafters)
    renamed = _renamed(present, names)
    groups = _grouped(runs) if labels is None else [[run] for run in runs]
    has_batches = any((row.batch or 1) > 1 for run in runs for row in run.rows)

    results: dict[tuple[Series, Cell], Result] = {}
    looks: dict[str, dict[tuple[int, str, str], int]] = {}
    for index, (group, label) in enumerate(zip(groups, labels or _labels(groups), strict=True)):
        for run in group:
            kept = (row for row in run.rows if row.drafter in shown)
            for row in sorted(kept, key=lambda row: shown.index(row.drafter) if drafters else 0):
                mode = words.policy_words(row.policy, with_depth=_own_depth(run, row))
                if row.drafter == PLAIN and len(group) > 1:  # each run's speedups are over its own
                    mode = f"of {run.name if len({other.name for other in group}) == len(group) else run.folder}"
                taken = looks.setdefault(row.drafter, {})
                rule = row.lossy_rule or ""
                look = taken.setdefault((index, mode, rule), max([index - 1, *taken.values()]) + 1)
                series = Series(row.drafter, index, label, mode, look, renamed, rule)
                results.setdefault((series, _cell(row)), Result(series, run, row, row.batch if has_batches else None))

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


def _cell(row: ResultRow) -> Cell:
    return row.drafter, row.depth, row.mode, row.temperature, row.batch or 1, row.lossy_rule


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


def _own_depth(run: Run, row: ResultRow) -> bool:
    was_chosen = isinstance(run.setup, DecodedAbout) and run.setup.request.settings.depth == FASTEST
    return bool(row.depth) and (was_chosen or row.adaptive)


def lossless_among(results: Sequence[Result]) -> list[Result]:
    """Drafters are ranked under the lossless rule, if they ran under it. A lossy rule can buy any acceptance."""
    return [result for result in results if not result.row.lossy_rule] or list(results)


def ranked_by_length(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: -result.acceptance_length)


def fastest_by_series(results: Iterable[Result]) -> list[tuple[Result, list[Result]]]:
    """For each series at each temperature and batch size: its fastest depth, and all of its depths."""
    groups: dict[tuple[float | None, int | None, Series], list[Result]] = {}
    for result in results:
        if result.depth and result.is_timed:
            groups.setdefault((result.temperature, result.row.batch, result.series), []).append(result)
    return [(max(group, key=lambda result: result.speedup), group) for group in groups.values()]


def overlap(higher: list[float] | None, lower: list[float] | None) -> bool:
    """Whether the intervals of a higher and a lower figure meet."""
    return bool(higher and lower and lower[1] >= higher[0])


def within_noise_of(best: Result, others: Iterable[Result]) -> list[Result]:
    """Depths of one run are compared prompt by prompt.

    Between runs, intervals that overlap are all there is to go by.
    """

    def is_close(other: Result) -> bool:
        if other.run is best.run and best.row.depths_within_noise is not None:
            return other.depth in best.row.depths_within_noise
        return overlap(best.row.speedup_ci95, other.row.speedup_ci95)

    return [other for other in others if other is not best and is_close(other)]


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


def describe(results: Iterable[Result], timed: bool = False, every_load: bool = False) -> list[str]:
    """The settings, rules, faults and copying behind some results; if `timed`, also the hardware and prefill."""
    lines = []
    for group in by_group(results):
        run = group[0].run
        label = words.one_line(group[0].series.label)
        depths = [result.named_depth for result in group]
        temperatures = [result.temperature for result in group]
        batches = [result.named_batch for result in group if result.named_batch]
        settings = words.describe_settings(run, depths, temperatures, batches, every_load)
        copying = words.describe_copying(result.row for result in group)
        faults = dict.fromkeys(
            f"{result.drafter} is broken: {words.one_line(result.row.fault)}" for result in group if result.row.fault
        )
        drafters = {result.row.drafter: result for result in group}
        notes = [
            note
            for name, result in drafters.items()
            for note in drafter_notes(result.run, name, result.series._replace(mode="", rule="").method)
        ]
        loads = (load for result in group for load in (result.run.load if every_load else result.run.load[:1]))
        queues = dict.fromkeys(map(describe_queue, loads))
        lossy = words.describe_lossy_rules((result.run, result.row) for result in group)
        said = [settings, lossy, *notes, *faults, *queues, copying, _describe_requests(group) if timed else ""]
        lines += [f"{label}: {line}" if label else line for line in said if line]
        if timed and not run.imported:
            clocked = (result for result in group if result.row.tokens_per_second or result.row.first_token_seconds)
            lines += dict.fromkeys(words.describe_hardware(result.run) for result in clocked)
    return lines


def describe_queue(load: LoadRow) -> str:
    """Empty unless the server or its baseline kept many of its requests waiting, or they cannot be compared."""
    if load.uncompared:
        return f"At concurrency {load.concurrency} there is no speedup, since {words.one_line(load.uncompared)}"
    reached = {"server": load.concurrency_reached, "baseline": load.baseline_concurrency_reached}
    short = [
        f"the {role} decoded at most {most}" for role, most in reached.items() if falls_short(most, load.concurrency)
    ]
    if not short:
        return ""
    return f"Of {load.concurrency} requests at once, {words.listed(short)}"


def _describe_requests(results: Sequence[Result]) -> str:
    """For each series, at the fastest of the depths at which the prefill matters."""
    has_temperatures = len({result.temperature for result in results}) > 1
    speedups = []
    for result, _ in fastest_by_series(result for result in results if words.prefill_matters(result.row)):
        where = []
        if not result.own_depth:
            where.append(f"depth {result.depth}")
        if has_temperatures:
            where.append(words.describe_temperatures([result.temperature]))
        if result.named_batch:
            where.append(f"batch {result.named_batch}")
        name = f"{result.drafter} ({', '.join(where)})" if where else result.drafter
        speedups.append(f"{result.row.request_speedup:.2f}x for {name}")
    if not speedups:
        return ""
    if len(speedups) > MOST_LISTED:
        values = [result.row.request_speedup for result in results if result.depth and result.row.request_speedup]
        speedups = [f"from {min(values):.2f}x to {max(values):.2f}x"]
    return f"With the prompt pass counted, a request's {speed_word(results)} speedup is {words.listed(speedups)}"


def speed_word(results: Iterable[Result]) -> str:
    estimated = {result.row.speedup_estimated for result in results}
    if estimated == {True}:
        return "estimated"
    return "measured or estimated" if True in estimated else "measured"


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


def _grouped(runs: Sequence[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        group = next((group for group in groups if all(_one_sweep(run, other) for other in group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return groups


def _one_sweep(first: Run, second: Run) -> bool:
    """Whether the runs differ only in what a sweep varies, and have no drafting row in common."""

    def fixed(run: Run) -> list[object]:
        request = run.about["request"]
        settings = {name: value for name, value in request.get("settings", {}).items() if name not in SWEPT}
        if run.imported:
            return [request["source"], request["model"], request.get("prompts"), settings, run.concurrency]
        return [{**request, "settings": settings, **dict.fromkeys(BY_METHOD)}, run.about["machine"]]

    ours, theirs = (
        {drafter["name"]: drafter for drafter in run.about["request"].get("drafters", [])} for run in (first, second)
    )
    cells = [{_cell(row) for row in run.rows if row.depth != 0} for run in (first, second)]
    same_drafters = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return fixed(first) == fixed(second) and same_drafters and not cells[0] & cells[1]


def _labels(groups: list[list[Run]]) -> list[str]:
    """The first thing that tells all the groups apart."""
    if len(groups) == 1:
        return [""]
    labellers: list[Callable[[Run], str]] = [
        lambda run: words.model_name(run) if run.setup.request.model.name else "",
        lambda run: run.setup.prompt_source or "",
        _verification,
        lambda run: f"concurrency {run.concurrency}" if run.served else "",
        _kind,
        lambda run: run.name,
        lambda run: str(run.folder),
    ]
    for label_of in labellers:
        labels = [" + ".join(dict.fromkeys(filter(None, map(label_of, group)))) for group in groups]
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    raise MtpsimError("a run is given twice; give each once")


def _verification(run: Run) -> str:
    """A run with lossy rules has lossless rows too, so its label does not say how a row was verified."""
    if not isinstance(run.setup, DecodedAbout):
        return ""
    if rules := run.setup.request.lossy_rules:
        return f"run of {words.listed(dict.fromkeys(rule.name for rule in rules.values()))}"
    return f"{run.setup.request.settings.verify} verification"


def _kind(run: Run) -> str:
    if run.served:
        return "served"
    if run.imported:
        return "imported"
    return "recorded" if run.replayed else "live"
