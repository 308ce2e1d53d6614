"""A row runs as the request that it ends in, whichever dialect it is kept in."""

import json
from contextlib import suppress
from pathlib import Path

import numpy
import pandas
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_prompts import as_parquet, parse_prompts, table
from test_requests import seen
from tiny import TEMPLATE, make_model, naive_greedy

from mtpsim import Model, MtpsimError, Prompt, compare, generate
from mtpsim.prompts.prompt import Message
from mtpsim.prompts.sources import gather_prompts

AGENT = (
    "<s>{% for tool in tools or [] %}f:{{ tool | tojson }}</s>{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}{% endfor %}</s>"
    "{% endfor %}a:"
)
SCHEMA = {"type": "object"}
TIDES = {"name": "tides", "description": "when", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIDES}]
ARGUMENTS = {"port": "hull"}
CALL = {"name": "tides", "arguments": json.dumps(ARGUMENTS)}
FILLED_CALL = {"name": "tides", "arguments": ARGUMENTS}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


TRACE = [
    said("system", "be"),
    said("user", "why"),
    said("assistant", None, tool_calls=[{"id": "c1", "type": "function", "function": CALL}]),
    said("tool", "noon", tool_call_id="c1"),
]
SHAREGPT = [("human", "why"), ("function_call", json.dumps(FILLED_CALL)), ("observation", "noon")]
DIALECTS = {
    "chat": {"messages": TRACE, "tools": TOOLS},
    "batch": {"custom_id": "1", "method": "POST", "body": {"model": "m", "messages": TRACE, "tools": TOOLS}},
    "finished": {"messages": [*TRACE, said("assistant", "at noon")], "tools": TOOLS},
    "functions": {
        "messages": [*TRACE[:2], said("assistant", None, function_call=CALL), said("function", "noon", name="tides")],
        "functions": [TIDES],
    },
    "responses": {
        "instructions": "be",
        "input": [
            said("user", [{"type": "input_text", "text": "why"}], type="message"),
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "function_call", "id": "fc_1", "call_id": "c1", **CALL},
            {"type": "function_call_output", "call_id": "c1", "output": "noon"},
        ],
        "tools": [{"type": "function", **TIDES}],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1"}, {"type": "text", "text": "be"}],
        "messages": [
            said("user", "why"),
            said("assistant", [{"type": "tool_use", "id": "c1", "name": "tides", "input": ARGUMENTS}]),
            said("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "noon"}]}]),
        ],
        "tools": [{"input_schema": SCHEMA, "name": "tides", "description": "when"}],
    },
    "sharegpt": {
        "conversations": [{"from": speaker, "value": value} for speaker, value in SHAREGPT],
        "system": "be",
        "tools": json.dumps([TIDES]),
    },
    "llama-factory": {
        "messages": [
            said("system", [{"type": "text", "value": "be"}]),
            said("user", [{"type": "text", "value": "why"}]),
            said("assistant", [{"type": "tool_call", "value": json.dumps(FILLED_CALL)}]),
            said("tool", [{"type": "text", "value": "noon"}]),
        ],
        "tools": json.dumps(TOOLS),
    },
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return Model(make_model(tmp_path_factory.mktemp("agent"), template=AGENT))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_model_continues_after_a_tools_result(agent, dialect, caplog):
    tool = json.dumps(TOOLS[0])
    assert seen(agent, DIALECTS[dialect]) == f"<s>f:{tool}</s>s:be</s>u:why</s>a:tides port=hull</s>t:noon</s>a:"
    assert "drops" not in caplog.text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_server_gets_each_result_under_the_id_of_its_call(dialect):
    (prompt,) = gather_prompts([DIALECTS[dialect]])
    *_, asking, result = prompt.messages
    assert asking["tool_calls"] == [{"id": result["tool_call_id"], "type": "function", "function": CALL}]
    assert list(prompt.tools) == TOOLS


@pytest.mark.parametrize("dialect", DIALECTS)
def test_python_and_every_format_take_the_same_rows(dialect):
    row = DIALECTS[dialect]
    expected = parse_prompts(json.dumps(row).encode(), "p.jsonl")
    as_text = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    field = "body" if "body" in row else None
    assert parse_prompts(table([as_text]).encode(), "p.csv", field) == expected
    assert parse_prompts(as_parquet([as_text]), "p.parquet", field) == expected
    assert gather_prompts([row]) == gather_prompts(row) == gather_prompts(pandas.DataFrame([row])) == expected


def test_parallel_calls_are_one_message_and_their_results_answer_them_in_order():
    calls = [{"functionCall": {"name": name, "args": ARGUMENTS}} for name in ("tides", "winds")]
    results = [{"functionResponse": {"name": name, "response": {"at": 6}}} for name in ("tides", "winds")]
    parts = [("user", [{"text": "why"}]), ("model", calls), ("user", results)]
    (prompt,) = gather_prompts([{"contents": [{"role": role, "parts": each} for role, each in parts]}])
    asking, *answers = prompt.steps
    assert [(call.name, call.id) for call in asking.tool_calls] == [(one.name, one.tool_call_id) for one in answers]
    assert [answer.content for answer in answers] == ['{"at": 6}'] * 2


@pytest.mark.parametrize(
    "asking",
    [
        [said("assistant", "so", reasoning_content="hm", tool_calls=[{"function": CALL}])],
        [said("assistant", "so", reasoning="hm", tool_calls=[{"function": FILLED_CALL}])],
        [
            said(
                "assistant",
                [
                    {"type": "thinking", "thinking": "hm", "signature": "x"},
                    {"type": "text", "text": "so"},
                    {"type": "tool_use", "name": "tides", "input": ARGUMENTS},
                ],
            )
        ],
        [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}], "summary": []},
            said("assistant", [{"type": "output_text", "text": "so"}], type="message"),
            {"type": "function_call", "call_id": "c1", **CALL},
        ],
    ],
)
def test_reasoning_reaches_the_template_apart_from_the_content(agent, asking):
    assert seen(agent, [TRACE[1], *asking, TRACE[3]]) == "<s>u:why</s>a:(hm)sotides port=hull</s>t:noon</s>a:"


def test_arguments_that_are_no_object_become_an_empty_one_as_in_vllm(agent):
    asking = said("assistant", "", tool_calls=[{"function": {"name": "tides", "arguments": '{"port": "hu'}}])
    assert seen(agent, [TRACE[1], asking, TRACE[3]]) == "<s>u:why</s>a:tides</s>t:noon</s>a:"


def test_a_template_that_takes_arguments_as_text_gets_them_so(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ ':' + c.function.arguments }}"
    model = Model(make_model(tmp_path / "m", template=template + "{% endfor %}{% endfor %}"))
    assert seen(model, TRACE) == 'bewhy:{"port": "hull"}noon'


CHAT = [said("user", "one"), said("assistant", "so"), said("user", "two")]


@pytest.mark.parametrize("turns", ["first", "all"])
def test_a_users_turn_runs_after_the_files_own_answers(model, turns, caplog):
    (output,) = compare([], [CHAT], model=model, max_new_tokens=6, turns=turns).outputs
    assert (output.prompt, output.turn, output.opening) == ("two", 1, "one")
    assert output.token_ids == naive_greedy(model, "<s>u:one</s>a:so</s>u:two</s>a:", 6, raw=True)
    assert "not used" not in caplog.text


@pytest.mark.parametrize("prompt", [CHAT, {"messages": CHAT}, Prompt("two", earlier=gather_prompts(CHAT)[0].earlier)])
def test_generate_takes_a_row(model, prompt):
    output = generate(prompt, "plain", model=model, max_new_tokens=1)
    assert output.rendered_prompt == "<s>u:one</s>a:so</s>u:two</s>a:"


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": [*CHAT, said("assistant", "no")]}, Prompt("one", later=("two",))),
        ({"messages": CHAT[::2]}, Prompt("one", later=("two",))),
        ({"messages": CHAT[::2], "model": "m"}, Prompt("two", earlier=(Message("user", "one"),))),
        ({"question": [CHAT[:1], [], CHAT[2:]], "function": [TIDES]}, Prompt("one", later=("two",), tools=(*TOOLS,))),
        ({"question": [TRACE[:2]]}, Prompt("why", system="be")),
        ({"prompt": "one", "function": "def f(): pass"}, Prompt("one")),
        ({"turns": numpy.array(["one", "two"])}, Prompt("one", later=("two",))),
    ],
)
def test_which_rows_are_turns_to_play_one_by_one(row, prompt):
    assert gather_prompts([row]) == [prompt]


@pytest.mark.parametrize("field", ["role", "type"])
def test_rows_with_a_role_or_a_type_are_no_conversation(field):
    rows = [{field: "reasoning", "prompt": text} for text in ("one", "two")]
    assert parse_prompts(json.dumps(rows).encode(), "p.json") == gather_prompts(rows) == [Prompt("one"), Prompt("two")]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (TEMPLATE, "s:be\n\nnow</s>u:one</s>u:two</s>a:"),
        (TEMPLATE + "{# 'developer' #}", "d:be</s>u:one</s>s:now</s>u:two</s>a:"),
    ],
)
def test_a_developer_is_the_system_unless_the_template_knows_one(tmp_path, template, text):
    row = {"model": "m", "messages": [said("developer", "be"), CHAT[0], said("system", "now"), CHAT[2]]}
    assert seen(Model(make_model(tmp_path / "m", template=template)), row, system="other") == f"<s>{text}"


PARTS_ONLY = "<s>{% for m in messages %}{% for part in m.content %}{{ part.text }},{% endfor %}{% endfor %}"


@pytest.mark.parametrize(("template", "text"), [(TEMPLATE, "s:be</s>u:a\nb</s>a:"), (PARTS_ONLY, "be,a,b,")])
def test_parts_are_joined_by_a_template_that_takes_them_and_else_by_line_breaks(tmp_path, template, text):
    row = [TRACE[0], said("user", [{"type": "text", "text": part} for part in "ab"])]
    assert seen(Model(make_model(tmp_path / "m", template=template)), row) == f"<s>{text}"


def test_calls_and_results_that_a_template_drops_stand_as_text(model, tmp_path, caplog):
    call = json.dumps(FILLED_CALL)
    assert seen(model, TRACE) == f"<s>s:be</s>u:why</s>a:{call}</s>t:noon</s>a:"
    assert "drops tool calls" in caplog.text
    assert "results" not in caplog.text
    no_tools = TEMPLATE.replace("in messages", "in messages if m.role != 'tool'")
    other = Model(make_model(tmp_path / "m", template=no_tools))
    assert seen(other, TRACE) == f"<s>s:be</s>u:why</s>a:{call}</s>u:Tool result:\nnoon</s>a:"
    assert "drops tools' results" in caplog.text


def test_a_template_that_keeps_only_the_first_call_loses_no_other(tmp_path):
    first_only = Model(
        make_model(tmp_path / "m", template=AGENT.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    )
    asking = said("assistant", None, tool_calls=[{"function": CALL}, {"function": {"name": "winds"}}])
    assert 'a:{"name": "winds", "arguments": {}}tides port=hull</s>' in seen(first_only, [TRACE[1], asking, TRACE[3]])


def test_a_template_with_no_place_for_a_call_refuses_the_row(tmp_path):
    last_only = Model(make_model(tmp_path / "m", template="<s>{{ messages[-1].content }}</s>a:"))
    with pytest.raises(MtpsimError, match=r"line 1: it drops tool calls .*or give --raw"):
        seen(last_only, TRACE)


def test_raw_text_holds_the_calls_and_results(model):
    assert seen(model, TRACE, raw=True) == f"<s>be\n\nwhy\n\n{json.dumps(FILLED_CALL)}\n\nnoon"


@pytest.mark.parametrize("stored", [lambda rows: json.dumps(rows).encode(), as_parquet])
@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": CHAT[:1]}, "response": {"choices": [{"message": CHAT[1]}]}},
        {"messages": CHAT[:2]},
        {"prompt": "one", "completion": "so"},
    ],
)
def test_a_files_own_answers_get_a_notice(stored, row, caplog):
    assert parse_prompts(stored([row]), "log") == [Prompt("one")]
    assert "The answers in 1 of the 1 rows are not used" in caplog.text
    assert "mtpsim score" in caplog.text


@pytest.mark.parametrize("stored", [lambda rows: json.dumps(rows).encode(), as_parquet])
@pytest.mark.parametrize(
    ("fields", "stop", "named"),
    [
        ({"stop": "\n"}, ("\n",), None),
        ({"stop": ["a", "", "b"], "tool_choice": "auto"}, ("a", "b"), None),
        ({"stop": '["a"]', "temperature": 0}, ("a",), "temperature"),
        ({"stop_sequences": ["a"], "max_tokens": 9}, ("a",), "max_tokens"),
        ({"sampling_params": {"stop": "[", "top_k": 5, "max_new_tokens": 9}}, ("[",), "max_new_tokens, top_k"),
        ({"stop": 7}, (), "stop"),
    ],
)
def test_a_rows_stop_is_kept_and_its_other_sampling_fields_are_named(stored, fields, stop, named, caplog):
    assert parse_prompts(stored([{"prompt": "why", **fields}]), "p") == [Prompt("why", stop=stop)]
    assert f"not applied: {named}." in caplog.text if named else not caplog.text


def test_one_stop_string_is_not_taken_for_its_letters():
    assert Prompt("why", stop="end").stop == ("end",)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([{"ask": "why"}], "item 1 of the prompts has no prompt"),
        (["why", {"prompt": "why", "when": object()}], "item 2 of the prompts is not what JSON can hold"),
        ([b"why"], "prompt 1 is of type bytes"),
        (7, "the prompts are of type int"),
        ([[CHAT[0], {"type": "web_search_call"}]], "an item of type 'web_search_call'"),
        ([[CHAT[0], said("assistant", None, tool_calls=[7]), TRACE[3]]], "a tool call that names no function"),
        ([[*TRACE[:3], said("tool", [{"type": "image", "source": {}}])]], "not all text"),
        ([[*TRACE[:3], said("tool", "\ud800")]], "not valid Unicode"),
    ],
)
def test_a_bad_row_from_python_is_named(prompts, message):
    with pytest.raises(MtpsimError, match=message):
        gather_prompts(prompts)


def test_rows_that_differ_only_in_a_result_are_different_runs(model):
    compare([], [TRACE], model=model, max_new_tokens=1, out=Path("run"))
    with pytest.raises(MtpsimError, match="prompts"):
        compare([], [[*TRACE[:3], said("tool", "dusk")]], model=model, max_new_tokens=1, out=Path("run"))


@pytest.mark.parametrize("fields", [{"reasoning_effort": "none"}, {"reasoning": {"effort": "none"}}])
def test_a_rows_reasoning_effort_becomes_the_template_options_that_vllm_sets(fields):
    (prompt,) = gather_prompts([{"messages": CHAT, **fields}])
    assert prompt.template_kwargs == {"reasoning_effort": "none", "enable_thinking": False}


def places_in(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, part in inner:
        yield (*path, key)
        yield from places_in(part, (*path, key))


ODD_VALUES = [
    None,
    7,
    True,
    "",
    " ",
    "[]",
    "{}",
    "user",
    "tool",
    "tool_use",
    [],
    [[]],
    [7],
    [None],
    {},
    [{}],
    {"type": []},
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300, derandomize=True)
@given(st.sampled_from(list(DIALECTS.values())), st.sampled_from(ODD_VALUES), st.data())
def test_a_row_with_any_value_changed_is_a_request_or_gets_one_line(row, value, data):
    holder = row = json.loads(json.dumps(row))
    *path, key = data.draw(st.sampled_from(list(places_in(row))))
    for step in path:
        holder = holder[step]
    holder[key] = value
    with suppress(MtpsimError):  # any other error would be a traceback
        (prompt,) = gather_prompts([row])
        assert "user" in [message["role"] for message in json.loads(json.dumps(prompt.messages))]
