"""The interface of a drafter: what it is given, what it needs, and what it has to do."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from torch import Tensor

from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.trees import Tree
from mtpsim.engine.verifier import Withheld
from mtpsim.errors import MtpsimError
from mtpsim.policy import DraftBudget, DraftPolicy
from mtpsim.targets.base import Cache, KVHead
from mtpsim.targets.logits import on_host
from mtpsim.targets.model import Model

BEFORE_FINAL_NORM = sys.maxsize  # as a hidden layer: the last layer's output, which transformers does not list


@dataclass(frozen=True)
class Needs:
    """The parts of the target that a drafter reads, beside its final states."""

    hidden_layers: Sequence[int] = ()  # numbered as transformers' hidden_states: i is what enters layer i
    kv_heads: Sequence[KVHead] = ()  # a sweep records these. Any others cost it one more pass.


@dataclass(frozen=True)
class Context:
    """The verified text. The target has chosen its last token but not yet run it. Read it; change nothing."""

    tokens: Sequence[int]  # the prompt, then the output so far
    states: Tensor  # [len(tokens) - 1, width]: the target's, after its final norm
    cache: Cache  # the target's, for len(tokens) - 1 positions
    capacity: int  # the most tokens that the text can reach
    _target: Model = field(default=None, repr=False)  # type: ignore[assignment]

    def hidden_states(self, layer: int) -> Tensor:
        """transformers' hidden_states[layer], as [len(tokens) - 1, width]. The last of them is `states`."""
        index = hidden_index(self._target, layer)
        if index is not None and index not in self._target.hidden_layers:
            raise MtpsimError(
                f"a drafter reads hidden_states({layer}); give it needs = mtpsim.Needs(hidden_layers=[{layer}])"
            )
        return self.states if index is None else self.cache.hidden_states(index)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Rows of the target's embedding matrix, [len(tokens), width]."""
        return self._target.runner.embed([int(token) for token in tokens])

    def score(self, states: Tensor) -> np.ndarray:
        """The logits that the target's output layer gives for final states: [..., width] to [..., vocabulary]."""
        rows = states.detach().reshape(-1, states.shape[-1]).to(self.states)
        logits = on_host(self._target.runner.score(rows))
        return logits[:, : self._target.tokenizer.size].reshape(*states.shape[:-1], -1)


def hidden_index(target: Model, layer: int) -> int | None:
    """The layer that these hidden states enter, or None for the final states. Negative numbers count from the end."""
    layers = target.checkpoint.layer_count
    if layer == BEFORE_FINAL_NORM:
        return layers
    if not isinstance(layer, int) or not -layers - 1 <= layer <= layers:
        raise MtpsimError(
            f"a drafter needs hidden layer {layer!r}, and {target.name} has 0 to {layers}; choose from those"
        )
    return None if layer in (-1, layers) else layer % (layers + 1)


@runtime_checkable
class Drafter(Protocol):
    """The short way to write one. drafters/user.py makes a BaseDrafter of it."""

    @property
    def name(self) -> str:
        """Its label in tables and charts."""

    def start(self, context: Context) -> None:
        """Forget the last prompt and take in a new one. This counts as time to the first token."""

    def propose(self, context: Context, depth: int, sampler: Sampler) -> Sequence[Draft]:
        """Up to `depth` tokens to follow `context.tokens`. `sampler.draft(logits)` makes one."""


class Chain(NamedTuple):
    drafts: list[Draft]
    steps: int  # that the drafter took
    withheld: Withheld | None = None

    @property
    def tokens(self) -> list[int]:
        return [draft.token for draft in self.drafts]

    @property
    def parents(self) -> list[int]:
        """Only a tree names them."""
        return []


Proposal = Chain | Tree
NOTHING = Chain([], 0)


class DraftRequest(NamedTuple):
    """One sequence of a batch, as a drafter is asked about it."""

    state: Any  # from `new_state`
    context: Context
    depth: int  # the most that there is room for
    sampler: Sampler


class Setup(NamedTuple):
    """What a built-in drafter is made from."""

    target: Model
    draft_model: str | Model | None = None
    options: Mapping[str, Any] = MappingProxyType({})  # all of --drafter-option


class BaseDrafter(ABC):
    """What the engine knows of any drafter. It holds weights, and each sequence holds its own state."""

    name: str
    options: Collection[str] = ()  # the keys of --drafter-option that it takes
    is_adaptive = True  # whether it knows its confidence, as --depth auto needs

    @classmethod
    def build(cls, setup: Setup) -> Self:
        """For a name in the registry. It checks that the drafter suits the target, and loads no weights."""
        return cls()

    @property
    def needs(self) -> Needs:
        return Needs()

    @property
    def drafts_trees(self) -> bool:
        return False

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides its drafts. Runs record it, and whatever is kept for the drafter is keyed on it."""
        return {"name": self.name, "class": type(self).__qualname__}

    @property
    def long_name(self) -> str:
        """Its label if another drafter in the run has the same name."""
        return self.name

    @property
    def window(self) -> int:
        """The longest text that it can draft for."""
        return sys.maxsize

    def for_batches(self) -> "BaseDrafter":
        """Itself, in the form that can draft for several sequences at once."""
        return self

    def new_state(self, context: Context) -> Any:
        """Take in a prompt, and return all that it remembers of that sequence. It counts as time to the first token."""
        return None

    @abstractmethod
    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        """For each sequence up to its depth, for as long as the budget pays."""

    def trees(self, requests: Sequence[DraftRequest], policy: DraftPolicy) -> list[Tree]:
        """Only called if it `drafts_trees`."""
        raise NotImplementedError

    def propose(self, requests: Sequence[DraftRequest], policy: DraftPolicy) -> list[Proposal]:
        """One round's drafts for a batch. Live decoding, replay and timing all draft through here."""
        with_room = [request for request in requests if request.depth]
        if not with_room:
            return [NOTHING] * len(requests)
        made: Sequence[Proposal]
        if policy.tree:
            made = self.trees(with_room, policy)
        else:
            made = self.chains(with_room, DraftBudget(policy.cost_model, len(with_room)))
        proposals: list[Proposal] = list(made)
        for index, request in enumerate(requests):
            if not request.depth:
                proposals.insert(index, NOTHING)
        return proposals

    def lacking(self, answer: Sequence[int], prompt: Sequence[int]) -> list[bool] | None:
        """If it drafts from a vocabulary of its own: for each token of an answer, whether that lacked it."""
        return None
