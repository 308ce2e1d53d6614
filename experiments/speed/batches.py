"""Speed against batch size, decoded live: plain decoding, each fixed depth, and `--depth auto`.

    python -m experiments.speed.batches FOLDER > experiments/speed/results/batches.json

It takes about 7 minutes on two cores, and needs them to itself. After a kill, the same command goes on.
"""

import json
from pathlib import Path
from typing import Any

import typer

import mtpsim
from mtpsim.machine import describe_machine

NEW_TOKENS = 64
LEAST_PROMPTS = 16
# Deeper chains are left out where they are far behind, since each would take longer than all the rest.
DEPTHS = {1: "2-6,auto", 2: "1-5,auto", 4: "1-4,auto", 8: "1-3,auto", 16: "1-2,auto", 32: "1-2,auto"}
KEPT = ("depth", "mode", "acceptance_length", "total_tokens_per_second", "speedup", "speedup_ci95", "speedup_noisy")


def at_batch(model: mtpsim.Model, batch: int, folder: Path) -> dict[str, Any]:
    run = mtpsim.sweep(
        ["mtp"],
        model=model,
        depths=DEPTHS[batch],
        batch=batch,
        limit=max(LEAST_PROMPTS, batch),
        max_new_tokens=NEW_TOKENS,
        live=True,
        out=folder / f"batch-{batch}",
        progress=True,
    )
    (auto,) = (row for row in run.results if row["adaptive"])
    best = max((row for row in run.results if not row["adaptive"]), key=lambda row: row["speedup"])
    return {
        "batch": batch,
        "best_depth": best["depth"],
        "auto_over_best": auto["speedup"] / best["speedup"],
        "rows": [{name: row[name] for name in KEPT} for row in run.results],
    }


def plain_decoding(model: mtpsim.Model, folder: Path) -> list[dict[str, Any]]:
    """All batch sizes take turns in one run, so that their ratios do not follow the machine's drift."""
    run = mtpsim.compare(
        [], model=model, batch=list(DEPTHS), limit=max(DEPTHS), max_new_tokens=NEW_TOKENS, out=folder / "plain"
    )
    speeds = {row["batch"]: row["total_tokens_per_second"] for row in run.results}
    return [
        {"batch": batch, "total_tokens_per_second": speed, "over_batch_1": speed / speeds[1]}
        for batch, speed in speeds.items()
    ]


def main(folder: Path, only_plain: bool = False) -> None:
    model = mtpsim.Model(device="cpu")
    results = {
        "format": 1,
        "model": model.identity,
        "machine": describe_machine(model.device),
        "plain": plain_decoding(model, folder),
        "mtp": [] if only_plain else [at_batch(model, batch, folder) for batch in DEPTHS],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
