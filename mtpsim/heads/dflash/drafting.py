"""From a backbone's one pass to each draft's logits, in live decoding and in replay."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.dflash.correctors import Corrector, Row
from mtpsim.heads.dflash.model import DFlashHead
from mtpsim.heads.loaded import LoadedHead
from mtpsim.heads.steppers import Backbone, Branches, parent_of
from mtpsim.heads.vocabulary import DraftVocabulary, FixedVocabulary
from mtpsim.targets.logits import Logits


class BlockRounds:
    """Some rounds after the backbone's pass. `step` takes them all one draft further."""

    def __init__(self, blocks: Tensor, vocabulary: DraftVocabulary, corrector: Corrector, at_once: bool) -> None:
        """`blocks` are [rounds, drafts, width].

        With `at_once`, the output matrix is read once for all their rows. A replay has too many for that, and most of
        its rounds end early.
        """
        self._blocks = blocks.float()
        self._vocabulary = vocabulary
        self._corrector = corrector
        self._logits = vocabulary.logits(self._blocks.flatten(0, 1)) if at_once else None
        self._rounds = list(range(len(blocks)))  # the block of each
        self._carried: Tensor | None = None
        self._depth = 0

    def keep(self, rounds: list[int]) -> None:
        """Go on with these of the last step's rounds. A tree names one for each child."""
        self._rounds = [self._rounds[index] for index in rounds]
        if self._carried is not None:
            self._carried = self._carried[rounds]

    def step(self, previous: Sequence[int]) -> Logits:
        """The logits of the next draft, given each round's last one, or at first its anchor."""
        self._row = Row(self._depth, self._blocks[self._rounds, self._depth], previous, self._carried)
        if self._logits is None:
            logits = self._vocabulary.logits(self._row.states)
        else:
            logits = self._logits[[self._blocks.shape[1] * block + self._depth for block in self._rounds]]
        logits, self._carried = self._corrector.correct(logits, self._row)
        self._depth += 1
        return logits

    def confidences(self) -> list[float] | None:
        """In the drafts of the last step, if it has a confidence head. They are known before those are drawn."""
        return self._corrector.confidences(self._row)


class _Memory:
    """Of one sequence."""

    rounds: BlockRounds  # of the whole batch
    rows: dict[int, int]  # this sequence's in their last step, by their ancestor masks

    def __init__(self, backbone: Any) -> None:
        self.backbone = backbone


class BlockStepper:
    """A block drafter's steps for a batch. Its draft states are its logits."""

    def __init__(self, backbone: Backbone, vocabulary: DraftVocabulary, corrector: Corrector, deepest: int) -> None:
        self.backbone = backbone
        self._vocabulary = vocabulary
        self._corrector = corrector
        self._deepest = deepest

    def new_memory(self, context: Context) -> _Memory:
        return _Memory(self.backbone.new_memory(context))

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> Logits:
        blocks = torch.as_tensor(self.backbone.begin([memory.backbone for memory in memories], contexts))
        rounds = BlockRounds(blocks[:, : self._deepest], self._vocabulary, self._corrector, at_once=True)
        for row, memory in enumerate(memories):
            memory.rounds = rounds
            memory.rows = {0: row}
        return rounds.step([context.tokens[-1] for context in contexts])

    def extend(self, branches: Sequence[Branches]) -> Logits:
        rounds: BlockRounds = branches[0].memory.rounds
        parents: list[int] = []
        previous: list[int] = []
        for memory, drafts, ancestors in branches:
            rows = {mask: len(parents) + index for index, mask in enumerate(ancestors)}
            parents += [memory.rows[parent_of(mask)] for mask in ancestors]
            previous += drafts
            memory.rows = rows
        rounds.keep(parents)
        return rounds.step(previous)

    def confidences(self, memories: Sequence[_Memory]) -> list[float] | None:
        """For the sequences of a chain's last step."""
        return memories[0].rounds.confidences()


@dataclass(frozen=True, eq=False)
class LoadedBlockHead(LoadedHead):
    outline: DFlashHead
    corrector: Corrector

    @cached_property
    def stepper(self) -> BlockStepper:
        return BlockStepper(self._backbone(), self.replay_vocabulary, self.corrector, self.outline.deepest)

    def _backbone(self) -> Backbone:
        if not (self.may_use_kernels and self.outline.suits_kernels):
            return self.torch_stepper
        from mtpsim.heads.dflash.cpu import CpuBackbone  # numba is slow to import

        return CpuBackbone(self.outline, self.tensors, self.embed)

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        return FixedVocabulary(self.target, lambda logits: logits, self.replay_vocabulary.tokens)

    @cached_property
    def replay_vocabulary(self) -> DraftVocabulary:
        return self.make_vocabulary(DraftVocabulary)
