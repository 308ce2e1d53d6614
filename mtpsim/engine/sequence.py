"""One text that the engine is extending: its tokens, the target's cache and states, and how tokens are chosen."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from mtpsim.engine.drafter import Chain, Context
from mtpsim.engine.sampling import Sampler
from mtpsim.engine.token_verifier import TokenVerifier
from mtpsim.engine.verifier import Verifier
from mtpsim.results.records import Round
from mtpsim.targets.base import Cache
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model


def usable_depth(depth: int, length: int, capacity: int) -> int:
    """Near the limit, a round leaves room for the bonus token."""
    return min(depth, capacity - length - 1)


class Sequence(ABC):
    """The target has run the first `computed` tokens. The next step runs the rest, which is usually the last one."""

    verifier: Verifier = TokenVerifier()
    draft_state: Any = None  # all that its drafter remembers of it
    is_finished = False

    def __init__(self, target: Model, tokens: list[int], capacity: int, cache: Cache, sampler: Sampler) -> None:
        self.target = target
        self.tokens = tokens
        self.capacity = capacity  # the most tokens that it can reach
        self.cache = cache
        self.sampler = sampler
        self.computed = 0  # counted apart from the cache, so that `check` can show a cache that does not roll back
        self._states: Tensor | None = None

    @property
    def pending(self) -> list[int]:
        return self.tokens[self.computed :]

    @property
    def states(self) -> Tensor:
        """The target's final states, of the tokens that it has run."""
        assert self._states is not None
        return self._states[: self.computed]

    @property
    def context(self) -> Context:
        return Context(tuple(self.tokens), self.states, self.cache, self.capacity, self.target)

    def add_states(self, states: Tensor, rows: list[int] | slice = slice(None)) -> None:
        """Those rows of a pass are the states of its next tokens."""
        if self._states is None:
            self._states = states.new_empty(self.capacity, states.shape[1])
        # A pass pushes the interpreter out of the CPU's caches, and numpy has less code to load again than torch.
        source: Any = states
        destination: Any = self._states
        if states.is_cpu and states.dtype == torch.float32:
            source = states.numpy()
            destination = self._states.numpy()
        kept = source[rows]
        destination[self.computed : self.computed + len(kept)] = kept
        self.computed += len(kept)

    def adjusted(self, logits: Logits, drafts: list[int]) -> Logits:
        """The logits to choose from. Their last row follows the text and all of `drafts`."""
        return logits

    def verify(self, chain: Chain, logits: Logits) -> tuple[list[int], tuple[int, ...]]:
        """The accepted drafts and the bonus token, and the places of any drafts that a lossy rule forgave."""
        return self.verifier.verify_chain(logits, chain.drafts, chain.withheld, self.sampler), ()

    def ends_after(self, drafts: list[int]) -> bool:
        """Whether the text would end with the last of these."""
        return False

    @abstractmethod
    def record(self, round_: Round, logits: Logits) -> None:
        """Note a round whose tokens have been added. It may finish the sequence, or change its pending tokens."""
