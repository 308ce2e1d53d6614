"""All of a row reaches the model, wherever a file puts it."""

import json
from collections import Counter
from pathlib import Path

import pytest
from test_prompts import as_parquet, parse_prompts
from tiny import TEMPLATE, make_model

from mtpsim import Model, MtpsimError, Prompt, compare, generate
from mtpsim.prompts.sources import gather_prompts

RICH = (
    "<s>{% for tool in tools or [] %}t:{{ tool.function.name }}</s>{% endfor %}"
    + TEMPLATE.removeprefix("<s>")
    + "{% if enable_thinking is false %}quick:{% endif %}"
)
ASK = [{"role": "user", "content": "why"}]
TOOLS = [{"type": "function", "function": {"name": "tides"}}]


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    return Model(make_model(tmp_path_factory.mktemp("rich"), template=RICH))


def seen(model, row, **options):
    Path("row.jsonl").write_text(json.dumps(row))
    (output,) = compare([], "row.jsonl", model=model, max_new_tokens=1, **options).outputs
    assert output.prompt_tokens == len(model.tokenizer.encode(output.rendered_prompt))
    return output.rendered_prompt


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"input": "why", "context": "a tale", "answers": ["so"]}, "u:a tale\n\nwhy</s>a:"),
        ({"question": "why", "passage": "a tale"}, "u:a tale\n\nwhy</s>a:"),
        (
            {"query": "why", "documents": [{"title": "one", "text": "a tale", "score": 0.5}]},
            "u:one\na tale\n\nwhy</s>a:",
        ),
        ({"prompt": "a tale. why", "context": "a tale"}, "u:a tale. why</s>a:"),
        ({"question": "why", "choices": ["so", "no"]}, "u:why\n\nA. so\nB. no</s>a:"),
        ({"messages": ASK, "tools": TOOLS}, "t:tides</s>u:why</s>a:"),
        ({"messages": ASK, "tools": json.dumps(TOOLS)}, "t:tides</s>u:why</s>a:"),
        ({"messages": ASK, "chat_template_kwargs": {"enable_thinking": False}}, "u:why</s>a:quick:"),
        (
            {
                "body": {
                    "messages": ASK,
                    "tools": TOOLS,
                    "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
                }
            },
            "t:tides</s>u:why</s>a:quick:",
        ),
        (
            {"messages": [*ASK, {"role": "assistant", "content": "well,"}], "continue_final_message": True},
            "u:why</s>a:well,",
        ),
        (
            {"messages": [*ASK, {"role": "assistant", "content": "so"}] * 2, "continue_final_message": True},
            "u:why</s>a:so</s>u:why</s>a:so",
        ),
        ({"messages": [*ASK, {"role": "assistant", "content": "well,"}]}, "u:why</s>a:"),
        ({"prompt": "why", "system_prompt": "be brief"}, "s:be brief</s>u:why</s>a:"),
    ],
)
def test_a_rows_passage_tools_options_and_begun_answer_reach_the_model(rich, row, text):
    assert seen(rich, row) == f"<s>{text}"


@pytest.mark.parametrize("stored", [lambda rows: json.dumps(rows[0]).encode(), as_parquet])
@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"custom_id": "a", "body": {"model": "m", "messages": ASK}}, None),
        ({"params": {"messages": [{"role": "user", "content": [{"type": "text", "text": "why"}]}]}}, None),
        ({"log": {"request": json.dumps({"messages": ASK}), "response": {"text": "so"}}}, None),
        ({"request": {"contents": [{"role": "user", "parts": [{"text": "why"}]}]}}, None),
        ({"body": {"input": ASK}}, None),
        ({"dialog": ASK, "id": 3}, None),
        ({"prompt": "other", "body": {"messages": ASK}}, "body.messages"),
        ({"a": {"b": [{"c": "other"}, {"c": "why"}]}}, "a.b.1.c"),
        ({"a.b": "why"}, "a.b"),
    ],
)
def test_messages_are_found_wherever_a_file_puts_them(stored, row, field):
    assert parse_prompts(stored([row]), "file", field) == [Prompt("why")]


def test_two_places_with_different_messages_are_not_guessed_between():
    row = {"first": {"messages": ASK}, "second": {"prompt": "how"}}
    with pytest.raises(MtpsimError, match=r"first\.messages and second\.prompt; choose with --prompt-field"):
        parse_prompts(json.dumps(row).encode(), "file")


def test_the_flags_set_them_for_a_run_and_are_recorded(cli, rich, caplog):
    flags = ["--model", rich.name, "--system", "be brief", "--template-kwargs", '{"enable_thinking": false}']
    status, out, _ = cli(
        "generate", "why", "--drafter", "plain", *flags, "--json", "--out", "run", "--max-new-tokens", 2
    )
    assert (status, json.loads(out)["rendered_prompt"]) == (0, "<s>s:be brief</s>u:why</s>a:quick:")
    settings = json.loads(Path("run/run.json").read_text())["request"]["settings"]
    assert (settings["system"], settings["template_kwargs"]) == ("be brief", {"enable_thinking": False})
    row = {"prompt": "why", "system": "mine", "chat_template_kwargs": {"enable_thinking": True}}
    assert (
        seen(rich, row, system="be brief", template_kwargs={"enable_thinking": False, "thinkng": 1})
        == "<s>s:mine</s>u:why</s>a:"
    )
    assert all(words in caplog.text for words in ("keep their own value", "in place of --system", "uses thinkng"))
    assert "give a JSON object" in cli("compare", "--template-kwargs", "enable_thinking=false")[2]


def test_what_a_template_would_drop_goes_into_the_users_message(tmp_path, caplog):
    model = Model(make_model(tmp_path / "m", template="<s>{{ messages[-1].content }}</s>a:"))
    assert (
        seen(model, {"prompt": "why", "system": "be brief", "tools": TOOLS})
        == f"<s>be brief\n\nTools:\n{json.dumps(TOOLS[0])}\n\nwhy</s>a:"
    )
    assert "no place for tools" in caplog.text


def test_a_template_that_refuses_a_row_has_the_row_named(tmp_path):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('not here') }}{% endif %}" + TEMPLATE
    with pytest.raises(MtpsimError, match=r"row\.jsonl, line 1: not here; remove its system message"):
        seen(Model(make_model(tmp_path / "m", template=template)), {"prompt": "why", "system": "be brief"})


def test_the_date_in_a_template_is_fixed_and_recorded(tmp_path):
    model = make_model(tmp_path / "m", template="{{ strftime_now('%Y %b %-d') }}" + TEMPLATE)
    run = compare([], ["why"], model=model, max_new_tokens=1)
    assert (run.outputs[0].rendered_prompt[:13], run.about["request"]["model"]["template"]["date"]) == (
        "2026 Jan 1<s>",
        "2026-01-01",
    )


def test_a_prompt_that_is_already_templated_is_not_wrapped_again(model):
    with pytest.raises(MtpsimError, match=r"already in the chat template.*--raw"):
        generate("<s>u:why</s>a:", "plain", model=model)
    raw, plain = (
        generate(text, "plain", model=model, raw=raw, max_new_tokens=9)
        for text, raw in (("<s>u:why</s>a:", True), ("why", False))
    )
    assert (raw.prompt_tokens, raw.token_ids) == (plain.prompt_tokens, plain.token_ids)


@pytest.mark.parametrize(
    ("texts", "said"), [("aab", "2 of the 3 prompts are copies"), ("abcdabcd", "only 4 texts"), ("abcdefgha", None)]
)
def test_copies_get_a_notice(caplog, texts, said):
    gather_prompts(list(texts))
    assert said in caplog.text if said else not caplog.text


@pytest.mark.parametrize("every", [*range(1, 14), 30, 60, 99])
def test_every_keeps_each_category_of_the_built_in_set(every):
    prompts = gather_prompts(None, every=every)
    counts = Counter(prompt.category for prompt in prompts).values()
    assert (len(counts), max(counts) - min(counts) <= 1, len(set(prompts))) == (6, True, len(prompts))
    assert every == 1 or len(prompts) == max(6, len(range(0, 60, every)))


def test_every_strides_through_a_file_and_names_the_categories_that_it_loses(caplog):
    prompts = [Prompt(str(index), "ab"[index % 2]) for index in range(6)]
    assert gather_prompts(prompts, every=2) == prompts[::2]
    assert "categories: b." in caplog.text


def test_an_escape_code_in_a_file_is_shown_as_text(cli):
    Path("p.jsonl").write_text(json.dumps({"\x1b[2Jname": "why"}))
    status, _, err = cli("compare", "--prompts", "p.jsonl")
    assert (status, "\x1b" in err, "\\x1b[2jname" in err) == (1, False, True)
