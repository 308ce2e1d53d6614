"""What a scored run has beside an ordinary one: a line for each saved answer, and acceptance along the text."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from mtpsim.files import digest, replacing
from mtpsim.results.intervals import Sums, by_prompt, interval, paired_interval, pooled
from mtpsim.results.records import Combination, Output
from mtpsim.results.run import FORMAT, damaged
from mtpsim.results.schema import Breakdown, Stretch, known

ANSWERS = "answers.jsonl"
WEIGHT_STEPS = 2**20  # sums are whole numbers, so a weight is one too
FIRST_STRETCH = 32  # tokens. Each later stretch ends at twice its start.


class ScoredAnswer(msgspec.Struct, frozen=True, kw_only=True):
    """A line of answers.jsonl."""

    format: int = FORMAT
    source: str  # such as "log.jsonl, line 3"
    prompt_index: int | None  # in the run; None if it was left out
    temperature: float
    top_p: float
    top_k: int
    has_token_ids: bool
    tokens: int
    changed_tokens: int  # those that are not the target's first choice
    fits: bool


def write_scored_answers(folder: Path, answers: Iterable[ScoredAnswer]) -> None:
    with replacing(folder / ANSWERS) as partial, partial.open("w") as file:
        for answer in answers:
            print(json.dumps(msgspec.to_builtins(answer)), file=file)


def read_scored_answers(folder: Path) -> Iterator[ScoredAnswer]:
    """None for a run that was not scored."""
    if not (folder / ANSWERS).is_file():
        return
    with (folder / ANSWERS).open("rb") as file:
        try:
            yield from (msgspec.convert(json.loads(line), ScoredAnswer) for line in file)
        except (ValueError, msgspec.ValidationError) as error:
            raise damaged(folder, ValueError(f"{ANSWERS}: {error}")) from error


class _Part(NamedTuple):
    """One answer's rounds in one stretch."""

    like: Hashable  # rounds are compared only with those that have the same
    cluster: str
    tokens: int
    rounds: int


Parts = dict[int, list[_Part]]  # by the start of the stretch


class Breakdowns:
    """Acceptance by position in the answer, and by the length of the context.

    Long answers and long contexts come from other tasks than short ones. So each stretch is also compared with the one
    before it within the same answers; or by context, within the same category, or conversation if it has none.
    """

    def __init__(self) -> None:
        self._parts: dict[Combination, tuple[Parts, Parts]] = defaultdict(
            lambda: (defaultdict(list), defaultdict(list))
        )

    def counting(self, output: Output) -> Output:
        if output.depth:
            cluster = digest(output.cluster)
            by_position, by_context = self._parts[output.combination]
            _add(by_position, output, 0, output.prompt_index, cluster)
            _add(by_context, output, output.prompt_tokens, output.category or digest(output.conversation), cluster)
        return output

    def all(self) -> list[Breakdown]:
        return [
            Breakdown(**method.fields, by_position=_stretches(by_position), by_context=_stretches(by_context))
            for method, (by_position, by_context) in self._parts.items()
        ]


def _add(parts: Parts, output: Output, offset: int, like: Hashable, cluster: str) -> None:
    tokens: Counter[int] = Counter()
    rounds: Counter[int] = Counter()
    for round_, at in zip(output.rounds, output.round_starts, strict=True):
        start = 2 ** ((offset + at).bit_length() - 1) if offset + at >= FIRST_STRETCH else 0
        tokens[start] += len(round_.tokens)
        rounds[start] += 1
    for start in rounds:
        parts[start].append(_Part(like, cluster, tokens[start], rounds[start]))


def _stretches(parts: Parts) -> list[Stretch]:
    stretches = []
    before: list[_Part] = []
    for start in sorted(parts):
        sums = by_prompt((part.cluster, part.tokens, part.rounds) for part in parts[start])
        later, earlier = _like_with_like(parts[start], before)
        stretch = Stretch(
            start=start,
            end=max(2 * start, FIRST_STRETCH),
            answers=len(parts[start]),
            rounds=sum(part.rounds for part in parts[start]),
            acceptance_length=known(pooled(sums)),
            acceptance_length_ci95=interval(sums),
            change=known(pooled(later)) - known(pooled(earlier)) if later else None,
            change_ci95=paired_interval(later, earlier),
        )
        stretches.append(stretch)
        before = parts[start]
    return stretches


def _like_with_like(first: list[_Part], second: list[_Part]) -> tuple[Sums, Sums]:
    """Their sums, weighted so that each group counts the same in both: by Mantel and Haenszel's weights."""
    rounds: list[Counter[Hashable]] = [Counter(), Counter()]
    for counts, parts in zip(rounds, (first, second), strict=True):
        for part in parts:
            counts[part.like] += part.rounds

    def weighted(parts: list[_Part], own: Counter[Hashable], other: Counter[Hashable]) -> Sums:
        weights = [WEIGHT_STEPS * other[part.like] // (own[part.like] + other[part.like]) for part in parts]
        pairs = zip(parts, weights, strict=True)
        return by_prompt((part.cluster, weight * part.tokens, weight * part.rounds) for part, weight in pairs)

    return weighted(first, *rounds), weighted(second, *reversed(rounds))
