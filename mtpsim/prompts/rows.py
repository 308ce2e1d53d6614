"""From one row of any file to a prompt, whichever data set's layout it has."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any, NamedTuple

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import (
    DEEPEST,
    Fields,
    OtherContentError,
    Row,
    Sought,
    first_of,
    flat_text,
    is_python_list,
    is_token_ids,
    normal,
    parsed,
)
from mtpsim.prompts.messages import history_in, is_conversation, is_message, is_unfinished, messages_in, refuse_images
from mtpsim.prompts.prompt import ASSISTANT, SYSTEM, USER, Message, Prompt
from mtpsim.prompts.requests import (
    OLLAMA_FIELDS,
    REQUEST_FIELDS,
    SPELLINGS,
    STOPS,
    is_set,
    request_in,
    unapplied,
    with_held_options,
    with_options,
)

LISTS = ("turns", "messages", "conversations", "conversation")
FIELDS = (*LISTS, "prompt", "instruction", "question", "problem", "query")
LAST_RESORTS = ("text", "input")  # beside one of the others, these mean something else
COMPANIONS = ("input", "context")  # they follow an instruction or a question
PASSAGES = ("context", "contexts", "passage", "passages", "document", "documents", "article", "paragraph", "story")
HISTORIES = ("history", "chat_history")
AFTER_A_HISTORY = ("input", "message")
CHOICES = ("choices", "options")
RIGHT_ANSWERS = ("answer", "answerkey")
ANSWERS = ("response", "responses", "output", "outputs", "completion", "answer", "reply")
KNOWN = frozenset((*FIELDS, *LAST_RESORTS, *PASSAGES, *CHOICES, *REQUEST_FIELDS))


class Reading(NamedTuple):
    prompt: Prompt | None  # None if the user says nothing in the row
    has_unused_answer: bool = False
    unapplied: tuple[str, ...] = ()  # the names of its sampling fields


class Request(NamedTuple):
    """A row, before the fields beside its prompt are applied."""

    reading: Reading
    messages: list[Message]  # all of them, if it is a conversation
    name: str  # of the field that holds it
    fields: Fields  # at its level, and at those above


class _Place(NamedTuple):
    path: str  # such as "body.messages"
    value: Any
    beside: Fields  # the fields at its level, and at those above

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


def prompts_under(field: str | None) -> Sought:
    """A row may hold what --prompt-field names under its whole name, or under the first step of its path."""
    names = {normal(field), normal(field).partition(".")[0]} if field else {*FIELDS, *LAST_RESORTS}
    return Sought(
        names=frozenset(names),
        beside=KNOWN | {*SPELLINGS, *OLLAMA_FIELDS, *HISTORIES, *RIGHT_ANSWERS, "images", "model"},
        column=f'column "{field}"' if field else "prompt column",
        remedy="add one, or name it with --prompt-field",
        noted=frozenset(ANSWERS),
        is_named=bool(field),
    )


def read_row(row: Row, field: str | None) -> Reading:
    request = request_of(row, field)
    reading = request.reading
    if reading.prompt is None:
        return reading
    prompt = with_fields(row.where, reading.prompt, request)
    fields = with_held_options(request.fields)
    if request.name not in RIGHT_ANSWERS:
        prompt = replace(prompt, answer=_right_answer(reading.prompt.text, fields))
    left_out = [*reading.unapplied, *unapplied(fields, prompt)]
    if is_token_ids(fields.get("context")):
        left_out.append("context")
    used = {request.name, *(RIGHT_ANSWERS if prompt.answer else ())}
    return Reading(prompt, reading.has_unused_answer or _has_answer(fields, used), tuple(left_out))


def request_of(row: Row, field: str | None) -> Request:
    places = _places(row, field)
    requests = [_read(row.where, place) for place in places]
    # A data set may repeat a conversation's first or last prompt in a field of its own.
    if len(places) > 1 and not set.intersection(*(_ends(request.reading.prompt) for request in requests)):
        paths = " and ".join(place.path for place in places)
        raise MtpsimError(f"{row.where} has different prompts under {paths}; choose with --prompt-field")
    return requests[0]


def with_fields(where: str, prompt: Prompt, request: Request) -> Prompt:
    """With the row's options and passages."""
    fields = with_held_options(request.fields)
    refuse_images(where, fields)
    prompt = with_options(where, prompt, fields)
    if is_token_ids(fields.get("context")):  # Ollama's earlier turns, in its own model's tokens
        del fields["context"]
    text = _with_passages(prompt.text, request.name, fields)
    parts = prompt.parts if text == prompt.text else ()
    return replace(prompt, text=text, parts=parts, origin=f"the prompt in {where}")


def _has_answer(fields: Fields, used: set[str]) -> bool:
    """A log may keep the server's reply beside the request, as its "choices"."""
    choices = parsed(fields.get("choices"))
    is_reply = isinstance(choices, list) and any(isinstance(choice, dict) and "index" in choice for choice in choices)
    return is_reply or any(fields.get(name) for name in ANSWERS if name not in used)


def _ends(prompt: Prompt | None) -> set[str | None]:
    return {prompt.text, prompt.opening or prompt.text} if prompt else {None}


def _places(row: Row, field: str | None) -> list[_Place]:
    where, value = row
    if not isinstance(value, dict):
        if field is None and (isinstance(value, str) or is_conversation(value) or value == []):
            return [_Place("prompt", value, {})]
        remedy = "leave out --prompt-field" if field else 'give text, or an object such as {"prompt": "Hello"}'
        raise OtherContentError(f"{where} has no named fields; {remedy}")
    fields = _filled(where, value, field)
    found = _search(where, fields) if field is None else list(_follow(where, fields, normal(field)))
    if not found:
        filled = ", ".join(list(fields)[:12]) or "none"
        wanted = f'nothing under "{field}"' if field else "no prompt"
        raise OtherContentError(
            f"{where} has {wanted} (its filled fields: {filled}); fill it, or name one with --prompt-field"
        )
    return found


def _filled(where: str, value: Fields, field: str | None = None) -> Fields:
    """The fields that hold something, by their names in lower case. A line break is a real stop string."""
    fields: Fields = {}
    for key, content in value.items():
        name = normal(key)
        if content in (None, "") or (isinstance(content, str) and content.isspace() and name not in STOPS):
            continue
        if fields.setdefault(name, content) != content and (name in KNOWN or name == normal(field)):
            raise MtpsimError(f'{where} has two fields called "{name}"; rename one')
    return fields


def _follow(where: str, fields: Fields, path: str) -> Iterator[_Place]:
    """A field's own name may have dots in it, so the whole path is tried first."""
    value: Any = fields
    for name in [path] if path in fields else path.split("."):
        value = parsed(value)
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict) and name in (level := _filled(where, value)):
            value = level[name]
            fields = fields | level
        else:
            return
    if isinstance(request := parsed(value), dict) and any(map(is_conversation, request.values())):
        value = request  # a table holds it as text
    if isinstance(value, dict):
        yield from _search(where, _filled(where, value), (path,), fields)
    else:
        yield _Place(path, value, fields)


def _search(where: str, fields: Fields, path: tuple[str, ...] = (), above: Fields | None = None) -> list[_Place]:
    """By a known name; failing that, any list of messages; failing that, the same in the objects inside."""
    if len(path) > DEEPEST:
        raise MtpsimError(f"{where} is nested over {DEEPEST} deep; flatten it")
    beside = (above or {}) | fields
    usable = [name for name, value in fields.items() if not isinstance(value, dict)]
    has_history = any(name in fields for name in HISTORIES)
    names = (
        [name for name in FIELDS if name in usable]
        or [name for name in AFTER_A_HISTORY if has_history and isinstance(fields.get(name), str)]
        or [name for name in usable if name not in ANSWERS and is_conversation(parsed(fields[name]))]
        or [name for name in LAST_RESORTS if name in usable]
        or (["inputs"] if isinstance(fields.get("inputs"), str) else [])  # TGI's
        or (["contents"] if "contents" in usable or is_message(fields.get("contents")) else [])
    )
    if names:
        return [_Place(".".join((*path, name)), fields[name], beside) for name in names]
    found = []
    for name, value in fields.items():
        if isinstance(inner := parsed(value), dict):
            found += _search(where, _filled(where, inner), (*path, name), beside)
    return [place for place in found if place.name != "text"] or found  # a log's reply has a "text" too


def _read(where: str, place: _Place) -> Request:
    def request(reading: Reading, messages: Sequence[Message] = ()) -> Request:
        return Request(reading, list(messages), place.name, place.beside)

    value = _listed_or_text(place)
    if is_python_list(value) and (place.name in LISTS or "'role': " in value):
        raise MtpsimError(
            f'{where} has a list under "{place.path}" that is written as Python, not as JSON; '
            "save the table as JSON Lines or Parquet"
        )
    if place.name == "contents" and not isinstance(value, str) and not is_conversation(value):
        value = [value if is_message(value) else {"parts": value}]  # Gemini takes one message, or only its parts
    # The Responses API's system message.
    instructions = flat_text(place.beside.get("instructions")) if place.name == "input" else ""
    if isinstance(value, str):
        return request(_after_history(where, Prompt(value, system=instructions or None), place))
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        return request(Reading(Prompt(value[0], later=tuple(value[1:])) if value else None))
    if not is_conversation(value):
        raise MtpsimError(
            f'{where} has no text under "{place.path}"; give text, a list of turns, or a list of messages'
        )
    messages = ([Message(SYSTEM, instructions)] if instructions else []) + messages_in(where, value)
    is_begun = is_set(with_held_options(place.beside).get("continue_final_message")) or is_unfinished(value)
    prompt = request_in(messages, is_begun, names_a_model="model" in place.beside)
    if prompt is None or not prompt.text.strip():
        return request(Reading(None))
    return request(Reading(prompt, has_unused_answer=messages[-1].role == ASSISTANT and not is_begun), messages)


def _after_history(where: str, prompt: Prompt, place: _Place) -> Reading:
    """Alpaca's layout and Cohere's API keep the earlier turns in a field beside the prompt."""
    given = first_of(place.beside, HISTORIES)
    if not parsed(given) or place.name in HISTORIES:
        return Reading(prompt)
    history = history_in(where, given)
    if not history:
        return Reading(prompt, unapplied=("history",))
    asked = Message(USER, prompt.text)
    if history[-1] == asked:  # some logs add the prompt to the history first
        history.pop()
    return Reading(request_in([*prompt.conversation[:-1], *history, asked], is_begun=False, names_a_model=True))


def _listed_or_text(place: _Place) -> Any:
    """A prompt may be about JSON, so text is taken for a list only where it must be one."""
    value = parsed(place.value)
    if not isinstance(value, list):
        return place.value
    if all(isinstance(turn, list) for turn in value):  # BFCL has a list of messages for each turn
        joined = [message for turn in value for message in turn]
        value = joined if is_conversation(joined) else value
    return value if place.name in LISTS or is_conversation(value) else place.value


def _with_passages(text: str, name: str, fields: Fields) -> str:
    """A passage stands before the question and its choices after it, unless the prompt has them already."""
    if not text.strip():
        return text
    following = COMPANIONS if name in ("instruction", "question") else ()
    before = [flat_text(fields[other]) for other in PASSAGES if other in fields and other not in (name, *following)]
    after = [flat_text(fields[other]) for other in following if other in fields]
    for choices in _choices(fields):
        if not all(choice in text for choice in choices.values()):
            lettered = zip(ascii_uppercase, choices.values(), strict=False)
            after.append("\n".join(f"{letter}. {choice}" for letter, choice in lettered))
    return "\n\n".join([*(passage for passage in before if passage not in text), text, *filter(None, after)])


def _choices(fields: Fields) -> Iterator[dict[str, str]]:
    """Each list of them, by the row's own labels, or else by letters."""
    for given in (parsed(fields[name]) for name in CHOICES if name in fields):
        labels: Any = None
        texts = given
        if isinstance(given, dict):
            labels = given.get("label") if "text" in given else list(given)
            texts = given.get("text", list(given.values()))
        if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
            has_labels = isinstance(labels, list) and len({*map(str, labels)}) == len(texts)
            yield dict(zip(map(str, labels if has_labels else ascii_uppercase), texts, strict=False))


def _right_answer(question: str, fields: Fields) -> str | None:
    """As the row gives it. But one that names a choice by its label, text or index is that choice's letter."""
    given = first_of(fields, RIGHT_ANSWERS)
    if isinstance(several := parsed(given), list) and len(several) == 1:
        given = several[0]
    if given is None or given in ("", []):
        return None
    if isinstance(given, list | dict):  # it is kept as JSON, which is named as a key that cannot be graded
        return json.dumps(list(map(str, given)) if isinstance(given, list) else given, default=str)
    choices = next(_choices(fields), {})
    indices = [str(at) for at in range(len(choices))]
    is_lettered_here = not all(choice in question for choice in choices.values())
    ways = [list(choices), list(choices.values()), indices] if isinstance(given, str) else [list(choices), indices]
    for names in ways:
        if str(given) in names and is_lettered_here:
            return dict(zip(names, ascii_uppercase, strict=False)).get(str(given))
        if str(given) in names:  # the question shows them in its own way, so an index says nothing
            return json.dumps({"index": given}) if names is indices else str(given)
    return str(given)
