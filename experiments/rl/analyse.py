"""What GRPO cost a frozen head, how much of that is entropy, and what online training won back.

Each change is paired over prompts, with a 95% interval, and each seed stands by itself.
"""

import json
from pathlib import Path
from typing import Any

from experiments.rl.grpo import SECONDS, Training, last_whole_checkpoint, prompt_sets, step_of
from experiments.rl.subject import TEXTS, Subject
from mtpsim import Model, project
from mtpsim.machine import describe_machine
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.results.intervals import Sums, by_prompt, interval, paired_interval, paired_share_interval, pooled
from mtpsim.results.schema import known

# At the rollouts' temperature, whether the drafts are greedy.
SAMPLED = {"greedy drafts": True, "rejection sampling": False}
WAYS = {"greedy": (0.0, False)} | {way: (1.0, greedy_drafts) for way, greedy_drafts in SAMPLED.items()}
ROLLOUTS = 256
STRETCH = 50  # steps, which hold one measurement at the callback's default interval

Figures = dict[str, Any]


def estimate(sums: Sums) -> Figures:
    return {"value": pooled(sums), "ci95": interval(sums)}


def change(after: Sums, before: Sums) -> Figures:
    return {"value": known(pooled(after)) - known(pooled(before)), "ci95": paired_interval(after, before)}


def heads_along(base: Subject, trained: Subject, text: str) -> Figures:
    """The online head also drafts for the base model. What it gains there is owed to the tasks, not to drift."""
    figures = {}
    for way, sampling in WAYS.items():
        frozen_before, online_before = base.measured(*sampling)[text]
        frozen, online = trained.measured(*sampling)[text]
        figures[way] = {
            "frozen_before": estimate(frozen_before),
            "frozen": estimate(frozen),
            "online": estimate(online),
            "frozen_change": change(frozen, frozen_before),
            "online_gain": change(online, frozen),
            "online_gain_on_base_model": change(online_before, frozen_before),
        }
    return figures


def entropy_or_weights(base: Subject, trained: Subject) -> Figures:
    """The frozen head's change, split in two ways, whose two parts each add up to it.

    One model is sampled at the temperature that gives it the other's entropy. The gap that is left between them is put
    down to the weights, and what the temperature did is put down to entropy.
    """

    def frozen(subject: Subject, temperature: float, way: str) -> Sums:
        sums: Sums = subject.measured(temperature, SAMPLED[way])["all_text"][0]
        return sums

    before = base.entropy(1.0)
    after = trained.entropy(1.0)
    trained_at = trained.temperature_for(before["value"])
    base_at = base.temperature_for(after["value"])
    as_before: Figures = {"temperature": trained_at, "entropy": trained.entropy(trained_at)}
    as_after: Figures = {"temperature": base_at, "entropy": base.entropy(base_at)}
    for way in SAMPLED:
        start = frozen(base, 1.0, way)
        end = frozen(trained, 1.0, way)
        level = frozen(trained, trained_at, way)
        as_before[way] = {"from_weights": change(level, start), "from_entropy": change(end, level)}
        level = frozen(base, base_at, way)
        as_after[way] = {"from_weights": change(end, level), "from_entropy": change(level, start)}
    return {
        "entropy_before": before,
        "entropy_after": after,
        "trained_at_entropy_before": as_before,
        "base_at_entropy_after": as_after,
    }


def shares_of_time(steps: dict[str, dict[str, float]]) -> Figures:
    """What the callback adds to the time of the training alone. The intervals resample stretches of steps."""
    own = {step: {kind: spent for kind, spent in seconds.items() if kind != "all"} for step, seconds in steps.items()}
    alone = {step: seconds["all"] - sum(own[step].values()) for step, seconds in steps.items()}

    def share(*kinds: str) -> Figures:
        parts = []
        for step in steps:
            added = sum(spent for kind, spent in own[step].items() if kind in kinds or not kinds)
            parts.append((str((int(step) - 1) // STRETCH), 1000 * added, round(1000 * alone[step])))
        return estimate(by_prompt(parts))

    return {
        "step_seconds": sum(alone.values()) / len(steps),
        "callback": share(),
        "measuring": share("measuring"),
        "online": share("training online", "saving"),
    }


def rollout_seconds(length: float) -> dict[str, float]:
    """Of GLM-5's rollouts, without drafts and at the best depths, if its head had this acceptance length."""
    length = min(max(length, 1.001), DEFAULT_DEPTH + 0.999)
    answer = project(model="glm-5", acceptance_length=length, at_depth=DEFAULT_DEPTH, rollouts=ROLLOUTS)
    return {row["strategy"]: row["seconds"] for row in answer["rollouts"]["results"] if row["strategy"] != "fixed"}


def rollouts_of_glm(figures: Figures) -> Figures:
    """The interval is that of the online head's gain, carried through."""
    seconds = {head: rollout_seconds(figures[head]["value"]) for head in ("frozen_before", "frozen", "online")}
    frozen = seconds["frozen"]["adaptive"]
    ends = [figures["frozen"]["value"] + gain for gain in figures["online_gain"]["ci95"]]
    return {
        "seconds": {"plain": seconds["frozen"]["plain"]} | {head: own["adaptive"] for head, own in seconds.items()},
        "online_speedup": {
            "value": frozen / seconds["online"]["adaptive"],
            "ci95": [frozen / rollout_seconds(end)["adaptive"] for end in ends],
        },
    }


def reward_along(base: Subject, trained: Subject, checkpoint: Path) -> Figures:
    """On the held-out tasks; and on the training's own, for each step."""
    before = base.measured(1.0)["rewards"]
    after = trained.measured(1.0)["rewards"]
    logs = json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"]
    return {
        "before": pooled(before),
        "after": pooled(after),
        "change": change(after, before) | {"ci95": paired_share_interval(after, before)},
        "in_training": [entry["reward"] for entry in logs if "reward" in entry],
    }


def analyse(training: Training, folder: Path, prompts: int, work: Path) -> Figures:
    """`folder` is that of `post_train`, and measurements are kept in `work`."""
    work.mkdir(exist_ok=True)
    checkpoint = known(last_whole_checkpoint(folder))
    (online,) = checkpoint.glob("mtpsim/*/head.json")
    heads = [Path(training.head), online.parent]
    record = json.loads((heads[0] / "head.json").read_bytes())
    models = Model(training.model), Model(checkpoint)
    figures: Figures = {
        "settings": training._asdict() | {"head": {"sha256": record["sha256"]}, "steps": step_of(checkpoint)},
        "head_corpus_tokens": record["data"]["tokens"],
        "online_tokens": json.loads(online.read_bytes())["data"]["tokens"],
        "machine": describe_machine(models[0].device),
        "time": shares_of_time(json.loads((folder / SECONDS).read_bytes())),
    }
    for name, own in prompt_sets(prompts).items():
        base, trained = (Subject(model, heads, own, training.new_tokens, work) for model in models)
        figures[name] = {
            "prompts": len(own),
            "answers": {"before": base.measured(1.0)["answers"], "after": trained.measured(1.0)["answers"]},
            **{text: heads_along(base, trained, text) for text in TEXTS},
            "causes": entropy_or_weights(base, trained),
        }
        if name == "tasks":
            figures["reward"] = reward_along(base, trained, checkpoint)
    figures["glm_5_rollouts"] = {way: rollouts_of_glm(figures["tasks"]["all_text"][way]) for way in SAMPLED}
    return figures
