"""One request to the target."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import count
from typing import Any

SYSTEM = "system"
DEVELOPER = "developer"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
INSTRUCTING = (SYSTEM, DEVELOPER)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, as text

    @property
    def text(self) -> str:
        return f'{{"name": "{self.name}", "arguments": {self.arguments}}}'

    def as_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    _: KW_ONLY
    parts: tuple[str, ...] = ()  # of `content`, if it came in several; a template may join them in its own way
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # the call that a tool's result answers
    name: str | None = None
    reasoning: str | None = None

    @property
    def text(self) -> str:
        """All of it, for a model that has no chat template."""
        return "\n".join(filter(None, [self.content, *(call.text for call in self.tool_calls)]))

    def saying(self, content: str) -> "Message":
        return replace(self, content=content, parts=())

    def as_openai(self) -> dict[str, Any]:
        optional = {
            "tool_calls": [call.as_openai() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "reasoning": self.reasoning,
        }
        content = [{"type": "text", "text": part} for part in self.parts] or self.content
        return {"role": self.role, "content": content} | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class Prompt:
    text: str  # the user's last message
    category: str | None = None
    origin: str | None = field(default=None, compare=False)  # how an error names it
    _: KW_ONLY
    system: str | None = None
    parts: tuple[str, ...] = ()  # of `text`, as a Message has them
    earlier: tuple[Message, ...] = ()  # the messages before `text`
    steps: tuple[Message, ...] = ()  # those after it: an agent's tool calls, and their results
    prefill: str | None = None  # the start of the answer, which the target continues
    later: tuple[str, ...] = ()  # the user's next turns
    tools: Sequence[Mapping[str, Any]] = field(default=(), hash=False)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    stop: tuple[str, ...] = ()  # the answer ends at the first of these
    answer: str | None = field(default=None, compare=False)  # the right one to its last turn, as its row gives it

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", _as_tuple(self.stop))

    @property
    def conversation(self) -> tuple[Message, ...]:
        """The whole request, from its system message to its begun answer."""
        system = [Message(SYSTEM, self.system)] if self.system else []
        begun = [Message(ASSISTANT, self.prefill)] if self.prefill else []
        return (*system, *self.earlier, Message(USER, self.text, parts=self.parts), *self.steps, *begun)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation as OpenAI's chat API takes it."""
        return [message.as_openai() for message in self.conversation]

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(message.text for message in self.conversation)

    @property
    def tools_text(self) -> str:
        return "Tools:\n" + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.tools)

    @property
    def raw_text(self) -> str:
        """The whole request, for a model that reads it without a chat template."""
        return "\n\n".join([self.tools_text, *self.texts] if self.tools else self.texts)

    @property
    def right_answer(self) -> str | None:
        """To this turn."""
        return None if self.later else self.answer

    @property
    def turn(self) -> int:
        """How many of the user's turns came before this one."""
        return sum(message.role == USER for message in self.earlier)

    @property
    def opening(self) -> str | None:
        """In a later turn, the conversation's first prompt."""
        return next((message.content for message in self.earlier if message.role == USER), None)

    @property
    def has_instructions(self) -> bool:
        return any(message.role in INSTRUCTING for message in self.conversation)

    def under(self, system: str | None, template_kwargs: Mapping[str, Any]) -> "Prompt":
        """With a run's system message and template options. A row's own come first, as a request's do on a server."""
        options = {**template_kwargs, **self.template_kwargs}
        return replace(self, system=self.system if self.has_instructions else system or None, template_kwargs=options)


def _as_tuple(strings: str | Iterable[str] | None) -> tuple[str, ...]:
    return (strings,) if isinstance(strings, str) else tuple(strings or ())


def copies_before(texts: Iterable[Hashable]) -> list[int]:
    """For each prompt, how many of the same text come before it."""
    counters = defaultdict[Hashable, Iterator[int]](count)
    return [next(counters[text]) for text in texts]
