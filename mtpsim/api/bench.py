"""`bench`: the parts of decoding, then decoding from end to end."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

import msgspec
import numpy as np

from mtpsim.api.logs import read_log
from mtpsim.api.requests import BenchRequest, takes
from mtpsim.drafters.choice import choose_drafters
from mtpsim.errors import MtpsimError, notice
from mtpsim.machine import describe_machine
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Combination, Output, ratio
from mtpsim.results.schema import ResultRow, Row, columns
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
DECODING_COLUMNS = (
    *("drafter", "depth", "mode", "acceptance_length", "tokens_per_second", "speedup", "same_as_plain"),
    *("draft_seconds_per_round", "verify_seconds_per_round", "tree", "adaptive", "speedup_ci95", "speedup_noisy"),
    *("request_speedup", "request_speedup_ci95", "copied_share", "acceptance_length_new_text", "fault"),
)


class Quartiles(msgspec.Struct, frozen=True):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Quartiles":
        low, high = np.quantile(values, [0.25, 0.75]).tolist()
        return cls(median(values), low, high)


class PartTime(msgspec.Struct, frozen=True):
    """One part of a round, over the laps."""

    seconds: Quartiles
    plain_steps: Quartiles  # each lap's time over that of the plain step just before it


class OverFloor(msgspec.Struct, frozen=True):
    floor: str  # "memory" or "arithmetic", whichever takes longer
    over_floor: float


class Benchmark(msgspec.Struct, frozen=True, kw_only=True):
    """What `bench --json` prints. docs/commands.md says what is timed."""

    format: int = FORMAT
    model: Row
    runner: str
    machine: Row
    prompt_source: str | None
    prompts: int
    max_new_tokens: int
    context: int
    long_context: int  # 0 if no step was timed at a longer one
    laps: int
    parts: dict[str, PartTime]
    prompt_tokens_per_second: float
    step_over_reading: float | None
    long_step_over_step: float | None
    # What the machine allows, which only the tuned runner's kernels measure
    weight_bytes: int | None = None
    long_bytes_over_bytes: float | None = None
    multiply_adds_per_second: float | None = None
    floors: dict[str, OverFloor] | None = None
    decoding: list[Row]  # some columns of each `ResultRow`, and `speedup_by_prompt`

    @property
    def rows(self) -> list[ResultRow]:
        return msgspec.convert(self.decoding, list[ResultRow])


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
    read_log(built, target, settings)
    room = shared_window(target, built) - max(ROWS)
    if context > room:
        raise MtpsimError(f"--context is {context:,}, and {target.name} leaves room for {room:,}; lower it")
    text = [token for _, tokens in encode_for(target, built, chosen, settings, quiet=True) for token in tokens]
    long_context = min(long_context, target.checkpoint.window - max(ROWS))
    if long_context <= context:
        long_context = 0

    if request.progress:
        notice(f"Timing each part of a round, {laps} times over. Keep the machine idle.")
    tuner = Tuner(target)
    methods = methods_for(built, settings, [settings.policy], [0.0])
    for drafter in built:  # first, since the costs are keyed on its identity, which drafting may change
        tuner.costs(drafter, anew=True)
        if (best := tuner.fastest(Method(drafter, settings))).policy != settings.policy:
            methods.append(best)
    times = time_parts(target, built, text, context, long_context, laps)
    parts = {name: _part_time(pairs) for name, pairs in times.items()}
    plan = Plan(target, chosen, methods)
    outputs = [output for answers in decode_prompts(plan, range(len(chosen)), request.progress) for output in answers]

    steps = {name: part.plain_steps.median for name, part in parts.items()}
    answer = Benchmark(
        model=target.identity,
        runner=target.runner_name,
        machine=describe_machine(target.device),
        prompt_source=describe_source(request.prompts),
        prompts=len(chosen),
        max_new_tokens=settings.max_new_tokens,
        context=context,
        long_context=long_context,
        laps=laps,
        parts=parts,
        prompt_tokens_per_second=context / parts[PROMPT].seconds.median,
        step_over_reading=ratio(1, steps.get(READING)),
        long_step_over_step=steps.get(LONG_STEP),
        decoding=_decoding(outputs, settings),
    )
    if target.is_tuned:
        answer = _with_floors(answer, target, steps)
    return dict(msgspec.to_builtins(answer))


def _part_time(laps: Sequence[tuple[float, float]]) -> PartTime:
    """Each lap has the part's seconds, and those of the plain step before it."""
    return PartTime(Quartiles.of([own for own, _ in laps]), Quartiles.of([own / plain for own, plain in laps]))


def _with_floors(answer: Benchmark, target: Model, steps: dict[str, float]) -> Benchmark:
    from mtpsim.kernels.decode.arithmetic import MULTIPLY_ADDS
    from mtpsim.timing.floors import bytes_read, over_floors

    long_bytes = bytes_read(target, answer.long_context) if answer.long_context else None
    floors = over_floors(target, steps, answer.context, answer.long_context)
    return msgspec.structs.replace(
        answer,
        weight_bytes=bytes_read(target, 0),
        long_bytes_over_bytes=ratio(long_bytes, bytes_read(target, answer.context)),
        multiply_adds_per_second=MULTIPLY_ADDS / answer.parts[ARITHMETIC].seconds.median,
        floors=msgspec.convert(floors, dict[str, OverFloor]),
    )


def _decoding(outputs: list[Output], settings: Settings) -> list[Row]:
    plain = {output.prompt_index: output.tokens_per_second for output in outputs if not output.depth}
    speedups: dict[Combination, list[float]] = defaultdict(list)
    for output in outputs:
        if speedup := ratio(output.tokens_per_second, plain[output.prompt_index]):
            speedups[output.combination].append(speedup)
    by_prompt = {method: Quartiles.of(own) for method, own in speedups.items()}
    return [
        columns(row, *DECODING_COLUMNS) | {"speedup_by_prompt": by_prompt.get(row.combination)}
        for row in summarise(outputs, settings).results
    ]
