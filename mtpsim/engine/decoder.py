"""The one decoding loop. `Decoder._round` is a round of speculative decoding; plain decoding is one with no drafts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mtpsim.engine.drafter import BaseDrafter, Chain, Context, DraftState
from mtpsim.engine.sampling import Sampler, confidence, rng_for
from mtpsim.engine.trees import Tree
from mtpsim.engine.verifier import Verifier, verifier_named
from mtpsim.policy import MAX_TREE
from mtpsim.results.records import Decoded, Round
from mtpsim.settings import Settings
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model

# Called with each round's tokens, and with the first token alone. All but the last are accepted drafts.
Listener = Callable[[Sequence[int]], None]


def capacity_for(model: Model, prompt: Sequence[int], max_new_tokens: int) -> int:
    """The most tokens that the prompt and its answer can reach."""
    return min(len(prompt) + max_new_tokens, model.checkpoint.window)


def stop_reason(
    model: Model, prompt: Sequence[int], new: Sequence[int], max_new_tokens: int, stop_strings: Sequence[str]
) -> str | None:
    if model.generation.ends(new, stop_strings):
        return "end"
    if len(new) == max_new_tokens:
        return "limit"
    return "window" if len(prompt) + len(new) == model.checkpoint.window else None


def usable_depth(depth: int, length: int, capacity: int) -> int:
    """Near the limit, a round leaves room for the target's own token."""
    return min(depth, capacity - length - 1)


class Decoder:
    """One prompt. The target reads it once, and every method that decodes it starts from that pass."""

    def __init__(
        self, model: Model, prompt: Sequence[int], max_new_tokens: int, stop_strings: Sequence[str] = ()
    ) -> None:
        self._model, self._runner, self._generation = model, model.runner, model.generation
        self._prompt, self._limit = list(prompt), max_new_tokens
        self._stop_strings = stop_strings
        self._capacity = capacity_for(model, prompt, max_new_tokens)
        started = model.clock()
        self._cache = self._runner.new_cache(self._capacity + MAX_TREE)
        states, logits = self._runner.forward(prompt, self._cache, scored=1)
        self._first_logits = self._adjusted(logits, prompt)
        self._states = states.new_empty(self._capacity, states.shape[1])
        self._states[: len(prompt)] = states
        self._prompt_seconds = model.clock() - started

    def decode(
        self, drafter: BaseDrafter | None, settings: Settings, listener: Listener = lambda _: None, repeat: int = 0
    ) -> Decoded:
        verifier, size, started = verifier_named(settings.verify), self._model.tokenizer.size, self._model.clock()
        sampler = Sampler(settings, size, rng_for(self._prompt, settings.seed, repeat))
        self._cache.truncate(len(self._prompt))
        new = [sampler.choose(self._first_logits[0])]
        tokens = self._prompt + new
        state = None if drafter is None else drafter.new_state(self._context(tokens))
        first_token_seconds = self._prompt_seconds + self._model.clock() - started
        listener(new[:])

        rounds, confidences = [], confidence(self._first_logits[:, :size])
        while not (stop := stop_reason(self._model, self._prompt, new, self._limit, self._stop_strings)):
            latest, logits = self._round(tokens, state, verifier, sampler)
            rounds.append(latest)
            new += latest.tokens
            confidences += confidence(logits[:, :size])
            listener(latest.tokens)
        return Decoded(new, confidences, rounds, stop, first_token_seconds)

    def _round(
        self, tokens: list[int], drafter: DraftState | None, verifier: Verifier, sampler: Sampler
    ) -> tuple[Round, Logits]:
        """Draft, verify, roll back, record. Extends `tokens`, and also returns the logits behind the new ones."""
        started, cached, policy = self._model.clock(), len(tokens) - 1, sampler.settings.policy
        proposal: Chain | Tree = Chain([], 0)
        if drafter is not None and (depth := usable_depth(policy.depth, len(tokens), self._capacity)):
            proposal = drafter.propose(self._context(tokens), depth, sampler, policy)
        verifying = self._model.clock()

        # One pass of the target scores the last token and every draft. `rows` are those of the tokens that stay.
        if isinstance(proposal, Tree):
            tree, verified = proposal, len(proposal.tokens)
            states, logits = self._runner.forward_tree(
                [tokens[-1], *tree.tokens], tree.parents, self._cache, verified + 1
            )

            def choose(row: int, path: list[int]) -> int:
                logits[row] = self._adjusted(logits[row : row + 1], tokens + path)[0]
                return sampler.choose(logits[row])

            rows, emitted, drafted = tree.follow(choose)
            self._cache.keep_path(cached, rows)
        else:
            drafted, verified = [draft.token for draft in proposal.drafts], len(proposal.drafts)
            states, logits = self._runner.forward([tokens[-1], *drafted], self._cache, scored=verified + 1)
            logits = self._adjusted(logits, tokens + drafted)
            emitted = verifier.verify_chain(logits, proposal.drafts, proposal.withheld, sampler)
            rows = list(range(len(emitted)))

        proposed, answer = verified, tokens[len(self._prompt) :]
        for index in range(len(emitted) - 1):
            # A draft that ends the answer counts as the target's own token.
            if self._generation.ends(answer + emitted[: index + 1], self._stop_strings):
                emitted, drafted, rows, proposed = emitted[: index + 1], drafted[:index], rows[: index + 1], index
                break

        self._cache.truncate(cached + len(emitted))
        self._keep_states(cached, states, rows)
        tokens += emitted
        seconds = verifying - started, self._model.clock() - verifying
        return Round(drafted, emitted, proposed, *seconds, proposal.steps, verified, sampler.take_fault()), logits[rows]

    def _adjusted(self, logits: Logits, text: Sequence[int]) -> Logits:
        return self._generation.adjusted(logits, text, len(self._prompt))

    def _keep_states(self, first: int, states: Tensor, rows: list[int]) -> None:
        """A pass pushes the interpreter out of the CPU's caches, and numpy has less code to load again than torch."""
        if states.is_cpu and states.dtype == torch.float32:
            self._states.numpy()[first : first + len(rows)] = states.numpy()[rows]
        else:
            self._states[first : first + len(rows)] = states[rows]

    def _context(self, tokens: list[int]) -> Context:
        return Context(tuple(tokens), self._states[: len(tokens) - 1], self._cache, self._capacity, self._model)
