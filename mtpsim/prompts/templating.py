"""A request in the model's chat template, as vLLM would put it there, but with nothing dropped in silence."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtpsim.errors import MtpsimError, first_line
from mtpsim.prompts.fields import parsed
from mtpsim.prompts.prompt import DEVELOPER, INSTRUCTING, SYSTEM, TOOL, USER, Message, Prompt
from mtpsim.prompts.reasoning import SPANS, opened_in
from mtpsim.prompts.replies import Reply
from mtpsim.targets.tokenizer import Tokenizer

AT_THE_TOP = "The chat template has no place for {}, so that stands at the top of the user's first message."
CALLS_AS_TEXT = "The chat template drops tool calls, so they stand in the assistant's messages as JSON."
RESULTS_AS_TEXT = "The chat template drops tools' results, so they stand as messages from the user."


class Rendered(NamedTuple):
    text: str
    notices: tuple[str, ...] = ()  # of what had to be moved


def in_template(prompt: Prompt, tokenizer: Tokenizer, model: str) -> Rendered:
    if tokenizer.is_templated(prompt.text):
        raise MtpsimError(f"{prompt.origin} is already in the chat template, which would wrap it twice; give --raw")
    try:
        return _Template(prompt, tokenizer).whole()
    except Exception as error:  # a template is a program, and may raise anything
        extras = {
            "system message": prompt.has_instructions,
            "earlier messages": any(message.role not in INSTRUCTING for message in prompt.earlier),
            "tools": prompt.tools,
            "tool calls": any(message.tool_calls or message.role == TOOL for message in prompt.conversation),
            "template options": prompt.template_kwargs,
            "begun answer": prompt.prefill,
        }
        parts = " or ".join(name for name, value in extras.items() if value)
        remedy = f"remove its {parts}, or give --raw" if parts else "give --raw"
        cause = first_line(error)
        raise MtpsimError(f"the chat template of {model} refuses {prompt.origin}: {cause}; {remedy}") from error


def answer_in_template(prompt: Prompt, rendered: str, reply: Reply, tokenizer: Tokenizer | None, model: str) -> str:
    """The text that the model wrote after `rendered`, before a server took its reasoning and tool calls out of it.

    It may run on past an end token. There is no `tokenizer` for a prompt that went through no template here.
    """
    message = reply.message
    span = opened_in(rendered)
    if not (message.reasoning or message.tool_calls):
        has_opener_again = span and message.content.lstrip().startswith(span[0])  # as data sets keep it
        return message.content.partition(span[0])[2].lstrip() if span and has_opener_again else message.content

    def after(start: str, message: Message) -> str | None:
        if tokenizer is None or prompt.prefill:
            return None
        whole = in_template(replace(prompt, steps=(*prompt.steps, message)), tokenizer, model).text
        return whole.removeprefix(start) if whole.startswith(start) else None

    reasoning = (message.reasoning or "").strip()
    text = after(rendered, message)
    if text is None or reasoning not in text:  # some templates drop the reasoning of every answer
        opener, closer = span or SPANS[0]
        start = rendered.rstrip().removesuffix(opener) if span else rendered
        text = (after(start, replace(message, reasoning=None)) or message.text).lstrip()
        if reasoning:
            text = ("" if span else f"{opener}\n") + f"{reasoning}\n{closer}\n\n{text}"
    last = message.content.strip() or reasoning
    if reply.is_cut and not message.tool_calls and last in text:  # the template has closed what was cut off
        return text[: text.rindex(last) + len(last)]
    return text


class _Template:
    """A template may drop a part of a request without a word. To find out, each part is rendered with a mark in it."""

    def __init__(self, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self._prompt = prompt
        self._tokenizer = tokenizer

    def whole(self) -> Rendered:
        messages = self._without_unknown_roles(self._prompt.conversation)
        text = self._render(messages)
        if len(messages) == 1 and not self._prompt.tools:
            return Rendered(text)
        marked = self._render([_marked(message, at) for at, message in enumerate(messages)])
        kept: list[Message] = []
        preface: list[str] = []
        moved: list[str] = []
        notices: list[str] = []
        for at, message in enumerate(messages):
            is_dropped = _mark(at) not in marked
            lost = [call for number, call in enumerate(message.tool_calls) if _mark(at, number) not in marked]
            if message.role in INSTRUCTING and is_dropped:
                preface.append(message.content)
                notices.append(AT_THE_TOP.format("a system message"))
            elif message.role == TOOL and is_dropped:
                kept.append(Message(USER, f"Tool result:\n{message.content}"))
                moved.append(message.content)
                notices.append(RESULTS_AS_TEXT)
            elif lost:
                shown = tuple(call for call in message.tool_calls if call not in lost)
                as_text = replace(message, tool_calls=tuple(lost)).text
                kept.append(replace(message.saying(as_text), tool_calls=shown))
                moved += [call.text for call in lost]
                notices.append(CALLS_AS_TEXT)
            else:
                kept.append(message)
        if self._prompt.tools and text == self._render(messages, with_tools=False):
            preface.append(self._prompt.tools_text)
            notices.append(AT_THE_TOP.format("tools"))
        if notices:
            text = self._render(_with_preface(kept, preface))
        if not all(part.strip() in text for part in moved):
            raise ValueError("it drops tool calls or their results, even as text")
        return Rendered(text, tuple(notices))

    def _without_unknown_roles(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Where the template knows no developer, vLLM makes one system message of all the instructions."""
        knows_developer = any(self._tokenizer.template_uses(f"{quote}{DEVELOPER}{quote}") for quote in "\"'")
        if knows_developer or all(message.role != DEVELOPER for message in messages):
            return messages
        system = "\n\n".join(message.content for message in messages if message.role in INSTRUCTING and message.content)
        return [Message(SYSTEM, system), *(message for message in messages if message.role not in INSTRUCTING)]

    def _render(self, messages: Sequence[Message], with_tools: bool = True) -> str:
        variables = {**self._prompt.template_kwargs, "continue_final_message": bool(self._prompt.prefill)}
        if with_tools and self._prompt.tools:
            variables["tools"] = list(map(_tool_for_template, self._prompt.tools))
        given = list(map(self._for_template, messages))
        try:
            return self._tokenizer.render(list(map(_with_parsed_arguments, given)), **variables)
        except TypeError:  # DeepSeek-V3's template takes the arguments as text
            return self._tokenizer.render(given, **variables)

    def _for_template(self, message: Message) -> dict[str, Any]:
        fields = message.as_openai()
        forms = self._tokenizer.content_forms
        if list not in forms or message.role == TOOL:
            fields["content"] = message.content
        elif str not in forms and not message.parts:
            fields["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if message.reasoning and not message.content:
            fields["thinking"] = message.reasoning  # gpt-oss's template reads this, and refuses it beside content
        return fields


def _with_parsed_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = parsed(call["function"]["arguments"])
        function = call["function"] | {"arguments": arguments if isinstance(arguments, dict) else {}}
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls} if calls else message


def _mark(message: int, call: int | None = None) -> str:
    return f"mtpsim_{message}_{call}_"


def _marked(message: Message, at: int) -> Message:
    if message.role in (*INSTRUCTING, TOOL):
        return message.saying(message.content + _mark(at))
    calls = (
        replace(call, arguments=json.dumps({"mark": _mark(at, number)}))
        for number, call in enumerate(message.tool_calls)
    )
    return replace(message, tool_calls=tuple(calls))


def _with_preface(messages: list[Message], preface: list[str]) -> list[Message]:
    if not preface:
        return messages
    at = [message.role for message in messages].index(USER)
    first = messages[at].saying("\n\n".join([*preface, messages[at].content]))
    return [*messages[:at], first, *messages[at + 1 :]]


def _tool_for_template(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A template prints a tool as JSON, so the order of its fields matters. This is vLLM's."""
    function = tool.get("function")
    if not isinstance(function, Mapping):
        return tool
    fields = {name: function.get(name) for name in ("name", "description", "parameters")}
    optional = {name: function[name] for name in ("strict", "defer_loading") if function.get(name) is not None}
    return {"type": "function", "function": fields | optional}
