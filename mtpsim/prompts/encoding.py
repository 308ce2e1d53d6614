"""From prompts to the text and the tokens that the target reads."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.prompts.prompt import Prompt
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.targets.tokenizer import Tokenizer

LONGEST_TOKEN, MOST_CHARACTERS = 64, 2**23  # they let a huge prompt be refused without tokenizing it


class Encoded(NamedTuple):
    text: str
    tokens: list[int]


def fit_to_template(settings: Settings, model: Model) -> Settings:
    """A model without a chat template runs raw, and the run's record says so."""
    if not settings.raw and not model.tokenizer.has_chat_template:
        notice(f"{model.name} has no chat template, so it reads the prompts raw.")
        return replace(settings, raw=True)
    return settings


def encode_text(model: Model, text: str, most: int | None = None, raw: bool = False) -> list[int]:
    """One plain prompt, or its last `most` tokens."""
    is_raw, tokenizer = raw or not model.tokenizer.has_chat_template, model.tokenizer
    rendered = text if is_raw else _templated(Prompt(text, origin="a plain prompt"), tokenizer, model.name)[0]
    return tokenizer.encode(rendered, start_token=is_raw)[-(most or 0) :]


def encode_prompts(prompts: Sequence[Prompt], model: Model, settings: Settings, quiet: bool = False) -> list[Encoded]:
    """A row's own system message and template options come before the run's, as a request's do on a server."""
    tokenizer, window, encoded, notices = model.tokenizer, model.checkpoint.window, [], dict[str, None]()
    raw = settings.raw or not tokenizer.has_chat_template
    for given in prompts:
        options = {**settings.template_kwargs, **given.template_kwargs}
        prompt = replace(given, system=given.system or settings.system or None, template_kwargs=options)
        if (characters := sum(map(len, prompt.texts))) > min(LONGEST_TOKEN * window, MOST_CHARACTERS):
            raise _too_long(prompt, f"{characters:,} characters", model)
        text, left_out = (_raw_text(prompt), []) if raw else _templated(prompt, tokenizer, model.name)
        try:
            text.encode()
        except UnicodeError as error:
            raise MtpsimError(f"{prompt.origin} is not valid Unicode; give it as UTF-8") from error
        tokens = tokenizer.encode(text, start_token=raw)  # a template writes its own start token
        if len(tokens) >= window:
            raise _too_long(prompt, f"{len(tokens):,} tokens", model)
        if not tokens or max(tokens) >= tokenizer.size:
            raise MtpsimError(f"{prompt.origin} has text that {model.name} has no tokens for; reword it")
        encoded.append(Encoded(tokenizer.start_of(text, tokens) + text, tokens))
        notices |= dict.fromkeys(_notices(given, settings, tokenizer, raw, left_out))
    for message in [] if quiet else notices:
        notice(message)
    return encoded


def _notices(prompt: Prompt, settings: Settings, tokenizer: Tokenizer, raw: bool, left_out: list[str]) -> Iterable[str]:
    for part in left_out:
        yield f"The chat template has no place for {part}, so that stands at the top of the user's first message."
    both = settings.template_kwargs, prompt.template_kwargs
    for name in {**settings.template_kwargs, **prompt.template_kwargs}:
        if raw or not tokenizer.template_uses(name):
            yield f"No chat template in this run uses {name}, so it changes nothing."
        elif len({json.dumps(options[name]) for options in both if name in options}) > 1:
            yield f"Rows that set {name} themselves keep their own value."
    if settings.system and prompt.system and prompt.system != settings.system:
        yield "Rows with a system message of their own keep it, in place of --system."


def _too_long(prompt: Prompt, size: str, model: Model) -> MtpsimError:
    return MtpsimError(
        f"{prompt.origin} is too long: it has {size}, and {model.name} takes {model.checkpoint.window:,} tokens "
        "with the answer; shorten it"
    )


def _tools_text(prompt: Prompt) -> str:
    return "Tools:\n" + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in prompt.tools)


def _raw_text(prompt: Prompt) -> str:
    return "\n\n".join([_tools_text(prompt), *prompt.texts] if prompt.tools else prompt.texts)


def _templated(prompt: Prompt, tokenizer: Tokenizer, model: str) -> tuple[str, list[str]]:
    """Some templates drop tools or a system message without a word. Also returns which had to go to the user's turn."""
    if tokenizer.is_templated(prompt.text):
        raise MtpsimError(f"{prompt.origin} is already in the chat template, which would wrap it twice; give --raw")
    try:
        text, dropped = _render(prompt, tokenizer), {}
        if prompt.system and text == _render(replace(prompt, system=prompt.system + "."), tokenizer):
            dropped["a system message"] = prompt.system
        if prompt.tools and text == _render(replace(prompt, tools=()), tokenizer):
            dropped["tools"] = _tools_text(prompt)
        return (_render(prompt, tokenizer, dropped.values()) if dropped else text), list(dropped)
    except Exception as error:  # a template is a program, and may raise anything
        extras = {
            "system message": prompt.system,
            "tools": prompt.tools,
            "template options": prompt.template_kwargs,
            "begun answer": prompt.prefill,
        }
        parts = " or ".join(name for name, value in extras.items() if value)
        raise MtpsimError(
            f"the chat template of {model} refuses {prompt.origin}: {first_line(error)}; "
            + (f"remove its {parts}, or give --raw" if parts else "give --raw")
        ) from error


def _render(prompt: Prompt, tokenizer: Tokenizer, preface: Iterable[str] = ()) -> str:
    messages = prompt.messages
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = "\n\n".join([*preface, first["content"]])
    variables = {**prompt.template_kwargs, "continue_final_message": bool(prompt.prefill)}
    return tokenizer.render(messages, **variables | ({"tools": list(prompt.tools)} if prompt.tools else {}))
