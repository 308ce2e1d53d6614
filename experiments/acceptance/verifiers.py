"""What block verification gains over the token rule, at temperature 1 on the 60 built-in prompts.

    python -m experiments.acceptance.verifiers FOLDER > experiments/acceptance/results/verifiers.json

Both replay the same sampled answers, so the differences are paired.
"""

import json
from pathlib import Path

import typer

import mtpsim
from mtpsim.results.intervals import Sums, by_prompt, paired_interval, pooled

DRAFTERS = ("mtp", "draft")
DEPTHS = (3, 5, 8)


def sums(run: mtpsim.Run, drafter: str, depth: int) -> Sums:
    outputs = (output for output in run.outputs if (output.drafter, output.depth) == (drafter, depth))
    return by_prompt((output.prompt, len(output.token_ids) - 1, len(output.rounds)) for output in outputs)


def main(folder: Path) -> None:
    token, block = (
        mtpsim.sweep(
            DRAFTERS, limit=60, depths=DEPTHS, temperatures=1, max_new_tokens=128, verify=rule, out=folder / rule
        )
        for rule in ("token", "block")
    )
    rows = []
    for drafter, depth in ((drafter, depth) for drafter in DRAFTERS for depth in DEPTHS):
        before = sums(token, drafter, depth)
        after = sums(block, drafter, depth)
        lengths = {"token": pooled(before), "block": pooled(after), "gain_ci95": paired_interval(after, before)}
        rows.append({"drafter": drafter, "depth": depth, **lengths})
    print(json.dumps({"format": 1, "machine": block.about["machine"], "results": rows}, indent=2))


if __name__ == "__main__":
    typer.run(main)
