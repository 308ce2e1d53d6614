"""A speculator's steps in the forms that live decoding and replay take."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mtpsim.engine.drafter import Context
from mtpsim.heads.published.base import Rows, Speculator
from mtpsim.heads.steppers import parent_of
from mtpsim.heads.vocabulary import FixedVocabulary
from mtpsim.replay.head_chains import Weigh, chains_along
from mtpsim.replay.trace import Trace, TraceCache
from mtpsim.replay.walk import Propose


class SpeculatorStepper:
    def __init__(self, speculator: Speculator, context: Context) -> None:
        self._speculator, self._cache = speculator, speculator.new_cache()
        self.begin(context)  # so the prompt counts as time to the first token

    @torch.no_grad()
    def begin(self, context: Context) -> Tensor:
        start = torch.tensor([len(context.states) - 1], device=context.states.device)
        self._rows = {0: self._speculator.begin(self._cache, context, start)}
        return self._rows[0].guesses

    @torch.no_grad()
    def extend(self, tokens: Sequence[int], ancestors: Sequence[int]) -> Tensor:
        parents = [self._rows[parent_of(mask)] for mask in ancestors]
        longest = max(parent.visible.shape[1] for parent in parents)
        padded = [row._replace(visible=pad(row.visible, (0, longest - row.visible.shape[1]))) for row in parents]
        rows = self._speculator.extend(self._cache, Rows(*map(torch.cat, zip(*padded, strict=True))), tokens)
        self._rows |= {mask: rows.chosen([row]) for row, mask in enumerate(ancestors)}
        return rows.guesses


class _Rounds:
    """Many rounds on a recorded text, each fed the tokens that really came next."""

    def __init__(self, speculator: Speculator, cache: object, context: Context, starts: Tensor) -> None:
        self._speculator, self._cache, self._tokens = speculator, cache, context.tokens
        self.starts, self.depth = starts, 0
        self._rows = speculator.begin(cache, context, starts)

    def keep(self, rounds: Tensor) -> None:
        self.starts, self._rows = self.starts[rounds], self._rows.chosen(rounds)

    def step(self) -> Tensor:
        self.depth += 1
        if self.depth > 1:
            tokens = [self._tokens[start + self.depth] for start in self.starts.tolist()]
            self._rows = self._speculator.extend(self._cache, self._rows, tokens)
        return self._rows.guesses


def vocabulary_of(speculator: Speculator) -> FixedVocabulary:
    return FixedVocabulary(speculator.target, speculator.tokens, speculator.logits)


@torch.no_grad()
def replayed(speculator: Speculator, trace: Trace, deepest: int, weigh: Weigh) -> Propose:
    whole = Context(trace.text, trace.states, TraceCache(trace, len(trace.text) - 1), trace.capacity, trace.target)
    cache, deepest = speculator.new_cache(), min(deepest, speculator.deepest)
    return chains_along(
        trace,
        deepest,
        lambda starts: _Rounds(speculator, cache, whole, starts),
        vocabulary_of(speculator),
        weigh,
        speculator.rounds_at_once,
    )
