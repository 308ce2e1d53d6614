"""`lookup`: propose what followed the last few tokens the last time that they appeared."""

from mtpsim.decoding.drafter import Context
from mtpsim.decoding.sampling import Draft, Sampler

LONGEST_MATCH = 6


class LookupDrafter:
    """The longest match wins, and among equals the latest. With no match, even of one token, it proposes nothing."""

    name = "lookup"

    def start(self, context: Context) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> position of the token that last followed it
        self._indexed = 0
        self._index(context)

    def propose(self, context: Context, depth: int, sampler: Sampler) -> list[Draft]:
        self._index(context)
        tokens = context.tokens
        for size in range(LONGEST_MATCH, 0, -1):
            if (position := self._follower.get(tuple(tokens[-size:]))) is not None:
                source = tokens[position:]  # a copy that catches up with the present goes on to copy itself
                return [Draft(source[step % len(source)]) for step in range(depth)]
        return []

    def _index(self, context: Context) -> None:
        for position in range(self._indexed, len(context.tokens)):
            for size in range(1, min(LONGEST_MATCH, position) + 1):
                self._follower[tuple(context.tokens[position - size : position])] = position
        self._indexed = len(context.tokens)
