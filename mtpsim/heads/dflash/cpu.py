"""DFlash on the CPU kernels: one program takes in the target's new states, and another drafts the blocks."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.cpu import CacheLayout, Packer, StepProgram, llama_cos_sin, stacked
from mtpsim.heads.llama import BlockDesign, LlamaHead
from mtpsim.heads.steppers import Branches, Embed
from mtpsim.kernels.decode.kv_cache import PanelCache
from mtpsim.kernels.decode.rowwise import norm


def can_mask(design: BlockDesign) -> bool:
    """The kernels have one mask for all layers, and count a window back from the last position that a row sees."""
    return all(design.causal_layers) or not any((*design.causal_layers, *design.windows))


class _Memory:
    """Of one sequence."""

    block: np.ndarray  # [drafts, width]: the draft hidden states of this round

    def __init__(self, panels: PanelCache) -> None:
        self.panels = panels
        self.length = 0  # the verified positions that it holds


class BlockStepper:
    def __init__(self, head: LlamaHead, design: BlockDesign, tensors: Mapping[str, Tensor], embed: Embed) -> None:
        packer = Packer(tensors)
        sizes = head.sizes
        blocks = packer.llama_blocks(head.layers, packer.vector("norm"))
        self._design = design
        self._layout = CacheLayout.growing(blocks)
        self._cos_sin = llama_cos_sin(head.rotary, 0)
        self._embed = embed

        self._intake = StepProgram(sizes.width, sizes.head_size)
        program = self._intake.program
        fc = packer.matrix("fc")
        self._hidden = program.rows("hidden", fc.k)
        features = program.rows("normed", sizes.width)
        norm(program, fc.times(program, self._hidden, "fused"), packer.vector("hidden_norm"), sizes.eps, features)
        for block in blocks:
            block.project(program, features)

        self._step = StepProgram(sizes.width, sizes.head_size)
        program = self._step.program
        normed = program.rows("normed", sizes.width)
        norm(program, self._step.embeddings, packer.vector("layers.0.input_layernorm"), sizes.eps, normed)
        self._step.add_blocks(blocks, self._step.embeddings, normed)

    def new_memory(self, context: Context) -> _Memory:
        memory = _Memory(self._layout.new_panels(context.capacity + self._design.block_size))
        self._take_in([memory], [context])
        return memory

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> np.ndarray:
        self._take_in(memories, contexts)
        design = self._design
        size = design.block_size
        tokens: list[int] = []
        positions: list[int] = []
        places = []
        for memory, context in zip(memories, contexts, strict=True):
            tokens += [context.tokens[-1], *[design.mask_token] * (size - 1)]
            positions += range(memory.length, memory.length + size)
            visibility = [] if all(design.causal_layers) else [(memory.length + size, 0)] * size
            places.append(memory.panels.places(memory.length, size, visibility))
        step = self._step
        inputs = {
            step.embeddings: self._embed(tokens).numpy(),
            step.places: stacked(places),
            step.cos_sin: self._cos_sin(positions),
        }
        blocks = step.program.run(inputs)[step.output].reshape(len(memories), size, -1)[:, design.first_draft :]
        for memory, block in zip(memories, blocks, strict=True):
            memory.block = block
        return blocks[:, 0]

    def extend(self, branches: Sequence[Branches]) -> np.ndarray:
        return np.array([memory.block[mask.bit_count()] for memory, _, ancestors in branches for mask in ancestors])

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
