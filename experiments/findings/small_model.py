"""Two findings on the small model: other designs beside mtp, and what post-training costs a head.

    python -m experiments.findings.small_model FOLDER > experiments/findings/results/small_model.json

It takes about an hour on two cores, and goes on after a kill. It measures on the 60 built-in prompts.
"""

import json
from pathlib import Path
from typing import Any

import typer

import mtpsim
from experiments.findings.claims_variants import EPOCHS, SMALL_MODEL, TOKENS
from mtpsim.machine import describe_machine, keep_freed_memory

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
BASE_TOKENS = 200_000
CATCHING_UP = (10_000, 40_000)


def measured(heads: dict[str, Path], model: mtpsim.Model, out: Path) -> dict[str, Any]:
    options = {"other_weights": True}
    run = mtpsim.sweep(
        list(heads.values()), model=model, limit=60, depths=5, max_new_tokens=128, drafter_options=options, out=out
    )
    rows = [row for row in run.results if row["depth"]]
    fields = (
        "acceptance_length",
        "acceptance_length_ci95",
        "acceptance_length_without_loops",
        "copied_share",
        "acceptance_length_new_text",
        "acceptance_length_new_text_ci95",
        "conditional_acceptance",
    )
    return {label: {field: row[field] for field in fields} for label, row in zip(heads, rows, strict=True)}


def designs(folder: Path, model: mtpsim.Model) -> dict[str, Any]:
    budget: dict[str, Any] = {"model": model, "tokens": TOKENS, "epochs": EPOCHS, "progress": True}
    records = mtpsim.train("mtp,medusa", folder / "pair", **budget)["heads"]
    heads = {kind: folder / "pair" / kind for kind in records}
    alone: dict[str, dict[str, Any]] = {
        "eagle3": {"drafter": "eagle3"},
        "mtp-inputs": {"drafter": "mtp", "inputs": "chosen"},
    }
    for name, design in alone.items():
        heads[name] = folder / name
        records[name] = mtpsim.train(out=folder / name, **design, **budget)
    lengths = measured(heads, model, folder / "run")
    return {kind: lengths[kind] | {"parameters": record["parameters"]} for kind, record in records.items()}


def post_training(folder: Path, model: mtpsim.Model) -> dict[str, Any]:
    """Every head is measured on the Instruct model."""
    plans: dict[str, dict[str, Any]] = {
        "base": {"model": BASE_MODEL, "tokens": BASE_TOKENS},
        **{
            f"base-then-{tokens}": {"model": model, "tokens": tokens, "from_head": folder / "base"}
            for tokens in CATCHING_UP
        },
        **{f"instruct-{tokens}": {"model": model, "tokens": tokens} for tokens in (CATCHING_UP[-1], BASE_TOKENS)},
    }
    for name, plan in plans.items():
        mtpsim.train("mtp", folder / name, epochs=EPOCHS, progress=True, **plan)
    return measured({name: folder / name for name in plans}, model, folder / "run")


def main(folder: Path) -> None:
    keep_freed_memory()
    model = mtpsim.Model(SMALL_MODEL)
    found = {"designs": designs(folder / "designs", model), "post_training": post_training(folder / "moved", model)}
    print(json.dumps({"format": 1, "machine": describe_machine(model.device), **found}, indent=2))


if __name__ == "__main__":
    typer.run(main)
