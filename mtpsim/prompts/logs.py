"""The answered rows of files, folders and Python lists, one at a time, with a count of the others."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from mtpsim.prompts.exchanges import Exchange, answers_under, exchanges_in, split_row
from mtpsim.prompts.fields import OtherContentError, Row, first_of
from mtpsim.prompts.reading import PassedOver, RowReader
from mtpsim.prompts.replies import filled

KEYS = ("custom_id", "request_id")  # by which an answer that stands apart finds its request
NO_ANSWER = "with no answer"
FAILED = "whose answer is empty, or is an error"
NO_REQUEST = "with an answer to a request that was not given"


class LogReader:
    def __init__(self, prompt_field: str | None, answer_field: str | None) -> None:
        self._prompt_field = prompt_field
        self._answer_field = answer_field
        self._rows = RowReader(answers_under(prompt_field, answer_field), self._require_answer, "ANSWERS")
        self.passed_over = PassedOver()

    def read(self, sources: Iterable[Any]) -> Iterator[list[Exchange]]:
        """The exchanges of each row that has any. A source is a path, or a list of rows."""
        rows = (
            row
            for source in sources
            for row in (self._rows.of_path if isinstance(source, str | os.PathLike) else self._rows.of_objects)(source)
        )
        for row in self._joined(rows):
            request, replies = split_row(row, self._answer_field)
            exchanges = [] if replies == [] else exchanges_in(Row(row.where, request), replies, self._prompt_field)
            if exchanges:
                yield exchanges
            else:
                self.passed_over.add(FAILED if replies == [] else NO_ANSWER, row.where)

    def _require_answer(self, row: Row) -> None:
        """For a .json file in a folder, which may only describe the data set."""
        if not self._half(row):
            request, replies = split_row(row, self._answer_field)
            exchanges_in(Row(row.where, request), replies, self._prompt_field)

    def _half(self, row: Row) -> tuple[str, bool] | None:
        """If it is half of an exchange, as the lines of a batch's two files are: its key, and whether it answers."""
        key = first_of(filled(row.value), KEYS) if isinstance(row.value, dict) else None
        if key is None:
            return None
        request, replies = split_row(row, self._answer_field)
        try:
            is_whole = exchanges_in(Row(row.where, request), replies, self._prompt_field) or replies is not None
        except OtherContentError:
            return str(key), True
        return None if is_whole else (str(key), False)

    def _joined(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The halves may come in any order. Those that wait are kept on disk, since a whole file may have to."""
        with closing(sqlite3.connect("")) as waiting:
            waiting.execute("create table halves (key text, answers, place, value)")
            waiting.execute("create index by_key on halves (key, answers)")
            for row in rows:
                if (half := self._half(row)) is None:
                    yield row
                    continue
                key, answers = json.dumps(half[0]), half[1]
                find = "select rowid, place, value from halves where key = ? and answers = ? order by rowid"
                if not (found := waiting.execute(find, (key, not answers)).fetchone()):
                    place, value = json.dumps(row.where), json.dumps(row.value)
                    waiting.execute("insert into halves values (?, ?, ?, ?)", (key, answers, place, value))
                    continue
                waiting.execute("delete from halves where rowid = ?", found[:1])
                other = Row(*map(json.loads, found[1:]))
                request, answer = (other, row) if answers else (row, other)
                yield Row(answer.where, request.value | answer.value)
            for answers, place in waiting.execute("select answers, place from halves order by rowid"):
                self.passed_over.add(NO_REQUEST if answers else NO_ANSWER, json.loads(place))
