"""A drafter whose rounds are known beforehand, and one that records another's drafts."""

from collections.abc import Sequence

import numpy as np

from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftState
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.trees import Tree
from mtpsim.policy import DraftBudget, DraftPolicy
from mtpsim.targets.logits import Logits, on_host


class OracleDrafter(BaseDrafter, DraftState):
    """It knows the text. Its first `right` drafts follow it, the next does not, and any after that follow it again."""

    name = "oracle"

    def __init__(self, text: Sequence[int], right: int | None) -> None:
        """With `right` None, it proposes nothing."""
        self._text, self._right = text, right

    def new_state(self, context: Context) -> DraftState:
        return self

    def chain(self, context: Context, depth: int, sampler: Sampler, budget: DraftBudget) -> list[Draft]:
        coming = [] if self._right is None else self._text[len(context.tokens) :][:depth]
        return [Draft(int(not token) if step == self._right else token) for step, token in enumerate(coming)]


class RecordingDrafter(BaseDrafter, DraftState):
    """For one answer.

    It keeps, for each position, the draft that was tested there and the two best logits behind it.
    """

    def __init__(self, drafter: BaseDrafter) -> None:
        self.name, self._drafter = drafter.name, drafter
        self.drafts: dict[int, Draft] = {}
        self.best_logits: dict[int, list[float]] = {}

    def new_state(self, context: Context) -> DraftState:
        self._state = self._drafter.new_state(context)
        return self

    def chain(self, context: Context, depth: int, sampler: Sampler, budget: DraftBudget) -> list[Draft]:
        return self._state.chain(context, depth, sampler, budget)

    def propose(self, context: Context, depth: int, sampler: Sampler, policy: DraftPolicy) -> Chain | Tree:
        recording = _RecordingSampler(sampler)
        first = len(context.tokens)
        chain = self._state.propose(context, depth, recording, policy)
        assert isinstance(chain, Chain)
        earlier = {at: draft for at, draft in self.drafts.items() if at < first}
        self.drafts = earlier | dict(enumerate(chain.drafts, first))
        self.best_logits |= dict(enumerate(recording.best_logits, first))
        return chain


class _RecordingSampler(Sampler):
    def __init__(self, sampler: Sampler) -> None:
        vars(self).update(vars(sampler))  # it shares the sampler's random numbers and faults
        self.best_logits: list[list[float]] = []

    def draft(self, logits: Logits, tokens: np.ndarray | None = None) -> Draft:
        self.best_logits.append(np.sort(on_host(logits))[-2:].tolist())
        return super().draft(logits, tokens)
