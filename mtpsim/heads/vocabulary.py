"""The draft vocabulary: a head's common tokens, then those of the text in the order in which they appear.

Scoring the whole output matrix would cost a head more than its block does. Leaving tokens out can lower acceptance,
but it cannot change the output. Training, replay and live drafting all score through this class.
"""

import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mtpsim.heads.products import linear
from mtpsim.heads.steppers import DraftStates
from mtpsim.targets.base import quantise
from mtpsim.targets.logits import Logits, as_logits
from mtpsim.targets.model import Model

ROWS_AT_ONCE = 256  # fresh memory is slow to touch, so float rows are made a few at a time


# From the logits of some tokens, and the text before them `as_string`, to the logits to draft from
LogitsProcessor = Callable[[Logits, np.ndarray, str], Logits]


def as_string(tokens: Sequence[int]) -> str:
    """A character for each token, since a string search runs in C."""
    encoding = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"
    return array("I", tokens).tobytes().decode(encoding, "surrogatepass")


def narrowest(weight: Tensor) -> Tensor:
    """In 16 bits if that loses nothing, since a draft step takes as long as reading its weights does."""
    if weight.itemsize <= 2:
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight.float()


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


class DraftVocabulary:
    """This one is for many rows at once, as in replay. Its rows of the output matrix are rounded to int8."""

    def __init__(self, target: Model, common: Iterable[int], size: int = sys.maxsize) -> None:
        """It takes in no token from `size` on."""
        self._output = target.output_layer
        self._known = set[int]()
        self._size = size
        self.tokens = np.empty(0, np.int64)
        self._rows = list[Tensor]()
        self.add(common)

    def copy(self) -> Self:
        """For one sequence to add its tokens to."""
        twin = copy(self)
        twin._known = set(self._known)
        twin._rows = list(self._rows)
        return twin

    def add(self, text: Iterable[int]) -> None:
        new = [token for token in dict.fromkeys(text) if token not in self._known and token < self._size]
        if new:
            self._add_rows(new)
            self.tokens = np.append(self.tokens, new)
            self._known.update(new)

    def sizes_along(self, text: list[int]) -> list[int]:
        """Add a whole text. After its first n tokens, a round could draft the first sizes[n] of `tokens`."""
        known = set(self._known)
        sizes = [len(self._known)]
        for token in text:
            if token < self._size:
                known.add(token)
            sizes.append(len(known))
        self.add(text)
        return sizes

    def lacking(self, answer: Sequence[int], prompt: Sequence[int]) -> list[bool]:
        """For each token of an answer, whether it is neither here nor in the text before it."""
        seen = set(prompt)
        lacks = []
        for token in answer:
            lacks.append(token not in self._known and token not in seen)
            seen.add(token)
        return lacks

    def logits(self, draft_states: DraftStates) -> Logits:
        """[rows, len(tokens)]"""
        products = torch.cat([torch.as_tensor(draft_states) @ rows.T for rows in self._rows], 1)
        return as_logits(self._output.finish(products, self.tokens))

    def logits_by_row(self, draft_states: DraftStates, copies: Sequence[Self]) -> list[Logits]:
        """For a batch: each row's logits over its own sequence's copy of this vocabulary."""
        states = torch.as_tensor(draft_states)
        rows = []
        for state, common, own in zip(states, states @ self._rows[0].T, copies, strict=True):
            products = torch.cat([common, *(added @ state for added in own._rows[1:])])
            rows.append(as_logits(self._output.finish(products, own.tokens)))
        return rows

    def _add_rows(self, tokens: list[int]) -> None:
        rows, scales = self._quantised(tokens)
        self._rows[1:] = [torch.cat([*self._rows[1:], rows * scales[:, None]])]

    def _quantised(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        parts = (tokens[at : at + ROWS_AT_ONCE] for at in range(0, len(tokens), ROWS_AT_ONCE))
        rows, scales = zip(*(quantise(self._output.rows(part)) for part in parts), strict=True)
        return torch.cat(rows), torch.cat(scales)


class PackedVocabulary(DraftVocabulary):
    """For a few rows at a time, on the CPU kernels. The rows stay in int8."""

    _common: Any = None  # an ExtendedMatrix, which its copies share
    _added: Any = None  # an Extension

    def copy(self) -> Self:
        twin = super().copy()
        twin._added = self._added.copy()
        return twin

    def logits(self, draft_states: DraftStates) -> Logits:
        return self._finished(self._common(np.asarray(draft_states), [self._added] * len(draft_states)))

    def logits_by_row(self, draft_states: DraftStates, copies: Sequence[Self]) -> list[Logits]:
        products = self._common(np.asarray(draft_states), [own._added for own in copies])
        return [own._finished(products[row, : len(own.tokens)]) for row, own in enumerate(copies)]

    def _finished(self, products: np.ndarray) -> Logits:
        if self._output.is_linear:
            return products
        return as_logits(self._output.finish(torch.from_numpy(products), self.tokens))

    def _add_rows(self, tokens: list[int]) -> None:
        from mtpsim.kernels.decode.extended import ExtendedMatrix, Extension
        from mtpsim.kernels.decode.linear import Matrix

        rows, scales = self._quantised(tokens)
        if self._common is None:
            self._common = ExtendedMatrix(Matrix.exact(rows, scales=scales))
            self._added = Extension(Matrix.exact(rows[:0]))
        else:
            self._added = Extension(self._added.matrix.with_rows(self._added.matrix.n, rows, scales))


class TrainingVocabulary(DraftVocabulary):
    """For a batch's loss, with gradients. Its text is given at once, with the common tokens."""

    def scores(self, states: Tensor) -> Tensor:
        return self._output.finish(linear(states, self._rows[0]), self.tokens)

    def _add_rows(self, tokens: list[int]) -> None:
        rows = self._output.rows(tokens)
        # Without a cap, a shift of all rows changes no distribution, and centred ones lose less to rounding.
        self._rows = [rows if self._output.cap else rows - rows.mean(0)]


class FixedVocabulary(DraftVocabulary):
    """Some tokens, or else all of the target's, under a function that scores it. It takes in no token from the text."""

    def __init__(self, target: Model, score: Callable[[Tensor], Tensor], tokens: np.ndarray | None = None) -> None:
        self.tokens = np.arange(target.tokenizer.size) if tokens is None else tokens  # without rows that only pad it
        self._score = score

    def copy(self) -> Self:
        return self

    def add(self, text: Iterable[int]) -> None:
        pass

    def sizes_along(self, text: list[int]) -> list[int]:
        return [len(self.tokens)] * (len(text) + 1)

    def lacking(self, answer: Sequence[int], prompt: Sequence[int]) -> list[bool]:
        return list(np.isin(answer, self.tokens, invert=True).tolist())

    def logits_by_row(self, draft_states: DraftStates, copies: Sequence[Self]) -> list[Logits]:
        return list(self.logits(draft_states))

    @torch.no_grad()
    def logits(self, draft_states: DraftStates) -> Logits:
        return as_logits(self._score(torch.as_tensor(draft_states))[:, : len(self.tokens)].contiguous())


class MatrixVocabulary(FixedVocabulary):
    """That of a head with an output matrix of its own, which has a row for each of `tokens`."""

    def __init__(
        self,
        target: Model,
        tokens: Tensor,
        matrix: Tensor,
        dtype: torch.dtype,
        scale: float = 1.0,
        cap: float | None = None,
        row_scales: Tensor | None = None,
    ) -> None:
        """An int8 matrix comes with `row_scales`."""
        known = tokens < target.tokenizer.size
        if not known.all():
            matrix = matrix[known]
            row_scales = None if row_scales is None else row_scales[known]
        self.tokens = tokens[known].numpy()
        self._scale = scale
        self._cap = cap
        self._packed = None
        if target.has_kernels and dtype == torch.float32:
            from mtpsim.kernels.decode.linear import Matrix  # numba is slow to import

            self._packed = Matrix.exact(narrowest(matrix), scales=row_scales)
        else:
            self._matrix = (matrix if row_scales is None else matrix * row_scales[:, None]).to(target.device, dtype)

    def logits(self, draft_states: DraftStates) -> Logits:
        if self._packed is None:
            products = (torch.as_tensor(draft_states).to(self._matrix.dtype) @ self._matrix.T).float()
            return as_logits(capped(self._scale * products, self._cap))
        # In numpy. On so many values torch would wake its threads, which then spin beside those of the kernels.
        logits: np.ndarray = self._scale * self._packed(np.asarray(draft_states))
        return self._cap * np.tanh(logits / self._cap) if self._cap else logits
