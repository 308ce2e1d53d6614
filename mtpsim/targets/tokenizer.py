"""Text to tokens and back, the way the model was trained to see it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from jinja2 import TemplateError

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import Checkpoint

# Some templates write today's date into the prompt, which would give other answers every day.
TEMPLATE_DATE = datetime(2026, 1, 1)
# A template can be given only data, so transformers' function is shadowed by a macro that stands before it.
DIRECTIVES = [f"%{flag}{letter}" for letter in "aAbBcdeDFHIjmMpSTuwxXyYzZ" for flag in ("", "-")]
FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format FILTERS }}{% endmacro %}\n"
BROKEN = "\ufffd"  # what part of a character decodes to


def _date_filter(directive: str) -> str:
    text = TEMPLATE_DATE.strftime(directive.replace("-", ""))
    return f"| replace({directive!r}, {(text.lstrip('0 ') or '0') if '-' in directive else text!r})"


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        with blaming(checkpoint.name, "tokenizer"):
            self.inner: Any = checkpoint.load_tokenizer()
            self.digest = checkpoint.tokenizer_digest
        self.pieces: dict[int, str] = {token: piece for piece, token in self.inner.get_vocab().items()}
        if len(self.pieces) <= len(self.inner.all_special_ids):  # transformers makes this up when files are missing
            raise MtpsimError(f"{checkpoint.name} has no tokenizer files; put them beside its weights")
        # An embedding matrix may have more rows than this. They are padding, never drafted or emitted.
        self.size: int = min(max(self.pieces) + 1, checkpoint.config.vocab_size)
        self._added_by = lru_cache(2**16)(self._decode_inside)
        self.has_chat_template = bool(self.inner.chat_template)
        self.end_token: int | None = self.inner.eos_token_id

    @property
    def template_identity(self) -> dict[str, str] | None:
        if not self.has_chat_template:
            return None
        dated = {"date": TEMPLATE_DATE.date().isoformat()} if self.template_uses("strftime_now") else {}
        return {"digest": digest(self.inner.chat_template), **dated}

    def template_uses(self, variable: str) -> bool:
        return variable in str(self.inner.chat_template)

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The messages in the chat template, up to where a missing answer starts. It raises what that raises."""
        fixed = {"tokenize": False, "add_generation_prompt": messages[-1]["role"] != "assistant"}
        template = self.inner.get_chat_template(tools=variables.get("tools"))
        if "strftime_now" in template:
            template = FIXED_CLOCK.replace("FILTERS", " ".join(map(_date_filter, DIRECTIVES))) + template
        return str(self.inner.apply_chat_template(messages, **variables | fixed | {"chat_template": template}))

    @cached_property
    def content_forms(self) -> set[type]:
        """Whether the template takes a message's content as a string, as a list of parts, or as either."""
        forms = set[type]()
        for content in ("@@@", [{"type": "text", "text": "@@@"}]):
            with suppress(Exception):  # a template is a program, and may raise anything
                text = self.render([{"role": "user", "content": content}])
                if "@@@" in text and not re.search("@@@['\"]}]", text):  # which is the list, printed
                    forms.add(type(content))
        return forms

    def is_templated(self, text: str) -> bool:
        """Whether a prompt has already been through the chat template."""
        ending, marks = self._template_marks
        opens_with_mark = text.lstrip().startswith(marks) and sum(mark in text for mark in marks) > 1
        return opens_with_mark or (len(ending) > 3 and text.rstrip().endswith(ending))

    @cached_property
    def _template_marks(self) -> tuple[str, tuple[str, ...]]:
        """What the template puts after a user's message, and the special tokens that it writes."""
        with suppress(TemplateError):
            text = self.render([{"role": "user", "content": "@@@"}])
            return text.rpartition("@@@")[2].strip(), tuple(
                mark for mark in self.inner.get_added_vocab() if mark.strip() and mark in text
            )
        return "", ()

    @cached_property
    def special_texts(self) -> frozenset[str]:
        """Those of the tokens that `decode` leaves out."""
        return frozenset(token.content for token in self.inner.added_tokens_decoder.values() if token.special)

    def encode(self, text: str, start_token: bool = False) -> list[int]:
        """With `start_token`, the text gets the one that the tokenizer adds, unless it has it already."""
        start_token = start_token and not text.startswith(self.inner.bos_token or "\0")
        return list(self.inner.encode(text, add_special_tokens=start_token, verbose=False))

    def start_of(self, text: str, tokens: Sequence[int]) -> str:
        """The start token's text, if encoding added it."""
        start = self.inner.bos_token
        return start if start and tokens[0] == self.inner.bos_token_id and not text.startswith(start) else ""

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.inner.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token, special ones too. A character that spans several tokens goes to its last."""
        texts: list[str] = []
        for broken, group in groupby(tokens, lambda token: BROKEN in self._added_by((token,))):
            run = tuple(group)
            shown = 0
            if not broken:
                texts += [self._added_by((token,)) for token in run]
                continue
            for end in range(1, len(run) + 1):
                whole = self._added_by(run[:end]).rstrip(BROKEN if end < len(run) else "")
                texts.append(whole[shown:])
                shown = max(shown, len(whole))
        return texts

    def label(self, token: int) -> str:
        """A token's text, or its number if it is only part of a character."""
        text = self._added_by((token,))
        return f"<token {token}>" if BROKEN in text else text

    def _decode_inside(self, tokens: tuple[int, ...]) -> str:
        """Some tokenizers drop a text's first space, so another token goes in front."""
        front = self.encode("a")
        alone, joined = (
            self.inner.decode(ids, clean_up_tokenization_spaces=False) for ids in (front, [*front, *tokens])
        )
        return str(joined[len(alone) :])

    def difference_from(self, other: "Tokenizer") -> str | None:
        """Either may have further tokens at its end, as a chat model has beside its base model."""
        for token in range(min(self.size, other.size)):
            ours = self.pieces.get(token)
            theirs = other.pieces.get(token)
            if ours != theirs and None not in (ours, theirs):
                return f"token {token} is {theirs!r} there and {ours!r} here"
        return None

    def require_same(self, draft: "Tokenizer") -> None:
        if difference := self.difference_from(draft):
            raise MtpsimError(
                f"draft model {draft._name} has another tokenizer than {self._name}: {difference}; "
                "give a draft model from the target's family"
            )
