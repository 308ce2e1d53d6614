"""`mtpsim export`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mtpsim
from mtpsim.cli import options


def export(
    head: Annotated[str, Argument(help="The folder of an eagle3 or dspark head.")],
    out: Annotated[Path, Option(help="A new folder for it.")],
    form: Annotated[
        str, Option("--format", help="speculators for vLLM, or sglang for SGLang and llama.cpp.")
    ] = "speculators",
    model: Annotated[str | None, Option(help="Its target.", show_default="as its record names it")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a head in a form that vLLM, SGLang or llama.cpp serves."""
    written = mtpsim.export(head, out, format=form, model=model)
    serving = (
        f"\nWith {engine}:\n" + "\n".join(f"  {line}" for line in lines)
        for engine, lines in written["commands"].items()
    )
    print(json.dumps(written) if as_json else "\n".join([f"The head is in {out}.", *serving]))
