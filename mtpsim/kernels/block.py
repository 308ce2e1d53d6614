"""A Llama-style transformer block on the kernels. The tuned runner and the heads are built from it."""

from dataclasses import dataclass

import numpy as np

from mtpsim.kernels.attention import CAUSAL, EVERYTHING, append, attend, rotate
from mtpsim.kernels.linear import Matrix
from mtpsim.kernels.rowwise import add_and_norm, norm_heads, swiglu


class Rotary:
    """Cosines and sines by position, from angles rounded to float32 as transformers rounds them."""

    def __init__(self, frequencies: np.ndarray) -> None:
        self._frequencies = frequencies.astype(np.float32)
        self._table = np.empty((0, 2, len(frequencies)), np.float32)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """[rows, cos and sin, head size / 2]"""
        if (last := int(positions.max())) >= len(table := self._table):
            angles = (np.arange(2 * last + 256, dtype=np.float32)[:, None] * self._frequencies).astype(np.float64)
            self._table = table = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
        return table.take(positions, axis=0)


@dataclass(frozen=True)
class Block:
    attention_in: Matrix  # queries, then keys and values if the block has its own
    attention_out: Matrix
    ffn_norm: np.ndarray
    ffn_in: Matrix  # gates, then ups
    ffn_out: Matrix
    next_norm: np.ndarray  # the norm that comes after the block
    slots: np.ndarray  # the cache slots that its KV heads stand for
    head_size: int
    eps: float
    attention_bias: np.ndarray | None = None  # for `attention_in`
    head_norms: np.ndarray | None = None  # [query heads, then key heads; head size]
    window: int = EVERYTHING

    def project(self, normed: np.ndarray, turns: np.ndarray, spans: np.ndarray) -> np.ndarray:
        """The rotated queries. A block with keys and values of its own also writes those to the cache."""
        projected, query_size = self.attention_in(normed), self.attention_out.k
        own_cache = self.attention_in.n > query_size
        if self.attention_bias is not None:
            projected[:, : len(self.attention_bias)] += self.attention_bias
        if self.head_norms is not None:
            norm_heads(projected, self.head_norms, self.eps)
        rotate(projected, query_size // self.head_size + own_cache * len(self.slots), turns)
        if own_cache:
            append(projected, query_size, self.slots, self.head_size, spans)
        return projected

    def attend(self, queries: np.ndarray, spans: np.ndarray, sights: np.ndarray = CAUSAL) -> np.ndarray:
        group = self.attention_out.k // (self.head_size * len(self.slots))
        mixed: np.ndarray = attend(queries, group, self.slots, self.head_size, spans, sights, self.window)
        return mixed

    def finish(
        self, stream: np.ndarray, queries: np.ndarray, spans: np.ndarray, sights: np.ndarray = CAUSAL
    ) -> np.ndarray:
        """Add attention and the feed-forward layer to `stream`, in place. Returns it under `next_norm`."""
        mixed = self.attend(queries, spans, sights)
        normed = add_and_norm(stream, self.attention_out(mixed), self.ffn_norm, self.eps)
        update = self.ffn_out(swiglu(self.ffn_in(normed), self.ffn_out.k))
        result: np.ndarray = add_and_norm(stream, update, self.next_norm, self.eps)
        return result
