"""Any head's rounds in torch. Training and replay unroll them along a recorded text, and decoding along its drafts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from mtpsim.engine.drafter import Context
from mtpsim.heads.base import EVERY_ROW, TARGETS_CACHE, Head, Sequences, Step, StepOutput
from mtpsim.heads.caches import RoundsCache, SequenceCache
from mtpsim.heads.steppers import Branches, Embed, parent_of
from mtpsim.targets.base import read_heads

PROMPT_ROWS_AT_ONCE = 512  # bounds the memory of a long prompt


class Rounds:
    """Rounds that start at `starts`, ascending indices into `text`. `step` takes them all one draft further."""

    def __init__(self, head: Head, text: Sequences, starts: Tensor, caches: Sequence[SequenceCache] = ()) -> None:
        """With `caches`, each sequence of the text goes on from what its cache holds."""
        caches = caches or [SequenceCache() for _ in text.lengths]
        spans = []
        for cache, length in zip(caches, text.lengths, strict=True):
            spans.append(range(cache.length, cache.length + length))
            cache.length += length
        self.starts = starts
        self.depth = 0  # the steps taken
        self.confidence: Tensor | None = None  # of the last step, as in StepOutput
        self._head = head
        self._text = text
        self._carried = text.states[starts]
        self._cache = RoundsCache(caches, spans, starts, text.top_k_indices, head.training)
        if text.keys is not None and text.values is not None:
            self._cache.add(TARGETS_CACHE, head.ordered(text.keys), text.values)

    def keep(self, rounds: Tensor) -> None:
        """Go on with the rounds that a mask picks, or with some by their indices. A tree names one for each child."""
        self.starts = self.starts[rounds]
        self._carried = self._carried[rounds]
        self._cache.keep(rounds)

    def step(self, embeddings: Tensor | None = None) -> Tensor:
        """The draft hidden states. A later step takes the embeddings of the drafts, or else of what the text has."""
        head = self._head
        text = self._text
        cache = self._cache
        takes_in_text = head.has_own_cache and not self.depth
        rows = EVERY_ROW if takes_in_text else self.starts
        states = text.states if takes_in_text else self._carried
        positions = (cache.text if takes_in_text else cache.rounds).starts + 1 + self.depth
        if embeddings is None:
            embeddings = text.embeddings if takes_in_text else text.embeddings[self.starts + self.depth]
        cache.depth = self.depth
        step = Step(
            index=self.depth,
            states=states.to(head.input_dtype),
            embeddings=embeddings.to(head.input_dtype),
            target_states=text.states[rows],
            hidden=None if text.hidden is None else text.hidden[rows],
            attend=lambda queries: cache.attend(TARGETS_CACHE, head.rotate(queries, positions)),
            hidden_sizes=None if text.hidden_sizes is None else text.hidden_sizes[rows],
            positions=positions,
            rounds=self.starts if takes_in_text else EVERY_ROW,
            cache=cache,
        )
        output = head.step(step)
        if not isinstance(output, StepOutput):
            output = StepOutput(output, output)
        draft_states, self._carried, self.confidence = output
        self.depth += 1
        return draft_states


class _LastStep(NamedTuple):
    rounds: Rounds  # of the whole batch
    rows: dict[int, int]  # this sequence's among them, by their ancestor masks


class Memory:
    """Of one sequence."""

    last_step: _LastStep

    def __init__(self) -> None:
        self.cache = SequenceCache()


class TorchStepper:
    """The steps of any head for a batch: one call of `Head.step` serves the rows of all sequences."""

    def __init__(self, head: Head, embed: Embed) -> None:
        self._head = head
        self.embed = embed

    def new_memory(self, context: Context) -> Memory:
        memory = Memory()
        self.begin([memory], [context])
        return memory

    @torch.no_grad()
    def begin(self, memories: Sequence[Memory], contexts: Sequence[Context]) -> Tensor:
        rounds = self.rounds([memory.cache for memory in memories], contexts)
        for row, memory in enumerate(memories):
            memory.last_step = _LastStep(rounds, {0: row})
        return rounds.step()

    @torch.no_grad()
    def extend(self, branches: Sequence[Branches]) -> Tensor:
        rounds: Rounds = branches[0].memory.last_step.rounds
        parents: list[int] = []
        tokens: list[int] = []
        for memory, drafts, ancestors in branches:
            rows = {mask: len(parents) + index for index, mask in enumerate(ancestors)}
            parents += [memory.last_step.rows[parent_of(mask)] for mask in ancestors]
            tokens += drafts
            memory.last_step = _LastStep(rounds, rows)
        rounds.keep(torch.tensor(parents, device=rounds.starts.device))
        return rounds.step(self.embed(tokens))

    def rounds(self, caches: Sequence[SequenceCache], contexts: Sequence[Context], count: int = 1) -> Rounds:
        """Those from the last `count` positions of each text. Step 0 takes in whatever the caches lack."""
        parts = []
        for cache, context in zip(caches, contexts, strict=True):
            end = len(context.states)
            cache.length = min(cache.length, end - count)
            while end - count - cache.length > PROMPT_ROWS_AT_ONCE:
                part = self._text(context, cache.length, cache.length + PROMPT_ROWS_AT_ONCE)
                self._from_the_ends([cache], [part], 1).step()
            parts.append(self._text(context, cache.length, end))
        return self._from_the_ends(caches, parts, count)

    def _from_the_ends(self, caches: Sequence[SequenceCache], parts: Sequence[Sequences], count: int) -> Rounds:
        text = Sequences.joined(parts)
        ends = torch.tensor(text.lengths).cumsum(0)
        starts = (ends[:, None] - count + torch.arange(count)).flatten()
        return Rounds(self._head, text, starts.to(text.states.device), caches)

    def _text(self, context: Context, first: int, end: int) -> Sequences:
        design = self._head.design
        length = end - first
        text = Sequences([length], self.embed(context.tokens[first + 1 : end + 1]), context.states[first:end])
        if design.reads:
            keys, values, indices = read_heads(context.cache, design.reads, design.head_size, first)
            indices = None if indices is None else indices[:length]
            text = text._replace(keys=keys[:length], values=values[:length], top_k_indices=indices)
        if design.inputs:
            hidden = torch.stack([context.cache.hidden_states(layer)[first:end] for layer in design.inputs], 1)
            sizes = hidden.square().mean(2).add(1e-12).sqrt()
            text = text._replace(hidden=rms_norm(hidden, hidden.shape[-1:], eps=1e-12), hidden_sizes=sizes)
        return text
