"""Any head as HeadDrafter takes it, whoever trained it. heads/base.py shows which token lines up with which state."""

import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol, Self

from mtpsim.engine.drafter import Needs
from mtpsim.heads.loaded import LoadedHead
from mtpsim.heads.records import OTHER_WEIGHTS_MARK
from mtpsim.heads.steppers import Stepper
from mtpsim.heads.store import OTHER_WEIGHTS, StoredHead, is_trained_for
from mtpsim.heads.vocabulary import DraftVocabulary, LogitsProcessor
from mtpsim.replay.head_chains import chains_along
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Propose
from mtpsim.targets.model import Model


class Source(Protocol):
    """Where a head comes from. A published one is loaded late, since choosing its convention takes the target."""

    @property
    def loaded(self) -> LoadedHead: ...

    @property
    def identity(self) -> Mapping[str, Any]: ...

    @property
    def options(self) -> Collection[str]: ...


class Settled(NamedTuple):
    """A source that has nothing to choose."""

    loaded: LoadedHead
    identity: Mapping[str, Any]
    options: Collection[str] = ()


class TrainedHead:
    window = sys.maxsize
    gate = "head"
    drafts_trees = True

    def __init__(self, name: str, long_name: str, source: Source) -> None:
        self.name = name
        self.long_name = long_name
        self.source = source
        self.options = source.options

    @classmethod
    def stored(cls, name: str, stored: StoredHead, target: Model, options: Mapping[str, Any]) -> Self:
        """One that mtpsim trained."""
        stored.require_fit(target, other_weights=options.get(OTHER_WEIGHTS) is True)
        identity: dict[str, Any] = {"head": stored.record}
        long_name = f"{stored.design.kind}:{stored.folder}" if ":" in name else name
        mark = ""
        if not is_trained_for(stored.record, target):
            identity[OTHER_WEIGHTS] = True
            mark = OTHER_WEIGHTS_MARK
        return cls(name + mark, long_name + mark, Settled(stored.load(target), identity, [OTHER_WEIGHTS]))

    @property
    def identity(self) -> dict[str, Any]:
        return dict(self.source.identity)

    @property
    def needs(self) -> Needs:
        return self.source.loaded.needs

    @property
    def deepest(self) -> int:
        return self.source.loaded.outline.deepest

    @property
    def vocabulary(self) -> DraftVocabulary:
        return self.source.loaded.vocabulary

    @property
    def stepper(self) -> Stepper:
        return self.source.loaded.stepper

    def replay(self, trace: Trace, deepest: int, process: LogitsProcessor) -> Propose | None:
        head = self.source.loaded
        return chains_along(trace, head, deepest, process)
