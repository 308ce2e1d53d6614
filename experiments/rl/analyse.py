"""What GRPO cost a frozen head, how much of that is entropy, and what online training won back.

    python -m experiments.rl.analyse runs/rl/seed-0 runs/rl/seed-1 --work runs/rl/analysis

It takes the folders that grpo.py wrote, and goes on after a kill. Each change is paired over prompts, with a 95%
interval, and each seed stands by itself. It fails if the held-out reward has not clearly risen.

The entropy is held level by sampling the trained policy at the temperature at which its entropy is that of the base
model at temperature 1. What is lost there is put down to the weights, and the rest to entropy.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from experiments.resumable import once
from experiments.rl.grpo import SECONDS, SETTINGS, last_whole_checkpoint, prompt_sets
from experiments.rl.tasks import make_tasks
from mtpsim import Model, Prompt, project
from mtpsim.api.decoding import as_asked, swept_flags
from mtpsim.drafters.choice import choose_drafters
from mtpsim.files import digest, write_json
from mtpsim.machine import describe_machine
from mtpsim.policy import DEFAULT_DEPTH, DraftPolicy
from mtpsim.results.intervals import Sums, by_prompt, interval, paired_interval, paired_share_interval, pooled
from mtpsim.results.schema import known
from mtpsim.rl.measuring import measure
from mtpsim.running.plan import Plan, methods_for
from mtpsim.settings import Settings

RESULTS = Path(__file__).parent / "results" / "rl.json"
WAYS = {"greedy": (0.0, False), "greedy drafts": (1.0, True), "rejection sampling": (1.0, False)}
SEARCHES = 4  # the most temperatures that are tried after 1
NEAR_ENOUGH = 0.02  # in the logarithm of the entropy
USUAL_SLOPE = 2.0  # of that logarithm against the temperature's, for the search's first move
ROLLOUTS = 256
STRETCH = 50  # steps, which hold one measurement at the callback's default interval

Figures = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """One set of weights on one set of prompts."""

    model: Model
    prompts: list[Prompt]
    new_tokens: int
    work: Path

    def measured(self, heads: Sequence[str], temperature: float, greedy_drafts: bool = False) -> Figures:
        """The entropy; and by prompt, the rewards and each head's tokens and rounds."""
        checksums = [json.loads(Path(head, "head.json").read_bytes())["sha256"] for head in heads]
        texts = [prompt.text for prompt in self.prompts]
        key = [self.model.identity["digest"], texts, self.new_tokens, checksums, temperature, greedy_drafts]
        figures: Figures = once(
            self.work / f"{digest(key)}.json", partial(self._measure, heads, temperature, greedy_drafts)
        )
        return figures

    def _measure(self, heads: Sequence[str], temperature: float, greedy_drafts: bool) -> Figures:
        _, drafters = choose_drafters(heads, self.model, options={"other_weights": True} if heads else None)
        settings = Settings(max_new_tokens=self.new_tokens, greedy_drafts=greedy_drafts)
        policies = [DraftPolicy(DEFAULT_DEPTH)]
        plan = Plan(self.model, self.prompts, methods_for(drafters, settings, policies, [temperature]))
        asked = as_asked(swept_flags(settings, policies, [temperature]), plan.methods)
        tasks = {task.prompt: task for task in make_tasks(held_out=True)}
        with TemporaryDirectory() as folder:
            run, entropies = measure(plan, asked, None, Path(folder))
            answers = [output for output in run.outputs if not output.depth and output.prompt in tasks]
            return {
                "entropy": [{"value": entropy.nats, "ci95": entropy.nats_ci95} for entropy in entropies],
                "rewards": by_prompt(
                    (answer.prompt, tasks[answer.prompt].reward(answer.text, answer.stop == "end"), 1)
                    for answer in answers
                ),
                "heads": [run.counts_by_prompt(row) for row in run.rows if row.depth],
            }

    def temperature_for(self, nats: float) -> float:
        """By secants between logarithms. Each temperature writes other text, so the nearest that was tried is taken."""
        misses: dict[float, float] = {}
        temperature = 1.0
        for _ in range(SEARCHES + 1):
            entropy = self.measured([], temperature)["entropy"][0]["value"]
            misses[temperature] = miss = math.log(max(entropy, 1e-6) / nats)
            if abs(miss) < NEAR_ENOUGH:
                break
            slope = USUAL_SLOPE if temperature == 1 else max(0.5, (miss - misses[1.0]) / math.log(temperature))
            temperature = round(temperature * math.exp(max(-0.4, min(0.4, -miss / slope))), 3)
        return min(misses, key=lambda tried: abs(misses[tried]))


def estimate(sums: Sums) -> Figures:
    return {"value": pooled(sums), "ci95": interval(sums)}


def change(after: Sums, before: Sums) -> Figures:
    return {"value": known(pooled(after)) - known(pooled(before)), "ci95": paired_interval(after, before)}


def heads_along(base: Subject, trained: Subject, heads: Sequence[str]) -> Figures:
    """The online head also drafts for the base model. What it gains there is owed to the tasks, not to drift."""
    figures = {}
    for way, sampling in WAYS.items():
        frozen_before, online_before = base.measured(heads, *sampling)["heads"]
        frozen, online = trained.measured(heads, *sampling)["heads"]
        figures[way] = {
            "frozen_before": estimate(frozen_before),
            "frozen": estimate(frozen),
            "online": estimate(online),
            "frozen_change": change(frozen, frozen_before),
            "online_gain": change(online, frozen),
            "online_gain_on_base_model": change(online_before, frozen_before),
        }
    return figures


def entropy_or_weights(base: Subject, trained: Subject, heads: Sequence[str]) -> Figures:
    (before,) = base.measured(heads, 1.0)["entropy"]
    temperature = trained.temperature_for(before["value"])
    figures = {
        "entropy_before": before,
        "entropy": trained.measured(heads, 1.0)["entropy"][0],
        "level_temperature": temperature,
        "level_entropy": trained.measured(heads, temperature)["entropy"][0],
    }
    for way in ("greedy drafts", "rejection sampling"):
        start, level, end = (
            subject.measured(heads, at, WAYS[way][1])["heads"][0]
            for subject, at in ((base, 1.0), (trained, temperature), (trained, 1.0))
        )
        figures[way] = {"from_weights": change(level, start), "from_entropy": change(end, level)}
    return figures


def shares_of_time(path: Path) -> Figures:
    """What the callback adds to the time of the training alone. The intervals resample stretches of steps."""
    steps = {int(step): seconds for step, seconds in json.loads(path.read_bytes()).items()}

    def share(*kinds: str) -> Figures:
        parts = []
        for step, seconds in steps.items():
            own = {kind: value for kind, value in seconds.items() if kind != "all"}
            added = sum(value for kind, value in own.items() if kind in kinds or not kinds)
            parts.append((str((step - 1) // STRETCH), added, round(1000 * (seconds["all"] - sum(own.values())))))
        return estimate(by_prompt((stretch, 1000 * added, rest) for stretch, added, rest in parts))

    return {"callback": share(), "measuring": share("measuring"), "online": share("training online")}


def rollouts_of_glm(figures: Figures) -> Figures:
    """If GLM-5's head had these acceptance lengths. The interval is that of the gain, carried through."""

    def seconds(length: float) -> float:
        length = min(max(length, 1.001), DEFAULT_DEPTH + 0.999)
        answer = project(model="glm-5", acceptance_length=length, at_depth=DEFAULT_DEPTH, rollouts=ROLLOUTS)
        return float(min(row["seconds"] for row in answer["rollouts"]["results"]))

    frozen = figures["frozen"]["value"]
    gain = figures["online_gain"]
    usual = seconds(frozen)
    speedup, *ends = (usual / seconds(frozen + more) for more in (gain["value"], *gain["ci95"]))
    return {"frozen_seconds": usual, "online_speedup": {"value": speedup, "ci95": ends}}


def analyse(folder: Path, prompts: int, work: Path) -> Figures:
    settings = json.loads((folder / SETTINGS).read_bytes())
    checkpoint = Path(known(last_whole_checkpoint(folder / "policy")))
    (online,) = checkpoint.glob("mtpsim/*/head.json")
    heads = [settings["head"], str(online.parent)]
    models = Model(settings["model"]), Model(checkpoint)
    figures = {"settings": settings, "checkpoint": checkpoint.name, "time": shares_of_time(folder / SECONDS)}
    for name, own in prompt_sets(prompts).items():
        base, trained = (Subject(model, own, settings["new_tokens"], work) for model in models)
        lengths = heads_along(base, trained, heads)
        figures[name] = {"prompts": len(own), "lengths": lengths, "causes": entropy_or_weights(base, trained, heads)}
        if name == "tasks":
            before, after = (subject.measured(heads, 1.0)["rewards"] for subject in (base, trained))
            rise = change(after, before) | {"ci95": paired_share_interval(after, before)}
            figures["reward"] = {"before": pooled(before), "after": pooled(after), "change": rise}
            figures["glm_5_rollouts"] = {way: rollouts_of_glm(lengths[way]) for way in WAYS if WAYS[way][0]}
    figures["machine"] = describe_machine(models[0].device)
    return figures


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainings", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True, help="where measurements are kept")
    parser.add_argument("--prompts", type=int, default=96, help="the most of each set")
    parser.add_argument("--out", type=Path, default=RESULTS)
    given = parser.parse_args(arguments)
    for folder in given.trainings:
        if not last_whole_checkpoint(folder / "policy"):
            parser.error(f"{folder} has no checkpoint; give a folder that grpo.py wrote")
    for folder in (given.work, given.out.parent):
        folder.mkdir(parents=True, exist_ok=True)
    seeds = [analyse(folder, given.prompts, given.work) for folder in given.trainings]
    write_json(given.out, {"format": 1, "depth": DEFAULT_DEPTH, "seeds": seeds})
    print(f"Wrote {given.out}")
    if flat := [seed["settings"]["seed"] for seed in seeds if seed["reward"]["change"]["ci95"][0] <= 0]:
        sys.exit(f"error: the held-out reward has not clearly risen for the seeds {flat}, so they show nothing of RL")


if __name__ == "__main__":
    main()
