"""CSV, TSV and Parquet."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.prompts.messages import normal
from mtpsim.prompts.rows import FIELDS, KNOWN, LAST_RESORTS, Row, top_name

DELIMITERS, NONE = (",", ";", "\t", "|"), "\x1f"
ROWS_SEARCHED = 20  # for the header


class Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def _records(text: str, delimiter: str, name: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=spaced), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "put the cell in quotes, and double each quote inside it"
        raise MtpsimError(f"{name}, line {line} has a stray or unclosed quote; {remedy}") from error


def find_header(text: str, field: str | None, searched: int = ROWS_SEARCHED) -> Header | None:
    """The first of the rows with the most known column names, one of them a prompt's."""
    wanted, found = top_name(field) or {*FIELDS, *LAST_RESORTS}, []
    for delimiter in DELIMITERS:
        with suppress(MtpsimError):  # with the wrong delimiter, quotes seem stray
            for line, cells in islice(_records(text[: 2**20], delimiter, ""), searched):
                if wanted & (names := set(map(normal, cells))):
                    known = len(names & {*KNOWN, *wanted})
                    found.append(((-known, line, -len(cells)), Header(delimiter, line, cells)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def table_rows(text: str, name: str, header: Header | None, field: str | None) -> list[Row]:
    if header is None:
        top, wanted = text.strip().partition("\n")[0][:80], f'column "{field}"' if field else "prompt column"
        raise MtpsimError(
            f"{name}, line 1 is no header with a {wanted} ({top!r}); add one, or name it with --prompt-field"
        )
    # With one column, nothing shows the delimiter, and a comma is just a comma.
    delimiter, width, rows = header.delimiter if len(header.cells) > 1 else NONE, len(header.cells), []
    *above, body = text.split("\n", header.line - 1)
    if any(line.strip(f" {header.delimiter}") for line in above):
        notice(f"The header of {name} is on line {header.line}. What stands above it is not read.")
    # Spaces keep two columns of one name apart until they are checked.
    names = [f"{cell}{' ' * at}" for at, cell in enumerate(header.cells)]
    spaced = width > 1 and all(cell.startswith(" ") for cell in header.cells[1:])  # as in "a, b, c"
    needed = max(at for at, cell in enumerate(header.cells, start=1) if cell.strip())
    for line, cells in _records("\n" * len(above) + body, delimiter, name, spaced):
        if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            remedy = f"put a cell that holds {delimiter!r} or a line break in quotes"
            raise MtpsimError(f"{name}, line {line} has {len(cells)} cells where the header has {width}; {remedy}")
        if list(map(normal, cells)) != list(map(normal, header.cells)):  # joined files repeat the header
            rows.append(Row(f"{name}, line {line}", dict(zip(names, cells, strict=False))))
    return rows


def parquet_rows(data: bytes, name: str, field: str | None, most_bytes: int) -> list[Row]:
    from pyarrow import ArrowException, BufferReader, parquet

    rows: list[Row] = []
    try:
        file, size = parquet.ParquetFile(BufferReader(data)), 0
        columns = [column for column in file.schema_arrow.names if normal(column) in (*KNOWN, *top_name(field))]
        has_prompts = bool({*map(normal, columns)} & (top_name(field) or {*FIELDS, *LAST_RESORTS}))
        nested = [column.name for column in file.schema_arrow if column.type.num_fields and column.name not in columns]
        if not has_prompts and not field:  # messages may lie deeper
            columns, has_prompts = columns + nested, bool(nested)
        if not has_prompts:
            present = ", ".join(file.schema_arrow.names[:12])
            raise MtpsimError(f"{name} has no prompt column (it has {present}); name one with --prompt-field")
        for batch in file.iter_batches(256, columns=columns):
            if (size := size + batch.nbytes + 200 * len(batch)) > most_bytes:  # a row costs memory even if it is empty
                raise MtpsimError(f"{name} unpacks to over {most_bytes // 2**20} MiB; give a part of it")
            rows += [Row(f"{name}, row {at}", value) for at, value in enumerate(batch.to_pylist(), start=len(rows) + 1)]
    except (ArrowException, OSError, ValueError) as error:
        raise MtpsimError(f"{name} is a damaged Parquet file ({first_line(error)}); copy it again") from error
    return rows
