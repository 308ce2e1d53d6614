"""What a caption says of the runs behind a figure or a table."""

from collections.abc import Iterable, Iterator, Sequence

from mtpsim.report import words
from mtpsim.report.drafter_notes import drafter_notes
from mtpsim.report.ranking import fastest_by_series
from mtpsim.report.series import Result, by_group, speed_word
from mtpsim.results.records import falls_short
from mtpsim.results.schema import LoadRow

WAYS = {"measured": False, "estimated from passes timed": True}  # of finding a speed, and whether that is a replay's
MOST_LISTED = 4  # request speedups in a caption. More are given as a range.


def describe(results: Iterable[Result], timed: bool = False, every_load: bool = False) -> list[str]:
    """The settings, rules, faults and copying behind some results; if `timed`, also the hardware and prefill.

    What holds for all of several runs is said once, and the rest under each run's label.
    """
    groups = {words.one_line(group[0].series.label): group for group in by_group(results)}
    settings = {label: _settings(group, every_load) for label, group in groups.items()}
    notes = {label: _notes(group, timed, every_load) for label, group in groups.items()}
    common_settings = common_to(list(settings.values()))
    common_notes = common_to(list(notes.values()))
    lines = [f"All runs: {', '.join(common_settings)}"] if common_settings else []
    lines += common_notes
    for label in groups:
        own = ", ".join(part for part in settings[label] if part not in (*common_settings, label))
        said = [own, *(note for note in notes[label] if note not in common_notes)]
        if not label:
            lines += said
        elif any(said):
            lines.append(f"{label}: {'. '.join(filter(None, said))}")
    if timed:
        lines += _describe_hardware([result for group in groups.values() for result in group])
    return lines


def common_to(lists: Sequence[list[str]]) -> list[str]:
    """What each of several lists has."""
    return [part for part in lists[0] if all(part in other for other in lists)] if len(lists) > 1 else []


def _settings(group: Sequence[Result], every_load: bool) -> list[str]:
    depths = [result.named_depth for result in group]
    temperatures = [result.temperature for result in group]
    batches = [result.named_batch for result in group if result.named_batch]
    return words.settings_of(group[0].run, depths, temperatures, batches, every_load)


def _notes(group: Sequence[Result], timed: bool, every_load: bool) -> list[str]:
    notes = [words.describe_lossy_rules((result.run, result.row) for result in group)]
    for name, result in {result.row.drafter: result for result in group}.items():
        notes += drafter_notes(result.run, name, result.series._replace(mode="", rule="").method)
    notes += [f"{result.drafter} is broken: {words.one_line(fault)}" for result in group if (fault := result.row.fault)]
    notes += [describe_queue(load) for result in group for load in result.run.load[: None if every_load else 1]]
    notes.append(words.describe_copying(result.row for result in group))
    if timed:
        notes.append(_describe_requests(group))
    return list(dict.fromkeys(filter(None, notes)))


def _describe_hardware(results: Sequence[Result]) -> Iterator[str]:
    """A line for each machine."""

    def whose(some: Sequence[Result], among: Sequence[Result]) -> str:
        labels = dict.fromkeys(words.one_line(result.series.label) for result in some)
        return f" for {words.listed(labels)}" if len(labels) < len(by_group(among)) else ""

    machines: dict[str, list[Result]] = {}
    for result in results:
        if not result.run.imported and (result.row.tokens_per_second or result.row.first_token_seconds):
            machines.setdefault(words.hardware_of(result.run), []).append(result)
    for hardware, own in machines.items():
        ways = [way for way, replayed in WAYS.items() if any(result.run.replayed == replayed for result in own)]
        line = f"Speed{whose(own, results)} {' or '.join(ways)} on {hardware}"
        if noisy := [result for result in own if result.row.speedup_noisy]:
            line += f", while the machine was noisy{whose(noisy, own)}"
        yield line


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
    has_depths = len({result.depth for result in results} - {0}) > 1
    speedups = []
    for result, _ in fastest_by_series(result for result in results if words.prefill_matters(result.row)):
        where = []
        if has_depths and not result.own_depth:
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
    return f"With the prefill counted, a request's {speed_word(results)} speedup is {words.listed(speedups)}"
