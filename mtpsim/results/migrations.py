"""Runs of earlier releases, brought up to today's fields as they are read. Their files stay as they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

from msgspec import structs

from mtpsim.policy import AUTO, CHAIN
from mtpsim.results.alpha import alpha_from_positions
from mtpsim.results.copying import copied_share_of_text
from mtpsim.results.metrics import lengths_of, plain_for, tally_by_method, with_request_speedup
from mtpsim.results.records import Output, ratio
from mtpsim.results.schema import Lengths, ResultRow, ServedAnswer
from mtpsim.results.speedups import speedups_of
from mtpsim.results.tally import Tally

AnyLengths = TypeVar("AnyLengths", bound=Lengths)

ADDED_SETTINGS: dict[str, Any] = {"verify": "token", "system": None, "template_kwargs": {}}
DERIVED = ("against_config", "deepest")
COPYING = ("copied_share", "rounds_new_text", "acceptance_length_new_text", "acceptance_length_new_text_ci95")
# Any other field that a stored row lacks is damage.
ADDED_TO_ROWS = (
    *COPYING,
    "speedup_ci95",
    "speedup_noisy",
    "depths_within_noise",
    "request_speedup",
    "request_speedup_ci95",
    "fault",
    "lossy_rule",
)


def add_policy(record: dict[str, Any]) -> None:
    """Release 0.1 stored only a policy's label, and at first left that out for a chain."""
    if "tree" not in record:
        mode = record.setdefault("mode", CHAIN)
        tree = re.search(r"\d+", mode)
        record |= {"tree": int(tree[0]) if tree else 0, "adaptive": mode.endswith(AUTO)}


def migrate_summary(summary: dict[str, Any], is_foreign: bool) -> bool:
    """In place, before it is typed. Returns whether it is from before 0.3, so that `with_figures_from` can add some."""
    is_earlier = any("copied_share" not in row for row in summary["results"])
    for row in (*summary["results"], *summary["differences"], *summary.get("best_depths", [])):
        add_policy(row)
    for row in summary["results"]:
        row.setdefault("verify", "token")
        row.setdefault("alpha", alpha_from_positions(row["position_acceptance"], row["acceptance_rate"]))
        # Before format 2, mtpsim decoded one request at a time. Another engine's batch size is not known.
        row.setdefault("batch", None if is_foreign else 1)
        row.setdefault("total_tokens_per_second", None if is_foreign else row["tokens_per_second"])
    if is_earlier:
        _restore_speedups(summary)
    return is_earlier


def _restore_speedups(summary: dict[str, Any]) -> None:
    """Release 0.2 cut a speedup and its interval down to the acceptance length, but kept the tokens a second."""
    plain = {row["temperature"]: row["tokens_per_second"] for row in summary["results"] if row["depth"] == 0}
    for row in summary["results"]:
        if not (row["depth"] and row["speedup"] and row["speedup"] == row["acceptance_length"]):
            continue
        measured = ratio(row["tokens_per_second"], plain.get(row["temperature"]))
        if measured and measured > row["speedup"]:
            for same in (row, *summary.get("best_depths", [])):
                if all(same[name] == row[name] for name in ("drafter", "depth", "temperature", "mode")):
                    same |= {"speedup": measured, "speedup_ci95": None}


def with_figures_from(rows: Sequence[ResultRow], outputs: Iterable[Output], system: str | None) -> list[ResultRow]:
    """Copying, and a live run's request speedup, from the stored outputs."""
    tallies = tally_by_method(_with_whole_prompts(outputs, system))
    completed = []
    for row in rows:
        method = row.combination
        categories = [
            _with_copying(category, [tally for tally in tallies[method] if tally.category == category.category])
            for category in row.by_category
        ]
        row = structs.replace(_with_copying(row, tallies[method]), by_category=categories)
        if plain_for(method) in tallies and (speedups := speedups_of(method, plain_for(method), tallies, None)):
            row = with_request_speedup(row, speedups.request)
            if not row.speedup_estimated:
                row = structs.replace(row, speedup_ci95=speedups.decoding.interval)
        completed.append(row)
    return completed


def _with_copying(figures: AnyLengths, tallies: Sequence[Tally]) -> AnyLengths:
    counted = lengths_of(tallies)
    return structs.replace(figures, **{name: getattr(counted, name) for name in COPYING})


def _with_whole_prompts(outputs: Iterable[Output], system: str | None) -> Iterator[Output]:
    """Release 0.1 kept no rendered prompt. A conversation's turns come in order, each with plain decoding first."""
    earlier: list[str] = []
    for _, group in groupby(outputs, lambda output: output.prompt_index):
        answers = list(group)
        if not answers[0].turn:
            earlier = [system or ""]
        earlier.append(answers[0].prompt)
        for output in answers:
            yield replace(output, rendered_prompt=output.rendered_prompt or "\n".join(earlier))
        earlier.append(answers[0].text)


def with_served_copying(row: ResultRow, answers: Iterable[ServedAnswer]) -> ResultRow:
    """From the prompt and the answer of each request behind the row."""
    copied: dict[str | None, float] = defaultdict(float)
    tokens: Counter[str | None] = Counter()
    for answer in answers:
        count = max(0, answer.new_tokens - 1)
        copied[answer.category] += count * copied_share_of_text(answer.prompt, answer.text)
        tokens[answer.category] += count
    categories = [
        structs.replace(category, copied_share=ratio(copied[category.category], tokens[category.category]))
        for category in row.by_category
    ]
    return structs.replace(row, copied_share=ratio(sum(copied.values()), tokens.total()), by_category=categories)


def is_from_first_release(request: dict[str, Any]) -> bool:
    """It knew a model by a sample of its weights, and a drafter by its class's name."""
    return "fingerprint" in request.get("model", {}) and "digest" not in request["model"]


def migrate_request(request: dict[str, Any]) -> None:
    if "tariffs" in request:
        request["cost_models"] = request.pop("tariffs")


def comparable(request: dict[str, Any]) -> dict[str, Any]:
    """Without what follows from a published head's digest and reading, which earlier releases did not record."""

    def bare(drafter: dict[str, Any]) -> dict[str, Any]:
        if "published" not in drafter:
            return drafter
        return drafter | {
            "published": {key: value for key, value in drafter["published"].items() if key not in DERIVED}
        }

    return request | {"drafters": list(map(bare, request["drafters"]))} if "drafters" in request else request


def as_first_release_recorded(request: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """To compare with one of its runs. A setting that it lacked counts only if it is now in use."""
    settings = {
        name: value for name, value in request.get("settings", {}).items() if ADDED_SETTINGS.get(name, ...) != value
    }
    return {**_as_far_as(earlier, request), "settings": settings}


def _as_far_as(old: Any, new: Any) -> Any:
    """`new`, less the fields that `old` does not have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: _as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(_as_far_as, old, new))
    return new
