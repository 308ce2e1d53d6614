"""`--verify block`: block verification (Sun et al., 2024), which judges a chain as a whole.

A draft that the target finds unlikely may still be kept, if the drafts after it make up for that. With p and q the
target's and the drafter's distributions after i drafts, the weight of the first i + 1 drafts is

    w[i + 1] = min(1, w[i] * p(x) / q(x)),  w[0] = 1

and that is the probability that at least so many are kept.
"""

from collections.abc import Sequence

import numpy as np

from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.engine.verifier import Coupling, ReplayableVerifier, accept_ratio, residual


class BlockVerifier(ReplayableVerifier):
    def verify_sampled(self, logits: np.ndarray, drafts: Sequence[Draft], sampler: Sampler) -> list[int]:
        tokens = [draft.token for draft in drafts]
        weights = [1.0]
        target_probs = [sampler.target_probs(row) for row in logits[:-1]]
        for draft, probs in zip(drafts, target_probs, strict=True):
            weights.append(min(1.0, weights[-1] * accept_ratio(probs, draft)))

        # Each prefix has a coin of its own, and the longest whose coin comes up is kept. So begin with the longest.
        if sampler.flip(weights[-1]):
            return [*tokens, sampler.choose(logits[-1])]
        for kept in reversed(range(len(drafts))):
            rest = residual(weights[kept] * target_probs[kept], drafts[kept])
            mass = float(rest.sum())
            if weights[kept] == 1 or sampler.flip(mass / (mass + 1 - weights[kept])):
                break
        return [*tokens[:kept], sampler.draw(rest if mass else target_probs[kept])]  # only rounding leaves no mass

    def couple(self, target_probs: np.ndarray, draft_probs: np.ndarray, index: int, carry: float) -> Coupling:
        """Tokens x[1..i] are emitted with probability p(x[1..i]), and as accepted drafts with q(x[1..i]) * w[i]."""
        weighted = carry * float(target_probs[index])
        drafted = float(draft_probs[index])
        rejected = np.maximum(draft_probs - carry * target_probs, 0)
        return (
            Coupling(1.0, rejected, weighted / drafted)
            if drafted >= weighted
            else Coupling(drafted / weighted, rejected, 1.0)
        )
