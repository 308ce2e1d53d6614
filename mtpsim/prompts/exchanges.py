"""From one row of a log or a data set to its requests, each with the answer that it got."""

import math
import re
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, OtherContentError, Row, Sought, filled, first_of, is_token_ids, normal, parsed
from mtpsim.prompts.layouts import FINISHES
from mtpsim.prompts.prompt import ASSISTANT, USER, Message, Prompt
from mtpsim.prompts.replies import ANSWER_IDS, PROMPT_IDS, Reply, ids_in, replies_in
from mtpsim.prompts.requests import as_it_stands, is_set, with_held_options
from mtpsim.prompts.rows import FIELDS, Request, prompts_under, request_of, with_fields

ANSWERS = (
    *("response", "responses", "response_body", "completion", "output", "outputs", "reply", "generated_text"),
    *("result", "chunks", "prediction", "generation", "model_output", "modeloutput", "model_response"),
)
REQUESTS = ("request", "request_body", "body", "modelinput")
REFERENCE = "answer"  # beside one of the others, it is a data set's own
TOKEN_LIMITS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("num_predict", "n_predict", "max_gen_len"),
)
NO_VALUES = ("", "none", "null", "nan")  # as tables and pandas spell that
THOUSANDS_MARK = re.compile(r"[,.\s](?=[0-9]{3}\b)")
# They change which tokens a server chooses. Each has the values at which it does nothing.
UNMODELLED = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "mirostat", "logit_bias", "bad_words"), (0,)),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "typical_p", "tfs_z", "num_beams"), (1,)),
    **dict.fromkeys(("use_beam_search", "previous_response_id"), (0,)),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    "response_format": ({"type": "text"},),
}


@dataclass(frozen=True)
class OwnSettings:
    """What a row says of how it was sampled. The flags stand in for whatever is None."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_new_tokens: int | None = None
    unmodelled: tuple[str, ...] = ()  # the names of its penalties and constraints


@dataclass(frozen=True)
class Exchange:
    where: str
    prompt: Prompt | None  # None if the row has only the prompt's token ids
    reply: Reply
    settings: OwnSettings = OwnSettings()


def answers_under(prompt_field: str | None, answer_field: str | None) -> Sought:
    prompts = prompts_under(prompt_field)
    named = {normal(answer_field), normal(answer_field).partition(".")[0]} if answer_field else set()
    answers = {*ANSWERS, REFERENCE, *ANSWER_IDS, *FINISHES, *named, "usage", "meta_info", "reasoning_content"}
    return prompts._replace(
        names=prompts.names | {*PROMPT_IDS, "custom_id", "request", "inputs", "modelinput"},
        beside=prompts.beside | answers | {"body", "text"},
        noted=frozenset(),
        is_log=True,
    )


def split_row(row: Row, answer_field: str | None) -> tuple[Any, list[Reply] | None]:
    """The row less its answer, and that answer. It is None if there is none apart from the row's messages."""
    where, value = row
    if not isinstance(value, dict):
        return value, None
    fields = {normal(key): content for key, content in value.items()}
    if {"drafter", "prompt_index", "rendered_prompt"} <= fields.keys():
        raise MtpsimError(f"{where} is a run's output, where each method repeats the answer; give the run's folder")
    if answer_field:
        path = normal(answer_field)
        names = [path if path in fields else path.partition(".")[0]]
        answer = fields[path] if path in fields else _follow(fields, path)
    else:
        names, answer = _answer_in(where, fields)
    if answer is None:
        return value, None
    request = {key: content for key, content in value.items() if normal(key) not in names}
    beside = filled({name: content for name, content in fields.items() if name not in ("text", "stop", *names)})
    if isinstance(inner := parsed(first_of(beside, REQUESTS)), dict):
        beside = {name: content for name, content in filled(inner).items() if name in (*PROMPT_IDS, "model")} | beside
    if answer_field and "." in answer_field:  # the request may lie under the same first step
        request = value
    replies = (reply for reply in replies_in(where, answer, beside) if not reply.is_empty)
    return request, [replace(reply, may_echo=reply.may_echo or "generated_text" in names) for reply in replies]


def _answer_in(where: str, fields: Fields) -> tuple[list[str], Any]:
    """The names that hold it, and what they hold."""
    held = filled(fields)
    if isinstance(held.get("prediction"), dict):  # OpenAI's predicted output, which is part of the request
        del held["prediction"]
    choices = parsed(held.get("choices"))
    if isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        return ["choices"], {"choices": choices, "usage": parsed(held.get("usage"))}
    names = [name for name in ANSWERS if name in held] or [name for name in [REFERENCE] if name in held]
    if len({repr(held[name]) for name in names}) > 1:
        raise MtpsimError(f"{where} has different answers under {' and '.join(names)}; choose with --answer-field")
    if names and (names != [REFERENCE] or not any(name in held for name in ANSWER_IDS)):
        return names, held[names[0]]
    if "text" in held and any(name in held for name in (*FIELDS, *PROMPT_IDS)):
        return ["text"], {"text": held["text"], "meta_info": held.get("meta_info")}
    if any(name in held for name in ANSWER_IDS):
        return [], ""
    has_failed = "error" in held or any(name in fields for name in ANSWERS if name != "prediction")
    return [], [] if has_failed else None


def _follow(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = parsed(value)
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            value = filled(value).get(name) if isinstance(value, dict) else None
    return value


def exchanges_in(row: Row, replies: list[Reply] | None, prompt_field: str | None) -> list[Exchange]:
    """`row` and `replies` are as `split_row` gives them. With no reply, each of the assistant's turns is an answer."""
    where = row.where
    fields = filled(row.value) if isinstance(row.value, dict) else {}
    if isinstance(inner := parsed(first_of(fields, REQUESTS)), dict):
        fields |= filled(inner)
    if replies and is_token_ids(fields.get("prompt")):  # the completions API takes them
        ids = ids_in(where, fields, ("prompt",))
        return _of_ids(where, [replace(reply, prompt_ids=ids) for reply in replies], fields)
    try:
        request = request_of(row, prompt_field)
    except OtherContentError:
        if replies and all(reply.prompt_ids for reply in replies):
            return _of_ids(where, replies, fields)
        raise
    if request.reading.prompt is None:
        return []
    settings = _own_settings(where, with_held_options(request.fields))
    turns = _turns(request) if replies is None else _asked(where, request, replies)
    return [Exchange(where, with_fields(where, prompt, request), reply, settings) for prompt, reply in turns]


def _of_ids(where: str, replies: list[Reply], fields: Fields) -> list[Exchange]:
    return [Exchange(where, None, reply, _own_settings(where, with_held_options(fields))) for reply in replies]


def _turns(request: Request) -> list[tuple[Prompt, Reply]]:
    messages = request.messages
    assert request.reading.prompt
    if not messages or request.reading.prompt.prefill or (messages[-1].role != ASSISTANT and "model" in request.fields):
        return []  # a request that still waits for its answer
    model = str(request.fields["model"]) if "model" in request.fields else None
    turns = []
    for at, (before, message) in enumerate(pairwise(messages), start=1):
        is_asked = before.role != ASSISTANT and any(earlier.role == USER for earlier in messages[:at])
        reply = Reply(message, model=model)
        if message.role == ASSISTANT and is_asked and not reply.is_empty:
            turns.append((as_it_stands(messages[:at]), reply))
    return turns


def _asked(where: str, request: Request, replies: list[Reply]) -> list[tuple[Prompt, Reply]]:
    prompt = request.reading.prompt
    assert prompt
    if request.messages:
        last = max(at for at, message in enumerate(request.messages) if message.role != ASSISTANT)
        prompt = replace(as_it_stands(request.messages[: last + 1]), prefill=prompt.prefill)
    if not prompt.later:
        return [(prompt, _without_echo(prompt, reply, request.fields)) for reply in replies]
    texts = (prompt.text, *prompt.later)
    if all(reply.is_completion for reply in replies) and len(replies) % len(texts) == 0:
        # The completions API takes several prompts at once, and gives each one's samples in turn.
        each = len(replies) // len(texts)
        return [(Prompt(texts[at // each]), reply) for at, reply in enumerate(replies)]
    if len(replies) != 1 + len(prompt.later):
        raise MtpsimError(f"{where} has {1 + len(prompt.later)} turns and {len(replies)} answers; give one for each")
    turns = []
    messages = list(prompt.conversation[:-1])
    for text, reply in zip(texts, replies, strict=True):
        messages.append(Message(USER, text))
        turns.append((as_it_stands(messages), reply))
        messages.append(reply.message)
    return turns


def _without_echo(prompt: Prompt, reply: Reply, fields: Fields) -> Reply:
    """transformers' pipelines put the prompt before the answer, and so does a completion with `echo`."""
    content = reply.message.content
    if not (reply.may_echo or is_set(fields.get("echo"))) or content == prompt.text:
        return reply
    return replace(reply, message=replace(reply.message, content=content.removeprefix(prompt.text)))


def _own_settings(where: str, fields: Fields) -> OwnSettings:
    """A negative temperature is greedy, as in llama.cpp. A negative cut or limit is none."""
    temperature = _number(where, fields, "temperature")
    top_p = _number(where, fields, "top_p", most=1)
    top_k = _number(where, fields, "top_k")
    limit = next((_number(where, fields, name) for name in TOKEN_LIMITS if name in fields), None)
    if (temperature or 0) < 0 or top_k == 1 or top_p == 0 or normal(fields.get("do_sample")) == "false":
        temperature = 0.0
    return OwnSettings(
        temperature,
        top_p if top_p and top_p > 0 else None,
        None if top_k is None else max(0, int(top_k)),
        int(limit) if limit and limit >= 1 else None,
        tuple(name for name, idle in UNMODELLED.items() if fields.get(name) and _as_number(fields[name]) not in idle),
    )


def _as_number(value: Any) -> Any:
    """A table holds it as text, in some countries with a decimal comma."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return parsed(value)


def _number(where: str, fields: Fields, name: str, most: float = math.inf) -> float | None:
    value = fields.get(name)
    if normal(value) in NO_VALUES:
        return None
    if name in TOKEN_LIMITS and isinstance(value, str):
        value = THOUSANDS_MARK.sub("", value)
    number = _as_number(value)
    if not isinstance(number, float) or not math.isfinite(number) or number > most:
        raise MtpsimError(f"{where} has {name} {str(fields[name])[:40]!r}, which no server takes; mend or remove it")
    return abs(round(number, 4)) if number >= 0 else number  # a float32 of 0.8 is logged as 0.800000011920929
