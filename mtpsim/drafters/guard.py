"""Running a user's drafter so that nothing it does can change the output, or another drafter's figures.

It reads copies of the target's tensors, and the only probabilities that count are those that the sampler drew from.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from mtpsim.engine.drafter import Chain, Context, Drafter
from mtpsim.engine.sampling import NO_DRAFT, Draft, Sampler
from mtpsim.engine.verifier import Withheld
from mtpsim.errors import MtpsimError
from mtpsim.targets.base import EVERY_HEAD, Cache
from mtpsim.targets.logits import Logits

WRITES_STATES = "it writes to the target's states"
CUTS_CACHE = "it tries to cut the target's cache"
DROPS_DRAWS = "it drops or reorders drafts that sampler.draft drew, so those are verified in place of what it returns"
OWN_PROBS = "it gives a draft probs that sampler.draft did not draw it from"


@dataclass
class Instance:
    """One of the user's objects, and the sequence that it was last started for."""

    name: str
    inner: Drafter
    started_for: object = None


class GuardedState:
    """The user's object holds one sequence at a time, so it is started again if another has had it since."""

    def __init__(self, drafter: Instance, context: Context) -> None:
        self._drafter = drafter
        self._copies = _Copies(context)
        self._start(self._copies.of(context))

    @torch.no_grad()
    def _start(self, context: Context) -> None:
        self._drafter.inner.start(context)
        self._drafter.started_for = self._copies  # not itself, which would keep it alive

    @torch.no_grad()
    def chain(self, context: Context, depth: int, sampler: Sampler) -> Chain:
        context = self._copies.of(context)
        if self._drafter.started_for is not self._copies:
            self._start(context)
        watched = _WatchedSampler(sampler, self._refusal)
        proposed: object = self._drafter.inner.propose(context, depth, watched)
        if not isinstance(proposed, Iterable):
            raise self._refusal(f"a {type(proposed).__name__} in place of a list of drafts")
        returned = list(proposed)
        if flaw := _flaw_in(returned, depth, sampler.vocabulary_size):
            raise self._refusal(flaw)
        sampler.faults += self._copies.take_faults()
        usable = takewhile(lambda draft: draft is not NO_DRAFT, returned)
        drafts, withheld = watched.to_verify(usable, depth)
        return Chain(drafts, depth, withheld)

    def _refusal(self, flaw: str) -> MtpsimError:
        return MtpsimError(
            f"drafter {self._drafter.name} proposed {flaw}; see docs/extending.md for what propose returns"
        )


def _flaw_in(drafts: Sequence[object], depth: int, vocabulary_size: int) -> str | None:
    """What makes them no drafts at all."""
    for draft in drafts:
        if not isinstance(draft, Draft):
            return f"a {type(draft).__name__} in place of a Draft"
        if not isinstance(draft.token, int | np.integer) or not 0 <= draft.token < vocabulary_size:
            return f"token {draft.token!r}, which is not in the vocabulary of {vocabulary_size}"
        if draft.probs is not None and not _is_distribution(draft.probs, draft.token, vocabulary_size):
            return "probs that its token cannot have been drawn from"
    return f"{len(drafts)} drafts where the depth was {depth}" if len(drafts) > depth else None


def _is_distribution(probs: np.ndarray, token: int, size: int) -> bool:
    if not isinstance(probs, np.ndarray) or probs.shape != (size,):
        return False
    return bool(probs[token] > 0 and probs.min() >= 0 and abs(probs.sum() - 1) < 1e-4)


class _WatchedSampler(Sampler):
    """It keeps each draw, and hands out a copy."""

    def __init__(self, sampler: Sampler, refusal: Callable[[str], MtpsimError]) -> None:
        vars(self).update(vars(sampler))  # it shares the sampler's random numbers and faults
        self._drawn: list[Draft] = []
        self._has_ended = False
        self._sampler = sampler
        self._refusal = refusal

    def draft(self, logits: Logits, tokens: np.ndarray | None = None) -> Draft:
        size = self._sampler.vocabulary_size
        if logits.ndim != 1 or not len(logits):
            raise self._refusal(f"logits of shape {tuple(logits.shape)} in place of one row")
        if tokens is not None:
            tokens = np.asarray(tokens)
            are_ids = tokens.shape == logits.shape and tokens.dtype.kind in "iu"
            if not are_ids or tokens.min() < 0 or tokens.max() >= size:
                raise self._refusal(f"from tokens that are not one for each logit, in the vocabulary of {size}")
        draft = NO_DRAFT if self._has_ended else self._sampler.draft(logits, tokens)
        self._has_ended = draft is NO_DRAFT
        if draft.probs is None:
            return draft
        if not _is_distribution(draft.probs, draft.token, size):
            raise self._refusal("from tokens that repeat")
        self._drawn.append(draft)
        return Draft(draft.token, draft.probs.copy())

    def to_verify(self, returned: Iterable[Draft], depth: int) -> tuple[list[Draft], Withheld | None]:
        """Every draw must be tested, in order, since the drafter may have picked among them by their tokens.

        The last one can be tested without a row of the target's pass, so it alone may be withheld.
        """
        unclaimed = list(self._drawn)
        drafts = [self._as_drawn(draft, unclaimed) for draft in returned]
        places = [place for place, draft in enumerate(drafts) if draft.probs is not None]
        drawn = self._drawn[:depth]
        if all(drafts[place] is draw for place, draw in zip(places, drawn, strict=False)):
            if len(places) == len(drawn):
                return drafts, None
            if len(places) == len(drawn) - 1:
                return drafts, Withheld(places[-1] + 1 if places else 0, drawn[-1])
        self._sampler.faults.append(DROPS_DRAWS)
        return drawn, None

    def _as_drawn(self, returned: Draft, unclaimed: list[Draft]) -> Draft:
        """The draw that a returned draft stands for. Any other is a fixed token, which is tested without probs."""
        if returned.probs is not None:
            for index, draw in enumerate(unclaimed):
                if draw.token == returned.token and np.array_equal(np.asarray(draw.probs), returned.probs):
                    return unclaimed.pop(index)
            self._sampler.faults.append(OWN_PROBS)
        return Draft(int(returned.token))


class _Copies:
    """The target's states and cache, as the drafter is given them. A row of states is copied only once."""

    def __init__(self, context: Context) -> None:
        self._cache: Cache = context.cache
        self._capacity = context.capacity
        self._states: dict[int | None, Tensor] = {}  # by the layer; None is the final states
        self._copied: dict[int | None, int] = {}  # how many rows
        self._unchecked: list[tuple[Tensor, Tensor]] = []  # the rows copied since `take_faults`, with their originals
        self._faults: list[str] = []

    def of(self, context: Context) -> Context:
        self._cache = context.cache
        return replace(context, states=self._copy(None, context.states), cache=self)

    def take_faults(self) -> list[str]:
        if not all(torch.equal(copy, original) for copy, original in self._unchecked):
            self._faults.append(WRITES_STATES)
        faults = self._faults
        self._faults = []
        self._unchecked = []
        return faults

    def _copy(self, layer: int | None, original: Tensor) -> Tensor:
        if layer not in self._states:
            self._states[layer] = original.new_empty(self._capacity, original.shape[1])
        new = slice(self._copied.get(layer, 0), len(original))
        self._states[layer][new] = original[new]
        self._copied[layer] = len(original)
        self._unchecked.append((self._states[layer][new], original[new]))
        return self._states[layer][: len(original)]

    @property
    def length(self) -> int:
        return self._cache.length

    def hidden_states(self, layer: int) -> Tensor:
        return self._copy(layer, self._cache.hidden_states(layer))

    def read(self, layer: int, heads: slice = EVERY_HEAD) -> tuple[Tensor, Tensor]:
        keys, values = self._cache.read(layer, heads)
        return keys.clone(), values.clone()

    def chosen(self, layer: int) -> Tensor | None:
        top_k_indices = self._cache.chosen(layer)
        return None if top_k_indices is None else top_k_indices.clone()

    def copy(self) -> "_Copies":
        return self

    def truncate(self, length: int) -> None:
        self._faults.append(CUTS_CACHE)

    def keep_path(self, first: int, rows: Sequence[int]) -> None:
        self._faults.append(CUTS_CACHE)
