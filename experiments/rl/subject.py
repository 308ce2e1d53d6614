"""One set of weights on one set of prompts, measured as the callback does it. No measurement is made twice."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from experiments.resumable import once
from experiments.rl.tasks import make_tasks
from mtpsim import Model, Prompt, Run
from mtpsim.api.decoding import as_asked, swept_flags
from mtpsim.drafters.choice import choose_drafters
from mtpsim.files import digest
from mtpsim.policy import DEFAULT_DEPTH, DraftPolicy
from mtpsim.results.intervals import Sums, by_prompt
from mtpsim.results.schema import ResultRow
from mtpsim.rl.measuring import measure
from mtpsim.running.plan import Plan, methods_for
from mtpsim.settings import Settings

TEXTS = ("all_text", "new_text")
SHOWN_ANSWERS = 3  # so that a reader sees how the reward was won
MOST_TRIES = 6  # of a temperature
NEAR_ENOUGH = 0.03  # in the logarithm of the entropy
USUAL_SLOPE = 2.5  # of that logarithm against the temperature's
LEAST_SLOPE = 0.5
LONGEST_MOVE = 0.5  # in the logarithm of the temperature


@dataclass(frozen=True)
class Subject:
    model: Model
    heads: Sequence[Path]
    prompts: list[Prompt]
    new_tokens: int
    work: Path

    def measured(self, temperature: float, greedy_drafts: bool = False) -> dict[str, Any]:
        """The entropy and the answers' sizes; and by prompt, the rewards and each head's tokens and rounds."""
        checksums = [json.loads((head / "head.json").read_bytes())["sha256"] for head in self.heads]
        texts = [prompt.text for prompt in self.prompts]
        key = [self.model.identity["digest"], texts, self.new_tokens, checksums, temperature, greedy_drafts]
        figures: dict[str, Any] = once(
            self.work / f"{digest(key)}.json", partial(self._measure, temperature, greedy_drafts)
        )
        return figures

    def entropy(self, temperature: float) -> dict[str, Any]:
        entropy: dict[str, Any] = self.measured(temperature)["entropy"][0]
        return entropy

    def temperature_for(self, nats: float) -> float:
        return level_temperature(lambda temperature: self.entropy(temperature)["value"], nats)

    def _measure(self, temperature: float, greedy_drafts: bool) -> dict[str, Any]:
        _, drafters = choose_drafters(self.heads, self.model, options={"other_weights": True})
        settings = Settings(max_new_tokens=self.new_tokens, greedy_drafts=greedy_drafts)
        policies = [DraftPolicy(DEFAULT_DEPTH)]
        plan = Plan(self.model, self.prompts, methods_for(drafters, settings, policies, [temperature]))
        asked = as_asked(swept_flags(settings, policies, [temperature]), plan.methods)
        tasks = {task.prompt: task for task in make_tasks(held_out=True)}
        with TemporaryDirectory() as folder:
            run, entropies = measure(plan, asked, None, Path(folder))
            plain, *drafted = run.rows
            answers = [output for output in run.outputs if not output.depth]
            return {
                "entropy": [{"value": entropy.nats, "ci95": entropy.nats_ci95} for entropy in entropies],
                "answers": {
                    "mean_tokens": mean(len(answer.token_ids) for answer in answers),
                    "copied_share": plain.copied_share,
                    "first": {answer.prompt: answer.text for answer in answers[:SHOWN_ANSWERS]},
                },
                "rewards": by_prompt(
                    (answer.prompt, tasks[answer.prompt].reward(answer.text, answer.stop == "end"), 1)
                    for answer in answers
                    if answer.prompt in tasks
                ),
                "all_text": [run.counts_by_prompt(row) for row in drafted],
                "new_text": [_counts_on_new_text(run, row) for row in drafted],
            }


def _counts_on_new_text(run: Run, row: ResultRow) -> Sums:
    outputs = (output for output in run.outputs if output.combination == row.combination)
    return by_prompt((output.cluster, len(round_.tokens), 1) for output in outputs for round_ in output.new_text_rounds)


def level_temperature(entropy_at: Callable[[float], float], nats: float) -> float:
    """The temperature that gives so many nats. Each writes other text, so the nearest that was tried is taken."""
    misses: dict[float, float] = {}
    temperature = 1.0
    for _ in range(MOST_TRIES):
        misses[temperature] = math.log(max(entropy_at(temperature), 1e-6) / max(nats, 1e-6))
        if abs(misses[temperature]) < NEAR_ENOUGH:
            break
        temperature = round(_next_temperature(misses), 3)
    return min(misses, key=lambda tried: abs(misses[tried]))


def _next_temperature(misses: dict[float, float]) -> float:
    """Further the same way until there is a miss on each side, and then between the nearest two, in logarithms."""
    low = max((tried for tried, miss in misses.items() if miss < 0), default=None)
    high = min((tried for tried, miss in misses.items() if miss > 0), default=None)
    if low and high:
        return float(low * (high / low) ** (misses[low] / (misses[low] - misses[high])))
    last = list(misses)[-1]
    slope = USUAL_SLOPE if last == 1 else max(LEAST_SLOPE, (misses[last] - misses[1.0]) / math.log(last))
    return last * math.exp(max(-LONGEST_MOVE, min(LONGEST_MOVE, -misses[last] / slope)))
