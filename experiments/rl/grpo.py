"""Post-training by GRPO, with a frozen and an online head measured beside it."""

import json
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from huggingface_hub import constants
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from experiments.resumable import once
from experiments.rl.tasks import failed_checks, make_tasks
from mtpsim import AcceptanceCallback, Model, Prompt
from mtpsim.files import write_json
from mtpsim.prompts.sources import gather_prompts

GROUP = 8  # rollouts of one prompt
AT_ONCE = 2  # rollouts in a backward pass. A whole group takes over 6 GB.
SETTINGS = "settings.json"
SECONDS = "seconds.json"
ACCEPTANCE = "acceptance"


class Training(NamedTuple):
    """What must stay the same when a training goes on."""

    model: str
    head: str
    seed: int
    learning_rate: float
    groups: int
    new_tokens: int
    followed_prompts: int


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


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def last_whole_checkpoint(folder: Path) -> Path | None:
    """The online head is moved in last, so a checkpoint without it was cut short."""
    return max((heads.parent for heads in folder.glob("policy/checkpoint-*/mtpsim")), key=step_of, default=None)


def post_train(training: Training, steps: int, folder: Path) -> None:
    """It goes on from the folder's last checkpoint, unless that has had so many steps."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    tasks = make_tasks(held_out=False, seed=training.seed)
    for task in [*tasks, *make_tasks(held_out=True)]:
        if failed := failed_checks(task):
            sys.exit(f"error: the verifier of {task.prompt!r} fails these checks: {', '.join(failed)}")
    folder.mkdir(parents=True, exist_ok=True)
    if once(folder / SETTINGS, training._asdict) != training._asdict():
        sys.exit(f"error: {folder} was begun with other settings; give those in its {SETTINGS}, or another folder")
    checkpoint = last_whole_checkpoint(folder)
    if checkpoint and step_of(checkpoint) >= steps:
        return
    end_tokens = Model(training.model).generation.end_tokens

    def verified(completions: list[Any], completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float]:
        answers = zip(index, completions, completion_ids, strict=True)
        return [tasks[at].reward(turn["content"], tokens[-1] in end_tokens) for at, (turn,), tokens in answers]

    prompts = [prompt for part in prompt_sets(training.followed_prompts).values() for prompt in part]
    callback = AcceptanceCallback(
        training.head, prompts, out=folder / ACCEPTANCE, online=True, max_new_tokens=training.new_tokens
    )
    config = GRPOConfig(
        str(folder / "policy"),
        seed=training.seed,
        max_steps=steps,
        learning_rate=training.learning_rate,
        lr_scheduler_type="constant",
        num_generations=GROUP,
        per_device_train_batch_size=AT_ONCE,
        gradient_accumulation_steps=training.groups * GROUP // AT_ONCE,
        max_completion_length=training.new_tokens,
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
    callbacks = [callback, Clock(callback, folder / SECONDS)]
    trainer = GRPOTrainer(training.model, verified, config, Dataset.from_list(rows), callbacks=callbacks)
    trainer.train(str(checkpoint) if checkpoint else None)
