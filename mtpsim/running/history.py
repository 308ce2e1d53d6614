"""The order of a run's requests, and what a drafter that remembers has seen when each of them comes."""

import math
from collections.abc import Sequence

from mtpsim.drafters.memory import Memory, PastAnswer, Recollection
from mtpsim.drafters.suffix import SuffixDrafter
from mtpsim.errors import notice

LEAST_STRETCHES = 10


class History:
    """It is fixed before any round is run, so every method, retry and resumed run gives a request the same memory."""

    def __init__(self, drafter: SuffixDrafter, answers: Sequence[PastAnswer], conversations: Sequence[str]) -> None:
        """There is an answer and a conversation for each request, in order."""
        self.stretches = _stretches(conversations)
        self._drafter = drafter
        self._answers = answers
        self._memory = Memory([*drafter.log, *answers])

    def recall(self, index: int, batch: int = 1) -> Recollection:
        """The requests just before it share its batch, and have no answers yet."""
        settings = self._drafter.settings
        finished = len(self._drafter.log) + max(0, index + 1 - batch)
        hidden = () if settings.repeats else self._answers[index].prompt_keys
        return self._memory.recall(finished, settings.memory_tokens, hidden)

    def give_notice(self) -> None:
        if repeated := sum(bool(self.recall(index).hidden) for index in range(len(self._answers))):
            notice(
                f"{repeated:,} of the prompts were answered before, in this run or in the log. "
                f"{self._drafter.name} is not shown those answers, since one may be the very text to come. "
                "--drafter-option repeats=true shows them, as a server would."
            )


def _stretches(conversations: Sequence[str]) -> list[int]:
    """For each request, its stretch of the run. A conversation's turns, and a prompt's copies, stay with the first.

    Neighbours share a memory, so they are not independent, and intervals resample whole stretches. As in the method
    of batch means, the stretches grow in both number and length with the square root of the run.
    """
    ranks = {conversation: rank for rank, conversation in enumerate(dict.fromkeys(conversations))}
    count = max(min(len(ranks), LEAST_STRETCHES), math.isqrt(len(ranks)))
    return [ranks[conversation] * count // len(ranks) for conversation in conversations]
