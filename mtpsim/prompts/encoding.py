"""From prompts to the text and the tokens that the target reads."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mtpsim.errors import MtpsimError, notice
from mtpsim.prompts.prompt import Prompt
from mtpsim.prompts.templating import Rendered, in_template
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.targets.rotary import window_cause
from mtpsim.targets.tokenizer import Tokenizer

# They let a huge prompt be refused without tokenizing it.
LONGEST_TOKEN = 64
MOST_CHARACTERS = 2**23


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
    is_raw = raw or not model.tokenizer.has_chat_template
    rendered = text if is_raw else in_template(Prompt(text, origin="a plain prompt"), model.tokenizer, model.name).text
    return model.tokenizer.encode(rendered, start_token=is_raw)[-(most or 0) :]


def encode_inside(tokenizer: Tokenizer, text: str) -> list[int]:
    """Text that follows other text. Some tokenizers put a space before whatever they are given."""
    tokens = tokenizer.encode(text)
    if text.startswith("".join(tokenizer.spell(tokens[:3]))):
        return tokens
    front = tokenizer.encode("\n")
    joined = tokenizer.encode(f"\n{text}")
    return joined[len(front) :] if joined[: len(front)] == front else tokens


def encode_prompts(prompts: Sequence[Prompt], model: Model, settings: Settings, quiet: bool = False) -> list[Encoded]:
    pairs = [encode_prompt(prompt, model, settings) for prompt in prompts]
    for message in [] if quiet else dict.fromkeys(message for _, notices in pairs for message in notices):
        notice(message)
    return [encoded for encoded, _ in pairs]


def encode_prompt(given: Prompt, model: Model, settings: Settings) -> tuple[Encoded, list[str]]:
    """With the notices that it calls for."""
    tokenizer = model.tokenizer
    window = model.checkpoint.window
    raw = settings.raw or not tokenizer.has_chat_template
    prompt = given.under(settings.system, settings.template_kwargs)
    if (characters := len(prompt.raw_text)) > min(LONGEST_TOKEN * window, MOST_CHARACTERS):
        raise _too_long(prompt, f"{characters:,} characters", model)
    text, moved = Rendered(prompt.raw_text) if raw else in_template(prompt, tokenizer, model.name)
    try:
        text.encode()
    except UnicodeError as error:
        raise MtpsimError(f"{prompt.origin} is not valid Unicode; give it as UTF-8") from error
    tokens = tokenizer.encode(text, start_token=raw)  # a template writes its own start token
    if len(tokens) >= window:
        raise _too_long(prompt, f"{len(tokens):,} tokens", model)
    if not tokens or max(tokens) >= tokenizer.size:
        raise MtpsimError(f"{prompt.origin} has text that {model.name} has no tokens for; reword it")
    return Encoded(tokenizer.start_of(text, tokens) + text, tokens), [
        *moved,
        *_notices(given, settings, tokenizer, raw),
    ]


def _notices(prompt: Prompt, settings: Settings, tokenizer: Tokenizer, raw: bool) -> Iterable[str]:
    both = settings.template_kwargs, prompt.template_kwargs
    for name in {**settings.template_kwargs, **prompt.template_kwargs}:
        if raw or not tokenizer.template_uses(name):
            yield f"No chat template in this run uses {name}, so it changes nothing."
        elif len({json.dumps(options[name]) for options in both if name in options}) > 1:
            yield f"Rows that set {name} themselves keep their own value."
    if settings.system and prompt.has_instructions and prompt.system != settings.system:
        yield "Rows with a system message of their own keep it, in place of --system."


def _too_long(prompt: Prompt, size: str, model: Model) -> MtpsimError:
    return MtpsimError(
        f"{prompt.origin} is too long: it has {size}, and {model.name} takes {model.checkpoint.window:,} tokens "
        f"with the answer{window_cause(model.checkpoint.config)}; shorten it"
    )
