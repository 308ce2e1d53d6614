"""Does acceptance rise with the target's size? `mtp` for three sizes of one model, each at the same small budget.

    python -m experiments.findings.target_size FOLDER > experiments/findings/results/target_size.json

It goes on after a kill. It measures on every fourth prompt of Spec-Bench; --prompts takes a whole file in its place.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import typer

import mtpsim
from experiments.resumable import once
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.prompts.sources import gather_prompts
from mtpsim.results.intervals import Sums, by_prompt, interval, paired_interval, pooled

TARGETS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
TOKENS = 100_000
EPOCHS = 2
DEPTH = 5
NEW_TOKENS = 128
TEXTS = ("all_text", "new_text")


def measure(name: str, prompts: list[mtpsim.Prompt], folder: Path) -> dict[str, Any]:
    """The head's size, and each prompt's tokens and rounds."""
    model = mtpsim.Model(name)
    head = folder / "head"
    record = mtpsim.train("mtp", head, model=model, tokens=TOKENS, epochs=EPOCHS, progress=True)
    run = mtpsim.sweep([head], prompts, model=model, depths=DEPTH, max_new_tokens=NEW_TOKENS, out=folder / "run")
    outputs = sorted((output for output in run.outputs if output.depth), key=lambda output: output.prompt_index)
    new_rounds = [output.new_text_rounds for output in outputs]
    return {
        "machine": describe_machine(model.device),
        "parameters": record["parameters"],
        "corpus_tokens": record["data"]["tokens"],
        "all_text": [(len(output.token_ids) - 1, len(output.rounds)) for output in outputs],
        "new_text": [(sum(len(round_.tokens) for round_ in rounds), len(rounds)) for rounds in new_rounds],
    }


def sums_of(counts: list[list[int]]) -> Sums:
    return by_prompt((str(prompt), tokens, rounds) for prompt, (tokens, rounds) in enumerate(counts))


def length_beside(own: Sums, smallest: Sums) -> dict[str, Any]:
    """The targets' answers differ, so only the prompts are paired."""
    return {
        "acceptance_length": pooled(own),
        "ci95": interval(own),
        "over_the_smallest": (pooled(own) or 0) - (pooled(smallest) or 0),
        "over_the_smallest_ci95": paired_interval(own, smallest),
        "tokens": sum(tokens for tokens, _ in own.values()),
    }


def main(folder: Path, prompts: Path | None = None) -> None:
    keep_freed_memory()
    chosen = gather_prompts(prompts or "spec-bench", every=1 if prompts else 4)
    folder.mkdir(parents=True, exist_ok=True)
    measured = {
        size: once(folder / f"{size}.json", partial(measure, name, chosen, folder / size))
        for size, name in TARGETS.items()
    }
    smallest = next(iter(measured.values()))
    targets = {
        TARGETS[size]: own | {text: length_beside(sums_of(own[text]), sums_of(smallest[text])) for text in TEXTS}
        for size, own in measured.items()
    }
    method = {"tokens": TOKENS, "epochs": EPOCHS, "depth": DEPTH, "max_new_tokens": NEW_TOKENS, "prompts": len(chosen)}
    print(json.dumps({"format": 1, **method, "targets": targets}, indent=2))


if __name__ == "__main__":
    typer.run(main)
