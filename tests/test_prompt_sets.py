"""Whole sets of prompts: their odd rows, their limits, and folders of them."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest
from test_prompts import as_parquet, parse_prompts

from mtpsim import MtpsimError, Prompt
from mtpsim.prompts import json_rows, table_rows
from mtpsim.prompts.sources import describe_source, gather_prompts

MASKED = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"


def chat(*said):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in said]}


def texts(source, **options):
    return [prompt.text for prompt in gather_prompts(source, **options)]


@pytest.mark.parametrize(
    "odd", [chat(), chat(("gpt", "so")), chat(("system", "be")), chat(("human", ""), ("gpt", "so"))]
)
def test_rows_in_which_the_user_says_nothing_are_passed_over_and_counted(odd, caplog):
    Path("p.json").write_text(json.dumps([chat(("human", "a")), odd, odd, chat(("human", "b"))], indent=0))
    assert texts("p.json", limit=2) == ["a", "b"]
    assert "2 rows with no message from the user (first: p.json, line " in caplog.text
    with pytest.raises(MtpsimError, match="no prompts, only 1 row with no message from the user"):
        gather_prompts([odd])


def test_a_row_beyond_the_limit_stops_nothing():
    Path("p.json").write_text(json.dumps(["a", "b", "c", chat(("narrator", "so"))]))
    assert texts("p.json", limit=2, every=2) == ["a", "c"]
    with pytest.raises(MtpsimError, match="narrator"):
        gather_prompts("p.json")


def test_placeholders_are_never_measured(caplog):
    rows = [{"turns": turns} for turns in ([MASKED], ["a"], ["b", MASKED], ["c"])]
    assert parse_prompts(as_parquet(rows), "p.parquet") == [Prompt("a"), Prompt("c")]
    assert "2 rows with SPEED-Bench's placeholder" in caplog.text
    with pytest.raises(MtpsimError, match="only 1 row with SPEED-Bench's placeholder"):
        gather_prompts([MASKED])


DEEP = '{"b":' * 700 + "1" + "}" * 700


@pytest.mark.parametrize(
    "row",
    [
        {"log": DEEP},
        {"messages": f'[{{"role": "user", "content": {DEEP}}}]', "prompt": "a"},
        {"prompt": "a", "tools": f"[{DEEP}]"},
        {"prompt": "a", "chat_template_kwargs": DEEP * 9},
    ],
)
def test_json_that_is_nested_deeply_inside_text_gets_one_line(row):
    with pytest.raises(MtpsimError, match="line 1"):
        parse_prompts(json.dumps(row).encode(), "p.jsonl")


def test_nesting_is_counted_across_levels_of_text():
    text = "1"
    for _ in range(12):
        text = '{"b":' * 90 + json.dumps(text) + "}" * 90
    with pytest.raises(MtpsimError, match="line 1 is nested over 100 deep"):
        parse_prompts(text.encode(), "p.jsonl")


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        ("p.json", json.dumps(["a"] * 1001).encode(), "1,000 rows"),
        ("p.json", b'{"text":"a"}' * 1001, "1,000 rows"),
        ("p.json", json.dumps({"data": ["a"] * 1001}).encode(), "1,000 rows"),
        ("p.json", json.dumps({"prompt": "a", "more": [[]] * 3000}).encode(), "5,000 keys and values"),
        ("p.parquet", as_parquet([{"prompt": "a"}] * 1001), "1,000 rows"),
        ("p.csv", b"id,prompt\n1,a" + b"," * 5001, "5,000 cells"),
        ("p.csv", b"prompt" + b",a" * 20_000, "16,384 columns"),
    ],
    ids=range(7),
)
def test_rows_are_limited_as_lines_are(monkeypatch, name, data, what):
    for module in (json_rows, table_rows):
        monkeypatch.setattr(module, "MOST_ROWS", 1000)
        monkeypatch.setattr(module, "MOST_VALUES", 5000)
    Path(name).write_bytes(data)
    with pytest.raises(MtpsimError, match=f"has over {what}; give a part of it"):
        gather_prompts(name, limit=1)


def test_marks_inside_text_count_towards_no_limit(monkeypatch):
    monkeypatch.setattr(json_rows, "MOST_VALUES", 50)
    text = 'a, "b": [{' * 99
    assert parse_prompts(json.dumps({"prompt": text}).encode(), "p.json") == [Prompt(text)]


def test_too_many_rows_are_refused_without_being_kept(monkeypatch):
    monkeypatch.setattr(json_rows, "MOST_ROWS", 30_000)
    text = json.dumps([{"prompt": "a"}] * 40_000)
    tracemalloc.start()
    with pytest.raises(MtpsimError, match="rows"):
        json_rows.json_rows(text, "p.json", None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text)


@pytest.mark.parametrize("stray", [b"\xc3", b"\x92 more", b"\xff\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_one_bad_byte_does_not_garble_a_file(stray, encoding):
    with pytest.raises(MtpsimError, match="line 2 has a byte that is not UTF-8"):
        parse_prompts("Grüße aus Köln\nund".encode(encoding) + stray, "p.txt")


def test_a_folder_is_one_set_in_the_order_of_its_names(caplog):
    files = {
        "b.csv": b"prompt\nthree\n",
        "a.jsonl.gz": gzip.compress(b'{"prompt": "one"}\n{"prompt": "two"}\n'),
        "c.txt": b"four\n",
        "d.json": b'[{"prompt": "five"}]',
        "README.md": b"# Ours",
        "LICENSE.txt": b"Do as you like.",
        "dataset_info.json": b'{"version": 2}',
        "run/outputs.jsonl": b'{"prompt": "measured"}',
    }
    Path("set/run").mkdir(parents=True)
    for name, data in files.items():
        Path("set", name).write_bytes(data)
    assert texts("set") == ["one", "two", "three", "four", "five"]
    assert "not prompt files: 4 (LICENSE.txt, README.md, dataset_info.json, run)" in caplog.text
    assert texts("set", every=2, limit=2) == ["one", "three"]
    assert describe_source("set/") == "set"
    Path("set/e.jsonl").write_text('{"ask": "six"}')
    with pytest.raises(MtpsimError, match=r"e\.jsonl, line 1 has no prompt"):
        gather_prompts("set")


def test_a_folder_without_prompt_files_is_refused():
    Path("set").mkdir()
    with pytest.raises(MtpsimError, match="set has no prompts"):
        gather_prompts("set")
