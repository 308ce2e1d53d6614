"""`mtp+lookup`: a head and the context lookup together. It is a hybrid, and never stands for MTP."""

import numpy as np

from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.lookup import longest_match

# The lookup's confidence, by the length of its match from 1. experiments/hybrid_weights.py fits these.
LOOKUP_WEIGHTS = (0.02, 0.15, 0.27, 0.35, 0.41, 0.69)


class HybridDrafter(HeadDrafter):
    """Each draft comes from a mixture: the lookup's token with its weight, and the head's distribution with the rest.

    So a long match overrules the head, and a short one only tips a close call. Either way the head takes the next step.
    """

    def weigh(self, logits: np.ndarray, vocabulary: np.ndarray, text: str) -> np.ndarray:
        size, position = longest_match(text)
        if not size:
            return logits
        weight, looked_up, mixed = LOOKUP_WEIGHTS[size - 1], vocabulary == ord(text[position]), logits - logits.max()
        mixed[looked_up] = np.log(np.exp(mixed[looked_up]) + np.exp(mixed).sum() * weight / (1 - weight))
        return np.asarray(mixed)
