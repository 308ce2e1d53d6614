"""What rounding the target does to acceptance and to speedup, beside float32 on the same prompts.

    python -m experiments.speed.precisions FOLDER > experiments/speed/results/precisions.json

Acceptance is of chains at one depth. Speedup is decoded live with `--fastest`, over plain decoding in the same
precision, so keep the machine idle. Each precision writes its own text, and an interval resamples the prompts of both
sides together. After a kill, the same command goes on.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import typer

import mtpsim
from mtpsim.machine import describe_machine
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.results.intervals import Sums, by_prompt, ends_of, interval, paired_interval, resampled
from mtpsim.settings import DEFAULT_MODEL, PLAIN, names_in

BASELINE = "float32"


def outputs_of(run: mtpsim.Run, drafter: str) -> list[mtpsim.Output]:
    return sorted((output for output in run.outputs if output.drafter == drafter), key=lambda each: each.prompt_index)


def accepted(run: mtpsim.Run, drafter: str, new_text: bool) -> Sums:
    """Tokens and rounds. Rounding may make a model repeat itself more, which the length on new text leaves out."""
    rounds = [(each.cluster, each.new_text_rounds if new_text else each.rounds) for each in outputs_of(run, drafter)]
    return by_prompt((prompt, sum(len(round_.tokens) for round_ in own), len(own)) for prompt, own in rounds)


def acceptance(own: Sums, baseline: Sums) -> dict[str, Any]:
    length, usual = (np.divide(*np.sum(list(sums.values()), axis=0)) for sums in (own, baseline))
    return {
        "length": length,
        "ci95": interval(own),
        "change": length - usual,
        "change_ci95": paired_interval(own, baseline),
    }


def timings(run: mtpsim.Run, drafter: str) -> np.ndarray:
    """For each prompt: the drafter's tokens and seconds, and those of plain decoding."""
    pairs = zip(outputs_of(run, drafter), outputs_of(run, PLAIN), strict=True)
    return np.array([[part for each in pair for part in (len(each.token_ids) - 1, each.seconds)] for pair in pairs])


def speedup_of(totals: np.ndarray) -> Any:
    tokens, seconds, plain_tokens, plain_seconds = totals
    return tokens / seconds / (plain_tokens / plain_seconds)


def speedup(own: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    draws, usual_draws = map(speedup_of, np.split(resampled(np.hstack([own, baseline]).tolist()), 2))
    return {
        "speedup": speedup_of(own.sum(0)),
        "ci95": ends_of(draws, len(own)),
        "change": speedup_of(own.sum(0)) - speedup_of(baseline.sum(0)),
        "change_ci95": ends_of(draws - usual_draws, len(own)),
    }


def main(
    folder: Path,
    dtypes: str = "bfloat16,int8,int4",
    model: str = DEFAULT_MODEL,
    drafters: str = "mtp,eagle,draft,lookup",
    prompts: str = "spec-bench",
    every: int = 10,
    max_new_tokens: int = 128,
) -> None:
    replayed = {}
    live = {}
    for dtype in (BASELINE, *names_in(dtypes)):
        target = mtpsim.Model(model, runner="tuned", dtype=dtype)
        shared: dict[str, Any] = {"model": target, "every": every, "max_new_tokens": max_new_tokens, "progress": True}
        replayed[dtype] = mtpsim.sweep(drafters, prompts, depths=DEFAULT_DEPTH, out=folder / f"sweep-{dtype}", **shared)
        live[dtype] = mtpsim.compare(drafters, prompts, fastest=True, out=folder / f"fastest-{dtype}", **shared)

    def row(dtype: str, drafter: str) -> dict[str, Any]:
        both = dtype, BASELINE
        lengths = {
            name: acceptance(*(accepted(replayed[each], drafter, new_text) for each in both))
            for name, new_text in {"acceptance": False, "acceptance_new_text": True}.items()
        }
        fastest = speedup(*(timings(live[each], drafter) for each in both))
        return {"dtype": dtype, "drafter": drafter, **lengths, "fastest": fastest}

    texts = {dtype: [output.text for output in outputs_of(run, PLAIN)] for dtype, run in replayed.items()}
    request = replayed[BASELINE].about["request"]
    names = [drafter["name"] for drafter in request["drafters"] if drafter["name"] != PLAIN]
    results = {
        "format": 1,
        "model": request["model"],
        "machine": describe_machine(target.device),
        "prompts": len(texts[BASELINE]),
        "max_new_tokens": max_new_tokens,
        "depth": DEFAULT_DEPTH,
        "answers_as_in_float32": {dtype: sum(map(str.__eq__, own, texts[BASELINE])) for dtype, own in texts.items()},
        "timings_are_noisy": any(each["speedup_noisy"] for run in live.values() for each in run.results),
        "rows": [row(dtype, drafter) for drafter in names for dtype in replayed],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
