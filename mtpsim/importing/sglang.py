"""SGLang's log lines, and the gauges of SGLang and TensorRT-LLM. They have means, and no counts."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, harmonic_mean
from typing import NamedTuple

from mtpsim.errors import notice
from mtpsim.importing.figures import NUMBER, Figures, Line, parsed, require_fit
from mtpsim.importing.prometheus import sample_in

DECODE = re.compile(rf"accept len: {NUMBER}(?:, accept rate: {NUMBER})?")
RUNNING, THROUGHPUT = re.compile(r"#running-req: (\d+)"), re.compile(rf"gen throughput \(token/s\): {NUMBER}")
GAUGE_NAME = r"(?:sglang[:_]spec_accept_(?:length|rate)|trtllm_spec_decode_acceptance_length)\b"

# What releases have printed as the rate, from the acceptance length and the drafts of a round. The newest is first.
RATES: list[Callable[[float, int], float]] = [
    lambda length, drafts: (length - 1) / drafts,
    lambda length, drafts: length / (drafts + 1),
    lambda length, drafts: length / drafts,
]
NEWEST_SINCE, MOST_DRAFTS = "2026-04", 256


class _Sample(NamedTuple):
    length: float
    rate: float  # or nan
    weight: float = 1  # in proportion to its rounds


def read_log(lines: Sequence[Line], depth: int | None) -> list[Figures]:
    """A line covers a fixed number of steps, and each running request has a round in each."""
    samples, speeds = list[_Sample](), list[float]()
    for line in lines:
        match, running, speed = parsed(DECODE, line), RUNNING.search(line.text), THROUGHPUT.search(line.text)
        if math.isnan(length := float(match[1])) or length == 0:  # an idle interval
            continue
        require_fit(line, 1 <= length < 1000 and not float(match[2] or 0) > length)
        samples.append(_Sample(length, float(match[2] or "nan"), max(1, int(running[1])) if running else 1))
        speeds.append(float(speed[1]) if speed else 0)
    if not samples:
        return []
    month = re.search(r"\b20\d\d-\d\d(?=-)", lines[-1].text)
    method = f"the mean of {len(samples):,} of its lines, weighted by their running requests"
    figures = _figures(samples, depth, method, is_old=bool(month and month[0] < NEWEST_SINCE))
    tokens = [sample.length * sample.weight for sample in samples]
    return [
        replace(
            figures, tokens_per_second=harmonic_mean(speeds, tokens) if all(speed > 0 for speed in speeds) else None
        )
    ]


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
