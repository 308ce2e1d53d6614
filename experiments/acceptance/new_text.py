"""The shipped drafters' acceptance lengths on new text, from the runs that figures.sh makes.

python -m experiments.acceptance.new_text FOLDER/spec-bench FOLDER/humaneval \\
    > experiments/acceptance/results/new_text.json
"""

import json
from pathlib import Path

import typer

import mtpsim
from mtpsim.results.intervals import Sums, by_prompt, paired_interval, pooled
from mtpsim.results.run import Run
from mtpsim.results.schema import Row

DEPTH = 5
FIELDS = (
    "prompts",
    "copied_share",
    "acceptance_length",
    "acceptance_length_ci95",
    "acceptance_length_new_text",
    "acceptance_length_new_text_ci95",
)
PAIRS = (("eagle", "mtp"), ("mtp+lookup", "mtp"))


def kept(row: Row) -> Row:
    return {field: row[field] for field in FIELDS}


def new_text_counts(run: Run, drafter: str) -> Sums:
    outputs = (output for output in run.outputs if (output.drafter, output.depth) == (drafter, DEPTH))
    return by_prompt(
        (output.conversation, len(latest.tokens), 1) for output in outputs for latest in output.new_text_rounds
    )


def lead(run: Run, drafter: str, against: str) -> Row:
    ours = new_text_counts(run, drafter)
    theirs = new_text_counts(run, against)
    return {
        "drafter": drafter,
        "against": against,
        "difference": (pooled(ours) or 0) - (pooled(theirs) or 0),
        "difference_ci95": paired_interval(ours, theirs),
    }


def figures_of(run: Run) -> Row:
    rows = [row for row in run.results if row["depth"] == DEPTH]
    return {
        "model": run.about["request"]["model"]["name"],
        "machine": run.about["machine"],
        "drafters": {
            row["drafter"]: kept(row) | {"by_category": {own["category"]: kept(own) for own in row["by_category"]}}
            for row in rows
        },
        "leads_on_new_text": [lead(run, *pair) for pair in PAIRS],
    }


def main(spec_bench: Path, humaneval: Path) -> None:
    folders = {"spec-bench": spec_bench, "humaneval": humaneval}
    sets = {name: figures_of(mtpsim.load_run(folder)) for name, folder in folders.items()}
    print(json.dumps({"format": 1, "depth": DEPTH, **sets}, indent=1))


if __name__ == "__main__":
    typer.run(main)
