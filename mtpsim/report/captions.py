"""What a caption says of the runs behind a figure or a table."""

from collections.abc import Iterable, Sequence

from mtpsim.report import words
from mtpsim.report.drafter_notes import drafter_notes
from mtpsim.report.ranking import fastest_by_series
from mtpsim.report.series import Result, by_group, speed_word
from mtpsim.results.records import falls_short
from mtpsim.results.schema import LoadRow

MOST_LISTED = 4  # request speedups in a caption. More are given as a range.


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
