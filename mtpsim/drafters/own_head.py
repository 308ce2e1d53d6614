"""A head that mtpsim trained, ready to draft. heads/base.py shows which token lines up with which state."""

import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from mtpsim.drafters.trial import Trial
from mtpsim.engine.drafter import Needs
from mtpsim.heads.steppers import Stepper
from mtpsim.heads.store import OTHER_WEIGHTS, StoredHead, is_trained_for
from mtpsim.heads.vocabulary import DraftVocabulary, PackedVocabulary
from mtpsim.replay.head_chains import HeadChains, Weigh
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Propose
from mtpsim.targets.model import Model


class OwnHead:
    drafts_trees, window, gate = True, sys.maxsize, "head"
    options: Collection[str] = (OTHER_WEIGHTS,)

    def __init__(self, name: str, stored: StoredHead, target: Model, options: Mapping[str, Any]) -> None:
        stored.require_fit(target, other_weights=options.get(OTHER_WEIGHTS) is True)
        self.stored, self._target, self.deepest = stored, target, stored.deepest
        self._is_for_target = is_trained_for(stored.record, target)
        mark = "" if self._is_for_target else " (other weights)"
        self.name = name + mark
        self.long_name = (f"{stored.design.kind}:{stored.folder}" if ":" in name else name) + mark
        self.needs = Needs(stored.design.inputs, stored.design.reads)

    @property
    def identity(self) -> dict[str, Any]:
        return {"head": self.stored.record} | ({} if self._is_for_target else {OTHER_WEIGHTS: True})

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        usual = PackedVocabulary if self._target.has_kernels else DraftVocabulary
        return self.stored.architecture.head_class.draft_vocabulary(self.stored.tensors, self._target, usual)

    @cached_property
    def stepper(self) -> Stepper:
        return self.stored.architecture.head_class.stepper(self.stored, self._target)

    def replay(self, trace: Trace, deepest: int, weigh: Weigh) -> Propose:
        return self._chains.along(trace, deepest, weigh)

    def readings(self) -> list[tuple[dict[str, Any], Trial]]:
        return []

    @cached_property
    def _chains(self) -> HeadChains:
        return HeadChains(self.stored.module().to(self._target.device), self._target)
