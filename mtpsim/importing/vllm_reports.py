"""What `vllm bench serve` prints or saves, and what vLLM's spec_decode.py example prints."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated

import msgspec

from mtpsim.importing.figures import (
    NUMBER,
    BadLineError,
    Figures,
    Line,
    Stretch,
    blocks,
    is_falling,
    pooled,
    require_fit,
    with_undrafted_steps,
)

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]


class Report(msgspec.Struct):
    """Under the names that `--save-result` gives."""

    model_id: str | None = None
    completed: Count | None = None
    total_output_tokens: Count | None = None
    output_throughput: Annotated[float, msgspec.Meta(ge=0, le=1e300)] | None = None
    spec_decode_num_drafts: Count | None = None
    spec_decode_draft_tokens: Count | None = None
    spec_decode_accepted_tokens: Count | None = None
    spec_decode_per_position_acceptance_rates: list[float] = []


BENCH_FIELDS = {
    "Successful requests": "completed",
    "Total generated tokens": "total_output_tokens",
    "Output token throughput (tok/s)": "output_throughput",
    "Drafts": "spec_decode_num_drafts",
    "Draft tokens": "spec_decode_draft_tokens",
    "Accepted tokens": "spec_decode_accepted_tokens",
}
EXAMPLE_FIELDS = {
    "total_num_output_tokens": "total_output_tokens",
    "num_drafts": "spec_decode_num_drafts",
    "num_draft_tokens": "spec_decode_draft_tokens",
    "num_accepted_tokens": "spec_decode_accepted_tokens",
}
BENCH_NAMES = "|".join([*map(re.escape, BENCH_FIELDS), r"Position \d+"])
EXAMPLE_NAMES = "|".join([*EXAMPLE_FIELDS, r"acceptance at token \d+"])
# Of a benchmark's own tokens. Its counts are the server's, and also hold the drafts that an answer's end cut off.
MOST_COUNTED = 1.5
SAVED_MARK = r'"spec_decode_\w+"\s*:'


def read_benchmark(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    return _figures(_printed(lines, BENCH_NAMES, BENCH_FIELDS, certain=100))


def read_example(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    return _figures(_printed(lines, EXAMPLE_NAMES, EXAMPLE_FIELDS, certain=1))


def read_saved(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """The file has one JSON object, or with `--append-result` one on each line."""
    text = "".join(line.text for line in lines).rstrip()
    reports = []
    end = 0
    while opening := re.compile(r"\S").search(text, end):
        line = Line(1 + text.count("\n", 0, opening.start()), "")
        try:
            fields, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError) as error:
            raise BadLineError(line, "starts a result that is cut off or is not JSON") from error
        reports.append((line, _report(line, fields)))
    return _figures(reports)


def _printed(lines: Sequence[Line], names: str, fields: dict[str, str], certain: int) -> Iterator[tuple[Line, Report]]:
    """`certain` is how a rate of 1 is printed."""
    for line, values in blocks(lines, re.compile(rf"({names}):\s+{NUMBER}\s*$")):
        counts = {fields[name]: value for name, value in values.items() if name in fields}
        rates = [value / certain for name, value in values.items() if name not in fields]
        yield line, _report(line, {**counts, "spec_decode_per_position_acceptance_rates": rates})


def _report(line: Line, fields: object) -> Report:
    try:
        return msgspec.convert(fields, Report, strict=False)
    except msgspec.ValidationError as error:
        raise BadLineError(line, f"starts a report in an unknown form ({error})") from error


def _stretch(line: Line, report: Report) -> Stretch:
    steps = report.spec_decode_num_drafts
    proposed = report.spec_decode_draft_tokens
    accepted = report.spec_decode_accepted_tokens
    shares = report.spec_decode_per_position_acceptance_rates
    if steps is None or proposed is None or accepted is None:
        raise BadLineError(line, "starts a report that lacks some of its counts")
    rounding = 0.005 * max(2, len(shares))  # the example prints two decimals
    adds_up = not shares or abs(steps * sum(shares) - accepted) <= rounding * steps
    require_fit(line, accepted <= proposed and is_falling(shares) and adds_up)
    generated = report.total_output_tokens
    if generated and steps + accepted > MOST_COUNTED * generated + (report.completed or 0) * len(shares):
        raise BadLineError(line, "starts a report whose counts hold other requests to the server than its own")
    return Stretch(accepted, proposed, steps, shares)


def _figures(reports: Iterable[tuple[Line, Report]]) -> list[Figures]:
    by_setup = defaultdict[tuple[str | None, int], list[tuple[Stretch, Report]]](list)
    for line, report in reports:
        if report.spec_decode_num_drafts or report.spec_decode_draft_tokens or report.spec_decode_accepted_tokens:
            stretch = _stretch(line, report)
            require_fit(line, stretch.proposed)
            by_setup[report.model_id, len(stretch.shares)].append((stretch, report))
    found = []
    for (model, depth), runs in by_setup.items():
        figures = pooled([stretch for stretch, _ in runs], depth or None, "its counts, summed over runs")
        generated = _total(report.total_output_tokens for _, report in runs)
        requests = _total(report.completed for _, report in runs)
        speed = runs[0][1].output_throughput if len(runs) == 1 else None
        found.append(replace(with_undrafted_steps(figures, generated, requests), model=model, tokens_per_second=speed))
    return found


def _total(counts: Iterable[int | None]) -> int | None:
    every = list(counts)
    return None if None in every else sum(filter(None, every))
