"""Prompts: the built-in set, a public set, a user's JSON Lines file, or strings from Python."""

import codecs
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtpsim.errors import MtpsimError
from mtpsim.public_sets import PUBLIC_SETS, fetch_public_set, public_set
from mtpsim.settings import whole_number

if TYPE_CHECKING:
    from mtpsim.targets.model import Model

BUILT_IN = Path(__file__).parent / "data" / "prompts.jsonl"
QUICK_LIMIT = 12  # the file cycles through its six categories, so these are two of each
ROW = 'each line must be a JSON object such as {"prompt": "Hello"}'
LONGEST_TOKEN = 256  # characters; lets a huge prompt be refused without tokenizing it


@dataclass(frozen=True)
class Prompt:
    text: str
    category: str | None = None
    origin: str | None = field(default=None, compare=False)  # how an error names it


Prompts = str | os.PathLike[str] | Iterable[str | Prompt]


def gather_prompts(source: Prompts | None, limit: int | None = None, every: int = 1) -> list[Prompt]:
    """Of a file, a public set or a list: one prompt in `every`, and of those the first `limit`.

    With no source and no choice, the built-in set's quick part.
    """
    whole_number("--every", every, 1)
    if limit is not None:
        whole_number("--limit", limit, 1)
    if source is None:
        source, limit = BUILT_IN, limit or (QUICK_LIMIT if every == 1 else None)
    if name := public_set(source):
        prompts = parse_prompts(fetch_public_set(name), name)
    elif isinstance(source, str | os.PathLike):
        prompts = read_prompts(Path(source).expanduser())
    else:
        prompts = [item if isinstance(item, Prompt) else Prompt(item) for item in source]
    prompts = prompts[::every][:limit]
    if not prompts:
        raise MtpsimError("there are no prompts; give at least one")
    named = [Prompt(one.text, one.category, one.origin or f"prompt {index + 1}") for index, one in enumerate(prompts)]
    for prompt in named:
        if not isinstance(prompt.text, str):
            raise MtpsimError(f"{prompt.origin} is of type {type(prompt.text).__name__}; give text")
        if not prompt.text.strip():
            raise MtpsimError(f"{prompt.origin} is empty; give it some text")
        try:
            prompt.text.encode()
        except UnicodeError as error:
            raise MtpsimError(f"{prompt.origin} is not valid Unicode; give it as UTF-8") from error
    return named


def describe_source(source: Prompts | None) -> str | None:
    """How a caption names the prompts."""
    if name := public_set(source):
        return PUBLIC_SETS[name].credit
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return "mtpsim's built-in set" if source is None else None


def tokenize_prompts(prompts: Sequence[Prompt], model: "Model", raw: bool) -> list[list[int]]:
    window, encoded = model.checkpoint.window, []
    for prompt in prompts:
        huge = len(prompt.text) > LONGEST_TOKEN * window
        tokens = [] if huge else model.tokenizer.encode_prompt(prompt.text, raw)
        if huge or len(tokens) >= window:
            size = f"{len(prompt.text):,} characters" if huge else f"{len(tokens):,} tokens"
            raise MtpsimError(
                f"{prompt.origin} is too long: it has {size}, and {model.name} takes {window:,} tokens "
                "with the answer; shorten it"
            )
        if not tokens or max(tokens) >= model.tokenizer.size:
            raise MtpsimError(f"{prompt.origin} has text that {model.name} has no tokens for; reword it")
        encoded.append(tokens)
    return encoded


def read_prompts(path: Path) -> list[Prompt]:
    try:
        data = path.read_bytes()
    except OSError as error:
        remedy = f"give a JSON Lines file, {' or '.join(PUBLIC_SETS)}"
        raise MtpsimError(f"cannot read the prompts in {path}: {error.strerror}; {remedy}") from error
    return parse_prompts(data, str(path))


def parse_prompts(data: bytes, path: str) -> list[Prompt]:
    text = _decode(data, path)
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    prompts = []
    for number, line in enumerate(lines, start=1):
        where = f"{path}, line {number}"
        if line := line.strip().lstrip("\ufeff"):
            try:
                prompts.append(_from_row(json.loads(line), where))
            except (ValueError, RecursionError) as error:
                raise MtpsimError(f"{where} is not JSON ({getattr(error, 'msg', 'too large')}); {ROW}") from error
    if not prompts:
        raise MtpsimError(f"{path} has no prompts; {ROW}")
    return prompts


def _decode(data: bytes, path: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        line = "" if wide else f", line {len(data[: getattr(error, 'start', 0) + 1].splitlines())}"
        raise MtpsimError(f"{path}{line} is neither UTF-8 nor UTF-16; save the file as UTF-8") from error


def _from_row(row: Any, where: str) -> Prompt:
    if not isinstance(row, dict):
        raise MtpsimError(f"{where} is not a JSON object; {ROW}")
    fields = {key.strip().lower(): value for key, value in row.items() if value is not None}
    text = fields.get("turns", fields.get("prompt"))
    if isinstance(text, list) and "turns" in fields:
        text = text[0] if text else ""
    if not isinstance(text, str):
        raise MtpsimError(f'{where} has no text under "turns" or "prompt"; {ROW}')
    return Prompt(text, str(fields["category"]) if "category" in fields else None, f"the prompt in {where}")
