"""A head's draft steps in live decoding, and the version in torch that serves any head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.attention import attend, chosen_by_target
from mtpsim.heads.base import Head, Step
from mtpsim.targets.base import read_heads, read_hidden_states

MOST_DRAFT_ROWS = 63  # in one round, each with a bit of an int64. A tree takes at most 4 a step for 15 steps.

Guesses = np.ndarray | Tensor  # [rows, width]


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

    def begin(self, memories: Sequence[Any], contexts: Sequence[Context]) -> Guesses:
        """Step 0 of a round: a row for each sequence. The text may have grown by any number of tokens."""

    def extend(self, branches: Sequence[Branches]) -> Guesses:
        """A later step, of one depth for all: the rows of each sequence in turn."""


class SequenceStepper(Protocol):
    def begin(self, context: Context) -> Guesses: ...

    def extend(self, tokens: Sequence[int], ancestors: Sequence[int]) -> Guesses: ...


MakeStepper = Callable[[Context], SequenceStepper]  # from a new sequence's prompt


class OneByOne:
    """Steps that take the sequences of a batch in turn."""

    def __init__(self, make: MakeStepper) -> None:
        self._make = make

    def new_memory(self, context: Context) -> SequenceStepper:
        return self._make(context)

    def begin(self, memories: Sequence[SequenceStepper], contexts: Sequence[Context]) -> Guesses:
        return joined([memory.begin(context) for memory, context in zip(memories, contexts, strict=True)])

    def extend(self, branches: Sequence[Branches]) -> Guesses:
        return joined([memory.extend(tokens, ancestors) for memory, tokens, ancestors in branches])


def joined(parts: Sequence[Any]) -> Guesses:
    """The rows of several arrays, or of several tensors."""
    guesses: Guesses = torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)
    return guesses


def parent_of(ancestor_mask: int) -> int:
    """Step 0 has the mask 0."""
    return ancestor_mask ^ 1 << ancestor_mask.bit_length() - 1


class TorchStepper:
    def __init__(self, head: Head) -> None:
        self._head = head

    def begin(self, context: Context) -> Tensor:
        design, self._context = self._head.design, context
        self._hidden = read_hidden_states(context.cache, design.inputs, len(context.states) - 1)
        if design.reads:
            keys, self._values, self._chosen = read_heads(context.cache, design.reads, design.head_size)
            self._keys = self._head.ordered(keys)
        guesses = self._step(0, context.states[-1:].clone(), context.tokens[-1:])
        self._guesses = {0: guesses[0]}
        return guesses

    def extend(self, tokens: Sequence[int], ancestors: Sequence[int]) -> Tensor:
        states = torch.stack([self._guesses[parent_of(mask)] for mask in ancestors])
        guesses = self._step(ancestors[0].bit_count(), states, tokens)
        self._guesses.update(zip(ancestors, guesses, strict=True))
        return guesses

    def _step(self, index: int, states: Tensor, tokens: Sequence[int]) -> Tensor:
        context, rows, length = self._context, len(states), len(self._context.states)

        def attend_to_target(queries: Tensor) -> Tensor:
            visible = torch.ones(1, length, dtype=torch.bool, device=states.device)
            if self._chosen is not None:
                visible = chosen_by_target(self._chosen[-1:], length, queries.shape[1] // self._keys.shape[1])
            positions = torch.full((rows,), length + index, device=states.device)
            return attend(self._head.rotate(queries, positions), self._keys, self._values, visible)

        hidden = None if self._hidden is None else self._hidden.repeat(rows, 1, 1)
        target_states = context.states[-1:].repeat(rows, 1)
        return self._head.step(Step(index, states, context.embed(tokens), target_states, hidden, attend_to_target))
