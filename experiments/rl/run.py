"""Does a head keep up with RL? The whole experiment: a head, then GRPO and its analysis for each seed.

    pip install -e ".[rl]"
    python -m experiments.rl.run runs/rl

The same command goes on after a kill, and with more --steps or --seeds it extends a finished experiment. Once the head
is finished, each seed can have a process of its own: OMP_NUM_THREADS=1 and --seeds 0 for one, --seeds 1 for the other.

After each seed it writes seed-N.json into --results, and draws the folder's finished seeds as training.png. It stops
with an error at a seed whose held-out reward has not clearly risen.
"""

import gc
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

import mtpsim
from experiments.rl.analyse import analyse
from experiments.rl.grpo import ACCEPTANCE, Training, post_train
from mtpsim.files import write_bytes, write_json
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.settings import DEFAULT_DRAFT_MODEL, names_in

RESULTS = Path(__file__).parent / "results"
HEAD_EPOCHS = 2


def draw(folder: Path, results: Path) -> None:
    finished = [training for training in sorted(folder.glob("seed-*")) if (results / f"{training.name}.json").exists()]
    runs = [training / ACCEPTANCE for training in finished]
    labels = [training.name.replace("-", " ") for training in finished]
    with TemporaryDirectory() as report:
        mtpsim.write_report(runs, report, labels=labels, figures="training", formats="png")
        for file in (Path(report, "figures", "training.png"), Path(report, "data", "training.csv")):
            write_bytes(results / file.name, file.read_bytes())


def main(
    folder: Path,
    model: str = DEFAULT_DRAFT_MODEL,
    head: Annotated[Path | None, typer.Option(help="A finished head, in place of training one.")] = None,
    head_tokens: int = 1_000_000,
    seeds: str = "0,1",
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
    for seed in map(int, names_in(seeds)):
        own_folder = folder / f"seed-{seed}"
        training = Training(model, str(head.resolve()), seed, learning_rate, groups, new_tokens, followed_prompts)
        gc.collect()  # the last stage's models, which reference cycles hold
        post_train(training, steps, own_folder)
        gc.collect()
        figures = analyse(training, own_folder, prompts, folder / "analysis")
        write_json(results / f"{own_folder.name}.json", {"format": 1, "depth": DEFAULT_DEPTH, **figures})
        draw(folder, results)
        reward = figures["reward"]
        print(f"Seed {seed}: the held-out reward went from {reward['before']:.2f} to {reward['after']:.2f}.")
        if reward["change"]["ci95"][0] <= 0:
            sys.exit("error: that is no clear rise, so it shows nothing of RL; give more --steps")


if __name__ == "__main__":
    typer.run(main)
