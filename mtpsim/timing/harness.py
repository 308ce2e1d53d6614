"""The one timing harness: a batch of texts in mid-answer, on which real steps of the engine are timed in bursts."""

from collections import abc
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import numpy as np

from mtpsim.engine.answer import Prefill
from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftRequest
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.sequence import Sequence
from mtpsim.engine.step import step
from mtpsim.engine.verifier import verifier_named
from mtpsim.policy import MAX_TREE, NO_DRAFTS, DraftBudget, DraftPolicy
from mtpsim.results.records import Round
from mtpsim.settings import Settings
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model
from mtpsim.timing.costs import PrefillTime

TIMED_STEPS = 2  # of a burst. One more comes first, which finds the CPU's caches as the last burst left them.


def shared_window(target: Model, drafters: abc.Sequence[BaseDrafter]) -> int:
    return min([target.checkpoint.window, *(drafter.window for drafter in drafters)])


class _Timed(Sequence):
    """It never ends, and keeps a state for every drafter, which catches up when its turn comes."""

    last_round: Round

    def __init__(self, target: Model, text: list[int], capacity: int, drafters: abc.Sequence[BaseDrafter]) -> None:
        sampler = Sampler(Settings(max_new_tokens=1), target.tokenizer.size, np.random.default_rng(0))
        super().__init__(target, list(text), capacity, target.runner.new_cache(capacity + MAX_TREE), sampler)
        self._text = text
        self._drafters = drafters
        states, self.logits = target.runner.forward(text[:-1], self.cache, scored=1)
        self.add_states(states)
        self.restart()

    def restart(self) -> None:
        self.tokens = list(self._text)
        self.computed = len(self.tokens) - 1
        self.cache.truncate(self.computed)
        self.draft_states = {drafter.name: drafter.new_state(self.context) for drafter in self._drafters}

    def adjusted(self, logits: Logits, drafts: list[int]) -> Logits:
        return self.target.generation.adjusted(logits, self.tokens + drafts, 1)

    def record(self, round_: Round, logits: Logits) -> None:
        self.last_round = round_


class _Padded(BaseDrafter):
    """A drafter's chains, filled up with made-up drafts, so that a pass of any width follows real drafting."""

    def __init__(self, drafter: BaseDrafter, width: int) -> None:
        self.name = drafter.name
        self._drafter = drafter
        self._width = width

    def chains(self, requests: abc.Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        chains = self._drafter.chains(requests, budget)
        for request, chain in zip(requests, chains, strict=True):
            chain.drafts.extend([Draft(request.context.tokens[-1])] * (self._width - len(chain.drafts)))
        return chains


class Harness:
    def __init__(
        self,
        target: Model,
        drafters: abc.Sequence[BaseDrafter],
        text: abc.Sequence[int],
        lengths: range,
        widest: int,
        batch: int = 1,
    ) -> None:
        """Each text grows through `lengths` and starts again, with room for `widest` drafts after it."""
        self._target = target
        self._drafters = {drafter.name: drafter.for_batches() if batch > 1 else drafter for drafter in drafters}
        self._lengths = lengths
        self._rng = np.random.default_rng(0)
        self.tokens = list(islice(cycle(text), lengths[-1] + widest + 1))
        offsets = [sequence * len(text) // batch for sequence in range(batch)]
        starts = [list(islice(cycle(text), offset, offset + lengths[0])) for offset in offsets]
        self._batch = [_Timed(target, start, len(self.tokens), list(self._drafters.values())) for start in starts]
        self.cache = self._batch[0].cache

    def burst(
        self, settings: Settings, drafter: str | None = None, policy: DraftPolicy = NO_DRAFTS, width: int = 0
    ) -> list[Round]:
        """The timed steps of a short run of the engine. With a `width`, each chain is verified with so many drafts."""
        drafting = self._drafters[drafter] if drafter else None
        if drafting and width:
            drafting = _Padded(drafting, width)
        rounds = []
        for _ in range(1 + TIMED_STEPS):
            for sequence in self._batch:
                if len(sequence.tokens) > self._lengths[-1]:
                    sequence.restart()
                sequence.sampler = self._sampler(settings)
                sequence.verifier = verifier_named(settings.verify)
                sequence.draft_state = sequence.draft_states[drafter] if drafter else None
            step(self._target, self._batch, drafting, policy)
            rounds.append(self._batch[0].last_round)
        return rounds[1:]

    def time(self, work: Callable[[], object]) -> float:
        started = self._target.clock()
        work()
        return self._target.clock() - started

    def time_pass(self, drafts: int) -> float:
        """Of the target on the first text alone, with whatever its generation config does to the logits."""
        sequence = self._batch[0]
        drafted = self.tokens[len(sequence.tokens) :][:drafts]
        started = self._target.clock()
        _, logits = self._target.runner.forward(sequence.pending + drafted, sequence.cache, scored=drafts + 1)
        sequence.adjusted(logits, drafted)
        sequence.cache.truncate(len(sequence.tokens) - 1)
        return self._target.clock() - started

    def time_drafts(self, drafter: str, policy: DraftPolicy, settings: Settings) -> tuple[float, int]:
        """For the first text alone: the seconds, and the steps that the drafter took."""
        sequence = self._batch[0]
        if len(sequence.tokens) > self._lengths[-1]:
            sequence.restart()
        request = DraftRequest(sequence.draft_states[drafter], sequence.context, policy.depth, self._sampler(settings))
        started = self._target.clock()
        (proposal,) = self._drafters[drafter].propose([request], policy)
        return self._target.clock() - started, proposal.steps

    def time_prefill(self, length: int) -> PrefillTime:
        """Of a prompt of this length, as in live decoding."""
        tokens = tuple(islice(cycle(self.tokens), length + 1))
        prefill = Prefill(self._target, tokens[:-1], max_new_tokens=2)
        context = Context(tokens, prefill.states, prefill.lend_cache(), prefill.capacity, self._target)
        drafters = {name: self.time(partial(drafter.new_state, context)) for name, drafter in self._drafters.items()}
        return PrefillTime(length, prefill.seconds, drafters)

    def time_choice(self, settings: Settings) -> float:
        return self.time(partial(self._sampler(settings).choose, self._batch[0].logits[0]))

    def _sampler(self, settings: Settings) -> Sampler:
        return Sampler(settings, self._target.tokenizer.size, self._rng)
