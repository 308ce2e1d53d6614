"""A user's documents, cut into the blocks that passages are taken from."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtpsim.errors import MtpsimError
from mtpsim.files import decode_text
from mtpsim.prompts.fields import Row, Sought, flat_text, normal, parsed
from mtpsim.prompts.formats import ROWS, read_file, rows_in, suffix_of, unpacked
from mtpsim.prompts.messages import is_conversation, messages_in
from mtpsim.prompts.passed_over import PassedOver
from mtpsim.prompts.rows import FIELDS, KNOWN, LAST_RESORTS, PASSAGES, read_row
from mtpsim.settings import names_in

Documents = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

BLOCK_CHARACTERS = 8000
LEAST_CHARACTERS = 100
MOST_CHARACTERS = 10**9
PROSE = (".txt", ".text", ".md", ".rst", ".tex")
CODE = {
    **{".py": "python", ".js": "javascript", ".ts": "typescript", ".java": "java", ".go": "go", ".rs": "rust"},
    **{".c": "c", ".h": "c", ".cc": "cpp", ".cpp": "cpp", ".sh": "bash", ".sql": "sql"},
}
SETTINGS_OR_ROWS = (".json", ".csv", ".tsv")  # in a folder, such a file is often not meant as documents
FORMATS = "text, source code, or rows of JSON Lines, CSV or Parquet with a `text` or `content` field"

TEXT_FIELDS = ("text", "content", "contents", "raw_content", "page_content", "body", "code", *PASSAGES)
LANGUAGE_FIELDS = ("lang", "language")
LANGUAGE_NAMES = {**{language: language for language in CODE.values()}, "c++": "cpp", "shell": "bash"}
SOUGHT = Sought(
    names=frozenset((*TEXT_FIELDS, *FIELDS, *LAST_RESORTS)),
    beside=KNOWN | {*LANGUAGE_FIELDS, "path"},
    column="column of documents",
    remedy="name that column `text`",
)


class Block(NamedTuple):
    text: str
    language: str | None  # if it is source code


def read_documents(sources: Documents, out: Path | None = None) -> list[Block]:
    """`out` is the folder that training writes. It is not read if it lies inside a folder of documents."""
    blocks: list[Block] = []
    characters = 0
    passed_over = PassedOver()
    for source in _paths(sources):
        for document in _in_folder(source, out, passed_over) if source.is_dir() else _in_file(source, passed_over):
            blocks += [Block(part, document.language) for part in _split(document.text)]
            characters += len(document.text)
            if characters > MOST_CHARACTERS:
                raise MtpsimError(f"--text holds over {MOST_CHARACTERS:,} characters; give a part of it")
    passed_over.tell()
    if not blocks:
        raise MtpsimError(f"--text holds no document of {LEAST_CHARACTERS} characters or more; give {FORMATS}")
    return blocks


def _paths(sources: Documents) -> Iterator[Path]:
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        names = [source] if os.path.exists(source) or not isinstance(source, str) else names_in(source)
        if "" in names:
            raise MtpsimError("--text has an empty name; give files or folders, with commas between them")
        yield from (Path(name).expanduser() for name in names)


def _in_folder(folder: Path, out: Path | None, passed_over: PassedOver) -> Iterator[Block]:
    written = out.resolve() if out and folder.resolve() in out.resolve().parents else None
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if is_hidden or not path.is_file() or written in path.resolve().parents:
            continue
        if (suffix_of(path) or path.suffix) not in (*PROSE, *ROWS, *CODE, ".gz"):
            passed_over.add(f"in {folder} not named as text or code", path, "file")
            continue
        data = _bytes_of(path)
        try:
            yield from list(_in_bytes(data, path, passed_over))
        except MtpsimError as error:
            if suffix_of(path) in ROWS and suffix_of(path) not in SETTINGS_OR_ROWS:
                raise
            passed_over.add(f"in {folder} that cannot be read as documents", error, "file")


def _in_file(path: Path, passed_over: PassedOver) -> Iterator[Block]:
    return _in_bytes(_bytes_of(path), path, passed_over)


def _bytes_of(path: Path) -> bytes:
    return unpacked(read_file(path, f"give --text files or folders of {FORMATS}"), str(path))


def _in_bytes(data: bytes, path: Path, passed_over: PassedOver) -> Iterator[Block]:
    """Whole documents, not yet cut."""
    # A shard such as part-00.gz has no other suffix to show that it holds rows.
    if suffix_of(path) in ROWS or (suffix_of(path) not in (*PROSE, *CODE) and data.startswith((b'{"', b"PAR1"))):
        documents = _in_rows(rows_in(data, str(path), SOUGHT), passed_over)
    elif data.startswith((b"%PDF", b"{\\rtf", b"PK\x03\x04")) or "\0" in (text := decode_text(data, str(path))):
        raise MtpsimError(f"{path} is not plain text, or is cut off; give {FORMATS}")
    else:
        documents = iter([Block(text, CODE.get(suffix_of(path)))])
    for document in documents:
        if len(document.text.strip()) >= LEAST_CHARACTERS:
            yield document
        else:
            passed_over.add(f"of under {LEAST_CHARACTERS} characters", f"one in {path}", "document")


def _in_rows(rows: Iterable[Row], passed_over: PassedOver) -> Iterator[Block]:
    """Some sets have a line in each row, so a short row is joined to those that follow it."""
    lines: list[str] = []
    language = None
    for row in rows:
        fields = {normal(key): value for key, value in row.value.items()} if isinstance(row.value, dict) else {}
        text = _text_in(row, fields, passed_over)
        if text is None:
            passed_over.add("without a document", row.where)
        elif text.strip():
            lines.append(text.rstrip("\n"))
            language = _language_in(fields)
            if len(text.strip()) >= LEAST_CHARACTERS:
                yield Block("\n".join(lines), language)
                lines = []
    if lines:
        yield Block("\n".join(lines), language)


def _text_in(row: Row, fields: dict[str, Any], passed_over: PassedOver) -> str | None:
    """The longest of its conversations and its fields named as a document; or else its prompt, or any long text."""
    if not fields:
        return _as_text(row.where, row.value) if isinstance(row.value, str | list) else None
    named = {name: value for name, value in fields.items() if name in TEXT_FIELDS or is_conversation(parsed(value))}
    others = {name: value for name, value in fields.items() if isinstance(value, str) and " " in value.strip()}
    texts = [_as_text(row.where, value) for value in named.values()]
    if not any(len(text) >= LEAST_CHARACTERS for text in texts) and not fields.keys() <= named.keys():
        with suppress(MtpsimError):
            if prompt := read_row(row, None).prompt:
                texts.append("\n\n".join([*prompt.texts, *prompt.later]))
    if not texts:
        texts = [text for text in others.values() if len(text) >= LEAST_CHARACTERS]
    document = max(texts, key=len, default=None)
    for name, value in others.items():
        if document and _as_text(row.where, value) not in document:
            passed_over.add(f'under "{name[:40]}", beside a document', row.where, "text")
    return document


def _as_text(where: str, value: Any) -> str:
    if is_conversation(conversation := parsed(value)):
        with suppress(MtpsimError):  # one with an image is read for whatever text it has
            return "\n\n".join(message.text for message in messages_in(where, conversation))
    return flat_text(value)


def _language_in(fields: dict[str, Any]) -> str | None:
    named = (LANGUAGE_NAMES.get(normal(fields.get(name))) for name in LANGUAGE_FIELDS)
    return next(filter(None, named), None) or CODE.get(suffix_of(str(fields.get("path"))))


def _split(text: str) -> Iterator[str]:
    """At the last break in the second half of each block: of a paragraph, or else a line, or else a word."""
    text = re.sub(r"[\ud800-\udfff]", "", text).rstrip()
    start = 0
    while start < len(text):
        end = start + BLOCK_CHARACTERS
        if end < len(text):
            end = min(end, len(text) - 2 * LEAST_CHARACTERS)  # which leaves enough for a last block
            breaks = (text.rfind(mark, end - BLOCK_CHARACTERS // 2, end) for mark in ("\n\n", "\n", " "))
            end = next((at for at in breaks if at > 0), end)
        if len(block := text[start:end].lstrip("\n").rstrip()) >= LEAST_CHARACTERS:
            yield block
        start = end
