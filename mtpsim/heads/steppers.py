"""A head's draft steps in live decoding, as a drafter asks for them. rounds.py has them in torch, and cpu.py faster."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Context

MOST_DRAFT_ROWS = 63  # in one round, each with a bit of an int64. A tree takes at most 4 a step for 15 steps.

DraftStates = np.ndarray | Tensor  # [rows, width]: the draft hidden states, which the draft vocabulary scores
Embed = Callable[[Sequence[int]], Tensor]  # tokens to [tokens, width], as a head takes them


class Branches(NamedTuple):
    """One sequence's rows of a later step: one in a chain, or several of one depth in a tree.

    The rows of a round's later steps are numbered from 0. A row's mask has bits for it and its ancestors.
    """

    memory: Any
    tokens: Sequence[int]
    ancestors: Sequence[int]


class Stepper(Protocol):
    """A head's steps for a batch. It holds weights; whatever changes with a text is in that sequence's memory."""

    def new_memory(self, context: Context) -> Any:
        """Take in a prompt."""

    def begin(self, memories: Sequence[Any], contexts: Sequence[Context]) -> DraftStates:
        """Step 0 of a round: a row for each sequence. The text may have grown by any number of tokens."""

    def extend(self, branches: Sequence[Branches]) -> DraftStates:
        """The next step, for any of the sequences of the last one: the rows of each sequence in turn."""


class Backbone(Protocol):
    """The one pass of a block drafter, for a batch."""

    def new_memory(self, context: Context) -> Any:
        """Take in a prompt."""

    def begin(self, memories: Sequence[Any], contexts: Sequence[Context]) -> DraftStates:
        """[sequences, drafts, width]"""


def parent_of(ancestor_mask: int) -> int:
    """Step 0 has the mask 0."""
    return ancestor_mask ^ 1 << ancestor_mask.bit_length() - 1
