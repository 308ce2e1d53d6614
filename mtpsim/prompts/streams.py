"""A streamed response as the one that the server would have sent whole."""

import re
from collections import defaultdict
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, filled, parsed
from mtpsim.prompts.layouts import FINISHES, response_fields
from mtpsim.prompts.messages import REASONING_FIELDS

# A stream of events may open with comments, which keep the connection alive.
EVENTS = re.compile(r"\s*+(?::.*+\s++)*+(?:data: ?\{|event: )")
# A chunk has only the next piece of each of these.
PIECES = ("content", "text", "response", "parts", "arguments", "partial_json", "token_ids", *REASONING_FIELDS)
ABORTED = {"finish_reason": "abort"}


def chunks_in(where: str, text: str) -> list[Fields] | None:
    """Those of a stream that a proxy logged as text: events, or Ollama's lines. Its last one may be cut off."""
    if EVENTS.match(text):
        lines = [line.removeprefix("data:").strip() for line in text.split("\n") if line.startswith("data:")]
    elif text.startswith("{") and isinstance(parsed(text), str):
        lines = text.strip().split("\n")
        first = parsed(lines[0])
        if not (isinstance(first, dict) and first.keys() >= {"done", "model"}):
            return None
    else:
        return None
    chunks = [parsed(line) for line in lines if line != "[DONE]"]
    if chunks and not isinstance(chunks[-1], dict):
        chunks.pop()
    if lines and not (chunks and all(isinstance(chunk, dict) for chunk in chunks)):
        raise MtpsimError(f"{where} has a streamed answer that is cut off, or is not JSON; mend or remove the row")
    return chunks or None


def joined_stream(where: str, items: list[Any]) -> Fields | None:
    """None if the items are not the chunks of one response. A stream that gives no reason for its end was aborted."""
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    chunks = list(map(response_fields, items))
    kinds = [str(chunk.get("type")) for chunk in chunks]
    if "message_start" in kinds:
        return _of_anthropic(chunks)
    if any(kind.startswith(("response.", "message_", "content_block_")) for kind in kinds):
        if not isinstance(whole := chunks[-1].get("response"), dict):  # the Responses API ends with all of it
            raise MtpsimError(f"{where} has a stream that is cut off; save the whole response")
        return whole
    if all(isinstance(chunk.get("token"), dict) for chunk in chunks):
        return _of_tgi(chunks)
    is_one_response = len({str(chunk.get("id")) for chunk in chunks if "choices" in chunk}) == 1
    return _of_choices(chunks) if is_one_response or any(chunk.get("done") is False for chunk in chunks) else None


def _of_choices(chunks: list[Fields]) -> Fields:
    """OpenAI's and Gemini's. Each of Ollama's chunks is like a choice."""
    response: Fields = {}
    choices: dict[str, Fields] = defaultdict(dict)
    for chunk in chunks:
        response |= chunk
        parts = chunk.get("choices", [chunk] if "done" in chunk else [])
        for choice in parts if isinstance(parts, list) else [parts]:
            if isinstance(choice, dict):
                _add(choices[str(choice.get("index", 0))], response_fields(choice))
    for choice in choices.values():
        if not (choice.get("done") or any(name in choice for name in FINISHES)):
            choice |= ABORTED
    return response | {"choices": list(choices.values())}


def _of_anthropic(events: list[Fields]) -> Fields:
    message: Fields = {}
    blocks: dict[str, Fields] = defaultdict(dict)
    for event in events:
        is_of_block = "index" in event
        whole = blocks[str(event["index"])] if is_of_block else message
        for name in ("message", "content_block", "delta"):
            if isinstance(part := event.get(name), dict):
                _add(whole, part | {"type": None} if name == "delta" else part)
        _add(message, {name: event.get(name) for name in ("usage", "error")})
    for block in blocks.values():
        if "partial_json" in block:
            block["input"] = block.pop("partial_json")
    return message | {"content": list(blocks.values())} | ({} if "stop_reason" in message else ABORTED)


def _of_tgi(chunks: list[Fields]) -> Fields:
    """Only its last chunk has the whole text."""
    tokens = [chunk["token"] for chunk in chunks]
    text = "".join(str(token.get("text")) for token in tokens if not token.get("special"))
    ending = chunks[-1] if "generated_text" in chunks[-1] else ABORTED
    return {"generated_text": text, "token_ids": [token.get("id") for token in tokens]} | ending


def _add(whole: Fields, part: Fields) -> None:
    for name, value in filled(part).items():
        name = "message" if name == "delta" else name
        before = whole.get(name)
        if isinstance(value, dict) and name != "input":  # a tool's own keys stay as they are
            whole[name] = before if isinstance(before, dict) else {}
            _add(whole[name], value)
        elif name == "tool_calls" and isinstance(value, list) and all(isinstance(call, dict) for call in value):
            calls = whole[name] = before if isinstance(before, list) else []
            for call in value:
                if "index" not in call or all(call["index"] != known.get("index") for known in calls):
                    calls.append({"index": call.get("index", len(calls))})
                _add(next(known for known in calls if known["index"] == call.get("index", len(calls) - 1)), call)
        elif name in PIECES and type(before) is type(value):
            whole[name] = whole[name] + value
        else:
            whole[name] = value
