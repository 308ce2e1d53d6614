"""`draft` and `draft-int8`: a smaller model with the same tokenizer decodes ahead.

It takes steps as a head does, and so it has a head's trees and its hybrid with the lookup.
"""

import os
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from mtpsim.drafters.head import HeadDrafter, labels_for
from mtpsim.engine.drafter import Context, Needs, Setup
from mtpsim.errors import MtpsimError
from mtpsim.heads.steppers import MOST_DRAFT_ROWS, Branches, DraftStates, Stepper, parent_of
from mtpsim.heads.vocabulary import DraftVocabulary, FixedVocabulary, LogitsProcessor, PackedVocabulary, as_string
from mtpsim.policy import MAX_DEPTH
from mtpsim.replay.trace import FIRST_CARRY, Trace
from mtpsim.replay.walk import Propose, from_chains
from mtpsim.settings import DEFAULT_DRAFT_MODEL
from mtpsim.targets.base import Cache, Feed, Pass
from mtpsim.targets.model import Model, as_model
from mtpsim.targets.support import require_memory

SCORED_AT_ONCE = 128  # positions of a replay; it bounds the memory of their logits
COMMON_SHARE = 1 / 3  # of the token ids, from 0. In a BPE vocabulary, a lower id is a commoner token.


class StoredModel:
    """The model as it is stored. Its draft states are its logits, over the tokens that both models have."""

    name = long_name = "draft"
    options: Collection[str] = ()
    deepest = MAX_DEPTH
    needs = Needs()
    gate = "draft_model"

    def __init__(self, target: Model, model: Model) -> None:
        target.tokenizer.require_same(model.tokenizer)
        if model is not target:
            require_memory(f"{target.name} with {model.name}", target.weight_bytes + model.weight_bytes, target.home)
        self.model = model
        self._narrower = min(target, model, key=lambda either: either.tokenizer.size)
        self.window = model.checkpoint.window
        self._shared = self._narrower.tokenizer.size
        self._replayed: tuple[tuple[list[int], int], Cache] | None = None  # a prompt's answers come together

    @property
    def identity(self) -> dict[str, Any]:
        return {"model": self.model.identity}

    @property
    def drafts_trees(self) -> bool:
        return self.model.is_tuned or not self.model.runner.tree_obstacle

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        return FixedVocabulary(self._narrower, lambda logits: logits)

    def draft_states(self, feeds: Sequence[Feed]) -> DraftStates:
        """Run the feeds. It gives a row for each token that they score."""
        return _joined([result.logits for result in self._run(feeds)])

    def _run(self, feeds: Sequence[Feed]) -> list[Pass]:
        """A token that only the target has is read as token 0."""
        known = [[token if token < self._shared else 0 for token in feed.tokens] for feed in feeds]
        return self.model.runner.forward_batch(
            [feed._replace(tokens=tokens) for feed, tokens in zip(feeds, known, strict=True)]
        )

    @cached_property
    def stepper(self) -> Stepper:
        return _Stepper(self)

    def replay(self, trace: Trace, deepest: int, process: LogitsProcessor) -> Propose:
        """Its logits at a position are the same whichever round that is in, so one pass gives them all.

        So is its vocabulary, since a round that has come so far drafted every token on the way.
        """
        text = trace.text
        prompt = trace.prompt
        vocabulary = self.vocabulary.copy()
        if self._replayed is None or self._replayed[0] != (prompt, trace.capacity):
            self._replayed = (prompt, trace.capacity), self.model.runner.new_cache(trace.capacity)
            self.draft_states([Feed(prompt, self._replayed[1], scored=0)])
        cache = self._replayed[1]
        string = as_string(text)
        sizes = vocabulary.sizes_along(text)
        cache.truncate(len(prompt))
        chains: dict[int, list[int]] = {}
        following: dict[int, float] = {}  # the rounds whose drafts have all been right so far, with their carries
        for first in range(len(prompt), len(text) - 1, SCORED_AT_ONCE):
            fed = text[first : min(first + SCORED_AT_ONCE, len(text) - 1)]
            draft_states = self.draft_states([Feed(fed, cache, scored=len(fed))])
            for position, logits in enumerate(vocabulary.logits(draft_states), start=first + 1):
                chains[position] = []
                following[position] = FIRST_CARRY
                tokens = vocabulary.tokens[: sizes[position]]
                processed = process(logits[: len(tokens)], tokens, string[:position])
                outcomes = trace.drafts_for(position, processed, tokens, set(following.values()))
                for start, carry in list(following.items()):
                    token, following[start] = outcomes[carry]
                    chains[start].append(token)
                    if token != text[position] or len(chains[start]) == deepest:
                        del following[start]
        return from_chains(chains, deepest)


class Int8Model(StoredModel):
    """The model with int8 weights and a reduced vocabulary, as a head has. Its draft states are its final states."""

    name = long_name = "draft-int8"

    def __init__(self, target: Model, model: Model) -> None:
        if reason := model.tuned_obstacle:
            raise MtpsimError(f"draft-int8 needs the tuned runner, which cannot run {model.name}: {reason}; use draft")
        super().__init__(target, model.in_precision("int8 weights"))
        self._stored = model.in_precision("exact")
        self._common = round(COMMON_SHARE * self._shared)

    @property
    def identity(self) -> dict[str, Any]:
        return {"model": self._stored.identity, "weights": "int8", "vocabulary_size": self._common}

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        return PackedVocabulary(self.model, range(self._common), self._shared)

    def draft_states(self, feeds: Sequence[Feed]) -> DraftStates:
        passes = self._run([feed._replace(scored=0) for feed in feeds])
        states = [result.states.numpy() for result in passes]
        return _joined([rows[len(rows) - feed.scored :] for rows, feed in zip(states, feeds, strict=True)])


def _joined(parts: Sequence[Any]) -> DraftStates:
    """The rows of several arrays, or of several tensors."""
    rows: DraftStates = torch.cat(list(parts)) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)
    return rows


class _Stepper:
    def __init__(self, drafter: StoredModel) -> None:
        self._drafter = drafter

    def new_memory(self, context: Context) -> "_Memory":
        cache = self._drafter.model.runner.new_cache(context.capacity + MOST_DRAFT_ROWS)
        self._drafter.draft_states([Feed(context.tokens[:-1], cache, scored=0)])
        return _Memory(cache)

    def begin(self, memories: Sequence["_Memory"], contexts: Sequence[Context]) -> DraftStates:
        pairs = zip(memories, contexts, strict=True)
        return self._drafter.draft_states([memory.catch_up(context.tokens) for memory, context in pairs])

    def extend(self, branches: Sequence[Branches]) -> DraftStates:
        return self._drafter.draft_states([memory.branch(tokens, ancestors) for memory, tokens, ancestors in branches])


class _Memory:
    """The cache ends in a tree whose root is the last verified token. A round keeps the path that was accepted."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._root = cache.length
        self._parents: list[int] = []
        self._rows: dict[tuple[int | None, int], int] = {}  # by a row's parent and token

    def catch_up(self, tokens: Sequence[int]) -> Feed:
        path: list[int] = []
        for token in tokens[self._root : -1]:
            if (row := self._rows.get((path[-1] if path else None, token))) is None:
                break
            path.append(row)
        if _is_chain(path):
            self._cache.truncate(self._root + len(path))
        else:
            self._cache.keep_path(self._root, path)
        self._root = len(tokens) - 1
        self._parents = []
        self._rows = {(None, tokens[-1]): 0}
        return Feed(tokens[self._cache.length :], self._cache)

    def branch(self, tokens: Sequence[int], ancestors: Sequence[int]) -> Feed:
        for token, mask in zip(tokens, ancestors, strict=True):
            self._parents.append(parent_of(mask).bit_length())
            self._rows[self._parents[-1], token] = len(self._parents)
        return Feed(tokens, self._cache, len(tokens), () if _is_chain(self._parents) else self._parents)


def _is_chain(rows: list[int]) -> bool:
    return rows == list(range(len(rows)))


class DraftModelDrafter(HeadDrafter):
    form = StoredModel

    @classmethod
    def build(cls, setup: Setup) -> Self:
        model = DEFAULT_DRAFT_MODEL if setup.draft_model is None else setup.draft_model
        return cls(cls.form(setup.target, _beside(setup.target, model)))


class Int8ModelDrafter(DraftModelDrafter):
    form = Int8Model


def named_draft_model(choice: str | Model, target: Model) -> StoredModel:
    """A model that stands among the drafters. Its label names it, so that a run can have several."""
    drafting = StoredModel(target, _beside(target, choice))
    drafting.name, drafting.long_name = labels_for(StoredModel.name, drafting.model.name)
    return drafting


def _beside(target: Model, model: str | Model) -> Model:
    return target.beside(str(model)) if isinstance(model, str | os.PathLike) else as_model(model)
