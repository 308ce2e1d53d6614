"""`bench`: the parts of decoding, then decoding from end to end."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from mtpsim.api.requests import BenchRequest, takes
from mtpsim.drafters.choice import choose_drafters
from mtpsim.errors import MtpsimError, notice
from mtpsim.machine import describe_machine
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Combination, Output, ratio
from mtpsim.results.schema import Row
from mtpsim.running.fastest import Tuner
from mtpsim.running.live import decode_prompts
from mtpsim.running.plan import Method, Plan, encode_for, methods_for
from mtpsim.settings import (
    BENCH_PROMPTS,
    Settings,
    whole_number,
)
from mtpsim.targets.model import Model
from mtpsim.timing.harness import shared_window
from mtpsim.timing.parts import ARITHMETIC, LONG_STEP, PROMPT, READING, ROWS, time_parts

FORMAT = 1
KEPT = (
    *("drafter", "depth", "mode", "acceptance_length", "tokens_per_second", "speedup", "same_as_plain"),
    *("draft_seconds_per_round", "verify_seconds_per_round", "tree", "adaptive", "speedup_ci95", "speedup_noisy"),
    *("request_speedup", "request_speedup_ci95", "copied_share", "acceptance_length_new_text", "fault"),
)


@takes(BenchRequest)
def bench(request: BenchRequest) -> dict[str, Any]:
    """What `mtpsim bench --json` prints. It also times anew the costs that `auto` and `fastest` go by."""
    settings = Settings(max_new_tokens=request.max_new_tokens)
    laps = whole_number("--laps", request.laps, 1)
    context = whole_number("--context", request.context, 1)
    long_context = whole_number("--long-context", request.long_context, 0)
    limit = BENCH_PROMPTS if request.prompts is None and request.limit is None else request.limit
    chosen = gather_prompts(request.prompts, limit, request.every, request.prompt_field)
    target, built = choose_drafters(request.drafters, request.model, request.draft_model, request.drafter_options)
    if context > (room := shared_window(target, built) - max(ROWS)):
        raise MtpsimError(f"--context is {context:,}, and {target.name} leaves room for {room:,}; lower it")
    text = [token for _, tokens in encode_for(target, built, chosen, settings, quiet=True) for token in tokens]
    long_context = min(long_context, target.checkpoint.window - max(ROWS))
    long_context = long_context if long_context > context else 0

    if request.progress:
        notice(f"Timing each part of a round, {laps} times over. Keep the machine idle.")
    tuner, methods = Tuner(target), methods_for(built, settings, [settings.policy], [0.0])
    for drafter in built:  # first, since the costs are keyed on its identity, which drafting may change
        tuner.costs(drafter, anew=True)
        if (best := tuner.fastest(Method(drafter, settings))).policy != settings.policy:
            methods.append(best)
    times = time_parts(target, built, text, context, long_context, laps)
    parts = {
        name: {
            "seconds": _quartiles([seconds for seconds, _ in pairs]),
            "plain_steps": _quartiles([a / b for a, b in pairs]),
        }
        for name, pairs in times.items()
    }
    plan = Plan(target, chosen, methods)
    outputs = [output for answers in decode_prompts(plan, range(len(chosen)), request.progress) for output in answers]

    steps = {name: part["plain_steps"]["median"] for name, part in parts.items()}
    return {
        **{"format": FORMAT, "model": target.identity, "runner": target.runner_name},
        **{
            "machine": describe_machine(target.device),
            "prompt_source": describe_source(request.prompts),
            "prompts": len(chosen),
        },
        **{"max_new_tokens": settings.max_new_tokens, "context": context, "long_context": long_context, "laps": laps},
        "parts": parts,
        "prompt_tokens_per_second": context / parts[PROMPT]["seconds"]["median"],
        "step_over_reading": ratio(1, steps.get(READING)),
        "long_step_over_step": steps.get(LONG_STEP),
        **_limits(target, parts, steps, context, long_context),
        "decoding": _decoding(outputs, settings),
    }


def _limits(target: Model, parts: dict[str, Any], steps: dict[str, float], context: int, long_context: int) -> Row:
    """What the machine allows, which only the tuned runner's kernels measure."""
    if not target.is_tuned:
        return dict.fromkeys(("weight_bytes", "long_bytes_over_bytes", "multiply_adds_per_second", "floors"))
    from mtpsim.kernels.decode.arithmetic import MULTIPLY_ADDS
    from mtpsim.timing.floors import bytes_read, over_floors

    return {
        "weight_bytes": bytes_read(target, 0),
        "long_bytes_over_bytes": bytes_read(target, long_context) / bytes_read(target, context)
        if long_context
        else None,
        "multiply_adds_per_second": MULTIPLY_ADDS / parts[ARITHMETIC]["seconds"]["median"],
        "floors": over_floors(target, steps, context, long_context),
    }


def _quartiles(values: Sequence[float]) -> Row:
    low, high = np.quantile(values, [0.25, 0.75]).tolist()
    return {"median": median(values), "low": low, "high": high}


def _decoding(outputs: list[Output], settings: Settings) -> list[Row]:
    plain = {output.prompt_index: output.tokens_per_second for output in outputs if not output.depth}
    speedups: dict[Combination, list[float]] = defaultdict(list)
    for output in outputs:
        if speedup := ratio(output.tokens_per_second, plain[output.prompt_index]):
            speedups[output.combination].append(speedup)
    return [
        {name: getattr(row, name) for name in KEPT}
        | {"speedup_by_prompt": _quartiles(by_prompt) if (by_prompt := speedups[row.combination]) else None}
        for row in summarise(outputs, settings).results
    ]
