"""The parts of decoding that `bench` shows, each timed against a plain step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mtpsim.engine.drafter import BaseDrafter
from mtpsim.policy import DEFAULT_DEPTH, DraftPolicy
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.timing.harness import Harness

ROWS = (2, 3, 4, 6, 8, 12, 17)
STEP = "plain step"
READING = "reading the weights"
PROMPT = "prompt pass"
LONG_STEP = "plain step, long context"
ARITHMETIC = "arithmetic alone"
PROMPT_EVERY = 4  # laps. It takes as long as all the rest of one.

Parts = dict[str, Callable[[], float]]  # each runs once and returns its seconds


def pass_of(rows: int) -> str:
    return f"pass of {rows} rows"


def time_parts(
    target: Model, drafters: Sequence[BaseDrafter], text: Sequence[int], context: int, long_context: int, laps: int
) -> dict[str, list[tuple[float, float]]]:
    """For each part and lap: its seconds, and those of the plain step just before it."""
    runner = target.runner
    harness = Harness(target, drafters, text, range(context + 1, context + 2), max(ROWS) - 1)
    greedy = Settings(max_new_tokens=1)
    sampled = Settings(max_new_tokens=1, temperature=1)

    def draft(name: str) -> float:
        return harness.time_drafts(name, DraftPolicy(), greedy)[0]

    untimed: dict[str, Callable[[], Any]] = {
        PROMPT: lambda: runner.forward(harness.tokens[:context], runner.new_cache(context), scored=1)
    }
    untimed |= _kernel_parts(target, harness.cache) if target.is_tuned else {}
    parts: Parts = {name: partial(harness.time, work) for name, work in untimed.items()}
    parts |= {pass_of(rows): partial(harness.time_pass, rows - 1) for rows in ROWS}
    if long_context:
        parts[LONG_STEP] = partial(Harness(target, [], text, range(long_context + 1, long_context + 2), 0).time_pass, 0)
    parts |= {f"{DEFAULT_DEPTH} drafts by {drafter.name}": partial(draft, drafter.name) for drafter in drafters}
    parts["choosing a token, greedy"] = partial(harness.time_choice, greedy)
    parts["choosing a token, sampled"] = partial(harness.time_choice, sampled)

    times = defaultdict(list)
    for lap in range(-1, laps):  # the first only warms up
        for name, part in parts.items():
            if name != PROMPT or lap % PROMPT_EVERY == 0:
                step = harness.time_pass(0)
                seconds = part()
                if lap >= 0:
                    times[name].append((seconds, step))
    return {STEP: [(step, step) for pairs in times.values() for _, step in pairs], **times}


def _kernel_parts(target: Model, cache: Any) -> dict[str, Callable[[], Any]]:
    from mtpsim.kernels.decode.arithmetic import Multiplier
    from mtpsim.kernels.decode.bandwidth import Reader
    from mtpsim.kernels.decode.kv_cache import places_in
    from mtpsim.kernels.runtime.program import Program
    from mtpsim.targets.cpu.runner import TunedRunner

    runner = target.runner
    assert isinstance(runner, TunedRunner)
    matrices = runner.matrices
    blocks = runner.blocks
    products = Program()
    attention = Program()
    rows = {products.rows("x", matrix.k): np.ones((1, matrix.k), np.float32) for matrix in matrices}
    for matrix in matrices:
        matrix.times(products, products.rows("x", matrix.k), "y")
    queries = attention.rows("queries", blocks[0].attention_out.k)
    for block in blocks:
        block.attend(attention, queries)
    inputs = {queries: np.zeros((1, queries.width)), places_in(attention): cache.panels.places(cache.length - 1, 1)}
    return {
        READING: Reader([matrix.panels for matrix in matrices]),
        ARITHMETIC: Multiplier(),
        "a step's products alone": partial(products.run, rows),
        "a step's attention alone": partial(attention.run, inputs),
    }
