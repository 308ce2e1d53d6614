"""A saved answer, as a server returned it or as a data set holds it.

The servers' forms are OpenAI's chat, completions and Responses, with vLLM's token ids; Anthropic's; and those of
SGLang's /generate, llama-server's /completion and Ollama.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, first_of, is_token_ids, normal, parsed
from mtpsim.prompts.messages import REASONING_FIELDS, is_conversation, messages_in
from mtpsim.prompts.prompt import ASSISTANT, Message

PROMPT_IDS = ("prompt_token_ids", "prompt_ids", "input_ids")
ANSWER_IDS = (
    *("token_ids", "output_ids", "output_token_ids", "completion_ids", "completion_token_ids"),
    *("response_ids", "response_token_ids"),
)
FINISHES = ("finish_reason", "done_reason", "stop_type", "stop_reason")
LIMITS = ("length", "limit", "max_tokens")  # as a reason to finish
STOP_STRINGS = ("stop_reason", "stop_sequence", "stopping_word", "matched")
# Any of these tells a server's response from an answer that happens to be JSON.
RESPONSE_MARKS = ("choices", "meta_info", "usage", "status_code", "done_reason", "tokens_predicted")
# A stream of events may open with comments, which keep the connection alive.
EVENTS = re.compile(r"\s*+(?::.*+\s++)*+(?:data: ?\{|event: )")


@dataclass(frozen=True)
class Reply:
    message: Message
    token_ids: list[int] | None = None
    prompt_ids: list[int] | None = None
    is_cut: bool = False  # by a token limit
    stop_string: str | None = None  # at which it ended
    is_completion: bool = False  # from an endpoint that applies no chat template
    may_echo: bool = False  # its prompt, before the answer
    model: str | None = None  # as the log calls it
    prompt_tokens: int | None = None  # as the server counted them
    new_tokens: int | None = None
    response_id: str | None = None  # as the server gave it

    @property
    def is_empty(self) -> bool:
        return not (self.message.text or self.message.reasoning or self.token_ids)


def replies_in(where: str, value: Any, beside: Fields) -> list[Reply]:
    """One for each sample, and none for a request that failed. `beside` may hold their token ids, and how they end."""
    if _has_failed(beside):
        return []
    value = _as_objects(where, value)
    if isinstance(value, dict):
        return _of_response(where, filled(value), beside)
    if is_token_ids(value):
        return [_reply(where, beside | {"token_ids": value}, "")]
    if not isinstance(value, list):
        return [_reply(where, beside, str(value))]
    if _is_stream(value):
        return _of_response(where, _joined_stream(where, value), beside)
    if all(isinstance(item, dict) and ("role" in item or "type" in item) for item in value):
        return [_reply(where, beside, value)]
    shared = {name: content for name, content in beside.items() if name not in ANSWER_IDS}
    return [reply for sample in value if sample for reply in replies_in(where, sample, shared)]


def filled(value: Fields) -> Fields:
    return {normal(key): content for key, content in value.items() if content not in (None, "", [])}


def _as_objects(where: str, value: Any) -> Any:
    """A table holds a response as text, and a proxy's log holds a stream as its events."""
    if not isinstance(value, str):
        return value
    if EVENTS.match(value):
        lines = (line.removeprefix("data:").strip() for line in value.splitlines() if line.startswith("data:"))
        events = [parsed(line) for line in lines if line != "[DONE]"]
        if not all(isinstance(event, dict) for event in events):
            raise MtpsimError(f"{where} has a streamed answer that is cut off, or is not JSON; mend or remove the row")
        return events or value
    inner = parsed(value)
    if isinstance(inner, str) and value.startswith("{"):  # Ollama streams a line of JSON for each chunk
        chunks = [parsed(line) for line in value.strip().split("\n")]
        if all(isinstance(chunk, dict) and "done" in chunk and "model" in chunk for chunk in chunks):
            return chunks
    first = inner[0] if isinstance(inner, list) and inner else inner
    return inner if isinstance(first, dict) and any(mark in first for mark in RESPONSE_MARKS) else value


def _is_stream(items: list[Any]) -> bool:
    if not all(isinstance(item, dict) for item in items):
        return False
    is_one_response = len({str(item.get("id")) for item in items if item.get("choices")}) == 1
    kinds = (str(item.get("type")) for item in items)
    has_events = any(kind.startswith(("response.", "message_", "content_block_")) for kind in kinds)
    return is_one_response or has_events or any(item.get("done") is False for item in items)


def _joined_stream(where: str, chunks: list[Fields]) -> Fields:
    """The response that it would have been without streaming."""
    if isinstance(whole := chunks[-1].get("response"), dict):  # the Responses API ends with all of it
        return filled(whole)
    if "type" in chunks[-1]:
        raise MtpsimError(f"{where} has a stream that is cut off, or is not OpenAI's; save the whole response")
    response: Fields = {}
    choices: dict[str, Fields] = defaultdict(dict)
    for chunk in map(filled, chunks):
        response |= chunk
        parts = chunk.get("choices", [chunk] if "done" in chunk else [])
        for choice in (part for part in _listed(parts) if isinstance(part, dict)):
            _add(choices[str(choice.get("index"))], choice)
    return response | {"choices": list(choices.values())}


def _add(whole: Fields, part: Fields) -> None:
    for name, value in filled(part).items():
        name = "message" if name == "delta" else name
        before = whole.get(name)
        if isinstance(value, dict):
            whole[name] = before if isinstance(before, dict) else {}
            _add(whole[name], value)
        elif name == "tool_calls" and isinstance(value, list) and all(isinstance(call, dict) for call in value):
            calls = whole[name] = before if isinstance(before, list) else []
            for call in value:
                if "index" not in call or all(call["index"] != known.get("index") for known in calls):
                    calls.append({"index": call.get("index", len(calls))})
                _add(next(known for known in calls if known["index"] == call.get("index", len(calls) - 1)), call)
        elif name in ("content", "text", "response", "arguments", "token_ids", *REASONING_FIELDS):
            whole[name] = whole[name] + value if type(before) is type(value) else value
        else:
            whole[name] = value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _has_failed(fields: Fields) -> bool:
    status = first_of(fields, ("status_code", "status"))
    return isinstance(status, int) and status >= 400


def _of_response(where: str, response: Fields, beside: Fields) -> list[Reply]:
    is_error = first_of(response, ("type", "object")) in ("error", "errored", "canceled", "expired")
    is_of_another_endpoint = response.get("object") == "list"  # embeddings, or the server's models
    if (
        is_error
        or is_of_another_endpoint
        or response.get("error")
        or [*response] == ["detail"]
        or _has_failed(response)
    ):
        return []
    wrapped = response.get("message") if response.get("type") == "succeeded" else response.get("body")
    if wrapped is not None:  # a batch's output
        return replies_in(where, wrapped, beside)
    samples = _listed(parsed(first_of(response, ("choices", "outputs"))) or [response])
    if not all(isinstance(sample, dict) for sample in samples):
        raise MtpsimError(f"{where} has choices that are not a server's; name its answer with --answer-field")
    if len(samples) > 1:
        response.pop("usage", None)  # it counts them all
    replies = []
    for sample in map(filled, samples):
        fields = beside | response | sample
        is_completion = (
            "meta_info" in sample or "tokens_predicted" in sample or ("choices" in response and "text" in sample)
        )
        said = [sample] if "role" in sample else first_of(sample, ("message", "output", "text", "content", "response"))
        if said is None and not any(name in fields for name in (*ANSWER_IDS, *FINISHES)):
            names = ", ".join(list(sample)[:12]) or "none"
            raise MtpsimError(f"{where} has an answer with no text (its fields: {names}); give --answer-field")
        reply = _reply(where, fields, said or "", is_completion)
        replies.append(replace(reply, response_id=str(response["id"])) if "id" in response else reply)
    return replies


def _reply(where: str, fields: Fields, said: Any, is_completion: bool = False) -> Reply:
    for name in ("usage", "meta_info", "finish_reason"):  # SGLang's reason is an object, inside meta_info
        if isinstance(inner := fields.get(name), dict):
            fields = fields | ({"finish_reason": inner.get("type")} if name == "finish_reason" else {}) | filled(inner)
    finish = normal(first_of(fields, FINISHES))
    stop_string = first_of(fields, STOP_STRINGS[1:] if normal(fields.get("stop_reason")) == finish else STOP_STRINGS)
    id_names = (*ANSWER_IDS, "tokens") if "tokens_predicted" in fields else ANSWER_IDS
    prompt_ids, token_ids = _apart(
        _unpadded(ids_in(where, fields, PROMPT_IDS), first_of(fields, ("prompt_mask", "attention_mask"))),
        _unpadded(ids_in(where, fields, id_names), fields.get("completion_mask")),
        fields,
    )
    return Reply(
        _message(where, said, fields),
        token_ids=token_ids,
        prompt_ids=prompt_ids,
        is_cut=finish in LIMITS or fields.get("status") == "incomplete",
        stop_string=stop_string if isinstance(stop_string, str) else None,
        is_completion=is_completion,
        model=str(fields["model"]) if "model" in fields else None,
        prompt_tokens=_count(first_of(fields, ("prompt_tokens", "tokens_evaluated"))),
        new_tokens=_count(first_of(fields, ("completion_tokens", "output_tokens", "eval_count", "tokens_predicted"))),
    )


def _unpadded(ids: list[int] | None, mask: Any) -> list[int] | None:
    """Only at its ends: a trainer also masks what it will not learn from."""
    flags = parsed(mask)
    if not (ids and is_token_ids(flags) and len(flags) == len(ids) and any(flags)):
        return ids
    kept = [at for at, flag in enumerate(flags) if flag]
    return ids[kept[0] : kept[-1] + 1]


def _apart(
    prompt: list[int] | None, answer: list[int] | None, fields: Fields
) -> tuple[list[int] | None, list[int] | None]:
    """transformers' output starts with the prompt, and a trainer's `input_ids` end with the answer."""
    if prompt and answer:
        if "output_ids" in fields and "meta_info" not in fields and answer[:-1][: len(prompt)] == prompt:
            return prompt, answer[len(prompt) :]
        if "input_ids" in fields and "response_ids" in fields and prompt[1:][-len(answer) :] == answer:
            return prompt[: -len(answer)], answer
    return prompt, answer


def _message(where: str, said: Any, fields: Fields) -> Message:
    if isinstance(said, dict):
        said = [{"role": ASSISTANT} | said]
    if not is_conversation(said):
        reasoning = first_of(fields, REASONING_FIELDS)
        apart = {"reasoning": reasoning} if isinstance(reasoning, str) else {}
        is_items = isinstance(said, list) and any(isinstance(item, dict) and "role" in item for item in said)
        said = said if is_items else [{"role": ASSISTANT, "content": said, **apart}]
    spoken = (message for message in messages_in(where, said) if message.role == ASSISTANT)
    return next(spoken, Message(ASSISTANT, ""))


def ids_in(where: str, fields: Fields, names: tuple[str, ...]) -> list[int] | None:
    name = next((name for name in names if name in fields), None)
    if name is None:
        return None
    if not is_token_ids(fields[name]):
        raise MtpsimError(f'{where} has "{name}" that is not one list of token ids; give a row for each answer')
    return list(parsed(fields[name]))


def _count(value: Any) -> int | None:
    return value if type(value) is int else None
