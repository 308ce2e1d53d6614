"""The columns that several tables share, and how columns become a table."""

from collections.abc import Callable, Sequence

from mtpsim.report.captions import describe
from mtpsim.report.markup import Table
from mtpsim.report.series import Result, speed_word
from mtpsim.report.words import (
    figure,
    prefill_matters,
    span,
)
from mtpsim.results.schema import ResultRow

Column = Callable[[Result], str]
NumberOf = Callable[[ResultRow], float | None]


def caption(explanation: str, results: Sequence[Result], timed: bool = False, every_load: bool = False) -> str:
    return " ".join([explanation, *(f"{line}." for line in describe(results, timed, every_load))])


def number_column(number_of: NumberOf, template: str = "{:.2f}") -> Column:
    return lambda result: figure(number_of(result.row), template)


def interval_column(interval_of: Callable[[ResultRow], list[float] | None]) -> Column:
    """Plain decoding has none."""
    return lambda result: span(interval_of(result.row) if result.depth != 0 else None)


def table_of(name: str, title: str, note: str, results: Sequence[Result], columns: dict[str, Column]) -> Table:
    columns = {
        heading: column for heading, column in columns.items() if any(column(result) != "-" for result in results)
    }
    rows = [[column(result) for column in columns.values()] for result in results]
    return Table(
        name, title, note, list(columns), rows, keys=len(columns.keys() & {"drafter", "temp", "batch", "depth"})
    )


def depth_cell(result: Result) -> str:
    return "-" if result.depth is None else str(result.named_depth)


def naming_columns(results: Sequence[Result], always_depth: bool = True) -> dict[str, Column]:
    columns: dict[str, Column] = {"drafter": lambda result: result.series.name}
    if len({result.temperature for result in results}) > 1:
        columns["temp"] = number_column(lambda row: row.temperature, "{:g}")
    if any(result.named_batch for result in results):
        columns["batch"] = number_column(lambda row: row.batch, "{}")
    if always_depth or len({result.depth for result in results} - {0}) > 1:
        columns["depth"] = depth_cell
    return columns


def _total_speed(result: Result) -> float | None:
    """Another engine's `tokens_per_second` is that of all its requests together."""
    return result.row.tokens_per_second if result.run.imported else result.row.total_tokens_per_second


def _request_speed(result: Result) -> float | None:
    if result.run.served:
        return result.run.load[0].request_tokens_per_second
    return None if result.run.imported else result.row.tokens_per_second


def speed_columns(results: Sequence[Result]) -> dict[str, Column]:
    all_estimated = speed_word(results) == "estimated"

    def marked(speed_of: Callable[[Result], float | None], template: str) -> Column:
        """Where estimates stand beside measurements, each estimate is marked."""
        return lambda result: figure(
            speed_of(result), f"{template} est." if result.row.speedup_estimated and not all_estimated else template
        )

    prefix = "est. " if all_estimated else ""
    noisy = " (noisy)" if any(result.row.speedup_noisy for result in results) else ""
    columns = {}
    if any(result.named_batch for result in results):
        columns[f"{prefix}total tokens/s"] = marked(_total_speed, "{:.1f}")
        columns[f"{prefix}request tokens/s"] = marked(_request_speed, "{:.1f}")
    else:
        columns[f"{prefix}tokens/s"] = marked(lambda result: result.row.tokens_per_second, "{:.1f}")
    columns[f"{prefix}speedup{noisy}"] = marked(lambda result: result.row.speedup, "{:.2f}x")
    columns["speedup 95%"] = interval_column(lambda row: row.speedup_ci95)
    if any(prefill_matters(result.row) for result in results):
        columns[f"{prefix}request speedup"] = marked(lambda result: result.row.request_speedup, "{:.2f}x")
        columns["request 95%"] = interval_column(lambda row: row.request_speedup_ci95)
    return columns
