"""Runs of earlier releases, brought up to today's fields as they are read. Their files stay as they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from mtpsim.policy import AUTO, CHAIN
from mtpsim.results.alpha import alpha_from_positions
from mtpsim.results.copying import copied_share_of_text
from mtpsim.results.metrics import Tallies, copying_figures, plain_for, request_figures
from mtpsim.results.records import Combination, Output, ratio
from mtpsim.results.schema import Row
from mtpsim.results.speedups import speedups_of
from mtpsim.results.tally import Tally

ADDED_SETTINGS: dict[str, Any] = {"verify": "token", "system": None, "template_kwargs": {}}
ADDED_TO_ROWS = {"verify": "token", "speedup_ci95": None, "speedup_noisy": False, "depths_within_noise": None}
ADDED_TO_ROWS |= dict.fromkeys(("request_speedup", "request_speedup_ci95", "fault"))
COPYING = dict.fromkeys(
    ("copied_share", "rounds_new_text", "acceptance_length_new_text", "acceptance_length_new_text_ci95")
)


def add_policy(record: dict[str, Any]) -> None:
    """It stored a policy as its label alone, and a chain at first not even as that."""
    if "tree" not in record:
        tree = re.search(r"\d+", mode := record.setdefault("mode", CHAIN))
        record |= {"tree": int(tree[0]) if tree else 0, "adaptive": mode.endswith(AUTO)}


def migrate_summary(summary: dict[str, Any]) -> bool:
    """Returns whether it is from before 0.3, so that `add_figures` has something to add."""
    is_earlier = any("copied_share" not in row for row in summary["results"])
    for row in (*summary["results"], *summary["differences"], *summary.get("best_depths", [])):
        add_policy(row)
    for row in summary["results"]:
        row |= ADDED_TO_ROWS | COPYING | {"alpha": alpha_from_positions(row)} | row
        for category in row["by_category"]:
            category |= COPYING | category
    if is_earlier:
        _restore_speedups(summary)
    return is_earlier


def add_batches(summary: dict[str, Any], is_foreign: bool) -> None:
    """Before format 2, mtpsim decoded one request at a time. Another engine's batch size is not known."""
    for row in (*summary["results"], *summary["differences"], *summary.get("best_depths", [])):
        row.setdefault("batch", None if is_foreign else 1)
    for row in summary["results"]:
        row.setdefault("total_tokens_per_second", None if is_foreign else row["tokens_per_second"])
    if not is_foreign:
        summary.setdefault("break_even", [])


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


def add_figures(rows: Mapping[Combination, Row], outputs: Iterable[Output], system: str | None) -> None:
    """Copying, and a live run's request speedup, from the stored outputs."""
    tallies: Tallies = defaultdict(list)
    for output in _with_whole_prompts(outputs, system):
        tallies[output.combination].append(Tally.of(output))
    for method, row in rows.items():
        row |= copying_figures(tallies[method])
        for category in row["by_category"]:
            category |= copying_figures([tally for tally in tallies[method] if tally.category == category["category"]])
        if plain_for(method) in rows and (speedups := speedups_of(method, plain_for(method), tallies, None)):
            row |= request_figures(speedups.request)
            if not row["speedup_estimated"]:
                row["speedup_ci95"] = speedups.decoding.interval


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


def add_served_copying(row: Row, requests: Iterable[Row]) -> None:
    """From the prompt and the answer of each request behind the row."""
    copied: dict[str | None, float] = defaultdict(float)
    tokens: Counter[str | None] = Counter()
    for request in requests:
        count = max(0, request["new_tokens"] - 1)
        copied[request["category"]] += count * copied_share_of_text(request["prompt"], request["text"])
        tokens[request["category"]] += count
    row["copied_share"] = ratio(sum(copied.values()), tokens.total())
    for category in row["by_category"]:
        category["copied_share"] = ratio(copied[category["category"]], tokens[category["category"]])


def is_from_first_release(request: dict[str, Any]) -> bool:
    """It knew a model by a sample of its weights, and a drafter by its class's name."""
    return "fingerprint" in request.get("model", {}) and "digest" not in request["model"]


def migrate_request(request: dict[str, Any]) -> None:
    if "tariffs" in request:
        request["cost_models"] = request.pop("tariffs")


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
