"""The tuned runner's passes in each precision, as ratios from one run in which all take turns. Keep the machine idle.

    python -m experiments.speed.precision_passes > experiments/speed/results/precision_passes.json

The context is 256 tokens, and so is the prompt. Each ratio is of total times, with a 95% interval over the laps.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import typer

import mtpsim
from mtpsim.kernels.runtime.dots import fastest_dot
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import MANY_TRIAL_PROMPTS
from mtpsim.results.intervals import ends_of, resampled
from mtpsim.settings import DEFAULT_MODEL
from mtpsim.targets.cpu.runner import WEIGHT_BITS
from mtpsim.timing.harness import Harness
from mtpsim.timing.parts import PROMPT, STEP, pass_of

CONTEXT = 256
ROWS = (2, 4, 6, 12)


def passes_of(model: mtpsim.Model) -> dict[str, Callable[[], float]]:
    text = encode_text(model, " ".join(MANY_TRIAL_PROMPTS))
    harness = Harness(model, [], text, range(CONTEXT + 1, CONTEXT + 2), max(ROWS))
    runner = model.runner
    return {
        PROMPT: partial(harness.time, lambda: runner.forward(harness.tokens[:CONTEXT], runner.new_cache(CONTEXT), 1)),
        STEP: partial(harness.time_pass, 0),
        **{pass_of(rows): partial(harness.time_pass, rows - 1) for rows in ROWS},
    }


def ratio(tops: list[float], bottoms: list[float]) -> dict[str, object]:
    top_totals, bottom_totals = resampled(list(zip(tops, bottoms, strict=True)))
    return {"ratio": sum(tops) / sum(bottoms), "ci95": ends_of(top_totals / bottom_totals, len(tops))}


def main(model: str = DEFAULT_MODEL, laps: int = 20) -> None:
    keep_freed_memory()
    models = {dtype: mtpsim.Model(model, runner="tuned", dtype=dtype) for dtype in ("float32", *WEIGHT_BITS)}
    passes = {dtype: passes_of(own) for dtype, own in models.items()}
    seconds: dict[str, dict[str, list[float]]] = {dtype: defaultdict(list) for dtype in models}
    for _ in range(laps):
        for dtype, own in passes.items():
            for name, time in own.items():
                if name != PROMPT:  # as in decoding, it finds the CPU's caches as a pass like it left them
                    time()
                seconds[dtype][name].append(time())

    rows = {
        dtype: {
            "dot": fastest_dot(WEIGHT_BITS[dtype]).name if dtype in WEIGHT_BITS else None,
            "milliseconds": {name: 1000 * sum(times) / laps for name, times in own.items()},
            "step_over_float32s": ratio(own[STEP], seconds["float32"][STEP]),
            "step_over_bfloat16s": ratio(own[STEP], seconds["bfloat16"][STEP]),
            "prompt_speed_over_float32s": ratio(seconds["float32"][PROMPT], own[PROMPT]),
            "in_own_steps": {pass_of(rows): ratio(own[pass_of(rows)], own[STEP]) for rows in ROWS},
        }
        for dtype, own in seconds.items()
    }
    machine = describe_machine(models["float32"].device)
    print(json.dumps({"format": 1, "model": model, "machine": machine, "laps": laps, "precisions": rows}, indent=2))


if __name__ == "__main__":
    typer.run(main)
