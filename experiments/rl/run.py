"""Does a head keep up with RL? The whole experiment: a head, then GRPO and its analysis for each seed.

    pip install -e ".[rl]"
    python -m experiments.rl.run runs/rl

The same command goes on after a kill, and with more --steps or --seeds it extends a finished experiment. After each
seed it writes rl.json, training.png and training.csv into --results. It stops with an error at a seed whose held-out
reward has not clearly risen.
"""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

import mtpsim
from experiments.rl.analyse import analyse
from experiments.rl.grpo import ACCEPTANCE, Training, post_train
from mtpsim.files import write_bytes, write_json
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.settings import DEFAULT_DRAFT_MODEL

RESULTS = Path(__file__).parent / "results"
HEAD_EPOCHS = 2


def draw(trainings: dict[int, Path], report: Path, results: Path) -> None:
    runs = [folder / ACCEPTANCE for folder in trainings.values()]
    labels = [f"seed {seed}" for seed in trainings]
    mtpsim.write_report(runs, report, labels=labels, figures="training", formats="png")
    for file in (report / "figures" / "training.png", report / "data" / "training.csv"):
        write_bytes(results / file.name, file.read_bytes())


def main(
    folder: Path,
    model: str = DEFAULT_DRAFT_MODEL,
    head: Annotated[Path | None, typer.Option(help="A finished head, in place of training one.")] = None,
    head_tokens: int = 1_000_000,
    seeds: int = 2,
    steps: int = 200,
    learning_rate: float = 2e-5,
    groups: Annotated[int, typer.Option(help="The prompts in a step.")] = 2,
    new_tokens: int = 96,
    followed_prompts: Annotated[int, typer.Option(help="Of each set, for the callback.")] = 24,
    prompts: Annotated[int, typer.Option(help="The most of each set, for the analysis.")] = 96,
    results: Path = RESULTS,
) -> None:
    if head is None:
        head = folder / "head"
        mtpsim.train("mtp", head, model=model, tokens=head_tokens, epochs=HEAD_EPOCHS, progress=True)
    results.mkdir(parents=True, exist_ok=True)
    trainings = {}
    figures = []
    for seed in range(seeds):
        trainings[seed] = folder / f"seed-{seed}"
        training = Training(model, str(head.resolve()), seed, learning_rate, groups, new_tokens, followed_prompts)
        gc.collect()  # the last stage's models, which reference cycles hold
        post_train(training, steps, trainings[seed])
        gc.collect()
        figures.append(analyse(training, trainings[seed], prompts, folder / "analysis"))
        write_json(results / "rl.json", {"format": 1, "depth": DEFAULT_DEPTH, "seeds": figures})
        draw(trainings, folder / "report", results)
        reward = figures[-1]["reward"]
        print(f"Seed {seed}: the held-out reward went from {reward['before']:.2f} to {reward['after']:.2f}.")
        if reward["change"]["ci95"][0] <= 0:
            sys.exit("error: that is no clear rise, so it shows nothing of RL; give more --steps")


if __name__ == "__main__":
    typer.run(main)
