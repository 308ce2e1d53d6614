"""What `bench` prints."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mtpsim.policy import AUTO
from mtpsim.report.markup import print_table
from mtpsim.report.tables import Table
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
from mtpsim.results.schema import ResultRow, Row, known


def print_bench(answer: dict[str, Any]) -> None:
    machine = answer["machine"]
    hardware = machine["accelerator"] or f"{machine['processor']}, {counted(machine['threads'], 'thread')}"
    print(one_line(f"{answer['model']['name']} on {hardware}, {answer['runner']} runner"))
    print(
        f"\nAt a context of {answer['context']:,} tokens. "
        f"Brackets hold the middle half of {counted(answer['laps'], 'lap')}.\n"
    )
    floors = {name: "{over_floor:.2f} x {floor}".format(**each) for name, each in (answer["floors"] or {}).items()}
    rows = [
        [one_line(name), _spread(part["seconds"], 1e3), _spread(part["plain_steps"]), floors.get(name, "-")]
        for name, part in answer["parts"].items()
    ]
    print_table(Table("", "", "", ["part", "ms", "plain steps", "over its floor"], rows))
    print("", *_sentences(answer), sep="\n")
    print(
        f"\nGreedy decoding of {counted(answer['prompts'], 'prompt')}, at depth 5 and in each drafter's fastest mode. "
        "Brackets hold 95% intervals.\n"
    )
    headings = ["drafter", "mode", "depth", "accept. length", "draft ms", "verify ms", "tokens/s", "speedup"]
    decoding = msgspec.convert(answer["decoding"], list[ResultRow])
    print_table(Table("", "", "", headings, [_decoding_row(row) for row in decoding], names=2))
    for sentence in _beside_the_table(decoding):
        print(sentence)
    if any(row.speedup_noisy for row in decoding):
        print(NOISY)
    for row in decoding:
        if known(row.same_as_plain) < answer["prompts"]:
            print(f"With {drafter_name(row.drafter)}, only {row.same_as_plain} outputs equal plain decoding's.")


def _beside_the_table(rows: list[ResultRow]) -> Iterator[str]:
    yield from (f"{_method(row)} is broken: {one_line(row.fault)}." for row in rows if row.fault)
    if copying := describe_copying(rows):
        lengths = (f"{figure(row.acceptance_length_new_text)} for {_method(row)}" for row in rows if row.depth)
        yield f"{copying}." + (f" On new text, the length is {listed(lengths)}." if len(rows) > 1 else "")
    if speedups := [f"{row.request_speedup:.2f}x for {_method(row)}" for row in rows if prefill_matters(row)]:
        yield f"With the prompt pass counted, a request's speedup is {listed(speedups)}."


def _method(row: ResultRow) -> str:
    return f"{drafter_name(row.drafter)} ({policy_words(row.policy, with_depth=True)})"


def _spread(quartiles: Row, scale: float = 1) -> str:
    return "{:.2f} ({:.2f}-{:.2f})".format(*(scale * quartiles[name] for name in ("median", "low", "high")))


def _sentences(answer: dict[str, Any]) -> Iterator[str]:
    yield f"The prompt pass takes in {answer['prompt_tokens_per_second']:,.0f} tokens a second."
    if over := answer["step_over_reading"]:
        size = answer["weight_bytes"] / 1e6
        yield f"A plain step takes {over:.2f} times as long as reading its {size:,.0f} MB of weights."
    if peak := answer["multiply_adds_per_second"]:
        yield f"At most, this machine does {peak / 1e9:,.0f} billion multiply-adds a second in float32."
    if longer := answer["long_step_over_step"]:
        more = answer["long_bytes_over_bytes"]
        yield f"At a context of {answer['long_context']:,}, a step takes {longer:.2f} times as long" + (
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
