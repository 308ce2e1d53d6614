"""A user's documents, cut into the blocks that passages are taken from."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import decode_text
from mtpsim.prompts.formats import read_limited
from mtpsim.prompts.sources import read_prompts
from mtpsim.settings import names_in

Documents = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

BLOCK_CHARACTERS, LEAST_CHARACTERS, MOST_CHARACTERS = 8000, 100, 10**9
PROSE = (".txt", ".text", ".md", ".rst", ".tex")
ROWS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz")
CODE = {
    **{".py": "python", ".js": "javascript", ".ts": "typescript", ".java": "java", ".go": "go", ".rs": "rust"},
    **{".c": "c", ".h": "c", ".cc": "cpp", ".cpp": "cpp", ".sh": "bash", ".sql": "sql"},
}
FORMATS = "text, source code, or rows of JSON Lines, CSV or Parquet with a `text` field"


class Block(NamedTuple):
    text: str
    language: str | None  # if it is source code


def read_documents(sources: Documents) -> list[Block]:
    blocks, size = list[Block](), 0
    for path in (path for source in _paths(sources) for path in _files(source)):
        for text in _texts(path):
            blocks += [Block(part, CODE.get(path.suffix.lower())) for part in _split(text)]
            if (size := size + len(text)) > MOST_CHARACTERS:
                raise MtpsimError(f"--text holds over {MOST_CHARACTERS:,} characters; give a part of it")
    if not blocks:
        raise MtpsimError(f"--text holds no document of {LEAST_CHARACTERS} characters or more; give {FORMATS}")
    return blocks


def _paths(sources: Documents) -> Iterator[Path]:
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        names = [source] if os.path.exists(source) or not isinstance(source, str) else names_in(source)
        if "" in names:
            raise MtpsimError("--text has an empty name; give files or folders, with commas between them")
        yield from (Path(name).expanduser() for name in names)


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    found = [path for path in sorted(source.rglob("*")) if path.is_file()]
    found = [path for path in found if not any(part.startswith(".") for part in path.relative_to(source).parts)]
    if others := {path for path in found if path.suffix.lower() not in (*PROSE, *ROWS, *CODE)}:
        notice(f"Files in {source} that are not named as text or code are left out: {len(others)}, as {min(others)}.")
    return [path for path in found if path not in others]


def _texts(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = read_limited(file, str(path))
    except OSError as error:
        raise MtpsimError(f"cannot read {path}: {error.strerror}; give --text files or folders of {FORMATS}") from error
    if path.suffix.lower() in ROWS:
        return ["\n\n".join(row.texts) for row in read_prompts(path)]
    if data.startswith((b"%PDF", b"{\\rtf", b"PK\x03\x04")) or "\0" in (text := decode_text(data, str(path))):
        raise MtpsimError(f"{path} is not plain text, or is cut off; give {FORMATS}")
    return [text]


def _split(text: str) -> Iterator[str]:
    """At the last break in the second half of each block: of a paragraph, or else a line, or else a word."""
    text, start = re.sub(r"[\ud800-\udfff]", "", text), 0
    while start < len(text):
        end = start + BLOCK_CHARACTERS
        if end < len(text):
            breaks = (text.rfind(mark, end - BLOCK_CHARACTERS // 2, end) for mark in ("\n\n", "\n", " "))
            end = next((at for at in breaks if at > 0), end)
        if len(block := text[start:end].lstrip("\n").rstrip()) >= LEAST_CHARACTERS:
            yield block
        start = end
