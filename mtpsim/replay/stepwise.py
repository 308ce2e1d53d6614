"""Replay for any drafter and policy: it is called round by round, as in live decoding, with the record for a target."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from mtpsim.engine.drafter import BaseDrafter, Context, DraftRequest, Proposal
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.trees import Tree
from mtpsim.errors import MtpsimError
from mtpsim.policy import DraftPolicy
from mtpsim.replay.trace import FIRST_CARRY, NotFiniteError, Trace, TraceCache
from mtpsim.replay.walk import Propose, Proposed, walk
from mtpsim.results.records import Round
from mtpsim.targets.logits import Logits


@runtime_checkable
class HasFastReplay(Protocol):
    def replay(self, trace: Trace, deepest: int) -> Propose | None:
        """A drafter's fixed chains along a recorded answer, if it can make them faster than round by round."""


def replay_rounds(drafter: BaseDrafter, trace: Trace, policies: Sequence[DraftPolicy]) -> list[list[Round]]:
    """The rounds under each policy. The fixed chains share one fast replay, if the drafter has one."""
    deepest = max((policy.depth for policy in policies if policy.is_fixed_chain), default=0)
    try:
        fast = drafter.replay(trace, deepest) if deepest and isinstance(drafter, HasFastReplay) else None
    except NotFiniteError:
        fast = None
    return [
        walk(trace, policy.depth, fast if fast and policy.is_fixed_chain else stepwise(drafter, trace, policy))
        for policy in policies
    ]


class _Following(Sampler):
    """Draws each draft in the knowledge of the recorded token, until one leaves the record."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.settings, trace.target.tokenizer.size, trace.spare_rng(1))
        self._trace = trace
        self.begin(len(trace.text))

    def begin(self, length: int) -> None:
        self._position = length
        self._carry = FIRST_CARRY
        self.made = list[Draft]()

    def draft(self, logits: Logits, tokens: np.ndarray | None = None) -> Draft:
        draft = super().draft(logits, tokens)
        text = self._trace.text
        if draft.probs is None:
            return draft
        if self._position < len(text):
            token, self._carry = self._trace.drafts_for(self._position, logits, tokens, [self._carry])[self._carry]
            draft = Draft(token, draft.probs)
            self._position = self._position + 1 if token == text[self._position] else len(text)
        self.made.append(draft)
        return draft


class Follower:
    """A drafter's state along one recorded answer, as a sequence holds it in live decoding."""

    def __init__(self, drafter: BaseDrafter, trace: Trace) -> None:
        self._name = drafter.name
        self._trace = trace
        self._sampler = _Following(trace)
        self._state = drafter.new_state(self._context(len(trace.prompt) + 1))

    def request(self, length: int, depth: int) -> DraftRequest:
        """For the round after so many tokens of the text."""
        self._length = length
        self._sampler.begin(length)
        return DraftRequest(self._state, self._context(length), depth, self._sampler)

    def proposed(self, made: Proposal) -> Proposed:
        """What the drafter made of the last request, as far as the record can test it."""
        fault = self._sampler.take_fault()
        if isinstance(made, Tree):
            coming = iter(self._trace.text[self._length :])
            _, _, path = made.follow(lambda *_: next(coming, -1))
            return Proposed(path, len(made.tokens), made.steps, fault)
        if self._trace.settings.temperature and not _drawn_in_order(made.drafts, self._sampler.made):
            raise MtpsimError(
                f"drafter {self._name} cannot be replayed above temperature 0: it must return what sampler.draft "
                "gave it, in order and before any other drafts; use --live"
            )
        return Proposed(made.tokens, len(made.tokens), made.steps, fault)

    def _context(self, length: int) -> Context:
        trace = self._trace
        cache = TraceCache(trace, length - 1)
        return Context(tuple(trace.text[:length]), trace.states[: length - 1], cache, trace.capacity, trace.target)


def stepwise(drafter: BaseDrafter, trace: Trace, policy: DraftPolicy) -> Propose:
    follower = Follower(drafter, trace)

    def propose(length: int, depth: int) -> Proposed:
        (made,) = drafter.propose([follower.request(length, depth)], policy)
        return follower.proposed(made)

    return propose


def _drawn_in_order(drafts: list[Draft], made: list[Draft]) -> bool:
    """Otherwise a draft was drawn blind to the record, or in the knowledge of the wrong token."""
    pairs = zip(drafts, made, strict=False)
    same = all(returned.token == drawn.token and returned.probs is drawn.probs for returned, drawn in pairs)
    return same and all(draft.probs is None for draft in drafts[len(made) :])
