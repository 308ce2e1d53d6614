"""`lookup`: propose what followed the last few tokens the last time that they appeared."""

import sys
from array import array
from collections.abc import Sequence

from mtpsim.engine.drafter import BaseDrafter, Context, DraftState
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.policy import DraftBudget

# How often the lookup is right, by the length of its match from 1. experiments/hybrid_gate.py counts these.
ACCEPTANCE_BY_MATCH = (0.23, 0.53, 0.64, 0.68, 0.78, 0.86)
LONGEST_MATCH = len(ACCEPTANCE_BY_MATCH)


def as_string(tokens: Sequence[int]) -> str:
    """A character for each token, since a string search runs in C."""
    return (
        array("I", tokens).tobytes().decode("utf-32-le" if sys.byteorder == "little" else "utf-32-be", "surrogatepass")
    )


def longest_match(text: str) -> tuple[int, int]:
    """How many of the last tokens appeared before, and where the token that then followed them is.

    The longest match wins, and among equals the latest. With no match, the count is 0.
    """
    for size in range(min(LONGEST_MATCH, len(text) - 1), 0, -1):
        if (start := text.rfind(text[-size:], 0, -1)) >= 0:
            return size, start + size
    return 0, 0


class LookupDrafter(BaseDrafter, DraftState):
    """It remembers nothing, so it is its own state."""

    name = "lookup"

    def new_state(self, context: Context) -> DraftState:
        return self

    def chain(self, context: Context, depth: int, sampler: Sampler, budget: DraftBudget) -> list[Draft]:
        (size, position), drafts = longest_match(as_string(context.tokens)), []
        source = context.tokens[position:]  # a copy that catches up with the present goes on to copy itself
        for step in range(depth if size else 0):
            confidence = ACCEPTANCE_BY_MATCH[min(size + step, LONGEST_MATCH) - 1]
            if not (budget.pays_for_step() and budget.pays_for_row(confidence)):
                break
            drafts.append(Draft(source[step % len(source)]))
        return drafts
