"""A vendor's request gives the prompt that the same request gives in OpenAI's form, or says what it leaves out."""

import json

import pandas
import pytest
from test_prompts import as_parquet, parse_prompts

from mtpsim import MtpsimError, Prompt
from mtpsim.prompts.sources import gather_prompts

ASK = {"role": "user", "content": "why"}
PARTS = {"parts": [{"text": "why"}]}
SCHEMA = {"type": "object", "required": ["port"]}
TOOL = {"type": "function", "function": {"name": "tides", "parameters": SCHEMA}}
EARLIER = [{"role": "user", "content": "who"}, {"role": "assistant", "content": "me"}]


def read(row):
    """The row's prompt, which a file and Python must agree on."""
    (prompt,) = gather_prompts([row])
    assert parse_prompts(json.dumps(row).encode(), "p.json") == [prompt]
    return prompt


@pytest.mark.parametrize("contents", ["why", PARTS, [PARTS], [PARTS | {"role": None}], PARTS["parts"], ["why"]])
def test_geminis_short_forms_are_the_users_message(contents):
    row = {"contents": contents, "systemInstruction": {"parts": {"text": "be brief"}}}
    assert gather_prompts([row]) == [Prompt("why", system="be brief")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "contents": [PARTS],
            "systemInstruction": {"parts": [{"text": "be brief"}]},
            "generationConfig": {"stopSequences": ["\n"]},
            "tools": [{"functionDeclarations": [{"name": "tides", "parametersJsonSchema": SCHEMA}]}],
        },
        {
            "contents": [PARTS],
            "config": {
                "system_instruction": "be brief",
                "stop_sequences": ["\n"],
                "tools": [
                    {"function_declarations": [{"name": "tides", "parameters_json_schema": SCHEMA, "parameters": None}]}
                ],
            },
        },
        {
            "messages": [{"role": "user", "content": [{"text": "why"}]}],
            "system": [{"text": "be brief"}],
            "inferenceConfig": {"stopSequences": ["\n"]},
            "toolConfig": {"tools": [{"toolSpec": {"name": "tides", "inputSchema": {"json": SCHEMA}}}]},
        },
    ],
)
def test_options_are_found_where_each_vendor_keeps_them(row):
    expected = Prompt("why", system="be brief", stop=("\n",), tools=(TOOL,))
    assert read(row) == expected
    assert parse_prompts(as_parquet([row]), "p.parquet") == [expected]


@pytest.mark.parametrize(
    ("calls", "results"),
    [
        (
            [{"toolUse": {"toolUseId": name, "name": name, "input": {}}} for name in "ab"],
            [
                {"toolResult": {"toolUseId": "b", "content": [{"json": {"at": 6}}]}},
                {"toolResult": {"toolUseId": "a", "content": [{"text": "low"}]}},
            ],
        ),
        (
            [{"thoughtSignature": "c2ln"}, *({"functionCall": {"id": name, "name": name}} for name in "ab")],
            [
                {"functionResponse": {"id": "b", "name": "b", "response": {"at": 6}}},
                {"functionResponse": {"id": "a", "name": "a", "response": "low"}},
            ],
        ),
    ],
)
def test_results_answer_the_calls_that_they_name(calls, results):
    steps = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    asking, *answers = read({"messages": [ASK, *steps]}).steps
    assert [call.id for call in asking.tool_calls] == ["a", "b"]
    assert [(answer.tool_call_id, answer.content) for answer in answers] == [("b", '{"at": 6}'), ("a", "low")]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "why", "input": "", "history": [["who", "me"]]},
        {"message": "why", "chat_history": [{"role": "USER", "message": "who"}, {"role": "CHATBOT", "message": "me"}]},
        {"input": "why", "chat_history": EARLIER},
        {"query": "why", "history": json.dumps([*EARLIER, ASK])},
        {"history": [*EARLIER, ASK]},
    ],
)
def test_a_history_comes_before_the_prompt(row):
    assert read(row).messages == [*EARLIER, ASK]


@pytest.mark.parametrize(
    ("think", "options"),
    [
        (False, {"enable_thinking": False}),
        ("high", {"enable_thinking": True, "reasoning_effort": "high"}),
        ("First, the tides.", {}),
    ],
)
def test_ollamas_think_reaches_the_template(think, options):
    assert read({"prompt": "why", "think": think}).template_kwargs == options


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        (
            {"model": "m", "context": [7, 8], "suffix": "so", "options": {"repeat_penalty": 1.1}},
            "repeat_penalty, suffix, context",
        ),
        (
            {"cachedContent": "c", "generationConfig": {"topK": 3, "thinkingConfig": {"thinkingBudget": 0}}},
            "top_k, thinking_config, cached_content",
        ),
        ({"history": "They spoke of tides.", "format": "essay"}, "history"),
        ({"stop": "['a', 'b']"}, "stop"),
    ],
)
def test_what_is_not_applied_is_named(fields, names, caplog):
    assert read({"prompt": "why", **fields}) == Prompt("why")
    assert f"are not applied: {names}." in caplog.text


def test_a_second_system_message_and_a_logged_reply_are_named(caplog):
    messages = [{"role": "system", "content": "be brief"}, ASK]
    read({"system": "be brief", "messages": messages})
    assert not caplog.text
    read({"system": "be kind", "messages": messages, "choices": [{"index": 0, "message": EARLIER[1]}]})
    assert "are not applied: system." in caplog.text
    assert "are not used" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "why", "images": ["AAAA"]}, "has images"),
        ({"messages": [ASK | {"images": ["AAAA"]}]}, "has images"),
        (
            {"contents": [PARTS, {"role": "model", "parts": [{"executableCode": {"code": "1"}}]}]},
            "'executablecode' part",
        ),
    ],
)
def test_what_is_not_text_is_refused_by_its_name(row, cause):
    with pytest.raises(MtpsimError, match=cause):
        gather_prompts([row])


@pytest.mark.parametrize(
    "row", [{"messages": [ASK]}, {"prompt": [ASK]}, {"turns": ["who", "why"]}, {"turns": ["who's there", "why"]}]
)
def test_a_list_that_pandas_wrote_into_a_cell_is_not_taken_for_a_prompt(row):
    table = pandas.DataFrame([row]).to_csv().encode()
    with pytest.raises(MtpsimError, match="written as Python, not as JSON"):
        parse_prompts(table, "p.csv")


def test_a_prompt_may_be_a_python_list():
    assert read({"prompt": "['b', 'a']"}).text == "['b', 'a']"
