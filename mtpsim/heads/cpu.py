"""Draft steps on the CPU kernels, for any head that is made of transformer blocks. Weights stay as they are stored.

An architecture writes down the stages that lead to its blocks, as a StepProgram. CpuStepper runs it for a batch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.llama import Layer
from mtpsim.heads.llama import Rotary as TorchRotary
from mtpsim.heads.steppers import MOST_DRAFT_ROWS, Branches, Embed, parent_of
from mtpsim.heads.vocabulary import narrowest
from mtpsim.kernels.decode.attention import EVERYTHING
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.kv_cache import PanelCache, places_in
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rotary import Rotary, cos_sin_in
from mtpsim.kernels.runtime.program import Program, Rows
from mtpsim.targets.base import KVHead, read_heads
from mtpsim.targets.cpu.runner import TunedCache

ReadTarget = Callable[[Context, int], np.ndarray]  # [the positions from this one on, width]
CosSin = Callable[[Sequence[int]], np.ndarray]  # for the positions of some rows' tokens


class Packer:
    """A head's stored tensors as the kernels take them, by the names of their modules."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, *names: str, columns: slice = slice(None)) -> Matrix:
        """One below the other."""
        parts = [self._tensors[f"{name}.weight"][:, columns] for name in names]
        if parts[0].dtype == torch.int8:
            return Matrix.exact(*parts, scales=torch.cat([self._tensors[f"{name}.weight_scales"] for name in names]))
        return Matrix.exact(*map(narrowest, parts))

    def vector(self, *names: str, part: str = "weight") -> np.ndarray:
        """One after the other."""
        return torch.cat([self._tensors[f"{name}.{part}"] for name in names]).float().numpy()

    def llama_blocks(self, layers: Sequence[Layer], last_norm: np.ndarray) -> list[Block]:
        """Those of a head's `layers`, whose caches lie one after the other."""
        later_norms = [self.vector(f"layers.{layer.index}.input_layernorm") for layer in layers if layer.index]
        return list(map(self._llama_block, layers, [*later_norms, last_norm]))

    def _llama_block(self, layer: Layer, next_norm: np.ndarray) -> Block:
        sizes = layer.sizes
        at = f"layers.{layer.index}"
        projections = [f"{at}.self_attn.{x}_proj" for x in "qkv"]
        head_norms = None
        if f"{at}.self_attn.q_norm.weight" in self:
            names = [f"{at}.self_attn.q_norm"] * sizes.heads + [f"{at}.self_attn.k_norm"] * sizes.kv_heads
            head_norms = self.vector(*names).reshape(-1, sizes.head_size)
        return Block(
            attention_in=self.matrix(*projections),
            attention_out=self.matrix(f"{at}.self_attn.o_proj"),
            ffn_norm=self.vector(f"{at}.post_attention_layernorm"),
            ffn_in=self.matrix(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"),
            ffn_out=self.matrix(f"{at}.mlp.down_proj"),
            next_norm=next_norm,
            slots=layer.index * sizes.kv_heads + np.arange(sizes.kv_heads),
            head_size=sizes.head_size,
            eps=sizes.eps,
            attention_bias=self.vector(*projections, part="bias") if f"{projections[0]}.bias" in self else None,
            head_norms=head_norms,
            window=layer.window or EVERYTHING,
        )


def llama_cos_sin(rotary: TorchRotary, shift: int) -> CosSin:
    """`shift` is added to each position."""
    table = Rotary(rotary.frequencies.cpu().numpy())
    scale = np.float32(rotary.scale)
    return lambda positions: scale * table.at([position + shift for position in positions])


def final_states(context: Context, first: int) -> np.ndarray:
    return context.states.numpy()[first:]


def hidden_states(layer: int) -> ReadTarget:
    return lambda context, first: context.cache.hidden_states(layer).numpy()[first:]


class StepProgram:
    """One draft step. Rows that are wanted only for their keys and values stop after its front."""

    def __init__(self, width: int, head_size: int) -> None:
        self.program = Program()
        self.states = self.program.rows("states", width)  # what the step before has carried
        self.embeddings = self.program.rows("embeddings", width)
        self.places = places_in(self.program)
        self.cos_sin = cos_sin_in(self.program, head_size)
        self.from_target: dict[Rows, ReadTarget] = {self.states: final_states}  # the other inputs of a step 0

    def add_blocks(self, blocks: Sequence[Block], stream: Rows, inputs: Rows) -> None:
        """They add to `stream` in place, and the first projects `inputs`. The last one's norm gives the output."""
        for block in blocks:
            self.queries = block.project(self.program, inputs)
            self.front = slice(len(self.program))
            self.back = slice(len(self.program), None)
            inputs = block.finish(self.program, stream, self.queries, stream)
        self.stream = stream
        self.output = inputs
        self.carried = inputs


@dataclass(frozen=True)
class CacheLayout:
    kind: str  # target, frozen or growing
    slots: np.ndarray  # those that the blocks use
    head_size: int
    reads: Sequence[KVHead] = ()  # of the target's cache
    key_order: Tensor | None = None  # as `Head.key_order`

    def new_panels(self, capacity: int) -> PanelCache:
        return PanelCache(int(self.slots.max()) + 1, self.head_size, capacity)

    @classmethod
    def growing(cls, blocks: Sequence[Block]) -> "CacheLayout":
        return cls("growing", np.concatenate([block.slots for block in blocks]), blocks[0].head_size)


class _Memory:
    """Of one sequence."""

    panels: PanelCache  # the head's own, the target's, or a copy of what it reads of the target's

    def __init__(self) -> None:
        self.length = 0  # the verified positions that the last round saw
        self.drafted = 0  # the rows of this round's later steps
        self.carried: dict[int, np.ndarray] = {}  # by a row's ancestor mask


class CpuStepper:
    """A row's result does not depend on the other rows."""

    def __init__(self, steps: Sequence[StepProgram], layout: CacheLayout, cos_sin: CosSin, embed: Embed) -> None:
        """The last of `steps` serves all later ones."""
        self._steps = steps
        self._layout = layout
        self._has_own_cache = layout.kind != "target"
        self._cos_sin = cos_sin
        self._embed = embed

    def new_memory(self, context: Context) -> _Memory:
        memory = _Memory()
        if self._has_own_cache:
            memory.panels = self._layout.new_panels(context.capacity + MOST_DRAFT_ROWS)
            self.begin([memory], [context])
        return memory

    def begin(self, memories: Sequence[_Memory], contexts: Sequence[Context]) -> np.ndarray:
        """A head with its own cache drops the keys of its drafts, and makes them anew from the target's states."""
        step = self._steps[0]
        tokens: list[int] = []
        positions: list[int] = []
        firsts = []
        places = []
        last_rows = []
        for memory, context in zip(memories, contexts, strict=True):
            end = len(context.tokens) - 1
            first = min(memory.length, end - 1) if self._has_own_cache else end - 1
            if not self._has_own_cache:
                self._follow_target(memory, context)
            memory.length = end
            memory.drafted = 0
            tokens += context.tokens[first + 1 :]
            positions += range(first + 1, end + 1)
            firsts.append(first)
            places.append(memory.panels.places(first, end - first))
            last_rows.append(len(tokens) - 1)

        inputs = {rows: stacked(list(map(read, contexts, firsts))) for rows, read in step.from_target.items()}
        inputs[step.embeddings] = self._embed(tokens).numpy()
        inputs[step.places] = stacked(places)
        inputs[step.cos_sin] = self._cos_sin(positions)
        if len(tokens) == len(memories):
            results = step.program.run(inputs)
        else:
            front = step.program.run(inputs, step.front)
            inputs = {
                step.stream: front[step.stream].take(last_rows, 0),
                step.queries: front[step.queries].take(last_rows, 0),
                step.places: stacked([memory.panels.places(memory.length - 1, 1) for memory in memories]),
            }
            results = step.program.run(inputs, step.back)
        carried = results[step.carried][:, : step.states.width]  # a product's rows are padded
        for row, memory in enumerate(memories):
            memory.carried = {0: carried[row]}
        return carried if step.output is step.carried else results[step.output]

    def extend(self, branches: Sequence[Branches]) -> np.ndarray:
        index = branches[0].ancestors[0].bit_count()
        step = self._steps[min(index, len(self._steps) - 1)]
        grows = self._layout.kind == "growing"
        tokens: list[int] = []
        positions: list[int] = []
        states = []
        places = []
        for memory, drafts, ancestors in branches:
            tokens += drafts
            positions += [memory.length + index] * len(drafts)
            states += [memory.carried[parent_of(mask)] for mask in ancestors]
            visibility = [(memory.length, mask if grows else 0) for mask in ancestors]
            written = memory.length + memory.drafted if self._has_own_cache else 0  # the target's is only read
            places.append(memory.panels.places(written, len(drafts), visibility))
            memory.drafted += len(drafts)

        inputs = {
            step.states: np.array(states),
            step.embeddings: self._embed(tokens).numpy(),
            step.places: stacked(places),
            step.cos_sin: self._cos_sin(positions),
        }
        results = step.program.run(inputs)
        carried = results[step.carried]
        row = 0
        for memory, _, ancestors in branches:
            for mask in ancestors:
                memory.carried[mask] = carried[row]
                row += 1
        return carried if step.output is step.carried else results[step.output]

    def _follow_target(self, memory: _Memory, context: Context) -> None:
        """A record, or transformers' cache, is copied. Verified positions never change, so only the new ones are."""
        if isinstance(context.cache, TunedCache):
            memory.panels = context.cache.panels
            return
        layout = self._layout
        assert layout.key_order is not None
        if not memory.length:
            memory.panels = layout.new_panels(context.capacity)
        keys, values, _ = read_heads(context.cache, layout.reads, layout.head_size, memory.length)
        ordered = keys.gather(2, layout.key_order.expand_as(keys))
        memory.panels.write(layout.slots, memory.length, ordered.numpy(), values.numpy())


def stacked(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
