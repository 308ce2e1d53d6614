"""A conversation in any of the common dialects, as the messages of OpenAI's chat API.

The dialects are OpenAI's chat and Responses, Anthropic's, Gemini's, Bedrock's, Ollama's, ShareGPT and LLaMA-Factory's.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, filled, first_of, flat_text, is_python_list, normal, parsed
from mtpsim.prompts.prompt import ASSISTANT, DEVELOPER, SYSTEM, TOOL, USER, Message, ToolCall

# Each of these is a message's speaker, or the type of an item or of a part of a message.
CALLS = ("function_call", "tool_call", "tool_calls", "tool_use", "tooluse", "custom_tool_call", "functioncall")
RESULTS = (
    *("tool_result", "toolresult", "function_call_output", "custom_tool_call_output"),
    *("functionresponse", "function_response"),
)
THOUGHTS = ("thinking", "reasoning", "redacted_thinking")

ROLES = {
    SYSTEM: SYSTEM,
    DEVELOPER: DEVELOPER,
    **dict.fromkeys(("user", "human", "prompter", "customer"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "ai", "chatbot"), ASSISTANT),
    **dict.fromkeys(("agent", *CALLS), ASSISTANT),
    **dict.fromkeys(("observation", "ipython", "environment"), TOOL),
}
SPEAKER_FIELDS = ("role", "from", "speaker")
CONTENT_FIELDS = ("content", "value", "text", "parts", "message", "refusal")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
SIGNATURES = {"thoughtsignature", "thought_signature"}  # Gemini may send one as a part by itself
BILLING_HEADER = "x-anthropic-billing-header"  # a client's line in a system message, which vLLM removes


def is_message(value: Any) -> bool:
    """A row of a data set may have a "role" or a "type" too, so neither is enough."""
    names = set(map(normal, value)) if isinstance(value, dict) else set()
    has_content = not names.isdisjoint((*CONTENT_FIELDS, *CALLS))
    has_speaker = not names.isdisjoint(SPEAKER_FIELDS) or names == {"parts"}  # Gemini's role is optional
    return (has_content and has_speaker) or {"type", "call_id"} <= names


def is_conversation(value: Any) -> bool:
    """Beside its messages it may hold empty ones, and the typed items of the Responses API."""

    def may_stand_in_one(item: Any) -> bool:
        return isinstance(item, dict) and any(normal(key) in (*SPEAKER_FIELDS, "type", "parts") for key in item)

    return isinstance(value, list) and all(map(may_stand_in_one, value)) and any(map(is_message, value))


def is_unfinished(conversation: list[Fields]) -> bool:
    """Whether a mark on its last message asks the model to continue it."""
    last = filled(conversation[-1])
    return last.get("prefix") is True or last.get("partial") is True


def messages_in(where: str, conversation: list[Fields]) -> list[Message]:
    messages: list[Message] = []
    is_after_piece = False
    for fields in map(filled, conversation):
        refuse_images(where, fields)
        if "parts" in fields and not first_of(fields, SPEAKER_FIELDS):
            fields["role"] = USER
        speaker = normal(first_of(fields, SPEAKER_FIELDS) or fields.get("type"))
        is_piece = speaker in (*CALLS, *THOUGHTS)  # of an assistant's message, which some dialects spread over several
        for message in _read(where, speaker, fields):
            if (is_piece or is_after_piece) and messages and _belong_together(messages[-1], message):
                message = _joined(messages.pop(), message)
            messages.append(message)
        is_after_piece = is_piece
    return list(_with_call_ids(messages))


def history_in(where: str, value: Any) -> list[Message]:
    """The turns before a prompt, as messages or as pairs of question and answer. Anything else gives none."""
    turns = _listed(value)
    if is_conversation(turns):
        return messages_in(where, turns)
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in turns):
        return []
    return [message for asked, answer in turns for message in (Message(USER, asked), Message(ASSISTANT, answer))]


def refuse_images(where: str, fields: Fields) -> None:
    """Ollama and LLaMA-Factory keep them beside the text."""
    images = parsed(fields.get("images"))
    if (isinstance(images, list) and images) or is_python_list(images):
        raise MtpsimError(f"{where} has images, and the model is given only text; remove them")


def instructions_in(value: Any) -> str:
    """A system message that stands beside the conversation."""
    if isinstance(blocks := parsed(value), list) and all(map(_is_content_part, blocks)):
        value = blocks  # a table holds them as text
    parts = map(flat_text, value if isinstance(value, list) else [value])
    return "\n".join(filter(None, map(_without_billing_header, parts)))


def _read(where: str, speaker: str, fields: Fields) -> Iterator[Message]:
    if not any(name in fields for name in SPEAKER_FIELDS):
        if speaker not in (*CALLS, *RESULTS, *THOUGHTS):
            raise MtpsimError(f"{where} has an item of type {speaker[:40]!r}, which no chat template takes; remove it")
        yield from _from_parts(where, USER if speaker in RESULTS else ASSISTANT, [fields], {})
        return
    role = ROLES.get(speaker) or (TOOL if speaker.startswith(("tool", "function")) else None)
    if role is None:
        raise MtpsimError(f"{where} has a message from {speaker[:40]!r}; use system, user, assistant or tool")
    content = first_of(fields, CONTENT_FIELDS)
    if speaker in CALLS and (calls := _calls_in(content)):
        yield Message(ASSISTANT, "", tool_calls=calls)
    elif role == TOOL and not (isinstance(content, list) and any(_kind(part)[0] in RESULTS for part in content)):
        yield _result(where, fields)
    else:
        parts = content if isinstance(content, list) else [] if content is None else [content]
        yield from _from_parts(where, role, parts, fields)


def _kind(part: Any) -> tuple[str, Fields]:
    """The type of a part of a message, and its fields. Gemini's have no type, but a field of that name."""
    if not isinstance(part, dict):
        return "text", {"text": part}
    fields = filled(part)
    for name in (*CALLS, *RESULTS):
        if isinstance(fields.get(name), dict):
            return name, filled(fields[name])
    if isinstance(reasoning := fields.get("reasoningcontent"), dict):  # Bedrock's
        return "thinking", {"thinking": flat_text(filled(reasoning.get("reasoningText") or {}).get("text"))}
    return "thinking" if fields.get("thought") is True else normal(fields.get("type", "text")), fields


def _from_parts(where: str, role: str, parts: list[Any], fields: Fields) -> Iterator[Message]:
    """Any tools' results among the parts come first, as messages of their own."""
    texts: list[str] = []
    thoughts = [flat_text(first_of(fields, REASONING_FIELDS))]
    calls = [_call(where, call) for call in _listed(first_of(fields, ("tool_calls", "function_call")))]
    has_results = False
    for part in parts:
        kind, inner = _kind(part)
        if kind in CALLS:
            calls.append(_call(where, parsed(inner.get("value", inner))))
        elif kind in RESULTS:
            has_results = True
            yield _result(where, inner)
        elif kind in THOUGHTS:
            thoughts.append(flat_text(first_of(inner, ("thinking", *CONTENT_FIELDS, "summary"))))
        elif not _is_bare_signature(part):
            texts.append(_text_of(where, part))
    if role == SYSTEM:
        texts = list(filter(None, map(_without_billing_header, texts)))
    if texts or calls or not has_results:
        yield Message(
            role,
            "\n".join(texts),
            parts=tuple(texts) if len(texts) > 1 else (),
            tool_calls=tuple(calls),
            name=flat_text(fields.get("name")) or None,
            reasoning="".join(thoughts) or None,
        )


def _is_bare_signature(part: Any) -> bool:
    names = set(filled(part)) if isinstance(part, dict) else set()
    return bool(names) and names <= SIGNATURES


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text


def _text_of(where: str, part: Any) -> str:
    text = part
    if isinstance(part, dict) and part.get("type") in (None, "text", "input_text", "output_text", "refusal"):
        given = {normal(key): value for key, value in part.items() if value is not None}
        text = first_of(given, CONTENT_FIELDS)
    if not isinstance(text, str):
        fields = filled(part) if isinstance(part, dict) else {}
        kind = str(fields.get("type") or ", ".join(fields) or type(part).__name__)
        raise MtpsimError(f"{where} has a message that is not all text; remove its {kind[:60]!r} part, or make it text")
    return text


def _listed(value: Any) -> list[Any]:
    value = parsed(value)
    return value if isinstance(value, list) else [] if value is None else [value]


def _calls_in(content: Any) -> tuple[ToolCall, ...]:
    """Those that a message holds as JSON. If it holds anything else, there are none, and it stays text."""
    try:
        return tuple(_call("", call) for call in _listed(content))
    except MtpsimError:
        return ()


def _call(where: str, call: Any) -> ToolCall:
    fields = filled(call) if isinstance(call, dict) else {}
    function = filled(fields["function"]) if isinstance(fields.get("function"), dict) else fields
    if not isinstance(function.get("name"), str):
        raise MtpsimError(f"{where} has a tool call that names no function; give its name and arguments")
    arguments = first_of(function, ("arguments", "input", "args", "parameters")) or {}
    if fields.get("type") == "custom_tool_call":  # its input is free text
        arguments = {"input": arguments}
    return ToolCall(flat_text(first_of(fields, ("call_id", "tooluseid", "id"))), function["name"], _as_text(arguments))


def _result(where: str, fields: Fields) -> Message:
    content = first_of(fields, (*CONTENT_FIELDS, "output", "response"))
    if isinstance(content, list) and ("tooluseid" in fields or all(map(_is_content_part, content))):
        content = "\n".join(_result_text(where, part) for part in content)
    call_id = first_of(fields, ("tool_call_id", "tool_use_id", "tooluseid", "call_id"))
    if call_id is None and "response" in fields:  # Gemini's. Elsewhere, "id" is the message's own.
        call_id = fields.get("id")
    return Message(
        TOOL,
        "" if content is None else _as_text(content),
        tool_call_id=flat_text(call_id) or None,
        name=flat_text(first_of(fields, ("name", "tool_name"))) or None,
    )


def _result_text(where: str, part: Any) -> str:
    """Bedrock's parts have no type, and may hold JSON."""
    if isinstance(part, dict) and part.get("json") is not None:
        return _as_text(part["json"])
    return _text_of(where, part)


def _is_content_part(value: Any) -> bool:
    """A tool's own data may be a list of objects with a type too."""
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return kind.endswith(("text", "image", "image_url", "audio", "input_file"))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _belong_together(first: Message, second: Message) -> bool:
    return first.role == second.role == ASSISTANT and not (first.content and second.content)


def _joined(first: Message, second: Message) -> Message:
    reasoning = "".join(filter(None, [first.reasoning, second.reasoning])) or None
    speaking = first if first.content else second
    return replace(speaking, tool_calls=first.tool_calls + second.tool_calls, reasoning=reasoning)


def _with_call_ids(messages: list[Message]) -> Iterator[Message]:
    """Servers require them. Where a dialect has none, results answer calls in their order."""
    new_ids = (f"call{number:05}" for number in count(1))  # Mistral's templates take only nine letters and digits
    unanswered: list[str] = []
    for message in messages:
        if message.tool_calls:
            calls = tuple(replace(call, id=call.id or next(new_ids)) for call in message.tool_calls)
            unanswered = [call.id for call in calls]
            message = replace(message, tool_calls=calls)
        elif message.role == TOOL and not message.tool_call_id:
            message = replace(message, tool_call_id=unanswered.pop(0) if unanswered else next(new_ids))
        yield message
