"""Medusa's draft steps on the CPU kernels, with its weights left in int8 as the other heads' are."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.cpu import Packer
from mtpsim.heads.steppers import Branches


class _Memory:
    state: np.ndarray  # the target's, at the round's start


class MedusaStepper:
    def __init__(self, depth: int, tensors: Mapping[str, Tensor]) -> None:
        packer = Packer(tensors)
        names = [f"layers.{index}" for index in range(depth)]
        self._layers = [(packer.matrix(name), packer.vector(name, part="bias")) for name in names]

    def new_memory(self, context: Context) -> _Memory:
        return _Memory()

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> np.ndarray:
        for memory, context in zip(memories, contexts, strict=True):
            memory.state = context.states.numpy()[-1]
        return self._step(0, memories)

    def extend(self, branches: Sequence[Branches]) -> np.ndarray:
        draft_states = self._step(branches[0].ancestors[0].bit_count(), [branch.memory for branch in branches])
        return draft_states.repeat([len(branch.tokens) for branch in branches], 0)

    def _step(self, index: int, memories: Sequence[_Memory]) -> np.ndarray:
        matrix, bias = self._layers[index]
        states = np.array([memory.state for memory in memories])
        half = (matrix(states) + bias) / 2
        draft_states: np.ndarray = states + half * (1 + np.tanh(half))  # SiLU, in a form that cannot overflow
        return draft_states
