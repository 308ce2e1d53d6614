"""A row of any file, its named fields, and the limits on both."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mtpsim.errors import MtpsimError

MOST_ROWS = 2_000_000
MOST_VALUES = 20_000_000  # each costs far more memory than the few bytes that it takes in a file
DEEPEST = 100
LONGEST_JSON_TEXT = 2**24
# How pandas and Python's csv module write a list into a cell. For an array they leave out the commas.
PYTHON_LIST = re.compile(r"""\s*\[\{?['"].*['"}]\]\s*""", re.DOTALL)

Fields = dict[str, Any]


class Row(NamedTuple):
    where: str  # such as "p.csv, line 3"
    value: Any


class Sought(NamedTuple):
    """What a file's rows are read for: prompts, answers or documents."""

    names: frozenset[str]  # of the fields that may hold it
    beside: frozenset[str]  # of the other fields that are read
    column: str  # how an error names its column
    remedy: str  # for a table without one
    noted: frozenset[str] = frozenset()  # of the fields that matter only by being there
    is_named: bool = False  # by the user
    is_log: bool = False  # so that a damaged line does not end the reading


class OtherContentError(MtpsimError):
    """A file is sound, but holds something other than what is sought."""


def damaged_row(where: str, error: MtpsimError, sought: Sought) -> Row:
    """In a log, a line that cannot be read is a row with its error for a value."""
    if not sought.is_log:
        raise error
    return Row(where, error)


def too_many(name: str, most: int, what: str) -> MtpsimError:
    return MtpsimError(f"{name} has over {most:,} {what}; give a part of it")


def normal(name: object) -> str:
    return str(name).strip().strip("\ufeff").lower()


def filled(value: Fields) -> Fields:
    """Those that hold something, by their names in lower case."""
    return {normal(key): content for key, content in value.items() if content not in (None, "", [])}


def first_of(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def is_shallow(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST):
        inner = (part.values() if isinstance(part, dict) else part for part in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
        if not level:
            return True
    return False


def parsed(value: Any) -> Any:
    """Spreadsheets and logs hold lists and objects as text. Text that is past the limits on JSON stays text."""
    if not isinstance(value, str) or len(value) > LONGEST_JSON_TEXT or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        inner = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return inner if is_shallow(inner) else value


def is_token_ids(value: Any) -> bool:
    items = parsed(value)
    return isinstance(items, list) and bool(items) and all(type(item) is int for item in items)


def is_python_list(value: Any) -> bool:
    return isinstance(parsed(value), str) and PYTHON_LIST.fullmatch(value) is not None


def flat_text(value: Any) -> str:
    """A passage may come as sentences, or as documents with titles."""
    if isinstance(value, dict):
        parts = (part for key, part in value.items() if key not in ("type", "role", "cache_control"))
        value = [part for part in parts if isinstance(part, str | list | dict)]
    if isinstance(value, list):
        return "\n".join(filter(None, map(flat_text, value)))
    return "" if value is None else str(value)
