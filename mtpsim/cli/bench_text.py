"""What `bench` prints."""

from collections.abc import Iterator

import msgspec

from mtpsim.api.bench import Benchmark, Quartiles
from mtpsim.policy import AUTO
from mtpsim.report.markup import Table, print_table
from mtpsim.report.words import (
    NOISY,
    counted,
    describe_copying,
    drafter_name,
    figure,
    listed,
    one_line,
    policy_words,
    prefill_matters,
)
from mtpsim.results.schema import Machine, ResultRow, Row, known


def print_bench(plain: Row) -> None:
    answer = msgspec.convert(plain, Benchmark)
    machine = msgspec.convert(answer.machine, Machine)
    hardware = machine.accelerator or f"{machine.processor}, {counted(machine.threads, 'thread')}"
    dtype = answer.model.get("dtype", "float32")
    print(one_line(f"{answer.model['name']} ({dtype}) on {hardware}, {answer.runner} runner"))
    print(
        f"\nAt a context of {answer.context:,} tokens. "
        f"Brackets hold the middle half of {counted(answer.laps, 'lap')}.\n"
    )
    floors = {name: f"{own.over_floor:.2f} x {own.floor}" for name, own in (answer.floors or {}).items()}
    rows = [
        [one_line(name), _spread(part.seconds, 1e3), _spread(part.plain_steps), floors.get(name, "-")]
        for name, part in answer.parts.items()
    ]
    print_table(Table("", "", "", ["part", "ms", "plain steps", "over its floor"], rows))
    print("", *_sentences(answer), sep="\n")
    print(
        f"\nGreedy decoding of {counted(answer.prompts, 'prompt')}, at depth 5 and in each drafter's fastest mode. "
        "Brackets hold 95% intervals.\n"
    )
    headings = ["drafter", "mode", "depth", "accept. length", "draft ms", "verify ms", "tokens/s", "speedup"]
    print_table(Table("", "", "", headings, [_decoding_row(row) for row in answer.rows], names=2))
    for sentence in _beside_the_table(answer.rows, answer.prompts):
        print(sentence)


def _beside_the_table(rows: list[ResultRow], prompts: int) -> Iterator[str]:
    yield from (f"{_method(row)} is broken: {one_line(row.fault)}." for row in rows if row.fault)
    if copying := describe_copying(rows):
        lengths = (f"{figure(row.acceptance_length_new_text)} for {_method(row)}" for row in rows if row.depth)
        yield f"{copying}." + (f" On new text, the length is {listed(lengths)}." if len(rows) > 1 else "")
    if speedups := [f"{row.request_speedup:.2f}x for {_method(row)}" for row in rows if prefill_matters(row)]:
        yield f"With the prompt pass counted, a request's speedup is {listed(speedups)}."
    if any(row.speedup_noisy for row in rows):
        yield NOISY
    for row in rows:
        if known(row.same_as_plain) < prompts:
            yield f"With {drafter_name(row.drafter)}, only {row.same_as_plain} outputs equal plain decoding's."


def _method(row: ResultRow) -> str:
    return f"{drafter_name(row.drafter)} ({policy_words(row.policy, with_depth=True)})"


def _spread(quartiles: Quartiles, scale: float = 1) -> str:
    return f"{scale * quartiles.median:.2f} ({scale * quartiles.low:.2f}-{scale * quartiles.high:.2f})"


def _sentences(answer: Benchmark) -> Iterator[str]:
    yield f"The prompt pass takes in {answer.prompt_tokens_per_second:,.0f} tokens a second."
    if over := answer.step_over_reading:
        size = known(answer.weight_bytes) / 1e6
        yield f"A plain step takes {over:.2f} times as long as reading its {size:,.0f} MB of weights."
    if peak := answer.multiply_adds_per_second:
        yield f"At most, this machine does {peak / 1e9:,.0f} billion multiply-adds a second in float32."
    if longer := answer.long_step_over_step:
        more = answer.long_bytes_over_bytes
        yield f"At a context of {answer.long_context:,}, a step takes {longer:.2f} times as long" + (
            f", and reads {more:.2f} times the bytes." if more else "."
        )


def _decoding_row(row: ResultRow) -> list[str]:
    ends = row.speedup_ci95
    return [
        drafter_name(row.drafter),
        row.mode if row.depth else "-",
        AUTO if row.adaptive else str(row.depth),
        figure(row.acceptance_length),
        figure(row.draft_seconds_per_round and 1e3 * row.draft_seconds_per_round, "{:.1f}"),
        figure(row.verify_seconds_per_round and 1e3 * row.verify_seconds_per_round, "{:.1f}"),
        figure(row.tokens_per_second, "{:.1f}"),
        figure(row.speedup, "{:.2f}x") + (f" ({ends[0]:.2f}-{ends[1]:.2f})" if ends and row.depth else ""),
    ]
