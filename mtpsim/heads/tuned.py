"""A head's draft steps on the CPU kernels, with its weights left in int8."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtpsim.heads.engines import MOST_DRAFT_ROWS
from mtpsim.heads.store import StoredHead
from mtpsim.kernels.block import Block
from mtpsim.kernels.cache import PanelCache, places_in
from mtpsim.kernels.linear import Matrix
from mtpsim.kernels.program import Program, Rows
from mtpsim.kernels.rotary import Rotary, turns_in
from mtpsim.kernels.rowwise import add_and_norm, norm
from mtpsim.targets.base import Cache, read_heads
from mtpsim.targets.tuned import TunedCache


class _Weights:
    """Those whose names start with `prefix`."""

    def __init__(self, stored: StoredHead, prefix: str, slots: np.ndarray) -> None:
        def gains(name: str) -> np.ndarray:
            return stored.tensors[f"{prefix}{name}_norm.weight"].numpy().copy()

        def matrix(name: str) -> Matrix:
            weight = f"{prefix}{name}.weight"
            return Matrix.exact(stored.tensors[weight], scales=stored.tensors[f"{weight}_scales"])

        self.state_norm, self.token_norm, self.attention_norm = gains("state"), gains("token"), gains("attention")
        self.merge, self.fuse = matrix("merge"), matrix("fuse") if stored.design.inputs and not prefix else None
        self.block = Block(
            attention_in=matrix("attention_in"),
            attention_out=matrix("attention_out"),
            ffn_norm=gains("ffn"),
            ffn_in=matrix("ffn_in"),
            ffn_out=matrix("ffn_out"),
            next_norm=gains("final"),
            slots=slots,
            head_size=stored.design.head_size,
            eps=stored.design.eps,
        )


class _Step:
    """A draft step's program. Rows that are wanted only for their keys and values stop after its front."""

    def __init__(self, weights: _Weights, fuse: Matrix | None) -> None:
        block, width, eps = weights.block, weights.merge.n, weights.block.eps
        self.program = program = Program()
        self.states, self.embeddings = program.rows("states", width), program.rows("embeddings", width)
        self.places, self.turns = places_in(program), turns_in(program, block.head_size)
        joined = norm(program, self.states, weights.state_norm, eps, program.rows("joined", 2 * width))
        norm(program, self.embeddings, weights.token_norm, eps, joined, column=width)
        self.stream, self.streams = weights.merge.times(program, joined, "stream"), None
        if fuse is None:
            normed = norm(program, self.stream, weights.attention_norm, eps, program.rows("normed", width))
        else:
            self.streams = program.rows("streams", fuse.k)
            update = fuse.times(program, self.streams, "update")
            normed = add_and_norm(program, self.stream, update, weights.attention_norm, eps, self.stream)
        self.queries, half = block.project(program, normed), len(program)
        self.output = block.finish(program, self.stream, self.queries, self.stream)
        self.front, self.back = slice(half), slice(half, None)


class TunedEngine:
    def __init__(self, stored: StoredHead, target_kv_heads: int) -> None:
        design = self._design = stored.design
        slots = [layer * target_kv_heads + head for layer, head in design.reads] or range(design.kv_heads)
        self._slots = np.array(slots)
        prefixes = ["", *(f"later.{index}." for index in range(design.blocks - 1))]
        blocks = [_Weights(stored, prefix, self._slots) for prefix in prefixes]
        self._steps = [_Step(blocks[0], blocks[0].fuse), *(_Step(block, None) for block in blocks[1:] or blocks)]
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
        inputs = self._inputs(step, states, embeddings, np.arange(first + 1, self._length + 1), [0] * len(states))
        if step.streams is not None:
            assert streams is not None
            inputs[step.streams] = streams.flatten(1).numpy()
        if len(states) == 1:
            return torch.from_numpy(step.program.run(inputs)[step.output])
        front = step.program.run(inputs, step.front)
        last = {step.stream: front[step.stream][-1:], step.queries: front[step.queries][-1:]}
        last[step.places] = self._panels.places(self._length - 1, 1)
        return torch.from_numpy(step.program.run(last, step.back)[step.output])

    def extend(self, states: Tensor, embeddings: Tensor, step: int, lines: Sequence[int]) -> Tensor:
        own, seen = self._steps[min(step, len(self._steps) - 1)], self._design.cache == "growing"
        positions = np.full(len(states), self._length + step)
        inputs = self._inputs(own, states, embeddings, positions, lines if seen else [0] * len(lines))
        return torch.from_numpy(own.program.run(inputs)[own.output])

    def _copy_of(self, recorded: Cache) -> PanelCache:
        """In a replay the target's cache is a record, which only grows."""
        size, first = self._design.head_size, self._copied
        panels = self._panels if first else PanelCache(int(self._slots.max()) + 1, size, self._capacity)
        keys, values, _ = read_heads(recorded, self._design.reads)
        panels.write(self._slots, first, keys[first:].numpy(), values[first:].numpy())
        self._copied = len(keys)
        return panels

    def _inputs(
        self, step: _Step, states: Tensor, embeddings: Tensor, positions: np.ndarray, lines: Sequence[int]
    ) -> dict[Rows, np.ndarray]:
        """A head with its own cache writes these rows to the end of it. With the target's, nothing is written."""
        sights = [(self._length, line) for line in lines]
        places = self._panels.places(self._end * self._design.own_cache, len(lines), sights)
        self._end += len(lines)
        turns = self._rotary.at(positions)
        return {
            step.states: states.numpy(),
            step.embeddings: embeddings.numpy(),
            step.places: places,
            step.turns: turns,
        }

    def set_output_rows(self, first: int, rows: Tensor, scales: Tensor) -> None:
        self._output = self._output.with_rows(first, rows, scales)

    def logits(self, outputs: Tensor) -> np.ndarray:
        return self._output(outputs.numpy())
