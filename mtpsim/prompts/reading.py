"""The rows of a file, a folder or a Python list as prompts, with a count of what they hold that is not run."""

import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.prompts.fields import DEEPEST, OtherContentError, Row, is_shallow
from mtpsim.prompts.formats import FORMATS, ROWS, read_file, read_limited, rows_in, suffix_of
from mtpsim.prompts.messages import is_conversation
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.public_sets import PUBLIC_SETS
from mtpsim.prompts.rows import Reading, prompts_under, read_row

STANDARD_INPUT = "-"
# SPEED-Bench has this wherever it may not pass a text on.
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
NO_USER = "with no message from the user"
PLACEHOLDERS = "with SPEED-Bench's placeholder for a prompt, which its specdec_bench tool fetches"
ABOUT_A_FOLDER = ("readme", "license", "licence", "notice", "copying", "changelog", "requirements")
REMEDY = f"give {', '.join(PUBLIC_SETS)}, a folder, or a file of {FORMATS}"


class Reader:
    """Each method yields only readings that have a prompt, and reads no further than it is asked to."""

    def __init__(self, field: str | None) -> None:
        self._field = field
        self._passed_over: Counter[str] = Counter()  # by cause
        self._first_passed_over: dict[str, str] = {}

    def of_path(self, source: str | os.PathLike[str]) -> Iterator[Reading]:
        if source == STANDARD_INPUT:
            if sys.stdin is None or sys.stdin.isatty():
                raise MtpsimError("--prompts - reads standard input, and nothing is piped in; pipe a file, or name one")
            return self.of_bytes(read_limited(sys.stdin.buffer, "standard input"), "standard input")
        if not os.fspath(source):
            raise MtpsimError(f"--prompts has an empty name; {REMEDY}")
        path = Path(source).expanduser()
        return self._of_folder(path) if os.path.isdir(path) else self._of_file(path)

    def of_bytes(self, data: bytes, name: str) -> Iterator[Reading]:
        for row in rows_in(data, name, prompts_under(self._field)):
            yield from self._if_runnable(read_row(row, self._field), row.where)

    def of_objects(self, source: Iterable[Any]) -> Iterator[Reading]:
        for number, item in enumerate(_items(source), start=1):
            where = f"item {number} of the prompts"
            if isinstance(item, Mapping | list | tuple):
                reading = read_row(Row(where, _as_json(where, item)), self._field)
            else:
                reading = Reading(item if isinstance(item, Prompt) else Prompt(item))
            yield from self._if_runnable(reading, where)

    def passed_over(self) -> list[str]:
        """For each cause, how many rows so far."""
        return [
            f"{count:,} {'row' if count == 1 else 'rows'} {cause} (first: {self._first_passed_over[cause]})"
            for cause, count in self._passed_over.items()
        ]

    def _if_runnable(self, reading: Reading, where: str) -> Iterator[Reading]:
        prompt = reading.prompt
        if prompt and not any(PLACEHOLDER in str(turn) for turn in (prompt.text, prompt.opening, *prompt.later)):
            yield reading
            return
        cause = PLACEHOLDERS if prompt else NO_USER
        self._passed_over[cause] += 1
        self._first_passed_over.setdefault(cause, where)

    def _of_file(self, path: Path) -> Iterator[Reading]:
        return self.of_bytes(read_file(path, REMEDY), str(path))

    def _of_folder(self, folder: Path) -> Iterator[Reading]:
        """Its own files only: the folders inside it may be runs, or a data set's other splits."""
        try:
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise MtpsimError(f"cannot read {folder}: {error.strerror}; {REMEDY}") from error
        others = {path for path in entries if not self._is_prompt_file(path)}
        if others:
            names = ", ".join(path.name for path in sorted(others)[:5]) + (", ..." if len(others) > 5 else "")
            notice(f"Passed over in {folder}, as not prompt files: {len(others):,} ({names}).")
        for path in entries:
            if path not in others:
                yield from self._of_file(path)

    def _is_prompt_file(self, path: Path) -> bool:
        suffix = suffix_of(path)
        if path.is_dir() or suffix not in (*ROWS, ".txt"):
            return False
        if suffix == ".json":  # it may describe the data set
            try:
                next(Reader(self._field)._of_file(path), None)
            except OtherContentError:
                return False
        return suffix != ".txt" or path.name.lower().partition(".")[0] not in ABOUT_A_FOLDER


def _items(source: Any) -> Iterable[Any]:
    """A data frame stands for its rows, and one row for itself."""
    if hasattr(source, "columns") and hasattr(source, "to_dict"):
        rows = source.to_dict("records")
        return ({key: value for key, value in row.items() if not _is_missing(value)} for row in rows)
    if isinstance(source, Mapping | Prompt) or (isinstance(source, list | tuple) and is_conversation(list(source))):
        return [source]
    if not isinstance(source, Iterable):
        raise MtpsimError(f"the prompts are of type {type(source).__name__}; give a path, or a list of prompts")
    return source


def _is_missing(cell: Any) -> bool:
    return isinstance(cell, float) and math.isnan(cell)


def _as_json(where: str, item: Any) -> Any:
    """The row as a file would hold it."""
    try:
        value = json.loads(json.dumps(item, default=_as_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise MtpsimError(f"{where} is not what JSON can hold ({first_line(error)}); give lists and dicts") from error
    if not is_shallow(value):
        raise MtpsimError(f"{where} is nested over {DEEPEST} deep; flatten it")
    return value


def _as_plain(value: Any) -> Any:
    """Rows may hold arrays, the objects that API clients return, and dates."""
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "model_dump", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it has a value of type {type(value).__name__}")
