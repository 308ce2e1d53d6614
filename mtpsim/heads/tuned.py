"""A head's draft steps on the CPU kernels, with its weights left in int8."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtpsim.heads.engines import MOST_DRAFT_ROWS
from mtpsim.heads.store import StoredHead
from mtpsim.kernels.attention import PanelCache, append
from mtpsim.kernels.block import Block, Rotary
from mtpsim.kernels.linear import Matrix
from mtpsim.kernels.rowwise import rms_norm
from mtpsim.targets.base import Cache, read_heads
from mtpsim.targets.tuned import TunedCache


def _matrix(stored: StoredHead, name: str) -> Matrix:
    return Matrix.exact(stored.tensors[f"{name}.weight"], scales=stored.tensors[f"{name}.weight_scales"])


class _Step:
    """The weights whose names start with `prefix`."""

    def __init__(self, stored: StoredHead, prefix: str, slots: np.ndarray) -> None:
        def norm(name: str) -> np.ndarray:
            return stored.tensors[f"{prefix}{name}_norm.weight"].numpy().copy()

        self.state_norm, self.token_norm, self.attention_norm = norm("state"), norm("token"), norm("attention")
        self.merge = _matrix(stored, f"{prefix}merge")
        self.block = Block(
            attention_in=_matrix(stored, f"{prefix}attention_in"),
            attention_out=_matrix(stored, f"{prefix}attention_out"),
            ffn_norm=norm("ffn"),
            ffn_in=_matrix(stored, f"{prefix}ffn_in"),
            ffn_out=_matrix(stored, f"{prefix}ffn_out"),
            next_norm=norm("final"),
            slots=slots,
            head_size=stored.design.head_size,
            eps=stored.design.eps,
        )


class TunedEngine:
    def __init__(self, stored: StoredHead, target_kv_heads: int) -> None:
        design = self._design = stored.design
        slots = np.array([layer * target_kv_heads + head for layer, head in design.reads] or range(design.kv_heads))
        prefixes = ["", *(f"later.{index}." for index in range(design.blocks - 1))]
        self._steps = [_Step(stored, prefix, slots) for prefix in prefixes]
        self._fuse = _matrix(stored, "fuse") if design.inputs else None
        self._rotary = Rotary(stored.tensors["frequencies"].numpy())
        self._output = Matrix.exact(torch.zeros(1, design.width, dtype=torch.int8))

    def reset(self, capacity: int) -> None:
        self._capacity, self._copied = capacity, 0
        if self._design.own_cache:
            self._panels = PanelCache(self._design.kv_heads, self._design.head_size, capacity + MOST_DRAFT_ROWS)

    def begin(self, states: Tensor, streams: Tensor | None, embeddings: Tensor, first: int, cache: Cache) -> Tensor:
        if not self._design.own_cache:
            self._panels = cache.panels if isinstance(cache, TunedCache) else self._copy_of(cache)
        step, self._length, self._end = self._steps[0], first + len(states), first
        stream = self._merged(step, states, embeddings)
        if self._fuse is not None and streams is not None:
            stream += self._fuse(streams.flatten(1).numpy())[:, : self._design.width]
        queries = self._queries(step, stream, np.arange(first + 1, self._length + 1))
        return self._finish(step, stream[-1:], queries[-1:], [0])

    def extend(self, states: Tensor, embeddings: Tensor, step: int, lines: Sequence[int]) -> Tensor:
        weights = self._steps[min(step, len(self._steps) - 1)]
        stream = self._merged(weights, states, embeddings)
        queries = self._queries(weights, stream, np.full(len(states), self._length + step))
        return self._finish(weights, stream, queries, lines if self._design.cache == "growing" else [0] * len(lines))

    def _copy_of(self, recorded: Cache) -> PanelCache:
        """In a replay the target's cache is a record, which only grows."""
        slots, size, first = self._steps[0].block.slots, self._design.head_size, self._copied
        panels = self._panels if first else PanelCache(int(slots.max()) + 1, size, self._capacity)
        keys, values, _ = read_heads(recorded, self._design.reads)
        rows = torch.cat([keys[first:].flatten(1), values[first:].flatten(1)], 1)
        append(rows.numpy(), 0, slots, size, np.array([panels.span(0, len(rows), first)]))
        self._copied += len(rows)
        return panels

    def _merged(self, step: _Step, states: Tensor, embeddings: Tensor) -> np.ndarray:
        inputs = (states, step.state_norm), (embeddings, step.token_norm)
        joined = np.concatenate([rms_norm(x.numpy(), weight, self._design.eps) for x, weight in inputs], 1)
        return np.ascontiguousarray(step.merge(joined)[:, : self._design.width])

    def _queries(self, step: _Step, stream: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """A head with its own cache also writes these rows to the end of it. With the target's, nothing is written."""
        written = self._panels.span(0, len(stream) * self._design.own_cache, self._end * self._design.own_cache)
        self._end += len(stream)
        normed = rms_norm(stream, step.attention_norm, self._design.eps)
        return step.block.project(normed, self._rotary.at(positions), np.array([written]))

    def _finish(self, step: _Step, stream: np.ndarray, queries: np.ndarray, lines: Sequence[int]) -> Tensor:
        sights, read = np.array([(self._length, line) for line in lines]), self._panels.span(0, len(lines), 0)
        return torch.from_numpy(step.block.finish(stream, queries, np.array([read]), sights))

    def set_output_rows(self, first: int, rows: Tensor, scales: Tensor) -> None:
        self._output = self._output.with_rows(first, rows, scales)

    def logits(self, outputs: Tensor) -> np.ndarray:
        return self._output(outputs.numpy())[:, : self._output.n]
