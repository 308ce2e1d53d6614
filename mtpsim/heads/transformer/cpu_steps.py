"""A head's draft steps on the CPU kernels, with its weights left in int8."""

from collections.abc import Sequence

import numpy as np

from mtpsim.engine.drafter import Context
from mtpsim.heads.steppers import MOST_DRAFT_ROWS, Branches, parent_of
from mtpsim.heads.store import StoredHead
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.kv_cache import PanelCache, places_in
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rotary import Rotary, cos_sin_in
from mtpsim.kernels.decode.rowwise import add_and_norm, norm
from mtpsim.kernels.runtime.program import Program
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


class _Memory:
    """Of one sequence."""

    panels: PanelCache  # the head's own, the target's, or a copy of what it reads of the target's

    def __init__(self) -> None:
        self.length = 0  # the verified positions that the last round saw
        self.drafted = 0  # the rows of this round's later steps
        self.guesses: dict[int, np.ndarray] = {}  # by a row's ancestor mask


class CpuStepper:
    def __init__(self, stored: StoredHead, target: Model) -> None:
        design = stored.design
        runner = target.runner
        self._design = design
        self._slots = np.arange(design.kv_heads)
        if design.reads and isinstance(runner, TunedRunner):  # its cache is read in place
            per_layer = target.checkpoint.kv_shape[0]
            self._slots = np.array([layer * per_layer + head for layer, head in design.reads])
        blocks = [_Weights(stored, index, self._slots) for index in range(design.blocks)]
        fuse = stored.matrix("fuse.weight") if design.inputs else None
        self._steps = [_Step(blocks[0], fuse), *(_Step(block, None) for block in blocks[1:] or blocks)]
        self._key_order = stored.tensors["key_order"]
        self._rotary = Rotary(stored.tensors["frequencies"][0].numpy())
        is_tuned = isinstance(runner, TunedRunner)
        self._embed = runner.embedding.rows if is_tuned else lambda tokens: runner.embed(tokens).numpy()

    def new_memory(self, context: Context) -> _Memory:
        memory = _Memory()
        if self._design.own_cache:
            capacity = context.capacity + MOST_DRAFT_ROWS
            memory.panels = PanelCache(self._design.kv_heads, self._design.head_size, capacity)
            self.begin([memory], [context])
        return memory

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> np.ndarray:
        """A head with its own cache drops the keys of its drafts, and makes them anew from the target's states."""
        step = self._steps[0]
        own_cache = self._design.own_cache
        tokens: list[int] = []
        positions: list[int] = []
        states, hidden, places, last_rows = [], [], [], []
        for memory, context in zip(memories, contexts, strict=True):
            end = len(context.tokens) - 1
            first = min(memory.length, end - 1) if own_cache else end - 1
            if not own_cache:
                self._follow_target(memory, context)
            memory.length = end
            memory.drafted = 0
            tokens += context.tokens[first + 1 :]
            positions += range(first + 1, end + 1)
            states.append(context.states.numpy()[first:])
            places.append(memory.panels.places(first, end - first))
            last_rows.append(len(tokens) - 1)
            if (layers := read_hidden_states(context.cache, self._design.inputs, first)) is not None:
                hidden.append(layers.flatten(1).numpy())

        inputs = {
            step.states: _stacked(states),
            step.embeddings: self._embed(tokens),
            step.places: _stacked(places),
            step.cos_sin: self._rotary.at(positions),
        }
        if step.hidden is not None:
            inputs[step.hidden] = _stacked(hidden)
        if len(tokens) == len(memories):
            guesses = step.program.run(inputs)[step.output]
        else:
            front = step.program.run(inputs, step.front)
            inputs = {
                step.stream: front[step.stream].take(last_rows, 0),
                step.queries: front[step.queries].take(last_rows, 0),
                step.places: _stacked([memory.panels.places(memory.length - 1, 1) for memory in memories]),
            }
            guesses = step.program.run(inputs, step.back)[step.output]
        for row, memory in enumerate(memories):
            memory.guesses = {0: guesses[row]}
        return guesses

    def extend(self, branches: Sequence[Branches]) -> np.ndarray:
        index = branches[0].ancestors[0].bit_count()
        step = self._steps[min(index, len(self._steps) - 1)]
        grows = self._design.cache == "growing"
        tokens: list[int] = []
        positions: list[int] = []
        states, places = [], []
        for memory, drafts, ancestors in branches:
            tokens += drafts
            positions += [memory.length + index] * len(drafts)
            states += [memory.guesses[parent_of(mask)] for mask in ancestors]
            visibility = [(memory.length, mask if grows else 0) for mask in ancestors]
            written = memory.length + memory.drafted if self._design.own_cache else 0  # the target's is only read
            places.append(memory.panels.places(written, len(drafts), visibility))
            memory.drafted += len(drafts)

        inputs = {
            step.states: np.array(states),
            step.embeddings: self._embed(tokens),
            step.places: _stacked(places),
            step.cos_sin: self._rotary.at(positions),
        }
        guesses = step.program.run(inputs)[step.output]
        row = 0
        for memory, _, ancestors in branches:
            for mask in ancestors:
                memory.guesses[mask] = guesses[row]
                row += 1
        return guesses

    def _follow_target(self, memory: _Memory, context: Context) -> None:
        """A record, or transformers' cache, is copied. Verified positions never change, so only the new ones are."""
        if isinstance(context.cache, TunedCache):
            memory.panels = context.cache.panels
            return
        size = self._design.head_size
        if not memory.length:
            memory.panels = PanelCache(int(self._slots.max()) + 1, size, context.capacity)
        keys, values, _ = read_heads(context.cache, self._design.reads, size, memory.length)
        ordered = keys.gather(2, self._key_order.expand_as(keys))
        memory.panels.write(self._slots, memory.length, ordered.numpy(), values.numpy())


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
