"""Prompts: the built-in set, a public set, a user's file or folder, or rows from Python."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError, notice
from mtpsim.prompts.fields import MOST_ROWS, too_many
from mtpsim.prompts.formats import FORMATS
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.public_sets import PUBLIC_SETS, fetch_public_set, public_set
from mtpsim.prompts.reading import STANDARD_INPUT, Reader
from mtpsim.prompts.rows import Reading
from mtpsim.settings import COMPARE_PROMPTS, whole_number

BUILT_IN = Path(__file__).parent.parent / "data" / "prompts.jsonl"
BUILT_IN_CATEGORIES = 6  # the file cycles through them

PromptRow = str | Prompt | Mapping[str, Any] | Sequence[Mapping[str, Any]]
Prompts = str | os.PathLike[str] | Iterable[PromptRow]


def gather_prompts(
    source: Prompts | None, limit: int | None = None, every: int = 1, field: str | None = None
) -> list[Prompt]:
    """One prompt in `every`, and of those the first `limit`. Rows after them are not read.

    With no source and no choice, the first part of the built-in set.
    """
    whole_number("--every", every, 1)
    if limit is not None:
        whole_number("--limit", limit, 1)
    reader = Reader(field)
    if source is None:
        limit = limit or (COMPARE_PROMPTS if every == 1 else None)
        read = taken = _every_category(list(reader.of_path(BUILT_IN)), every)[:limit]
    else:
        needed = math.inf if limit is None else (limit - 1) * every + 1
        read = list(islice(_readings(reader, source), int(min(needed, MOST_ROWS + 1))))
        taken = read[::every]
    name = str(source) if isinstance(source, str | os.PathLike) and source != STANDARD_INPUT else "the input"
    if len(read) > MOST_ROWS:
        raise too_many(name, MOST_ROWS, "prompts")
    if not taken:
        only = "".join(f", only {rows}" for rows in reader.passed_over)
        raise MtpsimError(f"{name} has no prompts{only}; give at least one, as {FORMATS}")
    prompts = [_checked(prompt, number) for number, prompt in enumerate(_prompts(taken), start=1)]
    reader.passed_over.tell()
    if lost := {prompt.category for prompt in _prompts(read)} - {prompt.category for prompt in prompts} - {None}:
        notice(f"--every {every} takes no prompt of these categories: {', '.join(sorted(map(str, lost))[:12])}.")
    _notice_unused(taken)
    _notice_copies(prompts)
    return prompts


def _readings(reader: Reader, source: Prompts) -> Iterator[Reading]:
    if name := public_set(source):
        return reader.of_bytes(fetch_public_set(name), name)
    return reader.of_path(source) if isinstance(source, str | os.PathLike) else reader.of_objects(source)


def _prompts(readings: list[Reading]) -> list[Prompt]:
    return [reading.prompt for reading in readings if reading.prompt]


def _checked(prompt: Prompt, number: int) -> Prompt:
    """With a name for errors to use."""
    if prompt.origin is None:
        prompt = replace(prompt, origin=f"prompt {number}")
    for turn, text in enumerate((prompt.text, *prompt.later), start=1):
        origin = f"turn {turn} of {prompt.origin}" if turn > 1 else prompt.origin
        if not isinstance(text, str):
            raise MtpsimError(f"{origin} is of type {type(text).__name__}; give text, a dict or a list of messages")
        if not text.strip():
            raise MtpsimError(f"{origin} is empty; give it some text")
    if not all(isinstance(string, str) and string for string in prompt.stop):
        raise MtpsimError(f"{prompt.origin} has a stop string that is empty or not text; mend or remove it")
    try:
        "".join([*prompt.texts, *prompt.later, *prompt.stop, str(prompt.category), prompt.answer or ""]).encode()
    except UnicodeError as error:
        raise MtpsimError(f"{prompt.origin} is not valid Unicode; give it as UTF-8") from error
    return prompt


def _notice_unused(readings: list[Reading]) -> None:
    of_all = f"of the {len(readings):,} rows"
    if answered := sum(reading.has_unused_answer for reading in readings):
        notice(
            f"The answers in {answered:,} {of_all} are not used in decoding: the model writes its own. "
            "For the acceptance on those very answers, give the same rows to `mtpsim score`."
        )
    if keyed := sum(prompt.answer is not None for prompt in _prompts(readings)):
        notice(f"The answers in {keyed:,} {of_all} serve only to grade a lossy rule: the model writes its own.")
    if names := dict.fromkeys(name for reading in readings for name in reading.unapplied):
        count = sum(bool(reading.unapplied) for reading in readings)
        notice(
            f"These fields in {count:,} {of_all} are not applied: {', '.join(names)}. "
            "Every row runs with the command's own settings."
        )


def _every_category(prompts: list[Reading], every: int) -> list[Reading]:
    """One in `every` of the built-in set. A stride in step with its cycle would take some categories only."""
    cycle = BUILT_IN_CATEGORIES
    strided = prompts[::every]
    if math.gcd(every, cycle) == 1 and len(strided) >= cycle:
        return strided
    count = max(cycle, len(strided))
    return [prompts[taken * len(prompts) // count // cycle * cycle + taken % cycle] for taken in range(count)]


def _notice_copies(prompts: list[Prompt]) -> None:
    """A set may put a placeholder of its own wherever a text may not be passed on."""
    counts = Counter(prompt.texts for prompt in prompts)
    texts, copies = counts.most_common(1)[0]
    if copies > 1 and 4 * copies > len(prompts):
        notice(f"{copies:,} of the {len(prompts):,} prompts are copies of one text, {texts[-1][:60]!r}.")
    elif 2 * len(counts) <= len(prompts):
        notice(f"The {len(prompts):,} prompts are copies of only {len(counts):,} texts.")


def describe_source(source: Prompts | None) -> str | None:
    """How a caption names the prompts."""
    if name := public_set(source):
        return PUBLIC_SETS[name].credit
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == STANDARD_INPUT else Path(os.path.abspath(source)).name
    return "mtpsim's built-in set" if source is None else None
