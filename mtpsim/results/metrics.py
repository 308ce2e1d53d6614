"""The summary's rows. docs/results.md defines each figure."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from mtpsim.results.records import Output, Round, ratio
from mtpsim.settings import PLAIN, Settings


def acceptance(rounds: Sequence[Round], depth: int) -> dict[str, Any]:
    tokens, accepted = sum(len(one.tokens) for one in rounds), sum(one.accepted for one in rounds)
    proposed = sum(len(one.drafts) for one in rounds)
    at_least = [sum(one.accepted >= count for one in rounds) for count in range(depth + 1)]
    return {
        "rounds": len(rounds),
        "tokens": tokens,
        "proposed": proposed,
        "accepted": accepted,
        "acceptance_length": ratio(tokens, len(rounds)),
        "acceptance_rate": ratio(accepted, proposed),
        "position_acceptance": [passed / len(rounds) for passed in at_least[1:]] if rounds else None,
        "conditional_acceptance": [ratio(passed, reached) for reached, passed in pairwise(at_least)]
        if rounds
        else None,
    }


def summarise(outputs: Sequence[Output], drafters: Sequence[str], settings: Settings) -> list[dict[str, Any]]:
    """A row for each name in `drafters`, pooled over the prompts."""
    plain = {output.prompt_index: output.token_ids for output in outputs if output.drafter == PLAIN}
    rows = []
    for drafter in drafters:
        own = [output for output in outputs if output.drafter == drafter]
        rounds = [one for output in own for one in output.rounds]
        depth = 0 if drafter == PLAIN else settings.depth
        figures = acceptance(rounds, depth)
        same = sum(output.token_ids == plain.get(output.prompt_index) for output in own)
        rows.append(
            {
                "drafter": drafter,
                "depth": depth,
                "temperature": settings.temperature,
                "greedy_drafts": settings.greedy_drafts,
                "prompts": len(own),
                **figures,
                "tokens_per_second": ratio(figures["tokens"], sum(one.seconds for one in rounds)),
                "speedup": None,
                "first_token_seconds": fmean(output.first_token_seconds for output in own),
                "draft_seconds_per_round": ratio(sum(one.draft_seconds for one in rounds), len(rounds)),
                "verify_seconds_per_round": ratio(sum(one.verify_seconds for one in rounds), len(rounds)),
                "same_as_plain": same if plain and settings.temperature == 0 else None,
            }
        )
    plain_speed = next((row["tokens_per_second"] for row in rows if row["drafter"] == PLAIN), None)
    return [{**row, "speedup": ratio(row["tokens_per_second"], plain_speed)} for row in rows]
