"""A head's draft steps on the CPU kernels, with its weights left in int8."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from mtpsim.engine.drafter import Context
from mtpsim.heads.steppers import MOST_DRAFT_ROWS, MakeStepper, parent_of
from mtpsim.heads.store import StoredHead
from mtpsim.heads.transformer.design import TransformerDesign
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.kv_cache import PanelCache, places_in
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rotary import Rotary, cos_sin_in
from mtpsim.kernels.decode.rowwise import add_and_norm, norm
from mtpsim.kernels.runtime.program import EVERY_STAGE, Program, Rows
from mtpsim.targets.base import read_heads, read_hidden_states
from mtpsim.targets.cpu.runner import TunedCache, TunedRunner
from mtpsim.targets.model import Model
from mtpsim.targets.support import INDEXED, layer_types


class _Weights:
    """Those of one block."""

    def __init__(self, stored: StoredHead, index: int, slots: np.ndarray) -> None:
        def gains(name: str) -> np.ndarray:
            return stored.tensors[f"blocks.{index}.{name}_norm.weight"].numpy().copy()

        def matrix(name: str) -> Matrix:
            return stored.matrix(f"blocks.{index}.{name}.weight")

        self.state_norm, self.token_norm, self.attention_norm = gains("state"), gains("token"), gains("attention")
        self.merge = matrix("merge")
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
        self.places, self.cos_sin = places_in(program), cos_sin_in(program, block.head_size)
        joined = norm(program, self.states, weights.state_norm, eps, program.rows("joined", 2 * width))
        norm(program, self.embeddings, weights.token_norm, eps, joined, column=width)
        self.stream, self.hidden = weights.merge.times(program, joined, "stream"), None
        if fuse is None:
            normed = norm(program, self.stream, weights.attention_norm, eps, program.rows("normed", width))
        else:
            self.hidden = program.rows("hidden", fuse.k)
            update = fuse.times(program, self.hidden, "update")
            normed = add_and_norm(program, self.stream, update, weights.attention_norm, eps, self.stream)
        self.queries, half = block.project(program, normed), len(program)
        self.output = block.finish(program, self.stream, self.queries, self.stream)
        self.front, self.back = slice(half), slice(half, None)


def can_run(stored: StoredHead, target: Model) -> bool:
    """The kernels attend to every position, and rotate all heads alike."""
    frequencies, design = stored.tensors["frequencies"], stored.design
    is_sparse = design.attention_top_k or (design.reads and INDEXED in layer_types(target.checkpoint.config))
    return bool(((frequencies - frequencies[0]).abs() < 1e-6).all()) and not is_sparse


def stepper_maker(stored: StoredHead, target: Model) -> MakeStepper:
    design, runner, per_layer = stored.design, target.runner, target.checkpoint.kv_shape[0]
    slots = np.arange(design.kv_heads)
    if design.reads and isinstance(runner, TunedRunner):  # its cache is read in place
        slots = np.array([layer * per_layer + head for layer, head in design.reads])
    blocks = [_Weights(stored, index, slots) for index in range(design.blocks)]
    fuse = stored.matrix("fuse.weight") if design.inputs else None
    steps = [_Step(blocks[0], fuse), *(_Step(block, None) for block in blocks[1:] or blocks)]
    rotary = Rotary(stored.tensors["frequencies"][0].numpy())
    embed = runner.embedding.rows if isinstance(runner, TunedRunner) else lambda tokens: runner.embed(tokens).numpy()
    return partial(CpuStepper, design, steps, slots, stored.tensors["key_order"], rotary, embed)


class CpuStepper:
    def __init__(
        self,
        design: TransformerDesign,
        steps: list[_Step],
        slots: np.ndarray,
        key_order: torch.Tensor,
        rotary: Rotary,
        embed: Callable[[Sequence[int]], np.ndarray],
        context: Context,
    ) -> None:
        self._design, self._steps, self._slots, self._rotary, self._embed = design, steps, slots, rotary, embed
        self._key_order = key_order
        self._length = self._copied = 0  # the verified positions that the last round saw, and that are copied
        if design.own_cache:
            self._panels = PanelCache(design.kv_heads, design.head_size, context.capacity + MOST_DRAFT_ROWS)
            self.begin(context)

    def begin(self, context: Context) -> np.ndarray:
        """A head with its own cache drops the keys of its drafts, and makes them anew from the target's states."""
        step, end, cache = self._steps[0], len(context.tokens) - 1, context.cache
        first = min(self._length, end - 1) if self._design.own_cache else end - 1
        if not self._design.own_cache:
            self._panels = cache.panels if isinstance(cache, TunedCache) else self._copy_of(context)
        self._length, self._end, tokens = end, first, context.tokens[first + 1 :]
        inputs = self._inputs(step, tokens, range(first + 1, end + 1), [0] * len(tokens))
        inputs[step.states], stages = context.states.numpy()[first:], EVERY_STAGE
        if step.hidden is not None:
            hidden = read_hidden_states(cache, self._design.inputs, first)
            assert hidden is not None
            inputs[step.hidden] = hidden.flatten(1).numpy()
        if len(tokens) > 1:
            front, stages = step.program.run(inputs, step.front), step.back
            inputs = {step.stream: front[step.stream][-1:], step.queries: front[step.queries][-1:]}
            inputs[step.places] = self._panels.places(end - 1, 1)
        guesses = step.program.run(inputs, stages)[step.output]
        self._guesses = {0: guesses[0]}
        return guesses

    def extend(self, tokens: Sequence[int], ancestors: Sequence[int]) -> np.ndarray:
        index, rows = ancestors[0].bit_count(), len(ancestors)
        step = self._steps[min(index, len(self._steps) - 1)]
        seen = ancestors if self._design.cache == "growing" else [0] * rows
        inputs = self._inputs(step, tokens, [self._length + index] * rows, seen)
        inputs[step.states] = np.array([self._guesses[parent_of(mask)] for mask in ancestors])
        guesses = step.program.run(inputs)[step.output]
        self._guesses.update(zip(ancestors, guesses, strict=True))
        return guesses

    def _copy_of(self, context: Context) -> PanelCache:
        """A record, or transformers' cache. Verified positions never change, so only the new ones are copied."""
        size, first = self._design.head_size, self._copied
        panels = self._panels if first else PanelCache(int(self._slots.max()) + 1, size, context.capacity)
        keys, values, _ = read_heads(context.cache, self._design.reads, size, first)
        panels.write(self._slots, first, keys.gather(2, self._key_order.expand_as(keys)).numpy(), values.numpy())
        self._copied += len(keys)
        return panels

    def _inputs(
        self, step: _Step, tokens: Sequence[int], positions: Sequence[int], ancestors: Sequence[int]
    ) -> dict[Rows, np.ndarray]:
        """A head with its own cache writes these rows to the end of it. With the target's, nothing is written."""
        visibility = [(self._length, mask) for mask in ancestors]
        places = self._panels.places(self._end if self._design.own_cache else 0, len(ancestors), visibility)
        self._end += len(ancestors)
        return {step.embeddings: self._embed(tokens), step.places: places, step.cos_sin: self._rotary.at(positions)}
