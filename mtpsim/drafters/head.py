"""A head as a drafter: our own, a published one, or a draft model in the place of one."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mtpsim.drafters.lookup import as_string
from mtpsim.engine.drafter import BaseDrafter, Context, DraftState, Needs
from mtpsim.engine.sampling import NO_DRAFT, Draft, Sampler
from mtpsim.engine.trees import Node, Tree, grow
from mtpsim.heads.steppers import Stepper
from mtpsim.heads.vocabulary import DraftVocabulary
from mtpsim.policy import DraftBudget, DraftPolicy
from mtpsim.replay.head_chains import Weigh
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Propose
from mtpsim.targets.logits import Logits, on_host

if TYPE_CHECKING:
    from mtpsim.drafters.trial import Trial


class DraftingHead(Protocol):
    """A head that has been checked against its target. Most of it is as in BaseDrafter."""

    name: str
    long_name: str
    options: Collection[str]
    deepest: int
    window: int
    gate: str  # which of the hybrid's gates suits it

    @property
    def drafts_trees(self) -> bool: ...

    @property
    def needs(self) -> Needs: ...

    @property
    def identity(self) -> dict[str, Any]: ...

    @property
    def vocabulary(self) -> DraftVocabulary: ...

    def stepper(self, context: Context) -> Stepper: ...

    def replay(self, trace: Trace, deepest: int, weigh: Weigh) -> Propose | None: ...

    def readings(self) -> list[tuple[dict[str, Any], "Trial"]]: ...


class HeadDrafter(BaseDrafter):
    suffix = ""

    def __init__(self, head: DraftingHead) -> None:
        self.head, self.name = head, head.name + self.suffix
        self.options = head.options

    @property
    def drafts_trees(self) -> bool:
        return self.head.drafts_trees

    @property
    def window(self) -> int:
        return self.head.window

    @property
    def needs(self) -> Needs:
        return self.head.needs

    @property
    def identity(self) -> dict[str, Any]:
        return {"name": self.name, **self.head.identity}

    @property
    def long_name(self) -> str:
        return self.head.long_name + self.suffix

    def weigh(self, logits: Logits, tokens: np.ndarray, text: str) -> Logits:
        """The logits to draft from after `text`, given the head's own. It keeps no state."""
        return logits

    def lacking(self, answer: Sequence[int], prompt: Sequence[int]) -> list[bool]:
        return self.head.vocabulary.lacking(answer, prompt)

    def new_state(self, context: Context) -> DraftState:
        head = self.head
        return _State(head.stepper(context), head.vocabulary.copy(), self.weigh, head.deepest, context)

    def replay(self, trace: Trace, deepest: int) -> Propose | None:
        return self.head.replay(trace, deepest, self.weigh)

    def readings(self) -> list[tuple[dict[str, Any], "Trial"]]:
        return [] if self.suffix else self.head.readings()


class _State(DraftState):
    def __init__(
        self,
        stepper: Stepper,
        vocabulary: DraftVocabulary,
        weigh: Weigh,
        deepest: int,
        context: Context,
    ) -> None:
        self._stepper, self._vocabulary, self._weigh, self._deepest, self._seen = stepper, vocabulary, weigh, deepest, 0
        self._take_in(context)

    def _take_in(self, context: Context) -> None:
        self._vocabulary.add(context.tokens[self._seen :])
        self._seen = len(context.tokens)

    def chain(self, context: Context, depth: int, sampler: Sampler, budget: DraftBudget) -> list[Draft]:
        self._take_in(context)
        drafts, text, tokens = list[Draft](), as_string(context.tokens), self._vocabulary.tokens
        while (step := len(drafts)) < min(depth, self._deepest) and budget.pays_for_step():
            guess = self._stepper.extend([drafts[-1].token], [2**step - 1]) if step else self._stepper.begin(context)
            logits = self._weigh(self._vocabulary.logits(guess)[0], tokens, text)
            if budget.is_adaptive and not budget.pays_for_row(sampler.draft_confidence(logits)):
                break
            if (draft := sampler.draft(logits, tokens)) is NO_DRAFT:
                break
            drafts.append(draft)
            text += chr(draft.token)
        return drafts

    def tree(self, context: Context, depth: int, sampler: Sampler, policy: DraftPolicy) -> Tree:
        from mtpsim.drafters.topk import likeliest  # numba is slow to import

        self._take_in(context)
        tokens, temperature = self._vocabulary.tokens, sampler.draft_temperature
        masks: dict[Node | None, int] = {None: 0}
        texts: dict[Node | None, str] = {None: as_string(context.tokens)}

        def extend(level: Sequence[Node | None]) -> list[list[tuple[int, float]]]:
            for node in (nodes := [node for node in level if node is not None]):
                masks[node] = masks[node.parent] | 1 << len(masks) - 1
                texts[node] = texts[node.parent] + chr(node.token)
            drafts, ancestors = [node.token for node in nodes], [masks[node] for node in nodes]
            rows = self._vocabulary.logits(
                self._stepper.extend(drafts, ancestors) if nodes else self._stepper.begin(context)
            )
            weighed = (self._weigh(logits, tokens, texts[node]) for logits, node in zip(rows, level, strict=True))
            return [
                [] if sampler.best_draft(logits) is None else likeliest(logits, tokens, temperature, policy.tree)
                for logits in map(on_host, weighed)
            ]

        return grow(extend, policy.tree, min(depth, self._deepest), policy.cost_model)
