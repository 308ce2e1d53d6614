"""The one timing harness: a text in mid-answer, on which the parts of a round are run and timed in turns.

Taking turns lets each part find the CPU's caches as it would in decoding, and lets a change in the machine's load fall
on all parts alike.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np

from mtpsim.engine.drafter import BaseDrafter, Context
from mtpsim.engine.sampling import Sampler
from mtpsim.policy import DraftPolicy
from mtpsim.settings import Settings
from mtpsim.targets.model import Model
from mtpsim.timing.costs import Prefill


def shared_window(target: Model, drafters: Sequence[BaseDrafter]) -> int:
    return min([target.checkpoint.window, *(drafter.window for drafter in drafters)])


class Harness:
    def __init__(
        self, target: Model, drafters: Sequence[BaseDrafter], text: Sequence[int], lengths: range, widest: int
    ) -> None:
        """The text has each of `lengths` in turn, with room for `widest` drafts after it."""
        self._target, self._drafters, self._lengths = target, drafters, lengths
        self._capacity = lengths[-1] + widest + 1
        self.tokens, self.cache = list(islice(cycle(text), self._capacity)), target.runner.new_cache(self._capacity)
        known, self.logits = target.runner.forward(self.tokens[: lengths[0] - 1], self.cache, scored=1)
        self._states = known.new_empty(self._capacity, known.shape[1])
        self._states[: len(known)] = known
        self._restart()

    def _restart(self) -> None:
        self._length = self._lengths[0]
        self.cache.truncate(self._length - 1)
        self._drafting = {drafter.name: drafter.new_state(self._context()) for drafter in self._drafters}

    def _context(self) -> Context:
        tokens, states = tuple(self.tokens[: self._length]), self._states[: self._length - 1]
        return Context(tokens, states, self.cache, self._capacity, self._target)

    def sampler(self, settings: Settings) -> Sampler:
        return Sampler(settings, self._target.tokenizer.size, np.random.default_rng(0))

    def time(self, work: Callable[[], object]) -> float:
        started = self._target.clock()
        work()
        return self._target.clock() - started

    def time_pass(self, drafts: int) -> float:
        """Of the target, with whatever its generation config does to the logits."""
        started, end = self._target.clock(), self._length + drafts
        states, logits = self._target.runner.forward(self.tokens[self._length - 1 : end], self.cache, scored=drafts + 1)
        self.logits = self._target.generation.adjusted(logits, self.tokens[:end], 1)
        self.cache.truncate(self._length - 1)
        self._states[self._length - 1] = states[0]
        return self._target.clock() - started

    def time_drafts(self, drafter: str, policy: DraftPolicy, sampler: Sampler) -> tuple[float, int]:
        """The seconds, and the steps that the drafter took."""
        started = self._target.clock()
        steps = self._drafting[drafter].propose(self._context(), policy.depth, sampler, policy).steps
        return self._target.clock() - started, steps

    def time_prefill(self, length: int) -> Prefill:
        """Of a prompt of this length, in a cache of its own, as in live decoding."""
        tokens = tuple(islice(cycle(self.tokens), length + 1))
        started = self._target.clock()
        cache = self._target.runner.new_cache(length + 2)
        states, _ = self._target.runner.forward(tokens[:-1], cache, scored=1)
        seconds = self._target.clock() - started
        context = Context(tokens, states, cache, length + 2, self._target)
        drafters = {drafter.name: self.time(partial(drafter.new_state, context)) for drafter in self._drafters}
        return Prefill(length, seconds, drafters)

    def time_choice(self, sampler: Sampler) -> float:
        return self.time(lambda: sampler.choose(self.logits[0]))

    def time_step(self) -> float:
        """A plain step that is kept, so that drafters have a new token to take in."""
        started, length = self._target.clock(), self._length
        states, logits = self._target.runner.forward(self.tokens[length - 1 : length], self.cache, scored=1)
        self.logits = self._target.generation.adjusted(logits, self.tokens[:length], 1)
        self._states[length - 1], self._length = states[0], length + 1
        seconds = self._target.clock() - started
        if self._length not in self._lengths:
            self._restart()
        return seconds
