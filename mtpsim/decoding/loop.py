"""The one decoding loop. Plain decoding is the same loop with no drafts."""

from collections.abc import Callable, Sequence
from time import perf_counter

import numpy as np

from mtpsim.decoding.drafter import Context, Drafter, check_drafts
from mtpsim.decoding.sampling import Sampler
from mtpsim.results.records import Decoded, Round
from mtpsim.settings import Settings
from mtpsim.targets.model import Model

# Called with each round's tokens, and with the first token alone. All but the last are accepted drafts.
Listener = Callable[[Sequence[int]], None]


class Decoder:
    """One prompt. The target reads it once, and every method that decodes it starts from that pass."""

    def __init__(self, model: Model, prompt: Sequence[int], settings: Settings) -> None:
        self._runner, self._tokenizer, self._settings = model.runner, model.tokenizer, settings
        self._prompt = list(prompt)
        self._capacity = min(len(prompt) + settings.max_new_tokens, model.checkpoint.window)
        started = perf_counter()
        self._cache = self._runner.new_cache(self._capacity)
        states, self._first_logits = self._runner.forward(prompt, self._cache, scored=1)
        self._states = states.new_empty(self._capacity, states.shape[1])
        self._states[: len(prompt)] = states
        self._prompt_seconds = perf_counter() - started

    def decode(self, drafter: Drafter | None, listener: Listener = lambda _: None, repeat: int = 0) -> Decoded:
        started = perf_counter()
        # A prompt's chance depends on its text, not its place in the file. `repeat` tells copies apart.
        chance = np.random.default_rng([self._settings.seed, repeat, len(self._prompt), *self._prompt])
        sampler = Sampler(self._settings, self._tokenizer.size, chance)
        self._cache.truncate(len(self._prompt))
        tokens = self._prompt + sampler.verify(self._first_logits, [])
        if drafter is not None:
            drafter.start(self._context(tokens))
        first_token_seconds = self._prompt_seconds + perf_counter() - started
        listener(tokens[-1:])

        rounds = []
        while tokens[-1] not in self._tokenizer.end_tokens and len(tokens) < self._capacity:
            rounds.append(self._round(tokens, drafter, sampler))
            listener(rounds[-1].tokens)

        new = tokens[len(self._prompt) :]
        ended, full = new[-1] in self._tokenizer.end_tokens, len(new) == self._settings.max_new_tokens
        return Decoded(new, rounds, "end" if ended else "limit" if full else "window", first_token_seconds)

    def _round(self, tokens: list[int], drafter: Drafter | None, sampler: Sampler) -> Round:
        """Draft, verify, roll back, record. Extends `tokens`."""
        started, verified = perf_counter(), len(tokens) - 1
        depth = min(self._settings.depth, self._capacity - len(tokens) - 1)  # leave room for the target's own token
        drafts = []
        if drafter is not None and depth > 0:
            drafts = list(drafter.propose(self._context(tokens), depth, sampler))
            check_drafts(drafter, drafts, depth, self._tokenizer.size)
        drafted = [int(draft.token) for draft in drafts]
        verifying = perf_counter()

        states, logits = self._runner.forward([tokens[-1], *drafted], self._cache, scored=len(drafts) + 1)
        emitted = [int(token) for token in sampler.verify(logits, drafts)]
        for index, token in enumerate(emitted[:-1]):
            if token in self._tokenizer.end_tokens:  # it stands as the target's own; what follows never counts
                emitted, drafted = emitted[: index + 1], drafted[:index]
                break

        self._cache.truncate(verified + len(emitted))
        self._states[verified : verified + len(emitted)] = states[: len(emitted)]
        tokens += emitted
        return Round(drafted, emitted, verifying - started, perf_counter() - verifying)

    def _context(self, tokens: list[int]) -> Context:
        return Context(tuple(tokens), self._states[: len(tokens) - 1], self._cache, self._capacity)
