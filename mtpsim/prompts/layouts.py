"""Other writers' rows and responses, in the layout and the names that the readers know: OpenAI's."""

from collections.abc import Callable
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, Row, filled, parsed
from mtpsim.prompts.messages import is_conversation, is_message
from mtpsim.prompts.rows import FIELDS

FINISHES = ("finish_reason", "done_reason", "stop_type", "stop_reason")
# The names of Gemini's API and its SDK, of Bedrock and of TGI, in lower case.
RESPONSE_NAMES = {
    "choices": ("candidates",),
    "id": ("responseid", "response_id"),
    "model": ("modelversion", "model_version"),
    "finish_reason": ("finishreason",),
    "stop_reason": ("stopreason",),
    "usage": ("usagemetadata", "usage_metadata"),
    "prompt_tokens": ("prompttokencount", "prompt_token_count"),
    "completion_tokens": (
        *("candidatestokencount", "candidates_token_count"),
        *("outputtokens", "generation_token_count", "generated_tokens"),
    ),
}
USUAL_NAMES = {other: usual for usual, others in RESPONSE_NAMES.items() for other in others}
MT_BENCH_ERRORS = ("ERROR", "$ERROR$")  # in place of a turn that failed, from a local model and from an API
SGLANG_KEEPS = 1024  # characters or ids at each end of a longer text, at --log-requests-level 2


def response_fields(response: Fields) -> Fields:
    return {USUAL_NAMES.get(name, name): value for name, value in filled(response).items()}


def in_usual_layout(row: Row) -> list[Row]:
    """The rows that it stands for."""
    rewritten = (layout(row.where, row.value) for layout in LAYOUTS)
    values = next((values for values in rewritten if values is not None), [row.value])
    return [Row(row.where, value) for value in values]


def _pair(_: str, value: Any) -> list[Fields] | None:
    """[request, response] with any metadata after them, as the OpenAI cookbook's parallel processor writes it."""
    if not isinstance(value, list) or len(value) not in (2, 3) or not isinstance(value[0], dict):
        return None
    if is_message(value[0]) or "generated_text" in value[0]:
        return None
    request, response, *_metadata = value
    are_errors = isinstance(response, list) and all(isinstance(item, str) for item in response)
    return [{"request": request, "error" if are_errors else "response": response}]


def _sglang(where: str, value: Any) -> list[Fields] | None:
    """--log-requests with --log-requests-format json. Each request has a line when it comes, and one when it ends."""
    if not isinstance(value, dict) or not isinstance(request := value.get("obj"), dict) or "event" not in value:
        return None
    if not isinstance(response := value.get("out"), dict):
        return []
    texts = [request.get("input_ids") or request.get("text"), response.get("output_ids") or response.get("text")]
    if any(text is None or _lacks_its_middle(text) for text in texts):
        raise MtpsimError(f"{where} has only a part of its text; start SGLang with --log-requests-level 3")
    kept = {name: request.get(name) for name in ("text", "input_ids", "sampling_params")}
    images = {"images": [request["image_data"]]} if request.get("image_data") else {}
    return [{"request": kept | images, "response": response}]


def _lacks_its_middle(text: Any) -> bool:
    return isinstance(text, str | list) and text[SGLANG_KEEPS:-SGLANG_KEEPS] in ("...", ["..."])


def _mt_bench(_: str, value: Any) -> list[Fields] | None:
    """A model's answers, which find their questions by `question_id`. Each choice has all the turns."""
    choices = value.get("choices") if isinstance(value, dict) else None
    if not choices or not isinstance(choices, list):
        return None
    if not all(isinstance(choice, dict) and "turns" in choice for choice in choices):
        return None
    others = {name: content for name, content in value.items() if name != "choices"}
    answers: list[Any] = [[] if _has_a_failed_turn(choice["turns"]) else choice["turns"] for choice in choices]
    return [{"model": value.get("model_id")} | others | {"responses": turns} for turns in answers]


def _has_a_failed_turn(turns: Any) -> bool:
    return isinstance(turns, list) and any(turn in MT_BENCH_ERRORS for turn in turns)


def _generated_text(where: str, value: Any) -> list[Fields] | None:
    """TGI's request with its text; or the records of transformers' pipeline, which each hold a whole chat."""
    if isinstance(value, list) and value and all(isinstance(item, dict) and "generated_text" in item for item in value):
        return [row.value for item in value for row in in_usual_layout(Row(where, item))]
    if not isinstance(value, dict):
        return None
    text = parsed(value.get("generated_text"))
    others = {name: content for name, content in value.items() if name not in ("generated_text", "details")}
    if is_conversation(text) and len(text) > 1:
        settings = {name: content for name, content in others.items() if name not in FIELDS}
        return [settings | {"messages": text[:-1], "response": text[-1:]}]
    if text is not None and "inputs" in value:
        return [others | {"response": {name: value.get(name) for name in ("generated_text", "details")}}]
    return None


# Each gives None for a row of another layout.
LAYOUTS: tuple[Callable[[str, Any], list[Fields] | None], ...] = (_pair, _sglang, _mt_bench, _generated_text)
