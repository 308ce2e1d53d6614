import csv
import gzip
import io
import json
from collections import Counter
from pathlib import Path

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from tiny import naive_greedy

from mtpsim import MtpsimError, Prompt, compare, sweep
from mtpsim.prompts import formats
from mtpsim.prompts.prompt import Message
from mtpsim.prompts.sources import gather_prompts

ROWS = [{"prompt": 'Café, "black"; €2?', "category": "chat"}, {"prompt": "def f():\n\treturn", "category": None}]
EXPECTED = [Prompt(row["prompt"], row["category"]) for row in ROWS]


def parse_prompts(data, name, field=None):
    Path(name).write_bytes(data)
    return gather_prompts(name, field=field)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
FILES = [
    *[("p.jsonl", LINES), ("p.json", ARRAY), ("p.jsonl", ARRAY), ("p.json", LINES), ("p.txt", LINES)],
    *[("p.json", f'{{"version": 2, "data": {ARRAY}}}'), ("p.jsonl", LINES.replace("\n", "\n \n\n"))],
    *[("p.csv", table(ROWS)), ("p.CSV", table(ROWS, ";")), ("p.tsv", table(ROWS, "\t")), ("p.csv", table(ROWS, "\t"))],
    *[("p.csv", "Our prompts, 2026\n\n" + table(ROWS) + ",\n\n"), ("p.csv", "sep=;\n" + table(ROWS, ";"))],
    *[("p.csv", "Prompt,\n" + table(ROWS)), ("p.csv", table(ROWS[:1]) + table(ROWS[1:])), ("p.txt", table(ROWS, "\t"))],
    ("standard input", table(ROWS)),
]
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "other case": lambda text: text.replace("prompt", "PROMPT").replace("category", "Category ").strip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text"), FILES, ids=range(len(FILES)))
def test_a_file_reads_the_same_whatever_its_format_and_however_it_was_saved(name, text, saved):
    assert parse_prompts(SAVED[saved](text), name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.txt", "prompt\n\n[INST] a, b\u2028c\n{x}", ["prompt", "[INST] a, b\u2028c", "{x}"]),
        ("p", "Please answer this, question\nb", ["Please answer this, question", "b"]),
        ("p.csv", 'Question\nred, or blue?\n"two\nlines"', ["red, or blue?", "two\nlines"]),
        ("p.csv", 'id, prompt\n1, a\n2, "b, c"', ["a", "b, c"]),
        ("p.txt", "a \nb\t\n", ["a", "b"]),
        ("p.json", '["a", "b"]', ["a", "b"]),
        ("p.jsonl", '"a"\n"b"', ["a", "b"]),
        ("p.json", '{"turns": ["a"]}', ["a"]),
    ],
)
def test_bare_prompts(name, text, prompts):
    assert [prompt.text for prompt in parse_prompts(text.encode(), name)] == prompts


MESSAGES = [("system", "S"), ("user", "a"), ("assistant", "theirs"), ("user", "b"), ("assistant", "too")]
TALK = Prompt("a", system="S", later=("b",))


@pytest.mark.parametrize("stored", [lambda rows: json.dumps(rows).encode(), as_parquet])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (
            {"question_id": 1, "category": "qa", "turns": ["a", "b"], "reference": ["x"]},
            Prompt("a", "qa", later=("b",)),
        ),
        ({"prompt": ["a", "b"]}, Prompt("a", later=("b",))),
        ({"messages": [{"role": role, "content": text} for role, text in MESSAGES], "prompt": "a"}, TALK),
        ({"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in MESSAGES]}, TALK),
        (
            {"conversations": [{"from": {"user": "human"}.get(role, role), "value": text} for role, text in MESSAGES]},
            TALK,
        ),
        (
            {"conversations": [{"from": "gpt", "value": "x"}, {"from": "human", "value": "a"}]},
            Prompt("a", earlier=(Message("assistant", "x"),)),
        ),
        ({"instruction": "a", "input": "b", "output": "c", "text": "all of it"}, Prompt("a\n\nb")),
        ({"instruction": "a", "input": "", "output": "c"}, Prompt("a")),
        ({"task_id": "HumanEval/0", "prompt": "def f():\n", "canonical_solution": "x"}, Prompt("def f():\n")),
        ({"question": "a", "answer": "#### 7"}, Prompt("a")),
    ],
)
def test_each_data_sets_rows(stored, row, prompt):
    assert parse_prompts(stored([row]), "data") == [prompt]


@pytest.mark.parametrize(
    "stored", [lambda rows: json.dumps(rows).encode(), lambda rows: table(rows).encode(), as_parquet]
)
def test_prompt_field_names_another_column(stored):
    assert parse_prompts(stored([{"prompt": "no", "My Ask": "yes"}]), "data", "my ask") == [Prompt("yes")]
    with pytest.raises(MtpsimError, match="--prompt-field"):
        parse_prompts(stored([{"prompt": "no", "My Ask": "yes"}]), "data", "ask")


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(str.strip)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_no_table_row_is_dropped_or_cut(prompts, delimiter):
    text = table([{"id": at, "prompt": prompt} for at, prompt in enumerate(prompts)], delimiter)
    assert [prompt.text for prompt in parse_prompts(text.encode(), "p.csv")] == prompts


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        *[
            ("p.jsonl", LINES.encode() + line, message)
            for line, message in [
                (b"plain words", "line 3 is not JSON"),
                (b'{"prompt": "cut', "line 3 is not JSON"),
                (b"[" * 100_000, "line 3 is nested over 100 deep"),
                (b'{"a":' * 150 + b"1" + b"}" * 150, "line 3 is nested over 100 deep"),
                (b"7", "line 3 has no named fields"),
                (b'{"ask": "a"}', r"line 3 has no prompt \(its filled fields: ask\)"),
                (b'{"prompt": " "}', "line 3 has no prompt"),
                (b'{"prompt": 7}', "line 3 has no text"),
                (b'{"turns": ["a", ""]}', "turn 2 of the prompt in p.jsonl, line 3 is empty"),
                (b'{"prompt": "a", "question": "b"}', "line 3 has different prompts under prompt and question"),
                (b'{"prompt": "a", "prompt": "b"}', "line 3 has two fields"),
                (b'{"messages": [{"role": "user", "content": [{"image_url": "a"}]}]}', "line 3 .* not all text"),
                (b'{"prompt": "\\ud800"}', "line 3 is not valid Unicode"),
            ]
        ],
        ("p.json", b'[\n{"prompt": "a"},\n{"ask": "b"}\n]', "line 3 has no prompt"),
        ("p.json", b'[\n{"prompt": "a"}', "line 2 is not JSON"),
        ("p.json", b'{"train": ["a"], "test": ["b"]}', "several lists"),
        ("p.csv", b"id,prompt\n1,red, or blue\n", "line 2 has 3 cells where the header has 2"),
        ("p.csv", b"prompt,category\na,b\nc\n", "line 3 has 1 cells"),
        ("p.csv", b'id,prompt\n1,"open\n2,b\n', "line 2 has a stray or unclosed quote"),
        ("p.csv", b"id,prompt\n1,\n", "line 2 has no prompt"),
        ("p.csv", b"prompt,Prompt\na,b\n", "line 2 has two fields"),
        ("p.csv", b"What is it?,qa\n", "line 1 is no header"),
        ("p.xlsx", b"PK\x03\x04\x14\x00\x06\x00\xff", "is not text"),
        ("p.parquet", as_parquet(ROWS)[:-20], "damaged Parquet"),
        ("p.gz", gzip.compress(b"a" * 99)[:-9], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_ambiguous_file_is_named_by_its_line(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(MtpsimError, match=message):
        gather_prompts(name)


@pytest.mark.parametrize(
    "data", [b"a\n" * 3000, gzip.compress(b"a" * 10**6), as_parquet([{"prompt": "a" * 999}] * 99)], ids=range(3)
)
def test_a_file_past_the_limit_is_refused_even_if_it_is_packed(monkeypatch, data):
    monkeypatch.setattr(formats, "MOST_BYTES", 5000)
    Path("big").write_bytes(data)
    with pytest.raises(MtpsimError, match="give a part of it"):
        gather_prompts("big")


def test_standard_input(cli, model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"id;ask\n1;abc\n2;cba\n")))
    status, out, _ = cli(
        "compare", "--model", model.name, "--drafters", "lookup", "--prompts", "-", "--prompt-field", "ask"
    )
    assert status == 0
    assert "2 prompts of standard input" in out


@pytest.mark.parametrize("job", [compare, sweep])
def test_later_turns_follow_the_models_own_answers(model, job, caplog):
    options = {"model": model, "max_new_tokens": 8}
    prompts = [Prompt("one", system="be", later=("two", "three")), Prompt("four")]
    assert job(["lookup"], prompts, **options).results[0]["prompts"] == 2
    assert "--turns all also runs the later ones, which 1 of" in caplog.text
    run = job(["lookup"], prompts, turns="all", **options)
    plain = [output for output in run.outputs if output.drafter == "plain"]
    assert [(one.prompt, one.turn, one.conversation) for one in plain] == [
        *[("one", 0, "one"), ("two", 1, "one"), ("three", 2, "one"), ("four", 0, "four")]
    ]
    whole = f"s:be</s>u:one</s>a:{plain[0].text}</s>u:two</s>a:{plain[1].text}</s>u:three</s>a:"
    assert plain[2].token_ids == naive_greedy(model, whole, 8, raw=True)


def test_the_built_in_prompts_cover_six_categories_evenly():
    whole, quick = gather_prompts(None, limit=1000), gather_prompts(None)
    assert len({prompt.text for prompt in whole}) == 60
    assert list(Counter(prompt.category for prompt in whole).values()) == [10] * 6
    assert list(Counter(prompt.category for prompt in quick).values()) == [4] * 6


def test_a_file_that_is_not_unicode_is_read_as_windows_1252_and_says_so(caplog):
    assert [prompt.text for prompt in parse_prompts(b"caf\xe9 \x80", "p.txt")] == ["café €"]
    assert "p.txt is not UTF-8, so it is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("fields", "right"),
    [
        ({"answer": "so\n#### 72"}, "so\n#### 72"),
        ({"answer": 0}, "0"),
        ({"answer": ["x"]}, "x"),
        ({"answer": ["x", "y"]}, '["x", "y"]'),
        ({"choices": ["1", "2", "3"], "answer": 2}, "C"),
        ({"choices": ["x", "y"], "answer": "y"}, "B"),
        ({"options": ["x", "y"], "answer": "B"}, "B"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"}, "A"),
    ],
)
def test_a_row_s_right_answer_is_kept(suffix, fields, right):
    import pandas as pd

    frame = pd.DataFrame([{"question": "a", **fields}])
    frame.to_parquet("p.parquet") if suffix == "parquet" else frame.to_json("p.jsonl", orient="records", lines=True)
    assert [prompt.answer for prompt in gather_prompts(f"p.{suffix}")] == [right]
