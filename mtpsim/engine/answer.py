"""A request's answer as a sequence: the prefill that it starts from, when it stops, and what it records."""

from collections import abc
from dataclasses import dataclass

from mtpsim.engine.drafter import BaseDrafter, Chain
from mtpsim.engine.lossy import DraftChain, LossyRule
from mtpsim.engine.sampling import Sampler, confidence, log_likelihood, rng_for
from mtpsim.engine.sequence import Sequence
from mtpsim.engine.step import step
from mtpsim.engine.verifier import verifier_named
from mtpsim.policy import MAX_TREE
from mtpsim.results.records import Decoded, Round
from mtpsim.settings import Settings
from mtpsim.targets.base import Cache
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model

# Called with each round's tokens, and with the first token alone. All but the last are accepted drafts.
Listener = abc.Callable[[abc.Sequence[int]], None]


@dataclass(frozen=True)
class Request:
    """All that decides one answer of the target."""

    prompt: list[int]
    repeat: int  # how many copies of the prompt come before it
    settings: Settings
    stop: tuple[str, ...] = ()  # the prompt's own stop strings


def capacity_for(model: Model, prompt: abc.Sequence[int], max_new_tokens: int) -> int:
    """The most tokens that the prompt and its answer can reach."""
    return min(len(prompt) + max_new_tokens, model.checkpoint.window)


class Prefill:
    """The target's pass over one prompt. Every method that answers the prompt starts from it."""

    def __init__(
        self, target: Model, prompt: abc.Sequence[int], max_new_tokens: int, stop_strings: abc.Sequence[str] = ()
    ) -> None:
        self.target = target
        self.prompt = list(prompt)
        self.max_new_tokens = max_new_tokens
        self.stop_strings = stop_strings
        self.capacity = capacity_for(target, prompt, max_new_tokens)
        runner = target.runner  # loading the weights is no part of the time
        started = target.clock()
        self._cache = runner.new_cache(self.capacity + MAX_TREE)
        self.states, logits = runner.forward(prompt, self._cache, scored=1)
        self.logits = target.generation.adjusted(logits, prompt, len(prompt))
        self.seconds = target.clock() - started
        self._is_lent = False

    def lend_cache(self) -> Cache:
        """One that holds the prompt alone: its own, or a copy while another answer has that."""
        cache = self._cache.copy() if self._is_lent else self._cache
        self._is_lent = True
        cache.truncate(len(self.prompt))
        return cache

    def take_back(self, cache: Cache) -> None:
        if cache is self._cache:
            self._is_lent = False

    def decode(
        self,
        drafter: BaseDrafter | None,
        settings: Settings,
        listener: Listener | None = None,
        repeat: int = 0,
        rule: LossyRule | None = None,
    ) -> Decoded:
        """One answer, in a batch of its own."""
        answer = Answer(self, drafter, settings, listener, repeat, rule)
        while not answer.is_finished:
            step(self.target, [answer], drafter, settings.policy)
        return answer.close()


class Answer(Sequence):
    """It starts with its first token, which the prefill gives, and with the drafter's own reading of the prompt."""

    def __init__(
        self,
        prefill: Prefill,
        drafter: BaseDrafter | None,
        settings: Settings,
        listener: Listener | None = None,
        repeat: int = 0,
        rule: LossyRule | None = None,
    ) -> None:
        target = prefill.target
        sampler = Sampler(settings, target.tokenizer.size, rng_for(prefill.prompt, settings.seed, repeat))
        super().__init__(target, list(prefill.prompt), prefill.capacity, prefill.lend_cache(), sampler)
        self.verifier = verifier_named(settings.verify)
        self._rule = rule
        self._prefill = prefill
        self._listener = listener
        self._rounds: list[Round] = []
        self._confidence: list[float] = []
        self._log_likelihood = 0.0

        started = target.clock()
        self.add_states(prefill.states)
        self.tokens.append(sampler.choose(prefill.logits[0]))
        if drafter is not None:
            self.draft_state = drafter.new_state(self.context)
        self._first_token_seconds = prefill.seconds + target.clock() - started
        self._note(self.new_tokens, prefill.logits)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[len(self._prefill.prompt) :]

    def adjusted(self, logits: Logits, drafts: list[int]) -> Logits:
        return self.target.generation.adjusted(logits, self.tokens + drafts, len(self._prefill.prompt))

    def verify(self, chain: Chain, logits: Logits) -> tuple[list[int], tuple[int, ...]]:
        if (rule := self._rule) is None:
            return super().verify(chain, logits)
        prompt_length = len(self._prefill.prompt)
        return rule.verify(
            DraftChain(self.tokens, prompt_length, chain.drafts, chain.withheld, logits, self.sampler, rule.thinking)
        )

    def ends_after(self, drafts: list[int]) -> bool:
        return self.target.generation.ends(self.new_tokens + drafts, self._prefill.stop_strings)

    def record(self, round_: Round, logits: Logits) -> None:
        self._rounds.append(round_)
        self._note(round_.tokens, logits)

    def close(self) -> Decoded:
        """Once it has finished. Its cache may then go to another answer."""
        stop = self._stop_reason()
        assert stop is not None
        self._prefill.take_back(self.cache)
        return Decoded(
            self.new_tokens,
            self._confidence,
            self._rounds,
            stop,
            self._first_token_seconds,
            log_likelihood=round(self._log_likelihood, 4),
        )

    def _note(self, tokens: list[int], logits: Logits) -> None:
        """No clock is running."""
        size = self.target.tokenizer.size
        self._confidence += confidence(logits[:, :size])
        self._log_likelihood += log_likelihood(logits, tokens, size)
        self.is_finished = self._stop_reason() is not None
        if self._listener:
            self._listener(tokens)

    def _stop_reason(self) -> str | None:
        if self.ends_after([]):
            return "end"
        if len(self.new_tokens) == self._prefill.max_new_tokens:
            return "limit"
        return "window" if len(self.tokens) == self.target.checkpoint.window else None
