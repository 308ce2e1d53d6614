"""From logits to tokens, for the target and for drafters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.settings import Settings
from mtpsim.targets.logits import Logits, on_host


@dataclass(frozen=True)
class Draft:
    """A proposed token, and the distribution over the vocabulary that it was drawn from.

    `probs` is None for a token that was not drawn at random.
    """

    token: int
    probs: np.ndarray | None = None


# What logits that are not finite give. It is a real token, so that a drafter can go on, but the chain ends before it.
NO_DRAFT = Draft(0)
NOT_FINITE = "its logits are not finite"


def best_index(logits: Logits) -> int | None:
    """None if they give no distribution: one is NaN or +inf, or all are -inf. To argmax, NaN is the largest."""
    best = int(logits.argmax())
    return best if math.isfinite(logits[best]) else None


def distribution(logits: Logits, settings: Settings) -> np.ndarray:
    """Temperature, then top-k, then top-p, as in transformers. Tokens that tie at a cut all stay."""
    if isinstance(logits, Tensor):
        return on_host(_distribution_on_device(logits, settings))
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the largest to -inf, as it should
        probs: np.ndarray = np.exp((logits.astype(np.float64) - logits.max()) / settings.temperature)
    if 0 < settings.top_k < len(probs):
        probs[probs < np.partition(probs, -settings.top_k)[-settings.top_k]] = 0
    if settings.top_p < 1:
        descending = np.sort(probs[probs > 0])[::-1]
        mass = descending.cumsum()
        probs[probs < descending[np.searchsorted(mass, settings.top_p * mass[-1])]] = 0
    probs /= probs.sum()
    return probs


def _distribution_on_device(logits: Tensor, settings: Settings) -> Tensor:
    probs = ((logits.double() - logits.max()) / settings.temperature).exp()
    if 0 < settings.top_k < len(probs):
        probs *= probs >= probs.topk(settings.top_k).values[-1]
    if settings.top_p < 1:
        descending = probs.sort(descending=True).values
        mass = descending.cumsum(0)
        probs *= probs >= descending[torch.searchsorted(mass, settings.top_p * mass[-1])]
    return probs / probs.sum()


def _largest_probs(logits: Logits, temperature: float) -> list[float]:
    if isinstance(logits, Tensor):
        return (logits / temperature).softmax(1).amax(1).tolist()
    return [1 / total for total in np.exp((logits - logits.max(1, keepdims=True)) / temperature).sum(1).tolist()]


def confidence(logits: Logits) -> list[float]:
    """Each row's largest probability at temperature 1."""
    return [round(prob, 4) for prob in _largest_probs(logits, 1)]


def log_likelihood(logits: Logits, tokens: Sequence[int], vocabulary_size: int) -> float:
    """Of a token from each row, at temperature 1, in nats. Ids that only pad the embedding matrix get no mass."""
    chosen = float(logits[list(range(len(tokens))), list(tokens)].sum())
    real = logits[:, :vocabulary_size]
    if isinstance(real, Tensor):
        return chosen - float(real.logsumexp(1).sum())
    best = real.max(1, keepdims=True)  # in numpy, since torch would wake its threads beside the tuned runner's
    return chosen - float(best.sum() + np.log(np.exp(real - best).sum(1)).sum())


def rng_for(prompt: Sequence[int], seed: int, repeat: int) -> np.random.Generator:
    """A prompt's random numbers depend on its text, not on its place in the file. `repeat` tells copies apart."""
    return np.random.default_rng([seed, repeat, len(prompt), *prompt])


def draw(weights: np.ndarray | Tensor, uniform: float) -> int:
    """The index that a number in [0, 1) picks. It never has weight 0."""
    mass = weights.cumsum(0)
    if isinstance(mass, Tensor):
        return int(torch.searchsorted(mass, (1 - uniform) * mass[-1]))
    return int(np.searchsorted(mass, (1 - uniform) * mass[-1]))


class Sampler:
    """The sampling settings and the random numbers of one answer."""

    def __init__(self, settings: Settings, vocabulary_size: int, rng: np.random.Generator) -> None:
        self.settings = settings
        self.vocabulary_size = vocabulary_size
        self.faults: list[str] = []  # of the drafter, in the round under way
        self._rng = rng

    def draft(self, logits: Logits, tokens: np.ndarray | None = None) -> Draft:
        """Draw a draft as the run's settings ask. `tokens` names the logits of a trimmed vocabulary, once each."""
        if tokens is None:
            logits = logits[: self.vocabulary_size]
            tokens = np.arange(len(logits))
        if (best := self.best_draft(logits)) is None:
            return NO_DRAFT
        if not self.settings.samples_drafts:
            return Draft(int(tokens[best]))
        probs = np.zeros(self.vocabulary_size)
        probs[tokens] = distribution(logits, self.settings)
        return Draft(self.draw(probs), probs)

    def best_draft(self, logits: Logits) -> int | None:
        """`best_index` of a drafter's logits. None counts as its fault."""
        if (best := best_index(logits)) is None:
            self.faults.append(NOT_FINITE)
        return best

    def take_fault(self) -> str | None:
        """The drafter's first fault since the last call."""
        fault = self.faults[0] if self.faults else None
        self.faults.clear()
        return fault

    def choose(self, logits: Logits) -> int:
        """The target's token, as plain decoding chooses it."""
        if not self.settings.temperature:
            return self._best_token(logits)
        if isinstance(logits, Tensor):
            self._best_token(logits)
            return self.draw(_distribution_on_device(logits[: self.vocabulary_size], self.settings))
        return self.draw(self.target_probs(logits))

    def target_probs(self, logits: Logits) -> np.ndarray:
        """Ids that only pad the embedding matrix are left out."""
        self._best_token(logits)
        return distribution(logits[: self.vocabulary_size], self.settings)

    def _best_token(self, logits: Logits) -> int:
        """It refuses a target that has none, since whatever was drawn instead would pass for its text."""
        if (best := best_index(logits[: self.vocabulary_size])) is None:
            raise MtpsimError(
                "the target's logits are not finite; give a wider --dtype if it runs in float16, "
                "or else mend its weights or its generation config"
            )
        return best

    def draw(self, weights: np.ndarray | Tensor) -> int:
        return draw(weights, self._rng.random())

    def flip(self, prob: float) -> bool:
        return bool(self._rng.random() < prob)

    @property
    def draft_temperature(self) -> float:
        return float(max(self.settings.temperature or 1.0, 0.05))

    def draft_confidence(self, logits: Logits) -> float:
        """A drafter's own estimate that the target will choose its likeliest token."""
        if self.best_draft(logits) is None:
            return 0.0
        return _largest_probs(logits[None], self.draft_temperature)[0]
