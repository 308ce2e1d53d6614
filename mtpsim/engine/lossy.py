"""Lossy verification: the token rule, and a second opinion on each draft that it refuses.

Every lossy rule goes through `verify`, so the drafts that it forgives are counted exactly, and one that forgives
nothing draws the same random numbers as the token rule and gives the same text.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.token_verifier import TokenVerifier, replacement
from mtpsim.engine.verifier import Withheld, accept_ratio
from mtpsim.errors import MtpsimError, first_line
from mtpsim.prompts.reasoning import SPANS
from mtpsim.targets.logits import Logits, on_host
from mtpsim.targets.tokenizer import Tokenizer


class ThinkingTokens(NamedTuple):
    opener: int
    closer: int


def thinking_tokens(tokenizer: Tokenizer) -> ThinkingTokens | None:
    """Such as <think> and </think>, if the vocabulary has each as one token."""
    for span in SPANS:
        opener, closer = map(tokenizer.encode, span)
        if len(opener) == len(closer) == 1 and opener != closer:
            return ThinkingTokens(opener[0], closer[0])
    return None


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True, eq=False)
class DraftChain:
    """One round's drafts, as the target has scored them. `at` counts the drafts from 0. A rule can only read it."""

    _tokens: Sequence[int]
    prompt_length: int
    _drafts: Sequence[Draft]
    _withheld: Withheld | None
    _logits: Logits
    _sampler: Sampler
    _thinking: ThinkingTokens | None
    _probs: dict[int, np.ndarray] = field(default_factory=dict)
    _passes: dict[int, bool] = field(default_factory=dict)
    _own_tokens: dict[int, int] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        return self._sampler.settings.policy.depth

    @property
    def temperature(self) -> float:
        return self._sampler.settings.temperature

    @cached_property
    def drafts(self) -> tuple[Draft, ...]:
        return tuple(one if one.probs is None else Draft(one.token, _read_only(one.probs)) for one in self._drafts)

    @cached_property
    def tokens(self) -> tuple[int, ...]:
        """The prompt and the output before this round."""
        return tuple(self._tokens)

    @cached_property
    def is_thinking(self) -> bool:
        """As TensorRT-LLM tells it: by the answer's last mark before this round, or else by an opener in the prompt."""
        if self._thinking is None:
            return False
        answer = self._tokens[self.prompt_length :]
        last_mark = next(filter(self._thinking.__contains__, reversed(answer)), None)
        return self._thinking.opener in self._tokens if last_mark is None else last_mark == self._thinking.opener

    def probs(self, at: int) -> np.ndarray:
        """The distribution that the target samples from in that draft's place. Greedy, it is that at temperature 1."""
        if at not in self._probs:
            if self.temperature:
                probs = self._sampler.target_probs(on_host(self._logits[at]))
            else:
                logits = on_host(self._logits[at, : self._sampler.vocabulary_size])
                probs = np.exp(logits - logits.max())
                probs /= probs.sum()
            self._probs[at] = _read_only(probs)
        return self._probs[at]

    def ratio(self, at: int) -> float:
        """p / q of that draft, or p if it was not drawn at random."""
        return accept_ratio(self.probs(at), self.drafts[at])

    def passes(self, at: int) -> bool:
        """Whether the lossless rule accepts that draft, once it is reached. Its coin is thrown only once."""
        if at not in self._passes:
            if self.temperature and not self._is_withheld(at):
                self._passes[at] = self._sampler.flip(min(1.0, self.ratio(at)))
            else:
                self._passes[at] = self._own_token(at) == self.drafts[at].token
        return self._passes[at]

    def _is_withheld(self, at: int) -> bool:
        return self._withheld is not None and self._withheld.place == at

    def _own_token(self, at: int) -> int:
        """The target's, in a place where no draft passed."""
        if at not in self._own_tokens:
            if self._withheld is not None and self._is_withheld(at):  # it is tested as in `Verifier.verify_chain`
                token = TokenVerifier().verify(self._logits[[at, at]], [self._withheld.draft], self._sampler)[0]
            elif self.temperature and at < len(self.drafts):
                token = replacement(self.probs(at), self.drafts[at], self._sampler)
            else:
                token = self._sampler.choose(self._logits[at])
            self._own_tokens[at] = token
        return self._own_tokens[at]

    def _is_possible(self, at: int) -> bool:
        """Not if the draft is banned, or cut off by top-k or top-p."""
        token = self.drafts[at].token
        return bool(self.probs(at)[token] > 0 if self.temperature else self._logits[at, token] > -np.inf)


@runtime_checkable
class Rule(Protocol):
    """A lossy rule. One object serves every request of a run, so it keeps no state."""

    def accepts(self, chain: DraftChain, at: int) -> bool | float:
        """Whether it accepts that draft, or with what probability in all. It is asked only about refused drafts."""


@dataclass(frozen=True, eq=False)
class LossyRule:
    """A rule with its options set, as a run decodes by it."""

    rule: Rule
    name: str
    label: str  # its name, with the options that were given
    identity: Mapping[str, Any]  # all that decides what it accepts
    thinking: ThinkingTokens | None = None  # the target's

    def verify(self, chain: DraftChain) -> tuple[list[int], tuple[int, ...]]:
        """The accepted drafts and the bonus token, and the places of the drafts that were forgiven."""
        accepted: list[int] = []
        forgiven = []
        for at, draft in enumerate(chain.drafts):
            if not chain.passes(at):
                if not chain._is_possible(at) or not self._forgives(chain, at):
                    break
                forgiven.append(at)
            accepted.append(draft.token)
        return [*accepted, chain._own_token(len(accepted))], tuple(forgiven)

    def _forgives(self, chain: DraftChain, at: int) -> bool:
        """The lossless test has had its share of the rule's probability, and this throws a coin for the rest."""
        prob = self._accept_prob(chain, at)
        lossless_prob = chain.ratio(at) if chain.temperature else 0.0
        if prob <= lossless_prob:
            return False
        return prob >= 1 or chain._sampler.flip((prob - lossless_prob) / (1 - lossless_prob))

    def _accept_prob(self, chain: DraftChain, at: int) -> float:
        try:
            prob: object = self.rule.accepts(chain, at)
        except MtpsimError:
            raise
        except Exception as error:  # a user's rule may raise anything
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise MtpsimError(f"rule {self.name} failed in accepts: {cause}; mend it") from error
        if not isinstance(prob, Real | np.bool_) or not float(prob) >= 0:
            raise MtpsimError(f"rule {self.name} returned {repr(prob)[:40]}; return True, False or a probability")
        return float(prob)
