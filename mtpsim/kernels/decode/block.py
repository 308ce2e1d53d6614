"""A Llama-style transformer block, as stages of a program. The tuned runner and the heads are built from it."""

from dataclasses import dataclass

import numpy as np

from mtpsim.kernels.decode.attention import EVERYTHING, attend
from mtpsim.kernels.decode.kv_cache import append
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rotary import rotate
from mtpsim.kernels.decode.rowwise import add_and_norm, swiglu
from mtpsim.kernels.runtime.program import Program, Rows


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
    sees_ahead: bool = False  # to the later rows of its pass, as in a block drafter

    def project(self, program: Program, normed: Rows) -> Rows:
        """The rotated queries. A block with keys and values of its own also writes those to the cache."""
        projected = self.attention_in.times(program, normed, "projected")
        query_size = self.attention_out.k
        own_cache = self.attention_in.n > query_size
        heads = query_size // self.head_size + own_cache * len(self.slots)
        rotate(program, projected, heads, self.head_size, self.attention_bias, self.head_norms, self.eps)
        if own_cache:
            append(program, projected, query_size, self.slots, self.head_size)
        return projected

    def attend(self, program: Program, queries: Rows) -> Rows:
        group = self.attention_out.k // (self.head_size * len(self.slots))
        return attend(program, queries, group, self.slots, self.head_size, self.window, self.sees_ahead)

    def finish(self, program: Program, stream: Rows, queries: Rows, total: Rows) -> Rows:
        """Write `stream` plus attention and the feed-forward layer into `total`. Returns that under `next_norm`."""
        update = self.attention_out.times(program, self.attend(program, queries), "update")
        normed = add_and_norm(program, stream, update, self.ffn_norm, self.eps, total)
        gated = swiglu(program, self.ffn_in.times(program, normed, "gates"), self.ffn_out.k)
        update = self.ffn_out.times(program, gated, "update")
        return add_and_norm(program, total, update, self.next_norm, self.eps, total)
