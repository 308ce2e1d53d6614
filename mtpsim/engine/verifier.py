"""The interface of a verification rule: which of a chain's drafts are kept, and which token follows them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtpsim import registry
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.targets.logits import Logits, on_host


class Coupling(NamedTuple):
    """How a rule's draft at one position relates to the token that the target emitted there."""

    accept_prob: float  # that the token came from an accepted draft
    rejected: np.ndarray  # otherwise, the weights from which the rejected draft was drawn
    carry: float  # for the next position of the round


class Withheld(NamedTuple):
    """A draft that was drawn for a place in the chain, which the drafter then left empty or gave to a fixed token."""

    place: int
    draft: Draft


class Verifier(ABC):
    """A lossless rule. Its output follows the target's distribution, whatever the drafts are."""

    def verify(self, logits: Logits, drafts: Sequence[Draft], sampler: Sampler) -> list[int]:
        """The accepted drafts, then the bonus token, which is the target's own.

        `logits` has a row for each draft and one more.
        """
        if sampler.settings.temperature and drafts:
            return self.verify_sampled(on_host(logits), drafts, sampler)
        emitted = [sampler.choose(logits[0])]
        for draft, row in zip(drafts, logits[1:], strict=True):
            if draft.token != emitted[-1]:
                break
            emitted.append(sampler.choose(row))
        return emitted

    def verify_chain(
        self, logits: Logits, drafts: Sequence[Draft], withheld: Withheld | None, sampler: Sampler
    ) -> list[int]:
        """`verify`, which also tests a withheld draft.

        A drafter may have withheld it because of its token, and testing only the draws that it liked would bend the
        output. The chain goes on past that place if the token that comes out is the one that stands there.
        """
        if withheld is None:
            return self.verify(logits, drafts, sampler)
        place = withheld.place
        rows = [*range(place + 1), place]  # no row follows the withheld draft, so the token after it is thrown away
        emitted = self.verify(logits[rows], [*drafts[:place], withheld.draft], sampler)[: place + 1]
        if place < len(drafts) and emitted[place:] == [drafts[place].token]:
            emitted += self.verify(logits[place + 1 :], drafts[place + 1 :], sampler)
        return emitted

    @abstractmethod
    def verify_sampled(self, logits: np.ndarray, drafts: Sequence[Draft], sampler: Sampler) -> list[int]:
        """`verify` above temperature 0. At 0, every rule keeps the drafts that equal the target's choices."""


class ReplayableVerifier(Verifier):
    """A rule that a sweep can replay. Any other runs only with --live."""

    @abstractmethod
    def couple(self, target_probs: np.ndarray, draft_probs: np.ndarray, index: int, carry: float) -> Coupling:
        """Given that all earlier drafts of the round were accepted. `carry` is 1 at a round's first position.

        Both distributions are over the draft's vocabulary, which has the emitted token at `index`.
        """


def verifier_named(name: str) -> Verifier:
    verifier: Verifier = registry.load(registry.VERIFIERS, name)()
    return verifier


def accept_ratio(target_probs: np.ndarray, draft: Draft) -> float:
    """p(x) / q(x)"""
    return float(target_probs[draft.token] / (1.0 if draft.probs is None else draft.probs[draft.token]))


def residual(target_probs: np.ndarray, draft: Draft) -> np.ndarray:
    """max(p - q, 0), not normalised."""
    if draft.probs is not None:
        surplus: np.ndarray = np.maximum(target_probs - draft.probs, 0)
        return surplus
    rest = target_probs.copy()
    rest[draft.token] = 0
    return rest
