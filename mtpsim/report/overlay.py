"""The rows of one or more runs, sorted into the series that a figure draws."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mtpsim.errors import MtpsimError
from mtpsim.policy import AUTO, DEFAULT_DEPTH, FASTEST, DraftPolicy
from mtpsim.report import words
from mtpsim.results.run import Row, Run, combination_of, policy_of
from mtpsim.settings import DEFAULT_VERIFIER, PLAIN

SWEPT = ("depth", "depths", "temperature", "temperatures", "tree", "batches")


class Series(NamedTuple):
    """One drafter in one mode, in one group of runs."""

    drafter: str
    group: int
    label: str  # the group's; empty if there is only one
    mode: str = ""  # empty for chains that a figure can order by depth
    look: int = 0  # tells the series of one drafter apart
    renamed: tuple[tuple[str, str], ...] = ()  # the author's names, for all drafters

    @property
    def method(self) -> str:
        drafter = dict(self.renamed).get(self.drafter) or words.drafter_name(self.drafter)
        return ", ".join(filter(None, [drafter, words.one_line(self.mode)]))

    @property
    def name(self) -> str:
        return f"{self.method} ({words.one_line(self.label)})" if self.label else self.method


@dataclass(frozen=True, eq=False)
class Result:
    series: Series
    run: Run
    row: Row
    named_batch: int | None = None  # its batch size, unless all that is shown beside it is of batch 1

    def __getitem__(self, name: str) -> Any:
        return self.row[name]

    @property
    def drafter(self) -> str:
        return self.series.method

    @property
    def policy(self) -> DraftPolicy:
        return policy_of(self.row)

    @property
    def named_depth(self) -> int | str | None:
        return AUTO if self.policy.adaptive else self["depth"]

    @property
    def own_depth(self) -> bool:
        """Its depth is unknown or was not the user's choice, so it is shown at any and is no point of a curve."""
        return self["depth"] is None or _own_depth(self.run, self.row)

    @property
    def rounded_positions(self) -> list[float]:
        """A server can imitate only those of a chain."""
        return (
            [round(share, 4) for share in self.row["position_acceptance"] or []] if self.policy.is_fixed_chain else []
        )

    @property
    def key(self) -> Row:
        """The columns that name it in a CSV file."""
        return {
            "run": self.series.label or self.run.name,
            **{name: self[name] for name in ("drafter", "depth", "temperature", "mode")},
            **({"batch": self.named_batch} if self.named_batch else {}),
        }

    @property
    def at_batch(self) -> str:
        """For the end of a phrase."""
        return f" at batch {self.named_batch}" if self.named_batch else ""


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
        present = list(dict.fromkeys(row["drafter"] for run in runs for row in run.results))
        shown, renamed = _shown(present, drafters), _renamed(present, names or {})
        if labels is not None and (len(set(labels)) != len(runs) or len(labels) != len(runs) or not all(labels)):
            raise MtpsimError(f"--labels does not fit {words.counted(len(runs), 'run')}; give each its own label")
        groups = _grouped(runs) if labels is None else [[run] for run in runs]
        has_batches = any((row["batch"] or 1) > 1 for run in runs for row in run.results)
        results: dict[tuple[Any, ...], Result] = {}
        looks: dict[str, dict[tuple[int, str], int]] = {}
        for index, (group, label) in enumerate(zip(groups, labels or _labels(groups), strict=True)):
            for run in group:
                kept = (row for row in run.results if row["drafter"] in shown)
                for row in sorted(kept, key=lambda row: shown.index(row["drafter"]) if drafters else 0):
                    mode = words.policy_words(policy_of(row), with_depth=_own_depth(run, row))
                    if row["drafter"] == PLAIN and len(group) > 1:  # each run's speedups are over its own
                        mode = f"of {run.name if len({other.name for other in group}) == len(group) else run.folder}"
                    taken = looks.setdefault(row["drafter"], {})
                    look = taken.setdefault((index, mode), max([index - 1, *taken.values()]) + 1)
                    series = Series(row["drafter"], index, label, mode, look, renamed)
                    result = Result(series, run, row, row["batch"] if has_batches else None)
                    results.setdefault((result.series, *combination_of(row)), result)
        order = list(dict.fromkeys(result.series for result in results.values()))
        self.results = sorted(
            results.values(),
            key=lambda result: (
                result["temperature"] or 0,
                result["batch"] or 1,
                order.index(result.series),
                result["depth"] or 0,
            ),
        )
        self.runs = list(runs)
        self.at_batch = _at_one_batch(self.results, batch)
        self.drafting = [result for result in self.at_batch if result["depth"] != 0 and result["acceptance_length"]]
        # An imported row that does not know its temperature or depth is shown at any.
        self.temperature = _focus("temperature", temperature, self.drafting or self.at_batch, lambda value: -value)
        self.by_depth = [result for result in self.drafting if result["temperature"] in (self.temperature, None)]
        fixed = [result for result in self.by_depth if not result.own_depth] or self.by_depth or self.at_batch
        self.depth = _focus("depth", depth, fixed, lambda at: (at == DEFAULT_DEPTH, at))
        self.by_temperature = [
            result
            for result in self.drafting
            if result["depth"] and self._at_depth(result) and result["temperature"] is not None
        ]
        self.focused = [result for result in self.by_depth if self._at_depth(result)]
        self.plain = [
            result
            for result in self.at_batch
            if (result["drafter"], result["temperature"]) == (PLAIN, self.temperature)
        ]

    def _at_depth(self, result: Result) -> bool:
        return bool(result.own_depth or result["depth"] == self.depth)


def _at_one_batch(results: list[Result], asked: int | None) -> list[Result]:
    """By default each group's smallest among those with the most rows. Another engine's rows are shown at any."""
    if asked is not None:
        _focus("batch", asked, results, lambda size: -size)
    sizes = {
        group[0].series.group: asked or _focus("batch", None, group, lambda size: -size) for group in by_group(results)
    }
    return [result for result in results if result["batch"] in (sizes[result.series.group], None)]


def _require_present(flag: str, named: Iterable[str], present: list[str]) -> None:
    for name in (name for name in named if name not in present):
        raise MtpsimError(f"{flag} names {name!r}, which the runs do not have; choose from {', '.join(present)}")


def _shown(present: list[str], drafters: Sequence[str] | None) -> list[str]:
    _require_present("--drafters", [""] if drafters is not None and not drafters else drafters or [], present)
    return present if drafters is None else [PLAIN, *drafters]


def _renamed(present: list[str], names: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    _require_present("--rename", names, present)
    given = {drafter: words.one_line(str(name)) for drafter, name in names.items()}
    every = [given.get(drafter, words.drafter_name(drafter)) for drafter in present]
    for name in (name for name in given.values() if not name or every.count(name) > 1):
        raise MtpsimError(
            f"--rename gives {f'two drafters the name {name!r}' if name else 'an empty name'}; give each its own"
        )
    return tuple(given.items())


def _own_depth(run: Run, row: Row) -> bool:
    chosen = not run.imported and run.about["request"]["settings"].get("depth") == FASTEST
    return bool(row["depth"] and (chosen or row["adaptive"]))


def fastest_by_series(results: Iterable[Result]) -> list[tuple[Result, list[Result]]]:
    """For each series at each temperature and batch size: its fastest depth, and all of its depths."""
    groups: dict[tuple[float, int, Series], list[Result]] = {}
    for result in results:
        if result["depth"] and result["speedup"] is not None:
            groups.setdefault((result["temperature"], result["batch"], result.series), []).append(result)
    return [(max(group, key=lambda result: result["speedup"]), group) for group in groups.values()]


def within_noise_of(best: Result, others: Iterable[Result]) -> list[Result]:
    """Depths of one run are compared prompt by prompt.

    Between runs, intervals that overlap are all there is to go by.
    """

    def is_close(other: Result) -> bool:
        if other.run is best.run and best["depths_within_noise"] is not None:
            return other["depth"] in best["depths_within_noise"]
        return bool(
            best["speedup_ci95"] and other["speedup_ci95"] and other["speedup_ci95"][1] >= best["speedup_ci95"][0]
        )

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
    """The settings, faults and copying behind some results; if they are `timed`, also the hardware and prefill."""
    lines = []
    for group in by_group(results):
        run, label = group[0].run, words.one_line(group[0].series.label)
        depths = [result.named_depth for result in group]
        temperatures = [result["temperature"] for result in group]
        batches = [result.named_batch for result in group if result.named_batch]
        settings = words.describe_settings(run, depths, temperatures, batches, every_load)
        copying = words.describe_copying(result.row for result in group)
        faults = dict.fromkeys(
            f"{result.drafter} is broken: {words.one_line(result['fault'])}" for result in group if result["fault"]
        )
        said = [settings, *faults, copying, _describe_requests(group) if timed else ""]
        lines += [
            *(f"{label}: {line}" if label else line for line in said if line),
            *dict.fromkeys(words.describe_hardware(result.run) for result in group if timed and not run.imported),
        ]
    return lines


def _describe_requests(results: Sequence[Result]) -> str:
    """For each series, at the fastest of the depths at which the prefill matters."""
    several = len({result["temperature"] for result in results}) > 1
    speedups = []
    for result, _ in fastest_by_series(result for result in results if words.prefill_matters(result.row)):
        where = [] if result.own_depth else [f"depth {result['depth']}"]
        where += [words.describe_temperatures([result["temperature"]])] if several else []
        where += [f"batch {result.named_batch}"] if result.named_batch else []
        name = f"{result.drafter} ({', '.join(where)})" if where else result.drafter
        speedups.append(f"{result['request_speedup']:.2f}x for {name}")
    if not speedups:
        return ""
    return f"With the prompt pass counted, a request's {speed_word(results)} speedup is {words.listed(speedups)}"


def speed_word(results: Iterable[Result]) -> str:
    estimated = {result["speedup_estimated"] for result in results}
    return "estimated" if estimated == {True} else "measured or estimated" if True in estimated else "measured"


def _focus(name: str, asked: Any, results: Sequence[Result], preference: Callable[[Any], Any]) -> Any:
    counts = Counter(result[name] for result in results if result[name] is not None)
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
    def fixed(run: Run) -> list[Any]:
        request = run.about["request"]
        if run.imported:
            settings = {name: value for name, value in request.get("settings", {}).items() if name not in SWEPT}
            return [request["source"], request["model"], request.get("prompts"), settings, run.concurrency]
        settings = {name: value for name, value in request["settings"].items() if name not in SWEPT}
        return [{**request, "settings": settings, "drafters": None}, run.about["machine"]]

    ours, theirs = (
        {drafter["name"]: drafter for drafter in run.about["request"].get("drafters", [])} for run in (first, second)
    )
    cells = [{combination_of(row) for row in run.results if row["depth"] != 0} for run in (first, second)]
    same_drafters = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return fixed(first) == fixed(second) and same_drafters and not cells[0] & cells[1]


def _labels(groups: list[list[Run]]) -> list[str]:
    """The first thing that tells all the groups apart."""
    if len(groups) == 1:
        return [""]
    ways: list[Callable[[Run], str]] = [
        lambda run: run.about["request"]["model"]["name"] and words.model_name(run),
        lambda run: run.about["prompt_source"] or "",
        lambda run: (
            "" if run.imported else f"{run.about['request']['settings'].get('verify', DEFAULT_VERIFIER)} verification"
        ),
        lambda run: f"concurrency {run.concurrency}" if run.served else "",
        lambda run: "recorded" if run.replayed else "served" if run.served else "imported" if run.imported else "live",
        lambda run: run.name,
        lambda run: str(run.folder),
    ]
    for way in ways:
        labels = [way(group[0]) for group in groups]
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    raise MtpsimError("a run is given twice; give each once")
