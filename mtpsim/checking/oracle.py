"""A drafter whose rounds are known beforehand, and one that records another's drafts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftRequest
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.policy import DraftBudget
from mtpsim.targets.logits import Logits, on_host


class OracleDrafter(BaseDrafter):
    """It knows the text. Its first `right` drafts follow it, the next does not, and any after that follow it again."""

    name = "oracle"

    def __init__(self, text: Sequence[int], right: int | None) -> None:
        """With `right` None, it proposes nothing."""
        self._text = text
        self._right = right

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        return [self._chain(len(request.context.tokens), request.depth) for request in requests]

    def _chain(self, length: int, depth: int) -> Chain:
        coming = [] if self._right is None else self._text[length:][:depth]
        drafts = [Draft(int(not token) if step == self._right else token) for step, token in enumerate(coming)]
        return Chain(drafts, len(drafts))


class RecordingDrafter(BaseDrafter):
    """For one answer.

    It keeps, for each position, the draft that was tested there and the two best logits behind it.
    """

    def __init__(self, drafter: BaseDrafter) -> None:
        self.name = drafter.name
        self._drafter = drafter
        self.drafts: dict[int, Draft] = {}
        self.best_logits: dict[int, list[float]] = {}

    def new_state(self, context: Context) -> Any:
        return self._drafter.new_state(context)

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        (request,) = requests
        recording = _RecordingSampler(request.sampler)
        first = len(request.context.tokens)
        (chain,) = self._drafter.chains([request._replace(sampler=recording)], budget)
        earlier = {at: draft for at, draft in self.drafts.items() if at < first}
        self.drafts = earlier | dict(enumerate(chain.drafts, first))
        self.best_logits |= dict(enumerate(recording.best_logits, first))
        return [chain]


class _RecordingSampler(Sampler):
    def __init__(self, sampler: Sampler) -> None:
        vars(self).update(vars(sampler))  # it shares the sampler's random numbers and faults
        self.best_logits: list[list[float]] = []

    def draft(self, logits: Logits, tokens: np.ndarray | None = None) -> Draft:
        self.best_logits.append(np.sort(on_host(logits))[-2:].tolist())
        return super().draft(logits, tokens)
