"""Acceptance against training on the default target: measure and draw the heads of each stage of shipped_heads.sh.

    python -m experiments.findings.training_curve FOLDER    # shipped_heads.sh's folder; goes on after a kill
    python -m experiments.findings.training_curve           # only redraws, from results/training_curve/measured.json

It takes every second prompt of Spec-Bench and of HumanEval. --spec-bench and --humaneval each take a whole file
in its place.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import mtpsim
from experiments.findings.training_curve_figure import HEADS, MEASURED, draw
from mtpsim.files import write_bytes
from mtpsim.heads.records import lineage_of
from mtpsim.heads.store import RECORD, StoredHead
from mtpsim.machine import describe_machine
from mtpsim.prompts.sources import gather_prompts

NEW_TOKENS = 128
DEPTH = 5


def measure(stage: Path, sets: dict[str, list[mtpsim.Prompt]], model: mtpsim.Model, runs: Path) -> dict[str, Any]:
    """For each head, set and prompt: the tokens and the rounds over all text, and then on new text."""
    stored = {kind: StoredHead(stage / kind) for kind in HEADS}
    counts: dict[str, dict[str, list[list[int]]]] = {kind: {name: [] for name in sets} for kind in HEADS}
    for name, prompts in sets.items():
        heads = [stage / kind for kind in HEADS]
        out = runs / f"{stage.name}-{name}"
        run = mtpsim.sweep(heads, prompts, model=model, depths=DEPTH, max_new_tokens=NEW_TOKENS, out=out, progress=True)
        for output in (output for output in run.outputs if output.depth):
            new = [len(latest.tokens) for latest in output.new_text_rounds]
            row = [len(output.token_ids) - 1, len(output.rounds), sum(new), len(new)]
            counts[output.drafter.split(":")[-1]][name].append(row)
    checksums = {kind: head.record["sha256"] for kind, head in stored.items()}
    corpus_tokens = sum(record["data"]["tokens"] for record in lineage_of(stored[HEADS[0]].record))
    return {"corpus_tokens": corpus_tokens, "sha256": checksums, "counts": counts}


def main(
    folder: Annotated[Path | None, typer.Argument()] = None,
    spec_bench: Path | None = None,
    humaneval: Path | None = None,
) -> None:
    if folder is not None:
        model = mtpsim.Model()
        files = {"spec-bench": spec_bench, "humaneval": humaneval}
        sets = {name: gather_prompts(file or name, every=1 if file else 2) for name, file in files.items()}
        finished = [stage for stage in folder.iterdir() if all((stage / kind / RECORD).exists() for kind in HEADS)]
        stages = [measure(stage, sets, model, folder / "runs") for stage in finished]
        measured = {
            **{"format": 1, "model": model.name, "machine": describe_machine(model.device)},
            **{"max_new_tokens": NEW_TOKENS, "depth": DEPTH},
            "categories": {name: [prompt.category for prompt in prompts] for name, prompts in sets.items()},
            "stages": sorted(stages, key=lambda stage: stage["corpus_tokens"]),
        }
        MEASURED.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(MEASURED, json.dumps(measured, separators=(",", ":")).encode())
    draw()


if __name__ == "__main__":
    typer.run(main)
