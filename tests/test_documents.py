"""`train --text` reads the whole of a user's documents, and counts what it leaves out."""

import gzip
import json
import re
from pathlib import Path

import pytest
from test_prompts import as_parquet, table

from mtpsim import MtpsimError
from mtpsim.training.documents import BLOCK_CHARACTERS, Block, read_documents

LINES = [f"Line {number} tells how the lock lifts a boat." for number in range(6)]
TALE = "\n".join(LINES)
PROSE = [Block(TALE, None)]


def as_lines(rows):
    return "\n".join(map(json.dumps, rows)).encode()


FORMATS = {"a.jsonl": as_lines, "a.parquet": as_parquet, "a.csv": lambda rows: table(rows).encode()}


def read(name, data, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)
    return read_documents(Path(name).parts[0], **options)


@pytest.mark.parametrize(
    ("name", "data", "language"),
    [
        ("a.txt.gz", TALE.encode(), None),
        ("a.gz", TALE.encode(), None),
        ("src/a.py.gz", TALE.encode(), "python"),
        ("shards/part-0.gz", as_lines([{"text": TALE}]), None),
    ],
)
def test_a_gzipped_file_is_read_as_the_file_inside(name, data, language):
    assert read(name, gzip.compress(data)) == [Block(TALE, language)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("field", ["text", "content", "Body", "article", "prompt"])
def test_a_rows_document_is_found_under_its_usual_names(name, field, caplog):
    assert read(name, FORMATS[name]([{"id": "7", field: TALE}])) == PROSE
    assert not caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_a_question_is_not_taken_for_the_document_and_is_counted(name, caplog):
    assert read(name, FORMATS[name]([{"query": "How does it rise? " * 30, "text": TALE}] * 2)) == PROSE * 2
    assert '2 texts under "query", beside a document' in caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_a_set_with_a_line_in_each_row_is_kept_whole(name, caplog):
    rows = [{"id": "7", "text": text} for line in LINES for text in ("", line + "\n")]
    assert read(name, FORMATS[name](rows)) == PROSE
    assert not caplog.text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("fields", "language"), [({"lang": "C++"}, "cpp"), ({"path": "a/b.rs"}, "rust"), ({"lang": "en"}, None)]
)
def test_a_row_may_say_that_it_is_code(name, fields, language):
    assert read(name, FORMATS[name]([{"content": TALE, **fields}])) == [Block(TALE, language)]


def test_all_of_a_conversation_is_a_document():
    messages = [{"role": ("user", "assistant")[at % 2], "content": line} for at, line in enumerate(LINES)]
    assert read("a.jsonl", as_lines([{"messages": messages}, messages])) == [Block("\n\n".join(LINES), None)] * 2


def test_other_rows_give_their_long_text_or_are_counted(caplog):
    assert read("a.jsonl", as_lines([{"id": 1}, {"abstract": TALE}, 7])) == PROSE
    assert "2 rows without a document (first: a.jsonl, line 1)" in caplog.text


def test_a_repositorys_other_files_are_counted_and_stop_nothing(caplog):
    others = {
        "package.json": b'{"name": "locks", "files": ["a"], "keywords": ["b"]}',
        "tsconfig.json": b"{ // strict\n}",
        "sizes.csv": b"width,height\n1,2\n",
        "clip.ts": b"G@\0\1\2" * 50,
        "short.py": b"pass\n",
    }
    Path("repo").mkdir()
    for name, data in others.items():
        Path("repo", name).write_bytes(data)
    assert read("repo/main.js", TALE.encode()) == [Block(TALE, "javascript")]
    assert re.search("4 files in .* that cannot be read as documents", caplog.text)
    assert "1 document of under 100 characters" in caplog.text
    with pytest.raises(MtpsimError, match=r"shard\.jsonl, line 1 is not JSON"):
        read("repo/shard.jsonl", b'{"text": "cut')


def test_a_table_without_documents_gets_advice_that_works():
    with pytest.raises(MtpsimError, match="name that column `text`"):
        read("a.csv", table([{"words": TALE}]).encode())


def test_the_folder_that_training_writes_is_not_read(caplog):
    Path("notes/head").mkdir(parents=True)
    Path("notes/head/written.jsonl").write_bytes(as_lines([{"text": TALE.upper()}]))
    assert read("notes/a.txt", TALE.encode(), out=Path("notes/head").absolute()) == PROSE
    assert not caplog.text


def test_the_end_of_a_document_is_kept_however_little_is_left_for_the_last_block():
    text = "word " * (BLOCK_CHARACTERS // 5) + "The end."
    assert " ".join(block.text for block in read("a.txt", text.encode())).split() == text.split()
