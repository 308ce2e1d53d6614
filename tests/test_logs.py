"""Requests with their answers, as servers and data sets keep them."""

import gzip
import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from tiny import TEMPLATE, make_model

from mtpsim import Model, MtpsimError, Prompt
from mtpsim.prompts import formats
from mtpsim.prompts.logs import LogReader
from mtpsim.prompts.prompt import Message, ToolCall
from mtpsim.prompts.replies import Reply
from mtpsim.prompts.templating import answer_in_template, in_template

ASK = [{"role": "user", "content": "why"}]
SAID = {"role": "assistant", "content": "so it is"}
CHAT = {"id": "c1", "choices": [{"index": 0, "message": SAID, "finish_reason": "stop"}]}
CALL = {"id": "k", "type": "function", "function": {"name": "tides", "arguments": '{"port": "a"}'}}


def delta(finish=None, index=0, **fields):
    return {"id": "c1", "choices": [{"index": index, "delta": fields, "finish_reason": finish}]}


CHUNKS = [delta(role="assistant", content=None), delta(content="so"), delta(content=" it is"), delta("stop")]
EVENTS = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS) + "data: [DONE]\n\n"
ITEMS = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "so it is"}]}]
ANTHROPIC = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "so it is"}], "usage": {}}
GEMINI_ASK = {"contents": [{"role": "user", "parts": [{"text": "why"}]}]}


def block(index, start, kind, name, *pieces):
    deltas = [{"type": "content_block_delta", "delta": {"type": kind, name: piece}} for piece in pieces]
    events = [{"type": "content_block_start", "content_block": start}, *deltas, {"type": "content_block_stop"}]
    return [event | {"index": index} for event in events]


ANTHROPIC_EVENTS = [
    {"type": "message_start", "message": ANTHROPIC | {"id": "c1", "content": [], "stop_reason": None}},
    {"type": "ping"},
    *block(0, {"type": "text", "text": ""}, "text_delta", "text", "so", " it is"),
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}},
    {"type": "message_stop"},
]


def gemini(text, **fields):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **fields}], "responseId": "c1"}


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(*sources, prompt_field=None, answer_field=None):
    return [exchange for row in LogReader(prompt_field, answer_field).read(sources) for exchange in row]


def read_and_count(*sources):
    reader = LogReader(None, None)
    return [exchange for row in reader.read(sources) for exchange in row], list(reader.passed_over)


def said(exchanges):
    return [(exchange.prompt.texts, exchange.reply.message.text) for exchange in exchanges]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "why", "response": "so it is"},
        {"prompt": "why", "completion": "so it is", "answer": "a reference"},
        {"instruction": "why", "output": "so it is"},
        {"question": "why", "answer": "so it is"},
        {"prompt": ASK, "completion": [SAID]},
        {"messages": [*ASK, SAID]},
        {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "so it is"}]},
        {"request": {"model": "m", "messages": ASK}, "response": CHAT},
        {"request": json.dumps({"messages": ASK}), "response": json.dumps(CHAT)},
        {"model": "m", "messages": ASK, **CHAT},
        {"request": {"messages": ASK}, "response": CHUNKS},
        {"request": {"messages": ASK}, "response": EVENTS},
        {"request": {"input": "why"}, "response": {"status": "completed", "output": ITEMS, "text": {"format": {}}}},
        {"request": {"input": "why"}, "response": [{"type": "response.completed", "response": {"output": ITEMS}}]},
        {"request": {"messages": ASK}, "response": ANTHROPIC | {"stop_reason": "end_turn"}},
        {"request": {"messages": ASK}, "response": {"message": SAID, "done": True, "done_reason": "stop"}},
        {
            "request": {"prompt": "why"},
            "response": [{"response": "so", "done": False}, {"response": " it is", "done": True}],
        },
        {"request": GEMINI_ASK, "response": gemini("so it is", finishReason="STOP"), "status": ""},
        {"request": GEMINI_ASK, "response": [gemini("so"), gemini(" it is", finishReason="STOP")]},
        {"recordId": "r", "modelInput": {"messages": ASK}, "modelOutput": ANTHROPIC},
        {"modelInput": {"prompt": "why"}, "modelOutput": {"generation": "so it is", "stop_reason": "stop"}},
        {"modelInput": {"messages": ASK}, "modelOutput": {"output": {"message": SAID}, "stopReason": "end_turn"}},
        {"event": "request.finished", "obj": {"text": "why"}, "out": {"text": "so it is", "meta_info": {}}},
        {"request": {"inputs": "why"}, "response": [{"generated_text": "so it is"}]},
        {"inputs": "why", "generated_text": "so it is"},
        {"generated_text": [*ASK, SAID]},
        [{"generated_text": [*ASK, SAID]}],
        {"prompt": ASK, "output": [{"generated_text": [*ASK, SAID]}]},
        {"request": {"messages": ASK}, "response": ANTHROPIC_EVENTS},
        {"prompt": "why", "outputs": [{"index": 0, "text": "so it is", "finish_reason": "stop"}]},
    ],
)
def test_each_layout_gives_the_request_and_its_answer(row):
    again = json.loads(json.dumps(row).replace("c1", "c2"))  # another response has another id
    for rows in ([row], [row, again]):  # a file of one row may be taken for a wrapper
        exchanges = read(write("log.jsonl", rows))
        assert said(exchanges) == [(("why",), "so it is")] * len(rows)
        assert not any(exchange.reply.is_cut or exchange.reply.stop_string for exchange in exchanges)


@pytest.mark.parametrize(
    ("row", "is_completion"),
    [
        ({"prompt_token_ids": [3, 4], "token_ids": [5, 6], "finish_reason": "length"}, False),
        (
            {
                "request": {"messages": ASK},
                "response": {
                    "prompt_token_ids": [3, 4],
                    "choices": [{"message": SAID, "token_ids": [5, 6], "finish_reason": "length", "stop_reason": None}],
                },
            },
            False,
        ),
        (
            {
                "request": {"prompt": [3, 4]},
                "response": {"choices": [{"text": "cd", "token_ids": [5, 6], "finish_reason": "length"}]},
            },
            True,
        ),
        (
            {
                "request": {"input_ids": [3, 4]},
                "response": {"text": "cd", "output_ids": [5, 6], "meta_info": {"finish_reason": {"type": "length"}}},
            },
            True,
        ),
        (
            {
                "request": {"prompt": [3, 4]},
                "response": {"content": "cd", "tokens": [5, 6], "tokens_predicted": 2, "stop_type": "limit"},
            },
            True,
        ),
    ],
)
def test_token_ids_are_read_as_engines_give_them(row, is_completion):
    (reply,) = (exchange.reply for exchange in read([row]))
    assert (reply.prompt_ids, reply.token_ids, reply.is_cut, reply.is_completion) == (
        [3, 4],
        [5, 6],
        True,
        is_completion,
    )


def test_a_stream_is_joined_with_its_reasoning_calls_and_samples():
    opening = CALL | {"index": 0, "function": {"name": "tides", "arguments": '{"po'}}
    chunks = [
        delta(reasoning_content="hm"),
        delta(index=1, content="no"),
        delta(reasoning_content="m"),
        delta(tool_calls=[opening]),
        delta("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": 'rt": "a"}'}}]),
        delta("length", index=1),
        {"id": "c1", "choices": [], "usage": {"completion_tokens": 9}},
    ]
    first, second = (exchange.reply for exchange in read([{"messages": ASK, "response": chunks}]))
    assert (first.message.reasoning, first.message.tool_calls) == ("hmm", (ToolCall("k", "tides", '{"port": "a"}'),))
    assert (second.message.content, first.is_cut, second.is_cut, first.new_tokens) == ("no", False, True, None)


def test_every_assistant_turn_of_a_conversation_is_an_answer_but_not_the_history_of_a_request():
    messages = [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "k", "content": "noon"},
        SAID,
        {"role": "user", "content": "and"},
    ]
    call = '{"name": "tides", "arguments": {"port": "a"}}'
    assert said(read([{"messages": messages}])) == [(("why",), call), (("why", call, "noon"), "so it is")]
    whole = ("why", call, "noon", "so it is", "and")
    assert said(read([{"model": "m", "messages": messages, "response": "no"}])) == [(whole, "no")]
    assert read([{"model": "m", "messages": messages}]) == []
    turns = {"turns": ["why", "and"], "responses": ["so", "no"]}
    assert said(read([turns])) == [(("why",), "so"), (("why", "so", "and"), "no")]


def test_an_answer_that_is_json_stays_text():
    assert said(read([{"prompt": "why", "response": '{"text": "so"}'}])) == [(("why",), '{"text": "so"}')]


@pytest.mark.parametrize("order", [["in.jsonl", "out.jsonl"], ["out.jsonl", "in.jsonl"], ["."]])
def test_the_files_of_a_batch_are_joined_in_any_order(order):
    def body(text):
        return {"model": "m", "temperature": 0.5, "messages": [{"role": "user", "content": text}]}

    write("in.jsonl", [{"custom_id": key, "method": "POST", "body": body(key)} for key in "abcde"])
    answers = [
        {"custom_id": "c", "response": {"status_code": 200, "body": CHAT}, "error": None},
        {"custom_id": "a", "result": {"type": "succeeded", "message": ANTHROPIC}},
        {"custom_id": "b", "response": None, "error": {"code": "batch_expired"}},
        {"custom_id": "d", "response": {"status_code": 400, "body": {"error": {"message": "no"}}}},
        {"custom_id": "z", "response": {"status_code": 200, "body": CHAT}},
    ]
    write("out.jsonl", answers)
    reader = LogReader(None, None)
    exchanges = [exchange for row in reader.read(order) for exchange in row]
    assert sorted(said(exchanges)) == [(("a",), "so it is"), (("c",), "so it is")]
    assert {exchange.settings.temperature for exchange in exchanges} == {0.5}
    assert sorted(str(rows).partition(" (")[0] for rows in reader.passed_over) == [
        "1 row with an answer to a request that was not given",
        "1 row with no answer",
        "2 rows whose answer is empty, or is an error",
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, None, None, None, ())),
        ({"temperature": 0.800000011920929, "top_p": 0.9, "top_k": -1, "max_tokens": 7}, (0.8, 0.9, 0, 7, ())),
        ({"sampling_params": {"temperature": 1, "top_k": 1}}, (0, None, 1, None, ())),
        ({"temperature": "0,7", "repetition_penalty": 1, "presence_penalty": 0}, (0.7, None, None, None, ())),
        ({"temperature": float("nan"), "max_tokens": "1,200"}, (None, None, None, 1200, ())),
        ({"temperature": -1, "top_p": -1, "top_k": -5, "n_predict": -1}, (0, None, 0, None, ())),
        ({"temperature": "None", "top_p": "null", "max_gen_len": 9}, (None, None, None, 9, ())),
        ({"Top-P": 0.9, "Max Tokens": 7}, (None, 0.9, None, 7, ())),
        ({"temperature": 0, "frequency_penalty": 0.5}, (0, None, None, None, ("frequency_penalty",))),
    ],
)
def test_a_row_s_own_sampling_is_read(fields, expected):
    (exchange,) = read([{"request": {"messages": ASK, **fields}, "response": CHAT}])
    assert tuple(vars(exchange.settings).values()) == expected


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_tables_keep_answers_and_settings(name):
    frame = pd.DataFrame([{"Prompt": "why", "Response": "so it is", "Temperature": 0.5, "other": 1}])
    frame.to_csv(name, index=False) if name.endswith("csv") else frame.to_parquet(name)
    exchanges = read(name)
    assert (said(exchanges), exchanges[0].settings.temperature) == ([(("why",), "so it is")], 0.5)


def test_fields_can_be_named():
    row = {"data": {"ask": "why", "got": [{"text": "so it is"}]}, "response": "other"}
    assert said(read([row], prompt_field="data.ask", answer_field="data.got.0.text")) == [(("why",), "so it is")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "why", "response": "so", "output": "no"}, "different answers under response and output"),
        ({"prompt": "why", "response": "so", "temperature": "hot"}, "has temperature 'hot'"),
        ({"prompt": "why", "response": "so", "top_p": 1.5}, "has top_p '1.5'"),
        ({"prompt": "why", "token_ids": [[1], [2]]}, "not one list of token ids"),
        ({"prompt": "why", "response": {"score": 3}}, "no text .its fields: score"),
        ({"prompt": "why", "response": EVENTS[:30]}, "streamed answer that is cut off"),
        ({"turns": ["why", "and"], "response": "so"}, "2 turns and 1 answers"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(row, cause):
    good = {"prompt": "a", "response": "b"}
    exchanges, (passed,) = read_and_count(write("log.jsonl", [good, row, good, row]))
    assert (len(exchanges), passed.number) == (2, 2)
    assert re.search(f"line 2 .*{cause}", passed.first)
    with pytest.raises(MtpsimError, match=f"^2 of 3 rows cannot be used, as log.jsonl, line 2 .*{cause}"):
        read(write("log.jsonl", [good, row, row]))


@pytest.mark.parametrize("cut", [1, 9, 13, 20])
@pytest.mark.parametrize("at", [0, 1, 2])
def test_a_cut_line_costs_only_itself(at, cut):
    """The third of these cuts is within a character."""
    lines = ['{"prompt": "é", "response": "so"}'.encode()] * 3
    lines[at] = lines[at][cut:] if at == 0 else lines[at][:cut]
    Path("log.jsonl").write_bytes(b"\n".join(lines))
    exchanges, (passed,) = read_and_count("log.jsonl")
    assert said(exchanges) == [(("é",), "so")] * 2
    assert passed.first.startswith(f"log.jsonl, line {at + 1} ")


def test_so_does_a_short_row_of_a_table():
    Path("log.csv").write_text("prompt,response\nwhy,so\nand,no\nwh")
    exchanges, (passed,) = read_and_count("log.csv")
    assert (len(exchanges), passed.number) == (2, 1)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_long_log_is_read_in_blocks_with_its_line_numbers(monkeypatch, pack):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 200)
    monkeypatch.setattr(formats, "MOST_BYTES", 1000)
    data = "".join(json.dumps({"prompt": f"é{at}", "response": "so"}) + "\r\n" for at in range(100)).encode("utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(pack(data))))
    found = [(exchange.prompt.text, exchange.where) for exchange in read("-")]
    assert found == [(f"é{at}", f"standard input, line {at + 1}") for at in range(100)]
    Path("log.jsonl").write_bytes(pack(data + b'{"prompt": '))
    assert "line 101 is not JSON" in read_and_count("log.jsonl")[1][0].first


THINKING = (
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}"
    "{% for value in call.function.arguments.values() %} {{ value }}{% endfor %}{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
OPENS = TEMPLATE.replace("%}a:{%", "%}a:<think>\n{%")  # and drops the reasoning of every message
REASONED = Message("assistant", "so", reasoning="hm")


@pytest.mark.parametrize(
    ("template", "reply", "text"),
    [
        (THINKING, Reply(REASONED), "<think>hm</think>so</s>"),
        (THINKING, Reply(Message("assistant", "", reasoning="hm"), is_cut=True), "<think>hm"),
        (
            THINKING,
            Reply(Message("assistant", "", tool_calls=(ToolCall("k", "tides", '{"port": "a"}'),))),
            "<call>tides a</s>",
        ),
        (OPENS, Reply(REASONED), "hm\n</think>\n\nso</s>"),
        (OPENS, Reply(Message("assistant", "<think>\nhm</think>so")), "hm</think>so"),
        (TEMPLATE, Reply(REASONED), "<think>\nhm\n</think>\n\nso</s>"),
    ],
)
def test_reasoning_and_calls_go_back_into_the_markup_that_the_model_wrote(tmp_path, template, reply, text):
    tokenizer = Model(make_model(tmp_path / "model", template=template)).tokenizer
    rendered = in_template(Prompt("why"), tokenizer, "model").text
    assert answer_in_template(Prompt("why"), rendered, reply, tokenizer, "model") == text


@pytest.mark.parametrize(
    "row",
    [
        {"request_body": {"messages": ASK}, "response_body": CHAT},
        {"request": {"messages": ASK}, "response": ": ping\r\n\r\n" + EVENTS},
        {
            "prompt": "why",
            "response": '{"model": "m", "response": "so", "done": false}\n'
            '{"model": "m", "response": " it is", "done": true}\n',
        },
        {"question": "why", "answer": "a reference", "prediction": "so it is"},
        {"prompt": "why", "prediction": {"type": "content", "content": "so"}, "response": "so it is"},
        {"prompt": "why", "generated_text": "whyso it is"},
        {"request": {"prompt": "why", "echo": True}, "response": {"choices": [{"text": "whyso it is"}]}},
    ],
)
def test_what_surrounds_an_answer_is_not_taken_for_it(row):
    assert said(read([row])) == said(read([{"prompt": "why", "response": "so it is"}]))


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6], "output_ids": [5, 6, 7, 8]},
        {"input_ids": [5, 6, 7, 8], "response_ids": [7, 8]},
        {"prompt_ids": [0, 5, 6], "prompt_mask": [0, 1, 1], "completion_ids": [7, 8, 0], "completion_mask": [1, 1, 0]},
    ],
)
def test_ids_lose_their_padding_and_their_overlap(row):
    (exchange,) = read([row])
    assert (exchange.reply.prompt_ids, exchange.reply.token_ids) == ([5, 6], [7, 8])


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0), (1, 0, 2)])
def test_a_failed_request_s_retry_is_read(order):
    halves = [{"body": {"messages": ASK}}, {"response": None, "error": {"code": "x"}}, {"response": {"body": CHAT}}]
    assert [each.reply.message.text for each in read([halves[at] | {"custom_id": "a"} for at in order])] == ["so it is"]


def test_an_answer_that_is_saved_twice_counts_once_and_equal_answers_each_count():
    logged = {"request": {"messages": ASK}, "response": CHAT}
    assert len(read([logged, logged])) == 1
    assert len(read([logged, logged | {"response": CHAT | {"id": "c2"}}])) == 2
    first = {"messages": [*ASK, SAID]}
    later = {"messages": [*ASK, SAID, *ASK, SAID]}
    assert [len(read(rows)) for rows in ([first, later], [later, first], [first, first])] == [2, 2, 2]
    with pytest.raises(MtpsimError, match="give the run's folder"):
        read([{"drafter": "mtp", "prompt_index": 0, "prompt": "why", "rendered_prompt": "why", "text": "so"}])


def test_errors_and_other_endpoints_are_passed_over():
    others = [{"object": "error", "message": "too long"}, {"detail": "Not Found"}, {"object": "list", "data": [1]}]
    rows = [{"request": {"messages": ASK}, "response": response} for response in others]
    assert read([*rows, {"prompt": "why", "response": "Bad Gateway", "status": 502}]) == []


def test_a_completion_s_several_prompts_are_not_turns():
    choices = [{"index": index, "text": text} for index, text in enumerate("wxyz")]
    exchanges = read([{"request": {"prompt": ["a", "b"], "n": 2}, "response": {"choices": choices}}])
    assert [(each.prompt.text, each.prompt.earlier) for each in exchanges] == [(text, ()) for text in "aabb"]


@pytest.mark.parametrize("holder", ["model_parameters", "modelParameters"])
def test_a_gateway_s_record_of_the_settings_applies(holder):
    (exchange,) = read([{"messages": ASK, "response": CHAT, holder: {"temperature": 0.7, "num_beams": 4}}])
    assert (exchange.settings.temperature, exchange.settings.unmodelled) == (0.7, ("num_beams",))


def test_an_anthropic_stream_keeps_its_reasoning_and_calls():
    thinking = block(0, {"type": "thinking", "thinking": ""}, "thinking_delta", "thinking", "h", "m")
    call = {"type": "tool_use", "id": "k", "name": "tides", "input": {}}
    calling = block(1, call, "input_json_delta", "partial_json", '{"po', 'rt": "a"}')
    events = [ANTHROPIC_EVENTS[0], *thinking, *calling, *ANTHROPIC_EVENTS[-2:]]
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    (exchange,) = read([{"messages": ASK, "response": text}])
    calls = (ToolCall("k", "tides", '{"port": "a"}'),)
    assert exchange.reply == Reply(
        Message("assistant", "", tool_calls=calls, reasoning="hm"), new_tokens=4, response_id="c1"
    )


TGI_TOKENS = [{"id": 5, "text": "s", "special": False}, {"id": 6, "text": "o", "special": False}]
HALF_A_CALL = delta(tool_calls=[CALL | {"function": {"name": "tides", "arguments": '{"po'}}])


@pytest.mark.parametrize(
    "response",
    [
        CHUNKS[:2],
        [*CHUNKS[:2], HALF_A_CALL],
        [*CHUNKS[:2], delta("abort")],
        EVENTS[: EVENTS.index(" it is")],
        ANTHROPIC_EVENTS[:4],
        [gemini("so")],
        gemini("so", finishReason="MAX_TOKENS"),
        [{"token": token, "generated_text": None} for token in TGI_TOKENS],
        {"text": "so", "meta_info": {"finish_reason": {"type": "abort"}}},
    ],
)
def test_an_answer_that_the_model_did_not_end_is_cut(response):
    (exchange,) = read([{"prompt": "why", "response": response}])
    assert (exchange.reply.message.text, exchange.reply.is_cut) == ("so", True)


def test_tgi_and_sglang_give_their_tokens_and_settings():
    details = {"finish_reason": "length", "generated_tokens": 2, "tokens": TGI_TOKENS}
    tgi = {"inputs": "why", "parameters": {"temperature": 0.5}, "generated_text": "so", "details": details}
    asked = {"text": "why", "input_ids": [3], "image_data": None, "sampling_params": {"temperature": 0.5}}
    out = {"text": "so", "output_ids": [5, 6], "meta_info": {"finish_reason": {"type": "length"}}}
    finished = {"event": "request.finished", "obj": asked, "out": out}
    shortened = finished | {"out": {"text": "s" * 1024 + "..." + "o" * 1024}}
    exchanges, (passed,) = read_and_count([tgi, {"event": "request.received", "obj": asked}, finished, shortened])
    found = [(each.reply.token_ids, each.reply.is_cut, each.reply.is_completion) for each in exchanges]
    assert found == [([5, 6], True, True)] * 2
    assert [(each.settings.temperature, each.reply.prompt_ids) for each in exchanges] == [(0.5, None), (0.5, [3])]
    assert "--log-requests-level 3" in passed.first


def test_pairs_of_request_and_response_are_read():
    rows = [
        [{"messages": ASK}, CHAT],
        [{"messages": ASK}, CHAT | {"id": "c2"}, {"row": 2}],
        [{"messages": ASK}, ["429"]],
    ]
    exchanges, (passed,) = read_and_count(write("results.jsonl", rows))
    assert said(exchanges) == [(("why",), "so it is")] * 2
    assert "is an error" in passed.cause


def test_mt_bench_s_answers_find_their_questions():
    write("question.jsonl", [{"question_id": 81, "category": "writing", "turns": ["why", "and"]}])
    choices = [{"index": 0, "turns": ["so", "no"]}, {"index": 1, "turns": ["as", "or"]}]
    write("model.jsonl", [{"question_id": 81, "model_id": "m", "choices": choices}])
    exchanges = read("model.jsonl", "question.jsonl")
    assert said(exchanges) == [
        (("why",), "so"),
        (("why", "so", "and"), "no"),
        (("why",), "as"),
        (("why", "as", "and"), "or"),
    ]
    assert {(each.prompt.category, each.reply.model) for each in exchanges} == {("writing", "m")}


@pytest.mark.parametrize(
    "body",
    [
        {"object": "error", "message": "too long", "type": "BadRequestError", "param": None, "code": 400},
        {"code": 500, "message": "no slot", "type": "server_error"},
        {"error": {"message": "too long", "type": "BadRequestError", "param": None, "code": 400}},
        {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}, "request_id": "r"},
        {"error": "too long", "error_type": "validation"},
        {"detail": "Not Found"},
        "Internal Server Error",
        "<html>\r\n<head><title>502 Bad Gateway</title></head>",
    ],
)
def test_an_error_body_is_a_failed_request_as_an_object_as_text_and_in_a_stream(body):
    forms = [body] if isinstance(body, str) else [body, json.dumps(body), f"data: {json.dumps(body)}\n\n"]
    exchanges, (passed,) = read_and_count([{"request": {"messages": ASK}, "response": form} for form in (CHAT, *forms)])
    assert said(exchanges) == [(("why",), "so it is")]
    assert (passed.number, "is an error" in passed.cause) == (len(forms), True)


@pytest.mark.parametrize("text", ['{"error": "typo", "line": 3}', '{"message": "so"}', "Internal Server Error means"])
def test_an_answer_about_an_error_is_an_answer(text):
    assert said(read([{"prompt": "why", "response": text}])) == [(("why",), text)]


def test_mt_bench_s_placeholder_is_a_failed_request():
    turns = [["so", "no"], ["ERROR", "ERROR"], ["so", "$ERROR$"]]
    questions = [{"question_id": number, "turns": ["why", "and"]} for number in range(3)]
    answers = [{"question_id": number, "choices": [{"turns": turns[number]}]} for number in range(3)]
    exchanges, (passed,) = read_and_count(questions + answers)
    assert [text for _, text in said(exchanges)] == ["so", "no"]
    assert (passed.number, "is an error" in passed.cause) == (2, True)


@pytest.mark.parametrize("before", ["", "[2026-01-01 10:00:02] "])
def test_sglang_s_log_is_read_from_its_console_and_from_its_folder(before):
    received = {"timestamp": "t", "event": "request.received", "obj": {"text": "why"}}
    finished = received | {"event": "request.finished", "out": {"text": "so it is", "meta_info": {}}}
    events = "".join(f"{before}{json.dumps(event)}\n" for event in (received, finished))
    console = '[2026-01-01 10:00:00] server_args=ServerArgs(override={"a": 1})\n' * 30
    Path("console.txt").write_text(console + events + console)
    (exchange,), passed = read_and_count("console.txt")
    assert (exchange.where, list(passed)) == ("console.txt, line 32", [])

    Path("logs").mkdir()
    for name, text in {"host_0.log": events, "host_0.log.2026-01-01_09": events, "job.log": console}.items():
        Path("logs", name).write_text(text)
    exchanges, passed = read_and_count("logs")
    assert (said(exchanges), list(passed)) == ([(("why",), "so it is")] * 2, [])
