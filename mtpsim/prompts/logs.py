"""The answered rows of files, folders and Python lists, one at a time, with a count of the others."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.prompts.exchanges import Exchange, answers_under, exchanges_in, split_row
from mtpsim.prompts.fields import OtherContentError, Row, filled, first_of
from mtpsim.prompts.layouts import in_usual_layout
from mtpsim.prompts.passed_over import PassedOver
from mtpsim.prompts.reading import RowReader

KEYS = ("custom_id", "request_id", "question_id")  # by which an answer that stands apart finds its request
NO_ANSWER = "with no answer"
FAILED = "whose answer is empty, or is an error"
NO_REQUEST = "with an answer to a request that was not given"
REPEATED = "with an answer that an earlier row holds"


class LogReader:
    def __init__(self, prompt_field: str | None, answer_field: str | None) -> None:
        self._prompt_field = prompt_field
        self._answer_field = answer_field
        self._rows = RowReader(answers_under(prompt_field, answer_field), self._require_answer, "ANSWERS")
        self._seen: dict[str, bool] = {}  # for each answer, whether another copy would be the same one
        self.passed_over = PassedOver()

    def read(self, sources: Iterable[Any]) -> Iterator[list[Exchange]]:
        """The exchanges of each row that has any. A source is a path, or a list of rows."""
        rows = (
            row
            for source in sources
            for row in (self._rows.of_path if isinstance(source, str | os.PathLike) else self._rows.of_objects)(source)
        )
        usable = 0
        for row in self._joined(self._in_usual_layout(rows)):
            try:
                exchanges = self._exchanges(row)
            except MtpsimError as error:
                self.passed_over.add_error(row.where, error)
                continue
            if exchanges:
                usable += 1
                yield exchanges
        if self.passed_over.unusable > usable:
            raise self.passed_over.refusal(usable)

    def _in_usual_layout(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            try:
                if isinstance(row.value, MtpsimError):
                    raise row.value
                yield from in_usual_layout(row)
            except MtpsimError as error:
                self.passed_over.add_error(row.where, error)

    def _exchanges(self, row: Row) -> list[Exchange]:
        """Those that are new. A row that has others, or none, is counted."""
        request, replies = split_row(row, self._answer_field)
        exchanges = [] if replies == [] else exchanges_in(Row(row.where, request), replies, self._prompt_field)
        new = self._without_repeats(exchanges, are_turns=replies is None)
        if not exchanges:
            self.passed_over.add(FAILED if replies == [] else NO_ANSWER, row.where)
        elif len(new) < len(exchanges):
            self.passed_over.add(REPEATED, row.where)
        return new

    def _without_repeats(self, exchanges: list[Exchange], are_turns: bool) -> list[Exchange]:
        """A response may be logged twice, and a conversation saved again after each turn.

        Two requests may get equal answers too, so a repeat must have a response's id, or be a conversation's history.
        """
        new = []
        seen = {}
        for exchange in exchanges:
            reply = exchange.reply
            if not (reply.response_id or are_turns):
                new.append(exchange)
                continue
            key = digest(repr((exchange.prompt and exchange.prompt.conversation, reply, exchange.settings)))
            seen[key] = bool(reply.response_id) or exchange is not exchanges[-1] or self._seen.get(key, False)
            if not (key in self._seen and seen[key]):
                new.append(exchange)
        self._seen |= seen
        return new

    def _require_answer(self, row: Row) -> None:
        """For a .json file in a folder, which may only describe the data set."""
        for usual in [] if isinstance(row.value, MtpsimError) else in_usual_layout(row):
            if not self._half(usual):
                request, replies = split_row(usual, self._answer_field)
                exchanges_in(Row(row.where, request), replies, self._prompt_field)

    def _half(self, row: Row) -> tuple[str, bool] | None:
        """If it is half of an exchange, as the lines of a batch's two files are: its key, and whether it answers."""
        key = first_of(filled(row.value), KEYS) if isinstance(row.value, dict) else None
        if key is None:
            return None
        try:
            request, replies = split_row(row, self._answer_field)
            is_whole = exchanges_in(Row(row.where, request), replies, self._prompt_field) or replies is not None
        except OtherContentError:
            return str(key), True
        except MtpsimError:  # it is counted when it is read
            return None
        return None if is_whole else (str(key), False)

    def _joined(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The halves may come in any order. Those that wait are kept on disk, since a whole file may have to."""
        with closing(sqlite3.connect("")) as waiting:
            waiting.execute("create table halves (key text, answers, place, value)")
            waiting.execute("create index by_key on halves (key, answers)")
            waiting.execute("create table matched (key text primary key, value)")
            for row in rows:
                if (half := self._half(row)) is None:
                    yield row
                    continue
                key = json.dumps(half[0])
                answers = half[1]
                find = "select rowid, place, value from halves where key = ? and answers = ? order by rowid"
                if not (found := waiting.execute(find, (key, not answers)).fetchone()):
                    place = json.dumps(row.where)
                    value = json.dumps(row.value)
                    waiting.execute("insert into halves values (?, ?, ?, ?)", (key, answers, place, value))
                    continue
                waiting.execute("delete from halves where rowid = ?", found[:1])
                other = Row(*map(json.loads, found[1:]))
                request, answer = (other, row) if answers else (row, other)
                yield Row(answer.where, request.value | answer.value)
                waiting.execute("replace into matched values (?, ?)", (key, json.dumps(request.value)))
            # An answer that is left over may be a second try, or another sample.
            left = "select answers, place, halves.value, matched.value from halves left join matched using (key)"
            for answers, place, value, asked in waiting.execute(f"{left} order by halves.rowid"):
                if answers and asked:
                    yield Row(json.loads(place), json.loads(asked) | json.loads(value))
                else:
                    self.passed_over.add(NO_REQUEST if answers else NO_ANSWER, json.loads(place))
