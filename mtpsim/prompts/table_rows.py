"""CSV, TSV and Parquet."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any, NamedTuple

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.prompts.fields import MOST_ROWS, MOST_VALUES, Row, Sought, damaged_row, normal, too_many
from mtpsim.prompts.prompt import copies_before

DELIMITERS = (",", ";", "\t", "|")
NO_DELIMITER = "\x1f"
MOST_COLUMNS = 2**14  # as in a spreadsheet
ROWS_SEARCHED = 20  # for the header


class Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def _records(text: str, delimiter: str, name: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "put the cell in quotes, and double each quote inside it"
        raise MtpsimError(f"{name}, line {line} has a stray or unclosed quote; {remedy}") from error


def find_header(text: str, sought: Sought, searched: int = ROWS_SEARCHED) -> Header | None:
    """The first of the rows with the most known column names, one of them sought."""
    found = []
    for delimiter in DELIMITERS:
        with suppress(MtpsimError):  # with the wrong delimiter, quotes seem stray
            for line, cells in islice(_records(text[: 2**20], delimiter, ""), searched):
                if sought.names & (names := set(map(normal, cells))):
                    known = len(names & (sought.names | sought.beside))
                    found.append(((-known, line, -len(cells)), Header(delimiter, line, cells)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def table_rows(text: str, name: str, header: Header | None, sought: Sought) -> Iterator[Row]:
    if header is None:
        top = text.strip().partition("\n")[0][:80]
        raise MtpsimError(f"{name}, line 1 is no header with a {sought.column} ({top!r}); {sought.remedy}")
    width = len(header.cells)
    # With one column, nothing shows the delimiter, and a comma is just a comma.
    delimiter = header.delimiter if width > 1 else NO_DELIMITER
    if width > MOST_COLUMNS:
        raise too_many(name, MOST_COLUMNS, "columns")
    if text.count(delimiter) > MOST_VALUES:
        raise too_many(name, MOST_VALUES, "cells")
    *above, body = text.split("\n", header.line - 1)
    if any(line.strip(f" {header.delimiter}") for line in above):
        notice(f"The header of {name} is on line {header.line}. What stands above it is not read.")
    titles = list(map(normal, header.cells))
    # Spaces keep two columns of one name apart until they are checked.
    names = [title + " " * copies if title else "" for title, copies in zip(titles, copies_before(titles), strict=True)]
    spaced = width > 1 and all(cell.startswith(" ") for cell in header.cells[1:])  # as in "a, b, c"
    needed = max(at for at, title in enumerate(titles, start=1) if title)
    for line, cells in _records("\n" * len(above) + body, delimiter, name, spaced):
        where = f"{name}, line {line}"
        if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            remedy = f"put a cell that holds {delimiter!r} or a line break in quotes"
            error = MtpsimError(f"{where} has {len(cells)} cells where the header has {width}; {remedy}")
            yield damaged_row(where, error, sought)
        elif list(map(normal, cells)) != titles:  # joined files repeat the header
            yield Row(where, dict(zip(names, cells, strict=False)))


def parquet_rows(data: bytes, name: str, sought: Sought, most_bytes: int) -> Iterator[Row]:
    from pyarrow import ArrowException, BufferReader, parquet

    try:
        file = parquet.ParquetFile(BufferReader(data))
        if file.metadata.num_rows > MOST_ROWS:
            raise too_many(name, MOST_ROWS, "rows")
        columns = _columns_to_read(file.schema_arrow, name, sought)
        noted = {column: True for column in file.schema_arrow.names if normal(column) in sought.noted}
        size = 0
        numbers = count(1)
        for batch in file.iter_batches(64, columns=columns):
            size += batch.nbytes + 200 * len(batch)  # a row costs memory even if it is empty
            if size > most_bytes:
                raise MtpsimError(f"{name} unpacks to over {most_bytes // 2**20} MiB; give a part of it")
            for value in batch.to_pylist():
                yield Row(f"{name}, row {next(numbers)}", noted | value)
    except (ArrowException, OSError, ValueError) as error:
        raise MtpsimError(f"{name} is a damaged Parquet file ({first_line(error)}); copy it again") from error


def _columns_to_read(schema: Any, name: str, sought: Sought) -> list[str]:
    known = [column for column in schema.names if normal(column) in sought.names | sought.beside]
    if {*map(normal, known)} & sought.names:
        return known
    nested = [column.name for column in schema if column.type.num_fields and column.name not in known]
    if nested and not sought.is_named:  # messages may lie deeper
        return known + nested
    raise MtpsimError(f"{name} has no {sought.column} (it has {', '.join(schema.names[:12])}); {sought.remedy}")
