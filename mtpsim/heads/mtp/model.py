"""The head in torch: one transformer block, whose weights serve every draft step. heads/base.py has its inputs.

In a round that starts at position t, step i attends to one of these caches:

    target    the target's keys and values at positions 0..t; with its indexer, at those chosen for t
    frozen    its own, made from (h[j], x[j+1]) for j = 0..t
    growing   those, and the ones from steps 1..i
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mtpsim.heads.base import TARGETS_CACHE, Head, HeadConfig, Sample, Step
from mtpsim.heads.layers import Linear
from mtpsim.heads.mtp import design as designs
from mtpsim.heads.mtp import start
from mtpsim.heads.mtp.block import Block, MtpDesign
from mtpsim.heads.options import Options
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.targets.model import Model

OWN_LAYER = 0  # of `step.cache`


class MtpHead(Head):
    design: MtpDesign
    design_type = MtpDesign
    flags = ("cache", "inputs", "blocks", "attention_top_k", "reuse_indices")

    def __init__(self, design: MtpDesign) -> None:
        super().__init__(design)
        self.blocks = nn.ModuleList(Block(design) for _ in range(design.blocks))  # the last serves all later steps
        self.fuse = Linear(len(design.inputs) * design.width, design.width, bias=False) if design.inputs else None

    def block(self, step: int) -> Block:
        block = self.blocks[min(step, len(self.blocks) - 1)]
        assert isinstance(block, Block)
        return block

    def step(self, step: Step) -> Tensor:
        design = self.design
        block = self.block(step.index)
        stream = block.merge(block.joined(step.states, step.embeddings))
        if self.fuse is not None and step.hidden is not None and step.index == 0:
            stream = stream + self.fuse(step.hidden.flatten(1))
        heads = block.attention_in(block.attention_norm(stream))
        heads = heads.unflatten(-1, (-1, design.head_size))  # [rows, queries and any keys and values, head size]
        queries = heads
        if design.own_cache:
            queries, keys, values = heads.split([design.kv_heads * design.group, design.kv_heads, design.kv_heads], 1)
            if step.index == 0 or design.cache == "growing":
                step.cache.add(OWN_LAYER, self.rotate(keys, step.positions), values)
        attended = step.cache.attend(
            OWN_LAYER if design.own_cache else TARGETS_CACHE,
            self.rotate(queries, step.positions)[step.rounds],
            top_k=design.attention_top_k,
            reuse_indices=design.reuse_indices,
        )
        return block.finish(stream[step.rounds], attended)

    @property
    def has_own_cache(self) -> bool:
        return self.design.own_cache

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        return designs.new_options(kind, options) if parent is None else designs.continued_options(options, parent)

    @classmethod
    def design_for(cls, config: HeadConfig) -> MtpDesign:
        return designs.design_for(config)

    def initialise(self, target: Model, sample: Sample) -> None:
        start.randomise(self.block(0), self.fuse, sample.state_sizes)
        if self.design.own_cache:
            self.frequencies.copy_(start.own_frequencies(self.design, target))
        self.to(target.device)
        start.fit_for_copying(self.design, self.block(0), self.fuse, self.frequencies, target, sample)
        self.after_update(1)

    def after_update(self, steps: int) -> None:
        """Until the later blocks are trained, they follow the first, and so set out from what it has learnt."""
        if steps == 1:
            for block in self.blocks[1:]:
                block.load_state_dict(self.blocks[0].state_dict())

    def cpu_stepper(self, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> Stepper | None:
        from mtpsim.heads.mtp.cpu import stepper  # numba is slow to import

        return stepper(self.design, tensors, target, embed)
