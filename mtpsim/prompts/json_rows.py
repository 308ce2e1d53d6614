"""JSON Lines, a JSON array, or an object that holds one, whatever the file is called."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import (
    DEEPEST,
    MOST_ROWS,
    MOST_VALUES,
    OtherContentError,
    Row,
    Sought,
    damaged_row,
    is_shallow,
    normal,
    too_many,
)
from mtpsim.prompts.messages import is_conversation, is_message

GAP = re.compile(r"[\s\ufeff]*")
AFTER_ITEM = re.compile(r"\s*(?:,\s*|(?=\]))")
MARKS = ",:[{"  # one of these stands before each key and value
UP_TO_A_MARK = r'(?:[^",:\[{]++|"(?:[^"\\]++|\\.)*+")*+[,:\[{]'


class _Repeated(dict[str, Any]):
    """An object's pairs. JSON would keep only the last of two with one name, so the later gets a space after it."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        for key, value in pairs:
            self[f"{key} " if key in self else key] = value


class _Scanner:
    """It first finds where each row starts and keeps none of them, so that a huge file is refused at little cost."""

    def __init__(self, text: str, name: str, first_line: int = 1) -> None:
        self._text = text
        self._first_line = first_line
        self._name = name
        self._decode = json.JSONDecoder().raw_decode

    def starts(self) -> tuple[Sequence[int], Sequence[int] | None]:
        """Those of the file's values; and if it is one array, those of its items."""
        values = array("q")
        items = array("q")
        at = self._after_gap(0)
        while at < len(self._text):
            is_array = not values and self._text[at] == "["
            values.append(at)
            at = self._after_gap(self._end_of_array(at, items) if is_array else self._end_of_value(at))
            if len(values) > MOST_ROWS:
                raise too_many(self._name, MOST_ROWS, "rows")
        return values, items if len(values) == 1 and self._text[values[0]] == "[" else None

    def rows(self, starts: Sequence[int]) -> Iterator[Row]:
        decode = json.JSONDecoder(object_pairs_hook=_Repeated).raw_decode
        line = self._first_line
        for before, start in zip(chain([0], starts), starts, strict=False):
            line += self._text.count("\n", before, start)
            try:
                value, _ = decode(self._text, start)
            except RecursionError as error:
                raise self._too_deep(start) from error
            if not is_shallow(value):
                raise self._too_deep(start)
            yield Row(f"{self._name}, line {line}", value)

    def _end_of_array(self, start: int, items: "array[int]") -> int:
        at = self._after_gap(start + 1)
        while not self._text.startswith("]", at):
            items.append(at)
            end = self._end_of_value(at)
            if not (after := AFTER_ITEM.match(self._text, end)):
                where = self._where(self._after_gap(end))
                raise MtpsimError(f"{where} is not JSON (the array is cut off, or lacks a comma); mend it")
            at = after.end()
            if len(items) > MOST_ROWS:
                raise too_many(self._name, MOST_ROWS, "rows")
        return at + 1

    def _end_of_value(self, start: int) -> int:
        try:
            return self._decode(self._text, start)[1]
        except RecursionError as error:
            raise self._too_deep(start) from error
        except ValueError as error:
            cause = getattr(error, "msg", "a huge number").removesuffix(" at").removesuffix(" starting")
            if isinstance(error, json.JSONDecodeError) and "\n" in self._text[start : error.pos]:
                cause += f" on line {self._first_line + error.lineno - 1}"
            remedy = "mend it, or save plain text as .txt"
            raise MtpsimError(f"{self._where(start)} is not JSON ({cause}); {remedy}") from error

    def _after_gap(self, at: int) -> int:
        gap = GAP.match(self._text, at)
        return gap.end() if gap else at

    def _where(self, at: int) -> str:
        line = self._text.count("\n", 0, at) + self._first_line
        return f"{self._name}, line {line}"

    def _too_deep(self, at: int) -> MtpsimError:
        return MtpsimError(f"{self._where(at)} is nested over {DEEPEST} deep; flatten it")


def _scanner(text: str, name: str, first_line: int = 1) -> _Scanner:
    # The plain count takes in the marks inside strings too, but is quicker.
    if sum(map(text.count, MARKS)) > MOST_VALUES and re.match(f"(?:{UP_TO_A_MARK}){{{MOST_VALUES}}}+", text):
        raise too_many(name, MOST_VALUES, "keys and values")
    return _Scanner(text, name, first_line)


def json_lines(lines: Iterable[bytes], name: str, sought: Sought) -> Iterator[Row]:
    """In UTF-8. Each line is read by itself."""
    for number, line in enumerate(lines, start=1):
        where = f"{name}, line {number}"
        try:
            scanner = _scanner(line.decode().rstrip(), name, number)
            yield from scanner.rows(scanner.starts()[0])
        except UnicodeError:
            yield damaged_row(
                where, MtpsimError(f"{where} is cut off, or has a byte that is not UTF-8; mend it"), sought
            )
        except MtpsimError as error:
            yield damaged_row(where, error, sought)


def json_rows(text: str, name: str, sought: Sought) -> Iterator[Row]:
    scanner = _scanner(text, name)
    values, items = scanner.starts()
    if items is None:
        rows = scanner.rows(values)
        return _unwrapped(next(rows), name, sought) if len(values) == 1 else rows
    # The array may be one conversation.
    if any(is_message(row.value) for row in islice(scanner.rows(items), 1)):
        whole = next(scanner.rows(values))
        if is_conversation(whole.value):
            return iter([whole])
    return scanner.rows(items)


def _unwrapped(row: Row, name: str, sought: Sought) -> Iterator[Row]:
    """The rows of {"data": [...]} and the like."""
    fields = row.value if isinstance(row.value, dict) else {}
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and value}
    is_a_row = {*map(normal, fields)} & sought.names or (sought.is_log and "choices" in fields)
    if not lists or is_a_row or any(map(is_conversation, lists.values())):
        return iter([row])
    if len(lists) > 1:
        names = ", ".join(list(lists)[:12])
        raise OtherContentError(f"{name} holds several lists ({names}); save the list of rows by itself")
    ((key, items),) = lists.items()
    if len(items) > MOST_ROWS:
        raise too_many(name, MOST_ROWS, "rows")
    return (Row(f"{name}, item {at} of {key}", item) for at, item in enumerate(items, 1))
