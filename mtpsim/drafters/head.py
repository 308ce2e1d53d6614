"""The drafter of chains and trees for whatever takes draft steps: any head, or a draft model in the place of one."""

import math
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftRequest, Needs
from mtpsim.engine.sampling import NO_DRAFT, Draft
from mtpsim.engine.trees import WIDEST_STEP, Node, Tree, grow
from mtpsim.heads.dflash.drafting import BlockStepper
from mtpsim.heads.steppers import Branches, DraftStates, Stepper
from mtpsim.heads.vocabulary import DraftVocabulary, LogitsProcessor, as_string
from mtpsim.policy import DraftBudget, DraftPolicy
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Propose
from mtpsim.settings import HYBRID
from mtpsim.targets.logits import Logits, on_host

NO_CONFIDENCE = "its confidence head gives NaN"


class DraftingHead(Protocol):
    """A head that has been checked against its target. Most of it is as in BaseDrafter."""

    name: str
    long_name: str
    options: Collection[str]
    window: int
    gate: str  # which of the hybrid's gates suits it

    @property
    def deepest(self) -> int: ...

    @property
    def drafts_trees(self) -> bool: ...

    @property
    def needs(self) -> Needs: ...

    @property
    def identity(self) -> dict[str, Any]: ...

    @property
    def vocabulary(self) -> DraftVocabulary: ...

    @property
    def stepper(self) -> Stepper: ...

    def replay(self, trace: Trace, deepest: int, process: LogitsProcessor) -> Propose | None: ...


class _State:
    """What a head remembers of one sequence."""

    def __init__(self, head: DraftingHead, context: Context) -> None:
        self.memory = head.stepper.new_memory(context)
        self.vocabulary = head.vocabulary.copy()
        self._seen = 0
        self.take_in(context)

    def take_in(self, context: Context) -> None:
        self.vocabulary.add(context.tokens[self._seen :])
        self._seen = len(context.tokens)


def labels_for(kind: str, source: str) -> tuple[str, str]:
    """The name and the long name of what drafts from a folder or a name on the hub.

    The suffix alone marks a hybrid, so neither may end in it.
    """
    folder = Path(source).expanduser()
    short = folder.resolve().name if folder.is_dir() else source.rpartition("/")[2]
    return f"{kind}:{short.replace(HYBRID, '-lookup')}", f"{kind}:{source.replace(HYBRID, '-lookup')}"


class HeadDrafter(BaseDrafter):
    suffix = ""

    def __init__(self, head: DraftingHead) -> None:
        self.head = head
        self.name = head.name + self.suffix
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

    def process_logits(self, logits: Logits, tokens: np.ndarray, text: str) -> Logits:
        """The logits to draft from after `text`, given the head's own. It keeps no state."""
        return logits

    def lacking(self, answer: Sequence[int], prompt: Sequence[int]) -> list[bool]:
        return self.head.vocabulary.lacking(answer, prompt)

    def new_state(self, context: Context) -> _State:
        return _State(self.head, context)

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        drafts: list[list[Draft]] = [[] for _ in requests]
        steps = [0] * len(requests)
        texts = [as_string(request.context.tokens) for request in requests]
        drafting = list(range(len(requests)))
        for step in range(self.head.deepest):
            drafting = budget.worth_a_step([index for index in drafting if step < requests[index].depth])
            if not drafting:
                break
            asked = [requests[index] for index in drafting]
            if step == 0:
                draft_states = self._begin(asked)
            else:
                branches = [
                    Branches(requests[index].state.memory, [drafts[index][-1].token], [2**step - 1])
                    for index in drafting
                ]
                draft_states = self.head.stepper.extend(branches)
            rows = self._logits(draft_states, asked, [texts[index] for index in drafting])
            logits = dict(zip(drafting, rows, strict=True))
            for index in drafting:
                steps[index] += 1

            if budget.is_adaptive:
                drafting = budget.worth_a_row(dict(zip(drafting, self._confidences(asked, rows), strict=True)))
            for index in list(drafting):
                draft = requests[index].sampler.draft(logits[index], requests[index].state.vocabulary.tokens)
                if draft is NO_DRAFT:
                    drafting.remove(index)
                else:
                    drafts[index].append(draft)
                    texts[index] += chr(draft.token)
        return list(map(Chain, drafts, steps))

    def trees(self, requests: Sequence[DraftRequest], policy: DraftPolicy) -> list[Tree]:
        from mtpsim.drafters.compiled import likeliest  # numba is slow to import

        masks: dict[Node, int] = {}
        texts: dict[Node, str] = {}
        rows_so_far = [0] * len(requests)

        def branches_of(sequence: int, nodes: list[Node]) -> Branches:
            for node in nodes:
                assert node.parent is not None
                masks[node] = masks[node.parent] | 1 << rows_so_far[sequence]
                texts[node] = texts[node.parent] + chr(node.token)
                rows_so_far[sequence] += 1
            memory = requests[sequence].state.memory
            return Branches(memory, [node.token for node in nodes], [masks[node] for node in nodes])

        def children(request: DraftRequest, logits: np.ndarray) -> list[tuple[int, float]]:
            if request.sampler.best_draft(logits) is None:
                return []
            tokens = request.state.vocabulary.tokens
            return list(likeliest(logits, tokens, request.sampler.draft_temperature, policy.tree))

        def extend(level: Sequence[Node]) -> list[list[tuple[int, float]]]:
            asked = [requests[node.sequence] for node in level]
            if level[0].parent is None:
                masks.update(dict.fromkeys(level, 0))
                texts.update({root: as_string(requests[root.sequence].context.tokens) for root in level})
                draft_states = self._begin(asked)
            else:
                by_sequence = groupby(level, lambda node: node.sequence)
                draft_states = self.head.stepper.extend(
                    [branches_of(index, list(nodes)) for index, nodes in by_sequence]
                )
            rows = self._logits(draft_states, asked, [texts[node] for node in level])
            return list(map(children, asked, map(on_host, rows)))

        depths = [min(request.depth, self.head.deepest) for request in requests]
        has_cheap_steps = isinstance(self.head.stepper, BlockStepper)  # its one pass has done the work
        return grow(extend, policy.tree, depths, policy.cost_model, policy.tree if has_cheap_steps else WIDEST_STEP)

    def _confidences(self, requests: Sequence[DraftRequest], rows: Sequence[Logits]) -> list[float]:
        """In the drafts that these logits are to give. A confidence head knows nothing of a hybrid's lookup."""
        stepper = self.head.stepper
        predicted = None
        if isinstance(stepper, BlockStepper) and not self.suffix:
            predicted = stepper.confidences([request.state.memory for request in requests])
        if not predicted:
            return [request.sampler.draft_confidence(row) for request, row in zip(requests, rows, strict=True)]
        for request, row, confidence in zip(requests, rows, predicted, strict=True):
            if math.isnan(confidence) and request.sampler.best_draft(row) is not None:  # or else the logits are blamed
                request.sampler.faults.append(NO_CONFIDENCE)
        return [0.0 if math.isnan(confidence) else confidence for confidence in predicted]

    def _begin(self, requests: Sequence[DraftRequest]) -> DraftStates:
        for request in requests:
            request.state.take_in(request.context)
        memories = [request.state.memory for request in requests]
        return self.head.stepper.begin(memories, [request.context for request in requests])

    def _logits(
        self, draft_states: DraftStates, requests: Sequence[DraftRequest], texts: Sequence[str]
    ) -> list[Logits]:
        """Those to draft from, for rows that each have a request and the text before them."""
        vocabularies = [request.state.vocabulary for request in requests]
        rows = self.head.vocabulary.logits_by_row(draft_states, vocabularies)
        return list(map(self.process_logits, rows, [vocabulary.tokens for vocabulary in vocabularies], texts))

    def replay(self, trace: Trace, deepest: int) -> Propose | None:
        return self.head.replay(trace, deepest, self.process_logits)
