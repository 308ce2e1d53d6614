"""`--verify token`: speculative sampling, which tests one draft after another (Leviathan et al.; Chen et al., 2023)."""

from collections.abc import Sequence

import numpy as np

from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.verifier import Coupling, ReplayableVerifier, accept_ratio, residual


def replacement(target_probs: np.ndarray, rejected: Draft, sampler: Sampler) -> int:
    rest = residual(target_probs, rejected)
    return sampler.draw(rest if rest.any() else target_probs)  # only rounding leaves no rest


class TokenVerifier(ReplayableVerifier):
    def verify_sampled(self, logits: np.ndarray, drafts: Sequence[Draft], sampler: Sampler) -> list[int]:
        accepted: list[int] = []
        for draft, row in zip(drafts, logits, strict=False):
            target_probs = sampler.target_probs(row)
            if not sampler.flip(min(1.0, accept_ratio(target_probs, draft))):
                return [*accepted, replacement(target_probs, draft, sampler)]
            accepted.append(draft.token)
        return [*accepted, sampler.choose(logits[-1])]

    def couple(self, target_probs: np.ndarray, draft_probs: np.ndarray, index: int, carry: float) -> Coupling:
        """The target emits x with probability p(x), and min(p(x), q(x)) of that is through an accepted draft."""
        accept_prob = min(1.0, draft_probs[index] / target_probs[index])
        return Coupling(accept_prob, np.maximum(draft_probs - target_probs, 0), carry)
