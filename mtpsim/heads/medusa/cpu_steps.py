"""Medusa's draft steps on the CPU kernels, with its weights left in int8 as the other heads' are."""

from collections.abc import Sequence

import numpy as np

from mtpsim.engine.drafter import Context
from mtpsim.heads.steppers import Branches
from mtpsim.heads.store import StoredHead


class _Memory:
    state: np.ndarray  # the target's, at the round's start


class CpuStepper:
    def __init__(self, stored: StoredHead) -> None:
        names = [f"layers.{index}" for index in range(stored.design.blocks)]
        self._layers = [(stored.matrix(f"{name}.weight"), stored.tensors[f"{name}.bias"].numpy()) for name in names]

    def new_memory(self, context: Context) -> _Memory:
        return _Memory()

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> np.ndarray:
        for memory, context in zip(memories, contexts, strict=True):
            memory.state = context.states.numpy()[-1]
        return self._guesses(0, memories)

    def extend(self, branches: Sequence[Branches]) -> np.ndarray:
        guesses = self._guesses(branches[0].ancestors[0].bit_count(), [branch.memory for branch in branches])
        return guesses.repeat([len(branch.tokens) for branch in branches], 0)

    def _guesses(self, index: int, memories: Sequence[_Memory]) -> np.ndarray:
        matrix, bias = self._layers[index]
        states = np.array([memory.state for memory in memories])
        half = (matrix(states) + bias) / 2
        guesses: np.ndarray = states + half * (1 + np.tanh(half))  # SiLU, in a form that cannot overflow
        return guesses
