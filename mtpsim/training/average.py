"""The mean of a head's weights along its training, which is what is judged and stored.

The latest weights know the text in the pool by heart, and have forgotten much that came before. Their mean has not.
"""

from copy import deepcopy

import torch
from torch import Tensor

from mtpsim.heads.base import Head


class WeightAverage:
    def __init__(self, head: Head) -> None:
        self._latest, self.weights = head, dict[str, Tensor]()

    @torch.no_grad()
    def take_in(self, earlier: int) -> None:
        """Add the latest weights, after so many others. The nth count n (n + 1) times, so the end is free to move."""
        for name, weight in self._latest.named_parameters():
            if earlier:
                self.weights[name].lerp_(weight, 3 / (earlier + 3))
            else:
                self.weights[name] = weight.clone()

    def head(self) -> Head:
        """A copy of the head, with the mean weights if there are any yet."""
        head = deepcopy(self._latest)
        head.load_state_dict(self.weights, strict=False)
        return head
