"""`mtpsim train`"""

import ctypes
import json
import platform
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.cli import options
from mtpsim.settings import DEFAULT_MODEL
from mtpsim.training.budget import DEFAULT_EPOCHS, DEFAULT_TOKENS


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and faulting the next one in costs more than filling it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


def train(
    out: Annotated[Path, Option(help="The head's folder. The same command goes on in it after a kill.")],
    drafter: Annotated[str | None, Option(help="mtp or eagle.", show_default="mtp, or the kind of --from")] = None,
    from_head: Annotated[
        str | None, Option("--from", help="Continue this head: a folder, mtp or eagle. It is left as it is.")
    ] = None,
    prompts: Annotated[str | None, Option(help="A file of your own prompts, to add to the corpus.")] = None,
    prompt_field: options.PromptField = None,
    tokens: Annotated[int | None, Option(help="The corpus's size.", show_default=str(DEFAULT_TOKENS))] = None,
    epochs: Annotated[int | None, Option(help="Passes over the corpus.", show_default=str(DEFAULT_EPOCHS))] = None,
    minutes: Annotated[float | None, Option(help="Time for the corpus and training together.")] = None,
    seed: Annotated[int, Option(help="Seeds the corpus and the head.")] = 0,
    model: options.ModelName = DEFAULT_MODEL,
    device: options.Device = "auto",
    runner: options.Runner = "auto",
    as_json: options.Json = False,
) -> None:
    """Train a draft head on text that the model writes itself."""
    _keep_freed_memory()
    record = mtpsim.train(
        drafter,
        out,
        model=mtpsim.Model(model, device=device, runner=runner),
        from_head=from_head,
        prompts=prompts,
        prompt_field=prompt_field,
        tokens=tokens,
        epochs=epochs,
        minutes=minutes,
        seed=seed,
        progress=True,
    )
    if as_json:
        print(json.dumps(record))
        return
    from mtpsim.report.words import figure

    parent = record.get("continued_from")
    before = f", from {figure(parent['held_out_acceptance_length'])}" if parent else ""
    print(
        f"{record['design']['kind']} head in {out}: {record['training']['tokens']:,} tokens trained, "
        f"held-out acceptance length {figure(record['held_out_acceptance_length'])}{before} (greedy, depth 5)\n"
        f"Measure it: mtpsim compare --model {shlex.quote(model)} --drafters {shlex.quote(str(out.absolute()))},lookup"
    )
