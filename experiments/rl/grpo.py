"""Post-train SmolLM2-135M-Instruct by GRPO, with a frozen and an online head measured beside it.

    pip install -e ".[rl]"
    mtpsim train --drafter mtp --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 2000000 --out runs/rl/head
    python -m experiments.rl.grpo runs/rl/head runs/rl/seed-0 --seed 0
    python -m experiments.rl.grpo runs/rl/head runs/rl/seed-1 --seed 1
    mtpsim report runs/rl/seed-0/acceptance runs/rl/seed-1/acceptance --labels "seed 0,seed 1" --figures training

The same command goes on after a kill. analyse.py then answers the questions.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

from datasets import Dataset
from huggingface_hub import constants
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from experiments.resumable import once
from experiments.rl.tasks import failed_checks, make_tasks
from mtpsim import AcceptanceCallback, Model, Prompt
from mtpsim.files import write_json
from mtpsim.prompts.sources import gather_prompts
from mtpsim.settings import DEFAULT_DRAFT_MODEL

NEW_TOKENS = 96
GROUP = 8  # rollouts of one prompt
SETTINGS = "settings.json"
SECONDS = "seconds.json"


def prompt_sets(count: int) -> dict[str, list[Prompt]]:
    """So many held-out tasks, and as many built-in prompts, which have nothing to do with them."""
    return {
        "tasks": [Prompt(task.prompt, "tasks") for task in make_tasks(held_out=True)[:count]],
        "other": gather_prompts(None, limit=count),
    }


class Clock(TrainerCallback):
    """Each step's seconds, and the callback's part of them. A step that is done again replaces its entry."""

    def __init__(self, callback: AcceptanceCallback, path: Path) -> None:
        self._callback = callback
        self._path = path
        self._steps = json.loads(path.read_bytes()) if path.exists() else {}
        self._totals = Counter[str]()

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._started = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        totals = Counter({"all": time.monotonic() - self._started, **self._callback.seconds})
        self._steps[str(state.global_step)] = totals - self._totals
        self._totals = totals
        write_json(self._path, self._steps)


def last_whole_checkpoint(folder: Path) -> str | None:
    """The trainer writes its state last, so a checkpoint without it was cut short."""
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    return str(max(whole, key=lambda path: int(path.name.rpartition("-")[2]))) if whole else None


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("head")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=DEFAULT_DRAFT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--groups", type=int, default=2, help=f"of {GROUP} rollouts, in a step")
    parser.add_argument("--prompts", type=int, default=24, help="of each set, for the callback")
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    given = parser.parse_args(arguments)
    constants.HF_HUB_DISABLE_TELEMETRY = True

    tasks = make_tasks(held_out=False, seed=given.seed)
    for task in [*tasks, *make_tasks(held_out=True)]:
        if failed := failed_checks(task):
            parser.error(f"the verifier of {task.prompt!r} fails these checks: {', '.join(failed)}")
    settings = {name: value for name, value in vars(given).items() if name not in ("out", "steps")}
    given.out.mkdir(parents=True, exist_ok=True)
    if once(given.out / SETTINGS, lambda: settings) != settings:
        parser.error(f"{given.out} was begun with other settings, which are in its {SETTINGS}")
    checkpoint = last_whole_checkpoint(given.out / "policy")
    if checkpoint and int(checkpoint.rpartition("-")[2]) >= given.steps:
        print(f"{given.out} is finished.")
        return
    end_tokens = Model(given.model).generation.end_tokens

    def verified(completions: list[Any], completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        answers = zip(index, completions, completion_ids, strict=True)
        return [tasks[at].reward(turn["content"], tokens[-1] in end_tokens) for at, (turn,), tokens in answers]

    prompts = [prompt for part in prompt_sets(given.prompts).values() for prompt in part]
    callback = AcceptanceCallback(
        given.head, prompts, out=given.out / "acceptance", online=True, max_new_tokens=given.new_tokens
    )
    config = GRPOConfig(
        str(given.out / "policy"),
        seed=given.seed,
        max_steps=given.steps,
        learning_rate=given.learning_rate,
        lr_scheduler_type="constant",
        num_generations=GROUP,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=given.groups,
        max_completion_length=given.new_tokens,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        logging_steps=1,
        save_steps=25,
        save_total_limit=2,
        report_to="none",
    )
    rows = [{"prompt": [{"role": "user", "content": task.prompt}], "index": at} for at, task in enumerate(tasks)]
    callbacks = [callback, Clock(callback, given.out / SECONDS)]
    GRPOTrainer(given.model, verified, config, Dataset.from_list(rows), callbacks=callbacks).train(checkpoint)


if __name__ == "__main__":
    main()
