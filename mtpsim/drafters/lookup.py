"""`lookup`: propose what followed the last few tokens the last time that they appeared."""

from collections.abc import Sequence

from mtpsim.engine.drafter import BaseDrafter, Chain, DraftRequest
from mtpsim.engine.sampling import Draft
from mtpsim.heads.vocabulary import as_string
from mtpsim.policy import DraftBudget

# How often the lookup is right, by the length of its match from 1. experiments/heads/hybrid_gate.py counts these.
ACCEPTANCE_BY_MATCH = (0.23, 0.53, 0.64, 0.68, 0.78, 0.86)
LONGEST_MATCH = len(ACCEPTANCE_BY_MATCH)


def longest_match(text: str) -> tuple[int, int]:
    """How many of the last tokens appeared before, and where the token that then followed them is.

    The longest match wins, and among equals the latest. With no match, the count is 0.
    """
    for size in range(min(LONGEST_MATCH, len(text) - 1), 0, -1):
        if (start := text.rfind(text[-size:], 0, -1)) >= 0:
            return size, start + size
    return 0, 0


class LookupDrafter(BaseDrafter):
    name = "lookup"

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        matches = [longest_match(as_string(request.context.tokens)) for request in requests]
        drafts: list[list[Draft]] = [[] for _ in requests]
        steps = [0] * len(requests)
        drafting = [index for index, (size, _) in enumerate(matches) if size]
        for step in range(max(request.depth for request in requests)):
            confidences = {}
            for index in budget.worth_a_step([index for index in drafting if step < requests[index].depth]):
                confidences[index] = ACCEPTANCE_BY_MATCH[min(matches[index][0] + step, LONGEST_MATCH) - 1]
                steps[index] += 1
            drafting = budget.worth_a_row(confidences)
            for index in drafting:
                # A copy that catches up with the present goes on to copy itself.
                source = requests[index].context.tokens[matches[index][1] :]
                drafts[index].append(Draft(source[step % len(source)]))
        return list(map(Chain, drafts, steps))
