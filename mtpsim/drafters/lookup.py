"""`lookup`: propose what followed the last few tokens the last time that they appeared."""

from collections.abc import Sequence

from mtpsim.decoding.drafter import Context
from mtpsim.decoding.sampling import Draft, Sampler

LONGEST_MATCH = 6


def longest_match(tokens: Sequence[int]) -> tuple[int, int]:
    """How many of the last tokens appeared before, and where the token that then followed them is.

    The longest match wins, and among equals the latest. With no match, the count is 0.
    """
    text = "".join(map(chr, tokens))  # a string search runs in C
    for size in range(min(LONGEST_MATCH, len(text) - 1), 0, -1):
        if (start := text.rfind(text[-size:], 0, -1)) >= 0:
            return size, start + size
    return 0, 0


class LookupDrafter:
    name = "lookup"

    def start(self, context: Context) -> None:
        pass

    def propose(self, context: Context, depth: int, sampler: Sampler) -> list[Draft]:
        size, position = longest_match(context.tokens)
        source = context.tokens[position:]  # a copy that catches up with the present goes on to copy itself
        return [Draft(source[step % len(source)]) for step in range(depth if size else 0)]
