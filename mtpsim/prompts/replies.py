"""A saved answer, as a server returned it or as a data set holds it.

The servers' forms are OpenAI's chat, completions and Responses, with vLLM's token ids; Anthropic's, Gemini's and
Bedrock's; and those of SGLang's and TGI's /generate, llama-server's /completion and Ollama.
"""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, first_of, is_token_ids, normal, parsed
from mtpsim.prompts.layouts import FINISHES, response_fields
from mtpsim.prompts.messages import REASONING_FIELDS, is_conversation, messages_in
from mtpsim.prompts.prompt import ASSISTANT, USER, Message
from mtpsim.prompts.streams import chunks_in, joined_stream

PROMPT_IDS = ("prompt_token_ids", "prompt_ids", "input_ids")
ANSWER_IDS = (
    *("token_ids", "output_ids", "output_token_ids", "completion_ids", "completion_token_ids"),
    *("response_ids", "response_token_ids"),
)
# The reasons to finish that are not the model's: a limit, a client that left, a fault, a filter.
CUTS = ("length", "limit", "max_tokens", "abort", "error", "repetition", "content_filter", "safety", "recitation")
COMPLETIONS = ("generated_text", "generation")  # the text of TGI, and of Bedrock's Llama
TEXTS = ("message", "output", "text", "content", "response", *COMPLETIONS)
STOP_STRINGS = ("stop_reason", "stop_sequence", "stopping_word", "matched")
# Any of these tells a server's response from an answer that happens to be JSON.
RESPONSE_MARKS = (
    *("choices", "meta_info", "usage", "status_code", "done_reason", "tokens_predicted"),
    *("usageMetadata", "generated_text", "generation_token_count"),
)
ERROR_KINDS = ("error", "errored", "canceled", "expired")
ERROR_FIELDS = {"error", "error_type", "detail", "object", "type", "message", "param", "code", "request_id"}
ERROR_PAGE = re.compile(r"Internal Server Error\s*$|\s*<html>\s*(<head><title>)?50\d ")  # a gateway's


@dataclass(frozen=True)
class Reply:
    message: Message
    token_ids: list[int] | None = None
    prompt_ids: list[int] | None = None
    is_cut: bool = False  # by a token limit, or anything else but the model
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
        return _of_response(where, response_fields(value), beside)
    if is_token_ids(value):
        return [_reply(where, beside | {"token_ids": value}, "")]
    if not isinstance(value, list):
        return [] if ERROR_PAGE.match(str(value)) else [_reply(where, beside, str(value))]
    if (response := joined_stream(where, value)) is not None:
        return _of_response(where, response_fields(response), beside)
    if all(isinstance(item, dict) and ("role" in item or "type" in item) for item in value):
        return [] if any(_is_error(response_fields(item)) for item in value) else [_reply(where, beside, value)]
    shared = {name: content for name, content in beside.items() if name not in ANSWER_IDS}
    return [reply for sample in value if sample for reply in replies_in(where, sample, shared)]


def _as_objects(where: str, value: Any) -> Any:
    """A table holds a response as text, and a proxy's log holds a stream as its events."""
    if not isinstance(value, str):
        return value
    if chunks := chunks_in(where, value):
        return chunks
    inner = parsed(value)
    first = inner[0] if isinstance(inner, list) and inner else inner
    if not isinstance(first, dict):
        return value
    is_error_body = first.keys() <= ERROR_FIELDS and _is_error(response_fields(first))
    return inner if is_error_body or any(mark in first for mark in RESPONSE_MARKS) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _has_failed(fields: Fields) -> bool:
    status = first_of(fields, ("status_code", "status"))
    return isinstance(status, int) and status >= 400


def _is_error(response: Fields) -> bool:
    """The error is under a key of its own, or it is the whole body, as in vLLM and SGLang."""
    code = response.get("code")
    return (
        any(response.get(name) in ERROR_KINDS for name in ("type", "object"))
        or (isinstance(code, int) and 400 <= code < 600)
        or bool(response.get("error"))
        or [*response] == ["detail"]
        or _has_failed(response)
    )


def _of_response(where: str, response: Fields, beside: Fields) -> list[Reply]:
    is_of_another_endpoint = response.get("object") == "list"  # embeddings, or the server's models
    if is_of_another_endpoint or _is_error(response):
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
    for sample in map(response_fields, samples):
        fields = beside | response | sample
        said = [sample] if "role" in sample else first_of(sample, TEXTS)
        is_completion = (
            "meta_info" in sample
            or "tokens_predicted" in sample
            or ("choices" in response and "text" in sample)
            or isinstance(first_of(sample, COMPLETIONS), str)
        )
        if said is None and not any(name in fields for name in (*ANSWER_IDS, *FINISHES)):
            names = ", ".join(list(sample)[:12]) or "none"
            raise MtpsimError(f"{where} has an answer with no text (its fields: {names}); give --answer-field")
        reply = _reply(where, fields, said or "", is_completion)
        response_id = str(response["id"]) if "id" in response else None
        replies.append(replace(reply, response_id=response_id, may_echo="generated_text" in sample))
    return replies


def _reply(where: str, fields: Fields, said: Any, is_completion: bool = False) -> Reply:
    for name in ("usage", "details", "meta_info", "finish_reason"):  # SGLang's reason is an object, inside meta_info
        if isinstance(inner := fields.get(name), dict):
            reason = {"finish_reason": inner.get("type")} if name == "finish_reason" else {}
            fields = fields | reason | response_fields(inner)
    if "details" in fields and (tokens := fields.get("tokens")) and all(isinstance(t, dict) for t in _listed(tokens)):
        fields = fields | {"token_ids": [token.get("id") for token in _listed(tokens)]}  # TGI's
    finish = normal(first_of(fields, FINISHES))
    stop_string = first_of(fields, STOP_STRINGS[1:] if normal(fields.get("stop_reason")) == finish else STOP_STRINGS)
    id_names = (*ANSWER_IDS, "tokens") if "tokens_predicted" in fields else ANSWER_IDS
    prompt_ids, token_ids = _apart(
        _unpadded(ids_in(where, fields, PROMPT_IDS), first_of(fields, ("prompt_mask", "attention_mask"))),
        _unpadded(ids_in(where, fields, id_names), fields.get("completion_mask")),
        fields,
    )
    message = _message(where, said, fields)
    is_cut = finish in CUTS or fields.get("status") == "incomplete"
    if is_cut:  # no template can write half a call
        whole_calls = (call for call in message.tool_calls if isinstance(parsed(call.arguments), dict))
        message = replace(message, tool_calls=tuple(whole_calls))
    return Reply(
        message,
        token_ids=token_ids,
        prompt_ids=prompt_ids,
        is_cut=is_cut,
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
        inner = said.get("message")  # Bedrock's Converse wraps it
        said = [{"role": ASSISTANT} | (inner if isinstance(inner, dict) else said)]
    if not is_conversation(said):
        reasoning = first_of(fields, REASONING_FIELDS)
        apart = {"reasoning": reasoning} if isinstance(reasoning, str) else {}
        is_items = isinstance(said, list) and any(isinstance(item, dict) and "role" in item for item in said)
        said = said if is_items else [{"role": ASSISTANT, "content": said, **apart}]
    # It may repeat the chat, up to the user's last message.
    following = list(takewhile(lambda message: message.role != USER, reversed(messages_in(where, said))))
    spoken = next((message for message in reversed(following) if message.role == ASSISTANT), Message(ASSISTANT, ""))
    return spoken.saying("".join(spoken.parts)) if spoken.parts else spoken  # a server cut one text into them


def ids_in(where: str, fields: Fields, names: tuple[str, ...]) -> list[int] | None:
    name = next((name for name in names if name in fields), None)
    if name is None:
        return None
    if not is_token_ids(fields[name]):
        raise MtpsimError(f'{where} has "{name}" that is not one list of token ids; give a row for each answer')
    return list(parsed(fields[name]))


def _count(value: Any) -> int | None:
    return value if type(value) is int else None
