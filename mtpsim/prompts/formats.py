"""Tell a file's format, and read its rows."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import IO

from mtpsim.errors import MtpsimError, first_line
from mtpsim.files import decode_text
from mtpsim.prompts.fields import MOST_ROWS, Row, Sought, parsed, too_many
from mtpsim.prompts.json_rows import json_lines, json_rows
from mtpsim.prompts.table_rows import find_header, parquet_rows, table_rows

MOST_BYTES = 2**28
BLOCK_BYTES = 2**22
LINES_LOOKED_AT = 20  # to tell JSON Lines from other JSON
GZIP = b"\x1f\x8b"
FORMATS = "text, JSON Lines, JSON, CSV, TSV or Parquet"
JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
ROWS = (*JSON, *TABLES, ".parquet")
# On SGLang's console, a time or a container's name may stand before it.
SGLANG_EVENT = re.compile(rb'^[^{"\n]*+(?=\{"timestamp": "[^"\n]*+", "event": "request\.)', re.MULTILINE)
OPENS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*(\[\s*\{\s*"|["{])|\[\s*\]\s*$)')


def suffix_of(name: str | Path) -> str:
    """That of the file inside, if it is gzipped."""
    return PurePath(str(name).lower().removesuffix(".gz")).suffix


def read_limited(stream: IO[bytes] | gzip.GzipFile, name: str, begun: bytes = b"") -> bytes:
    if len(data := begun + stream.read(max(0, MOST_BYTES + 1 - len(begun)))) > MOST_BYTES:
        raise _too_large(name)
    return data


def read_file(path: Path, remedy: str) -> bytes:
    try:
        with path.open("rb") as file:
            return read_limited(file, str(path))
    except OSError as error:
        raise MtpsimError(f"cannot read {path}: {error.strerror}; {remedy}") from error


def rows_of_file(path: Path, sought: Sought, remedy: str) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            yield from rows_of_stream(file, str(path), sought)
    except OSError as error:
        raise MtpsimError(f"cannot read {path}: {error.strerror}; {remedy}") from error


def rows_of_stream(stream: IO[bytes], name: str, sought: Sought) -> Iterator[Row]:
    """JSON Lines in UTF-8 are read a line at a time if they are long or a log. Other files are read whole."""
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    file = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(GZIP) else buffered
    try:
        block = file.read(BLOCK_BYTES) + _line_of(file, name)
        lines = chain(io.BytesIO(block), iter(lambda: _line_of(file, name), b""))
        if sought.is_log and SGLANG_EVENT.search(block):
            yield from json_lines(map(_without_console_text, lines), name, sought)
        elif (len(block) >= BLOCK_BYTES or (sought.is_log and not _is_in_a_code_page(block))) and _is_json_lines(block):
            yield from json_lines(lines, name, sought)
        else:
            yield from rows_in(read_limited(file, name, block), name, sought)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise _damaged_gzip(name, error) from error
    finally:
        buffered.detach()  # or it would close the caller's stream


def _line_of(file: IO[bytes] | gzip.GzipFile, name: str) -> bytes:
    if len(line := file.readline(MOST_BYTES + 1)) > MOST_BYTES:
        raise _too_large(name)
    return line


def _without_console_text(line: bytes) -> bytes:
    if before := SGLANG_EVENT.match(line):
        return line[before.end() :]
    return line if line.startswith(b"{") else b""


def _is_json_lines(block: bytes) -> bool:
    """Any of its lines may be damaged, even the first."""
    lines = list(islice(filter(bytes.strip, io.BytesIO(block)), LINES_LOOKED_AT))
    whole = sum(isinstance(parsed(line.decode("utf-8-sig", "replace")), dict | list) for line in lines)
    return len(lines) > 1 and 2 * whole >= len(lines)


def _is_in_a_code_page(block: bytes) -> bool:
    """Whether it has bytes beyond ASCII, and none of them is UTF-8. Its last line may be cut within a character."""
    lines = block.rpartition(b"\n")[0]
    return not lines.isascii() and lines.decode(errors="ignore").isascii()


def _too_large(name: str) -> MtpsimError:
    return MtpsimError(f"{name} is over {MOST_BYTES // 2**20} MiB; give a part of it")


def _damaged_gzip(name: str, error: Exception) -> MtpsimError:
    return MtpsimError(f"{name} is a damaged gzip file ({first_line(error)}); copy it again")


def unpacked(data: bytes, name: str) -> bytes:
    if not data.startswith(GZIP):
        return data
    try:
        return read_limited(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged_gzip(name, error) from error


def rows_in(data: bytes, name: str, sought: Sought) -> Iterator[Row]:
    """Each row is made only when it is asked for."""
    data = unpacked(data, name)
    if data.startswith(b"PAR1") and b"\0" in data:
        return parquet_rows(data, name, sought, MOST_BYTES)
    text = decode_text(data, name)
    suffix = suffix_of(name)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise MtpsimError(f"{name}, line {line} is not text, or the file is cut off; give {FORMATS}")
    if text.count("\n") > MOST_ROWS:
        raise too_many(name, MOST_ROWS, "lines")
    if not text or text.isspace():
        return iter([])
    if suffix in JSON or OPENS_AS_JSON.match(text):
        return json_rows(text, name, sought)
    if suffix in TABLES or sought.is_named:
        return table_rows(text, name, find_header(text, sought), sought)
    # Under any other name, a table shows itself by a header of short names.
    header = find_header(text, sought, searched=3)
    is_short = header and all(len(cell.split()) <= 2 for cell in header.cells)
    if header and is_short and (len(header.cells) > 1 or (header.line == 1 and suffix != ".txt")):
        return table_rows(text, name, header, sought)
    # Not splitlines(), which also breaks at characters that may stand inside a prompt.
    lines = enumerate(text.split("\n"), start=1)
    return (Row(f"{name}, line {at}", line.rstrip()) for at, line in lines if line.strip())
