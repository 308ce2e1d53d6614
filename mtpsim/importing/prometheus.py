"""Prometheus samples, and the counters of vLLM and llama.cpp in them: one scrape, or several one after another."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from mtpsim.errors import MtpsimError
from mtpsim.importing.figures import BadLineError, Figures, Line, pooled, with_undrafted_steps
from mtpsim.importing.vllm import v0_stretch

TOTALS = ("drafts", "draft_tokens", "accepted_tokens")
EMITTED = "emitted_tokens"  # only in vLLM's V0 engine
BY_POSITION = "accepted_tokens_per_pos"
NAME = rf"[:_]spec_decode_num_({'|'.join((*TOTALS, EMITTED, BY_POSITION))})(?:_total)?\b"
GENERATED = "generated"
STARTED = "started"
FINISHED = "finished"
TRAFFIC = {  # the counters that tell the steps without a draft, by the end of their names
    "generation_tokens_total": GENERATED,
    "tokens_predicted_total": GENERATED,
    "time_to_first_token_seconds_count": STARTED,
    "request_success_total": FINISHED,
}
TRAFFIC_NAME = rf"[:_]({'|'.join(TRAFFIC)})\b"
ROUNDING = 1e-5  # llama.cpp prints its totals to six digits

Scrape = dict[str | int, float]  # by counter, or by position


def sample_in(line: Line) -> Sample:
    try:
        (family,) = text_string_to_metric_families(line.text.lstrip("\ufeff"))
        (sample,) = family.samples
    except (ValueError, IndexError) as error:
        raise BadLineError(line, "is cut off or in an unknown form") from error
    return sample


def count_in(line: Line, sample: Sample) -> int:
    if not 0 <= sample.value < 2**63:
        raise BadLineError(line, "has a counter that is no count")
    return round(sample.value)


def counter_key(line: Line, sample: Sample) -> str | int:
    """Its short name, or its position."""
    if traffic := re.search(TRAFFIC_NAME, sample.name):
        return TRAFFIC[traffic[1]] + sample.labels.get("finished_reason", "")
    match = re.search(NAME, sample.name)
    if match and match[1] != BY_POSITION:
        return match[1]
    position = sample.labels.get("position", "")
    if not re.fullmatch("[0-9]{1,3}", position):
        raise BadLineError(line, "is cut off or in an unknown form")
    return int(position)


def read_counters(lines: Sequence[Line], given_depth: int | None) -> list[Figures]:
    scrapes: dict[tuple[tuple[str, str], ...], list[tuple[Line, Scrape]]] = defaultdict(list)
    samples = [(line, sample_in(line)) for line in lines]
    names = {sample.name for _, sample in samples}
    for line, sample in samples:
        if f"{sample.name}_total" in names:  # the same counter under two names
            continue
        key = counter_key(line, sample)
        labels = (label for label in sample.labels.items() if label[0] not in ("position", "finished_reason"))
        scraped = scrapes[tuple(sorted(labels))]
        if not scraped or key in scraped[-1][1]:
            scraped.append((line, {}))
        scraped[-1][1][key] = count_in(line, sample)

    totals: dict[tuple[str | None, int], Counter[str | int]] = defaultdict(Counter)
    for series, scraped in scrapes.items():
        if not any(isinstance(key, int) or key in TOTALS for _, scrape in scraped for key in scrape):
            continue  # a model without a drafter
        for line, scrape in scraped:
            _check(line, scrape)
        # A restart sets all of an engine's counters back, though some may have caught up by the next scrape.
        for (_, scrape), (_, following) in pairwise([*scraped, (scraped[-1][0], {})]):
            if scrape.keys() != following.keys() or any(following[key] < value for key, value in scrape.items()):
                depth = sum(isinstance(key, int) for key in scrape)
                totals[dict(series).get("model_name"), depth].update(
                    {key: round(value) for key, value in scrape.items()}
                )
    return [
        _v0_figures(lines[0], model, given_depth, counts) if counts[EMITTED] else _figures(model, depth, counts)
        for (model, depth), counts in totals.items()
        if counts["draft_tokens"]
    ]


def _v0_figures(line: Line, model: str | None, depth: int | None, counts: Counter[str | int]) -> Figures:
    if depth is None:
        raise MtpsimError("these are counters of vLLM's V0 engine, which do not tell the rounds; give --depth")
    stretch = v0_stretch(line, depth, counts["draft_tokens"], counts[EMITTED])
    return replace(pooled([stretch], depth, "its counters of emitted tokens, summed over restarts"), model=model)


def _check(line: Line, scrape: Scrape) -> None:
    positions = sorted(key for key in scrape if isinstance(key, int))
    if not scrape.keys() >= {*TOTALS[1:]} or positions != list(range(len(positions))):
        raise BadLineError(line, "starts a scrape that lacks some of its counters")
    passed = [scrape.get("drafts", float("inf")) * (1 + ROUNDING), *(scrape[at] for at in positions)]
    accepted = scrape["accepted_tokens"]
    # Counters are not read at one instant, so a busy server's may be slightly apart.
    adds_up = not positions or abs(sum(passed[1:]) - accepted) <= 0.01 * accepted
    if accepted > scrape["draft_tokens"] or not adds_up or any(later > earlier for earlier, later in pairwise(passed)):
        raise BadLineError(line, "starts a scrape whose counters do not fit together")


def _figures(model: str | None, depth: int, counts: Counter[str | int]) -> Figures:
    rounds, proposed, accepted = (counts[name] for name in TOTALS)
    if rounds:
        rounds = max(rounds, counts[0])  # the total may have been rounded down
    at_least = [rounds, *(counts[at] for at in range(depth)), 0]
    figures = Figures(
        method="its counters, summed over engines and restarts",
        model=model,
        depth=depth or None,
        rounds=rounds or None,
        proposed=proposed,
        accepted=accepted,
        acceptance_length=1 + accepted / rounds if rounds else None,
        acceptance_rate=accepted / proposed,
        position_acceptance=[passed / rounds for passed in at_least[1:-1]] if rounds and depth else None,
        round_length_histogram=[more - less for more, less in pairwise(at_least)] if rounds and depth else None,
    )
    finished = sum(count for key, count in counts.items() if str(key).startswith(FINISHED))
    return with_undrafted_steps(figures, counts[GENERATED], counts[STARTED] or finished or None)
