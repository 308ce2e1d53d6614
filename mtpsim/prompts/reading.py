"""The rows of a file, a folder or a Python list as prompts, with a count of what they hold that is not run."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.prompts.fields import DEEPEST, OtherContentError, Row, Sought, is_shallow
from mtpsim.prompts.formats import FORMATS, ROWS, rows_in, rows_of_file, rows_of_stream, suffix_of
from mtpsim.prompts.messages import is_conversation
from mtpsim.prompts.passed_over import PassedOver
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.public_sets import PUBLIC_SETS
from mtpsim.prompts.rows import Reading, prompts_under, read_row

STANDARD_INPUT = "-"
# SPEED-Bench has this wherever it may not pass a text on.
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"
NO_USER = "with no message from the user"
PLACEHOLDERS = "with SPEED-Bench's placeholder for a prompt, which its specdec_bench tool fetches"
LOG_NAME = re.compile(r"\.log(\.[\d_-]+)?(\.gz)?$")  # with the date or number of one that was rotated
ROWS_LOOKED_AT = 20  # of such a file
ABOUT_A_FOLDER = ("readme", "license", "licence", "notice", "copying", "changelog", "requirements")


class RowReader:
    """Each method reads no further than it is asked to.

    `require` raises OtherContentError for a row that holds nothing that is sought. `flag` names the source in errors.
    """

    def __init__(self, sought: Sought, require: Callable[[Row], object], flag: str, others: Iterable[str] = ()) -> None:
        self._sought = sought
        self._require = require
        self._flag = flag
        self._remedy = f"give {', '.join([*others, 'a folder'])}, or a file of {FORMATS}"

    def of_path(self, source: str | os.PathLike[str]) -> Iterator[Row]:
        if source == STANDARD_INPUT:
            if sys.stdin is None or sys.stdin.isatty():
                raise MtpsimError(
                    f"{self._flag} - reads standard input, and nothing is piped in; pipe a file, or name one"
                )
            return rows_of_stream(sys.stdin.buffer, "standard input", self._sought)
        if not os.fspath(source):
            raise MtpsimError(f"{self._flag} has an empty name; {self._remedy}")
        path = Path(source).expanduser()
        return self._of_folder(path) if os.path.isdir(path) else self._of_file(path)

    def of_objects(self, source: Iterable[Any]) -> Iterator[Row]:
        for number, item in enumerate(_items(source), start=1):
            where = f"item {number} of the {self._flag.lstrip('-').lower()}"
            yield Row(where, _as_json(where, item) if isinstance(item, Mapping | list | tuple) else item)

    def _of_file(self, path: Path) -> Iterator[Row]:
        return rows_of_file(path, self._sought, self._remedy)

    def _of_folder(self, folder: Path) -> Iterator[Row]:
        """Its own files only: the folders inside it may be runs, or a data set's other splits."""
        try:
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise MtpsimError(f"cannot read {folder}: {error.strerror}; {self._remedy}") from error
        others = {path for path in entries if not self._is_prompt_file(path)}
        if others:
            names = ", ".join(path.name for path in sorted(others)[:5]) + (", ..." if len(others) > 5 else "")
            notice(f"Passed over in {folder}, as not prompt files: {len(others):,} ({names}).")
        for path in entries:
            if path not in others:
                yield from self._of_file(path)

    def _is_prompt_file(self, path: Path) -> bool:
        if self._sought.is_log and LOG_NAME.search(path.name):
            return self._is_request_log(path)
        suffix = suffix_of(path)
        if path.is_dir() or suffix not in (*ROWS, ".txt"):
            return False
        if suffix == ".json":  # it may describe the data set
            try:
                for row in islice(self._of_file(path), 1):
                    self._require(row)
            except OtherContentError:
                return False
        return suffix != ".txt" or path.name.lower().partition(".")[0] not in ABOUT_A_FOLDER

    def _is_request_log(self, path: Path) -> bool:
        """A job's own messages may lie beside its answers."""
        with suppress(MtpsimError):
            for row in islice(self._of_file(path), ROWS_LOOKED_AT):
                if isinstance(row.value, dict):
                    with suppress(OtherContentError):
                        self._require(row)
                        return True
        return False


class Reader:
    """Each method yields only readings that have a prompt, and reads no further than it is asked to."""

    def __init__(self, field: str | None) -> None:
        self._field = field
        self._rows = RowReader(prompts_under(field), lambda row: read_row(row, field), "--prompts", PUBLIC_SETS)
        self.passed_over = PassedOver()

    def of_path(self, source: str | os.PathLike[str]) -> Iterator[Reading]:
        return self._readings(self._rows.of_path(source))

    def of_bytes(self, data: bytes, name: str) -> Iterator[Reading]:
        return self._readings(rows_in(data, name, prompts_under(self._field)))

    def of_objects(self, source: Iterable[Any]) -> Iterator[Reading]:
        for row in self._rows.of_objects(source):
            if isinstance(row.value, dict | list):
                reading = read_row(row, self._field)
            else:
                reading = Reading(row.value if isinstance(row.value, Prompt) else Prompt(row.value))
            yield from self._if_runnable(reading, row.where)

    def _readings(self, rows: Iterable[Row]) -> Iterator[Reading]:
        for row in rows:
            yield from self._if_runnable(read_row(row, self._field), row.where)

    def _if_runnable(self, reading: Reading, where: str) -> Iterator[Reading]:
        prompt = reading.prompt
        if prompt and not any(PLACEHOLDER in str(turn) for turn in (prompt.text, prompt.opening, *prompt.later)):
            yield reading
        else:
            self.passed_over.add(PLACEHOLDERS if prompt else NO_USER, where)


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
