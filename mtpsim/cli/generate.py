"""`mtpsim generate`"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text
from typer import Argument

import mtpsim
from mtpsim.api.requests import GenerateRequest
from mtpsim.cli import options
from mtpsim.settings import DEFAULT_VERIFIER

ACCEPTED = "green"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline
JSON_FIELDS = (
    *("text", "token_ids", "acceptance_length", "acceptance_length_new_text", "copied_share", "tokens_per_second"),
    *("first_token_seconds", "drafter", "stop", "fault", "depth", "mode", "verify", "rendered_prompt"),
    *("lossy_rule", "forgiven", "log_likelihood"),
)


class Stream:
    """Prints tokens as they come. A character that spans several tokens waits for its last."""

    def __init__(self, console: Console, decode: Callable[[Sequence[int]], str]) -> None:
        self._console = console
        self._decode = decode
        self._shown = 0
        self._tokens: list[int] = []

    def __call__(self, tokens: Sequence[int]) -> None:
        for part, style in ((tokens[:-1], ACCEPTED), (tokens[-1:], "")):
            self._tokens += part
            self.show(self._decode(self._tokens).rstrip("\ufffd"), style)

    def show(self, text: str, style: str = "") -> None:
        """Print what `text` adds to what was shown. A terminal would obey control characters, so they are spelt out."""
        added = text[self._shown :]
        if self._console.is_terminal:
            added = CONTROL.sub(lambda match: repr(match[0])[1:-1], added)
        self._console.print(Segments([Segment(added, Style.parse(style or "none"))]), end="")
        self._shown = max(self._shown, len(text))


@options.flags_of(
    GenerateRequest,
    prompt=Annotated[str, Argument(help="What to ask the model.")],
    drafter=Annotated[str, options.flag(options.MODELS, "Any one of `compare`'s drafters, or plain.")],
    out=Annotated[Path | None, options.flag(options.OUTPUT, "Also write a run folder here.")],
)
def generate(request: GenerateRequest, as_json: bool) -> None:
    """Answer one prompt, showing which tokens were drafted and accepted."""
    from mtpsim.report.words import TENTH, drafter_name, figure, policy_words, rule_words
    from mtpsim.targets.model import as_model

    console = Console(soft_wrap=True, highlight=False)
    stream = Stream(console, lambda tokens: as_model(request.model).tokenizer.decode(tokens))
    output = mtpsim.generate(**vars(replace(request, on_tokens=None if as_json else stream)))
    if as_json:
        fields = {name: getattr(output, name) for name in JSON_FIELDS}
        print(json.dumps({"format": 1, **fields, "rounds": len(output.rounds)}))
        return
    rule = f"{output.verify} verification" if output.verify != DEFAULT_VERIFIER else ""
    if output.lossy_rule:
        rule = rule_words(output.lossy_rule)
    method = ", ".join(
        filter(None, [drafter_name(output.drafter), policy_words(output.policy, with_depth=request.fastest), rule])
    )
    stream.show(output.text)
    console.print("\n")
    if console.is_terminal and output.drafter != "plain":
        console.print(Text.assemble(("drafted and accepted", ACCEPTED), " / the target's own"))
    console.print(
        f"{method}: acceptance length {figure(output.acceptance_length)} "
        f"over {len(output.rounds)} rounds, {figure(output.tokens_per_second, '{:.1f}')} tokens/s, "
        f"first token after {figure(output.first_token_seconds)} s",
        markup=False,
    )
    if output.lossy_rule:
        console.print(
            f"It forgave {len(output.forgiven)} of {len(output.token_ids)} tokens, which the lossless rule refused. "
            "`mtpsim compare` measures the damage."
        )
    if output.depth and (share := output.copied_share or 0) > TENTH:
        console.print(
            f"{share:.0%} of it is copied; on new text the length is {figure(output.acceptance_length_new_text)}"
        )
