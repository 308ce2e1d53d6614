"""A block drafter's backbone on the CPU kernels: one program takes in the target's new states, another the blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.cpu import CacheLayout, Packer, StepProgram, llama_cos_sin, stacked
from mtpsim.heads.dflash.model import DFlashHead
from mtpsim.heads.steppers import Embed
from mtpsim.heads.vocabulary import narrowest
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.convolution import Convolution
from mtpsim.kernels.decode.kv_cache import PanelCache
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rowwise import add_and_norm, norm, swiglu
from mtpsim.kernels.runtime.program import Program, Rows


class _Memory:
    """Of one sequence."""

    def __init__(self, panels: PanelCache) -> None:
        self.panels = panels
        self.length = 0  # the verified positions that it holds


class CpuBackbone:
    def __init__(self, head: DFlashHead, tensors: Mapping[str, Tensor], embed: Embed) -> None:
        design = head.design
        packer = Packer(tensors)
        sizes = head.sizes
        layers = zip(packer.llama_blocks(head.layers, packer.vector("norm")), design.causal_layers, strict=True)
        blocks = [replace(block, sees_ahead=not is_causal) for block, is_causal in layers]
        self._design = design
        self._layout = CacheLayout.growing(blocks)
        self._cos_sin = llama_cos_sin(head.rotary, 0)
        self._embed = embed
        self._mask = head.mask_embedding.float().numpy()

        self._intake = StepProgram(sizes.width, sizes.head_size)
        program = self._intake.program
        fc = packer.matrix("fc")
        self._hidden = program.rows("hidden", fc.k)
        features = program.rows("normed", sizes.width)
        norm(program, fc.times(program, self._hidden, "fused"), packer.vector("hidden_norm"), sizes.eps, features)
        for block in blocks:
            block.project(program, features)

        self._pass = StepProgram(sizes.width, sizes.head_size)
        program = self._pass.program
        stream = self._pass.embeddings
        normed = program.rows("normed", sizes.width)
        norm(program, stream, packer.vector("layers.0.input_layernorm"), sizes.eps, normed)
        for index, block in enumerate(blocks):
            if design.conv_taps:
                around = [_convolution(tensors, f"layers.{index}.{name}_conv") for name in ("attention", "mlp")]
                normed = _add_convolved(program, block, stream, normed, *around)
            else:
                normed = block.finish(program, stream, block.project(program, normed), stream)
        self._output = normed

    def new_memory(self, context: Context) -> _Memory:
        memory = _Memory(self._layout.new_panels(context.capacity + self._design.block_size))
        self._take_in([memory], [context])
        return memory

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> np.ndarray:
        self._take_in(memories, contexts)
        size = self._design.block_size
        embeddings = np.tile(self._mask, (len(memories) * size, 1))
        embeddings[::size] = self._embed([context.tokens[-1] for context in contexts]).numpy()
        positions = [memory.length + row for memory in memories for row in range(size)]
        inputs = {
            self._pass.embeddings: embeddings,
            self._pass.places: stacked([memory.panels.places(memory.length, size) for memory in memories]),
            self._pass.cos_sin: self._cos_sin(positions),
        }
        blocks = self._pass.program.run(inputs)[self._output].reshape(len(memories), size, -1)
        return blocks[:, self._design.first_draft :]

    def _take_in(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> None:
        """The entries of the new positions take the place of the last block's."""
        positions: list[int] = []
        hidden = []
        places = []
        for memory, context in zip(memories, contexts, strict=True):
            end = len(context.tokens) - 1
            first = min(memory.length, end - 1)
            memory.length = end
            positions += range(first, end)
            layers = [context.cache.hidden_states(layer).numpy()[first:] for layer in self._design.inputs]
            hidden.append(np.concatenate(layers, 1))
            places.append(memory.panels.places(first, end - first))
        intake = self._intake
        inputs = {
            self._hidden: stacked(hidden),
            intake.places: stacked(places),
            intake.cos_sin: self._cos_sin(positions),
        }
        intake.program.run(inputs)


def _convolution(tensors: Mapping[str, Tensor], name: str) -> tuple[Convolution, Convolution]:
    """For the way into a sublayer, and for the way out."""
    bases = tensors[f"{name}.base_kernel"].float().contiguous().numpy()
    projections = narrowest(tensors[f"{name}.kernel_projection.weight"]).chunk(2)
    going_in, coming_out = map(Convolution, bases, map(Matrix.exact, projections))
    return going_in, coming_out


def _add_convolved(
    program: Program,
    block: Block,
    stream: Rows,
    normed: Rows,
    around_attention: tuple[Convolution, Convolution],
    around_ffn: tuple[Convolution, Convolution],
) -> Rows:
    """A layer of DFlash2. It adds to `stream` in place, and returns that under the next norm."""
    going_in, coming_out = around_attention
    queries = block.project(program, going_in.apply(program, normed, normed))
    update = block.attention_out.times(program, block.attend(program, queries), "update")
    normed = add_and_norm(program, stream, coming_out.apply(program, update, normed), block.ffn_norm, block.eps, stream)

    going_in, coming_out = around_ffn
    gates = block.ffn_in.times(program, going_in.apply(program, normed, normed), "gates")
    update = block.ffn_out.times(program, swiglu(program, gates, block.ffn_out.k), "update")
    return add_and_norm(program, stream, coming_out.apply(program, update, normed), block.next_norm, block.eps, stream)
