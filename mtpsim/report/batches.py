"""Each drafter over the batch sizes that were run: its best depth at each, and its break-even."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mtpsim.report.series import Result, Series, speed_word
from mtpsim.report.words import describe_batches, describe_temperatures, listed, policy_words, sentences
from mtpsim.results.break_even import break_evens
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL
from mtpsim.results.schema import BreakEven, known


class BatchCurve(NamedTuple):
    """One drafter at one temperature and under one rule, in one group of runs."""

    series: Series
    tried: list[Result]
    break_even: BreakEven

    @property
    def best(self) -> list[Result]:
        """The fastest policy at each batch size."""
        return [
            max((result for result in self.tried if result.row.batch == batch), key=lambda result: result.speedup)
            for batch in self.break_even.batches
        ]


def batch_curves(results: Iterable[Result]) -> list[BatchCurve]:
    groups: dict[tuple[int, str, str, float | None], list[Result]] = defaultdict(list)
    for result in results:
        if result.row.batch and result.depth and result.is_timed:
            groups[result.series.group, result.row.drafter, result.series.rule, result.temperature].append(result)
    return [
        BatchCurve(_without_mode(tried[0].series), tried, break_even)
        for tried in groups.values()
        for break_even in break_evens(result.row for result in tried)
    ]


def _without_mode(series: Series) -> Series:
    return series._replace(mode="", look=series.look if series.rule else series.group)


def describe_break_even(curve: BatchCurve, name: str) -> str:
    found = curve.break_even
    word = "estimated break-even" if found.speedup_estimated else "break-even"
    if known(curve.tried[0].row.prompts) < LEAST_PROMPTS_TO_TELL:
        return f"The {word} of {name} cannot be told from fewer than {LEAST_PROMPTS_TO_TELL} prompts."
    if found.at_most == 1:
        opening = f"Drafting with {name} does not pay even at batch 1."
    elif found.above or found.at_most:
        opening = f"The {word} of {name} is at a batch {found.verdict.replace('at or below', 'of at most')}."
    else:
        opening = f"The {word} of {name} cannot be told."
    unclear = [batch for batch in found.batches if batch not in (*found.pays_at, *found.does_not_pay_at)]
    dips = [batch for batch in found.does_not_pay_at if batch < (found.above or 0)]
    return sentences(
        opening,
        f"At {describe_batches(unclear)} its speed is within noise of plain decoding's." if unclear else "",
        f"It does not pay at {describe_batches(dips)} either." if dips else "",
    )


def describe_curve(curve: BatchCurve, with_temperature: bool) -> str:
    name = curve.series.method
    if with_temperature:
        name += f" ({describe_temperatures([curve.break_even.temperature])})"
    points = listed(
        f"{result.speedup:.2f}x at batch {result.row.batch} ({policy_words(result.policy, with_depth=True)})"
        for result in curve.best
    )
    speeds = f"At its best, the {speed_word(curve.tried)} speedup of {name} is {points}."
    return sentences(speeds, describe_break_even(curve, name))
