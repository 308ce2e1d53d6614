"""The same drafter, model and prompts in two precisions, paired prompt by prompt."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from mtpsim.report.conditions import conditions_of, have_one_model, precision_of
from mtpsim.report.drafter_notes import drafter_record
from mtpsim.report.series import Result
from mtpsim.report.words import counted, describe_depths, describe_temperatures, one_line, ranged
from mtpsim.results.changes import Answers, Change, length_change, speedup_change
from mtpsim.results.metrics import Tallies, plain_for, tally_by_method
from mtpsim.results.run import Run


class PrecisionPair(NamedTuple):
    before: Result
    after: Result
    length: Change
    speedup: Change | None
    same_answers: int | None  # of the greedy ones

    @property
    def name(self) -> str:
        return f"{_precision_name(self.before)} to {_precision_name(self.after)}"


def _precision_name(result: Result) -> str:
    precision = precision_of(result.run)
    label = result.series.label
    return one_line(precision if label == precision else f"{precision} ({label})")


def pair_precisions(runs: Sequence[Run], results: Iterable[Result]) -> list[PrecisionPair]:
    """Each result against its like in the first of the runs that has one, if that is in another precision."""
    places = {id(run): place for place, run in enumerate(runs)}

    @cache
    def tallies_of(place: int) -> Tallies:
        return tally_by_method(runs[place].read_outputs())

    def answers_of(result: Result) -> Answers:
        tallies = tallies_of(places[id(result.run)])
        method = result.row.combination
        return Answers(result.row, tallies[method], tallies[plain_for(method)])

    alike: dict[object, list[Result]] = {}
    for result in results:
        if result.is_drafting and result.run.has_outputs:
            alike.setdefault(_all_but_the_target(result), []).append(result)
    pairs = []
    for group in alike.values():
        in_order = sorted(group, key=lambda result: places[id(result.run)])
        for after in in_order:
            before = next(result for result in in_order if have_one_model(result, after))
            if precision_of(after.run) != precision_of(before.run):
                pairs.append(_pair(before, after, answers_of(before), answers_of(after)))
    return pairs


def _all_but_the_target(result: Result) -> object:
    """A precision may come with its own runner, and a draft model may follow the target's precision."""
    drafter = drafter_record(result.run, result.row.drafter)
    draft_model = drafter.model and drafter.model.name
    weights = repr([drafter.head, drafter.published, drafter.memory, draft_model])
    return (
        conditions_of(result)._replace(model="", precision="", config="", hardware=""),
        result.row.combination,
        weights,
    )


def _pair(before: Result, after: Result, first: Answers, second: Answers) -> PrecisionPair:
    is_timed_alike = (
        before.row.speedup is not None
        and after.row.speedup is not None
        and before.row.speedup_estimated == after.row.speedup_estimated
        and before.run.setup.machine == after.run.setup.machine
    )
    same = sum(ours.answer == theirs.answer for ours, theirs in zip(first.tallies, second.tallies, strict=True))
    return PrecisionPair(
        before,
        after,
        length_change(first, second),
        speedup_change(first, second) if is_timed_alike else None,
        None if after.temperature else same,
    )


def describe_pairs(pairs: Iterable[PrecisionPair]) -> Iterator[str]:
    for pair in pairs:
        _, after, length, speedup, same_answers = pair
        where = f"{describe_depths([after.named_depth])}, {describe_temperatures([after.temperature])}{after.at_batch}"
        sentence = (
            f"From {pair.name}, the acceptance length of {after.drafter} ({where}) changes by {_described(length)}"
        )
        if speedup:
            kind = "estimated" if after.row.speedup_estimated else "measured"
            sentence += f", and its {kind} speedup by {_described(speedup)}"
        if same_answers is not None:
            sentence += f". The answer is the same on {same_answers:,} of {counted(after.row.prompts or 0, 'prompt')}"
        yield f"{sentence}."


def _described(change: Change) -> str:
    return ranged(change.value, change.interval, "{:+.2f}") + (", which is within noise" * change.within_noise)
