"""SGLang's log lines, and the gauges of SGLang and TensorRT-LLM. They have means, and no counts."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, harmonic_mean, median_low
from typing import NamedTuple

import msgspec

from mtpsim.errors import notice
from mtpsim.importing.figures import NUMBER, BadLineError, Figures, Line, Setup, parsed, require_fit
from mtpsim.importing.prometheus import sample_in

DECODE = re.compile(rf"accept len: {NUMBER}(?:, accept rate: {NUMBER})?")
RUNNING = re.compile(r"#running-req: (\d+)")
THROUGHPUT = re.compile(rf"gen throughput \(token/s\): {NUMBER}")
RANK = re.compile(r"\bDP\d+\b")
START = re.compile(r"server_args=ServerArgs\(model_path='([^']*)'")
ARGUMENT = re.compile(r"\b(speculative_\w+)=('[^']*'|\w+)")
SLOWEST_BUSY_STEP = 5  # times the median. Prefills and a fuller batch slow a busy server's steps too.
GAUGE_NAME = r"(?:sglang[:_]spec_accept_(?:length|rate)|trtllm_spec_decode_acceptance_length)\b"

# What releases have printed as the rate, from the acceptance length and the drafts of a round. The newest is first.
RATES: list[Callable[[float, int], float]] = [
    lambda length, drafts: (length - 1) / drafts,
    lambda length, drafts: length / (drafts + 1),
    lambda length, drafts: length / drafts,
]
NEWEST_SINCE = "2026-04"
MOST_DRAFTS = 256


class Drafting(msgspec.Struct):
    """Those of a server's arguments that shape its drafts."""

    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_draft_tokens: int | None = None  # with the target's own last token
    speculative_adaptive: bool | None = None

    @property
    def tree(self) -> int:
        is_tree = self.speculative_algorithm and (self.speculative_eagle_topk or 1) > 1
        return (self.speculative_num_draft_tokens or 1) - 1 if is_tree else 0

    @property
    def depth(self) -> int | None:
        """A drafter that proposes a whole block at once has one step. Only a model's tree is as deep as its steps."""
        if not self.speculative_algorithm or self.speculative_adaptive:
            return None
        if not self.speculative_num_draft_tokens or (self.tree and self.speculative_algorithm.upper() != "NGRAM"):
            return self.speculative_num_steps
        return self.speculative_num_draft_tokens - 1


class _Sample(NamedTuple):
    length: float
    rate: float  # or nan
    weight: float = 1  # in proportion to its rounds
    speed: float = 0  # tokens a second


def setup_in(line: Line, earlier: Setup) -> Setup | None:
    if not (start := START.search(line.text)):
        return None
    given = {match[1]: match[2].strip("'") for match in ARGUMENT.finditer(line.text) if match[2] != "None"}
    try:
        drafting = msgspec.convert(given, Drafting, strict=False)
    except msgspec.ValidationError as error:
        raise BadLineError(line, "is cut off or in an unknown form") from error
    tree = f"tree {drafting.tree}" if drafting.tree else None
    drafter = " ".join(filter(None, (drafting.speculative_algorithm, drafting.speculative_draft_model_path, tree)))
    return Setup(start[1], drafter or None, drafting.depth)


def read_log(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """A line covers a fixed number of steps of one data-parallel rank, and each running request has a round in each."""
    by_rank = defaultdict[str, list[_Sample]](list)
    for line in lines:
        match = parsed(DECODE, line)
        length = float(match[1])
        if math.isnan(length) or length == 0:  # an idle interval
            continue
        require_fit(line, 1 <= length < 1000 and not float(match[2] or 0) > length)
        running = RUNNING.search(line.text)
        speed = THROUGHPUT.search(line.text)
        rank = RANK.search(line.text)
        weight = max(1, int(running[1])) if running else 1
        sample = _Sample(length, float(match[2] or "nan"), weight, float(speed[1]) if speed else 0)
        by_rank[rank[0] if rank else ""].append(sample)
    samples = [sample for of_rank in by_rank.values() for sample in of_rank]
    if not samples:
        return []
    month = re.search(r"\b20\d\d-\d\d(?=-)", lines[-1].text)
    method = f"the mean of {len(samples):,} of its lines, weighted by their running requests"
    figures = _figures(samples, depth, method, is_old=bool(month and month[0] < NEWEST_SINCE))
    return [replace(figures, tokens_per_second=sum(map(_busy_speed, by_rank.values())) or None)]


def _busy_speed(samples: Sequence[_Sample]) -> float:
    """A line's throughput is over all the time since the line before, in which the server may have stood idle."""
    timed = [sample for sample in samples if sample.speed > 0]
    if not timed:
        return 0
    seconds = [sample.length * sample.weight / sample.speed for sample in timed]  # of a step
    longest = SLOWEST_BUSY_STEP * median_low(seconds)
    busy = [sample for sample, step in zip(timed, seconds, strict=True) if step <= longest]
    return harmonic_mean([sample.speed for sample in busy], [sample.length * sample.weight for sample in busy])


def read_gauges(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    values = defaultdict[tuple[str | None, str], list[float]](list)
    for line in lines:
        gauge = sample_in(line)
        name = gauge.name.rpartition("_")[2]
        is_idle = gauge.value == 0 or math.isnan(gauge.value)
        require_fit(line, is_idle or (0 if name == "rate" else 1) <= gauge.value < 1000)
        values[gauge.labels.get("model_name"), name].append(gauge.value)
    found = []
    for model, lengths in ((model, lengths) for (model, name), lengths in list(values.items()) if name == "length"):
        rates = values[model, "rate"] if len(values[model, "rate"]) == len(lengths) else [math.nan] * len(lengths)
        if samples := [_Sample(length, rate) for length, rate in zip(lengths, rates, strict=True) if length >= 1]:
            method = (
                f"the plain mean of {len(samples):,} readings of a gauge, each of which covers only the latest steps"
            )
            found.append(replace(_figures(samples, depth, method, is_old=False), model=model))
    return found


def _figures(samples: list[_Sample], depth: int | None, method: str, is_old: bool) -> Figures:
    length = fmean([sample.length for sample in samples], [sample.weight for sample in samples])
    if not (rated := [sample for sample in samples if not math.isnan(sample.rate)]):
        return Figures(method=method, acceptance_length=length)
    pairs = {(sample.length, sample.rate) for sample in rated}
    fitting = [
        (release, drafts)
        for release, rate_of in enumerate(RATES)
        for drafts in range(1, MOST_DRAFTS + 1)
        if all(
            mean <= drafts + 1 and abs(rate_of(mean, drafts) - rate) <= 0.0051 * (1 + 1 / drafts)
            for mean, rate in pairs
        )
    ]
    likely = (
        [pair for pair in fitting if pair[1] == depth] or [pair for pair in fitting if pair[0] or not is_old] or fitting
    )
    if not likely:  # as when the depth changed along the way
        notice(
            "The printed acceptance rates fit no one number of drafts, and releases differ in them, "
            "so the rate is left out."
        )
        return Figures(method=method, acceptance_length=length)
    release = likely[0][0]
    if depth is None and len({other for other, _ in likely} - {len(RATES) - 1}) > 1:
        notice(
            "SGLang's releases differ in their acceptance rate, and this is read as a recent one's. --depth settles it."
        )
    if release:
        drafts = fmean(drafts for other, drafts in likely if other == release)
        method += "; the rate is worked out anew, since this release counted the target's own token in it"
        return Figures(method=method, acceptance_length=length, acceptance_rate=(length - 1) / drafts)
    rate = fmean([sample.rate for sample in rated], [sample.weight for sample in rated])
    return Figures(method=method, acceptance_length=length, acceptance_rate=rate)
