"""The Prometheus counters of vLLM and llama.cpp: one scrape, or several one after another."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from mtpsim.errors import MtpsimError
from mtpsim.importing.figures import NUMBER, BadLineError, Figures, Line, pooled
from mtpsim.importing.vllm import v0_stretch

COUNTERS = "drafts|draft_tokens|emitted_tokens|accepted_tokens|accepted_tokens_per_pos"
NAME = rf"[:_]spec_decode_num_({COUNTERS})(?:_total)?(?=[{{\s])"
SAMPLE = re.compile(rf"{NAME}(?:\{{(.*)\}})?\s+{NUMBER}(?:\s+\d+)?\s*$")
LABEL = re.compile(r'(\w+)\s*=\s*"((?:[^"\\]|\\.)*)"')
TOTALS = ("drafts", "draft_tokens", "accepted_tokens")
EMITTED = "emitted_tokens"  # only in vLLM's V0 engine

Scrape = dict[str | int, float]  # by counter, or by position


def read_counters(lines: Sequence[Line], given_depth: int | None) -> list[Figures]:
    scrapes: dict[tuple[tuple[str, str], ...], list[tuple[Line, Scrape]]] = defaultdict(list)
    for line in lines:
        match = SAMPLE.search(line.text)
        labels = dict(LABEL.findall(match[2] or "")) if match else {}
        position = labels.pop("position", "")
        if (
            not match
            or not float(match[3]) < 2**63
            or (match[1] not in (*TOTALS, EMITTED) and not re.fullmatch(r"\d{1,3}", position))
        ):
            raise BadLineError(line, "is cut off or in an unknown form")
        key = match[1] if match[1] in (*TOTALS, EMITTED) else int(position)
        scraped = scrapes[tuple(sorted(labels.items()))]
        if not scraped or key in scraped[-1][1]:
            scraped.append((line, {}))
        scraped[-1][1][key] = float(match[3])

    totals: dict[tuple[str | None, int], Counter[str | int]] = defaultdict(Counter)
    for series, scraped in scrapes.items():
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
    passed = [scrape.get("drafts", float("inf")), *(scrape[at] for at in positions)]
    accepted = scrape["accepted_tokens"]
    # Counters are not read at one instant, so a busy server's may be slightly apart.
    adds_up = not positions or abs(sum(passed[1:]) - accepted) <= 0.01 * accepted
    if accepted > scrape["draft_tokens"] or not adds_up or any(later > earlier for earlier, later in pairwise(passed)):
        raise BadLineError(line, "starts a scrape whose counters do not fit together")


def _figures(model: str | None, depth: int, counts: Counter[str | int]) -> Figures:
    rounds, proposed, accepted = (counts[name] for name in TOTALS)
    at_least = [rounds, *(counts[at] for at in range(depth)), 0]
    return Figures(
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
