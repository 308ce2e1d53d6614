"""The head in torch: one transformer block, whose weights serve every draft step. heads/base.py has its inputs.

In a round that starts at position t, step i attends to one of these caches:

    target    the target's keys and values at positions 0..t; with its indexer, at those chosen for t
    frozen    its own, made from (h[j], x[j+1]) for j = 0..t
    growing   those, and the ones from steps 1..i
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mtpsim.heads.base import Head, Offer
from mtpsim.heads.layers import Linear, RMSNorm, SwiGLU
from mtpsim.heads.options import Options
from mtpsim.heads.steppers import OneByOne, Stepper
from mtpsim.heads.transformer import design as designs
from mtpsim.heads.transformer.design import TransformerDesign
from mtpsim.heads.unrolling import Sequences, Unrolling
from mtpsim.targets.model import Model

if TYPE_CHECKING:
    from mtpsim.heads.store import StoredHead
    from mtpsim.training.conversation import Conversation


class Block(nn.Module):
    def __init__(self, design: TransformerDesign) -> None:
        super().__init__()
        width = design.width
        own_size = 2 * design.kv_heads * design.head_size if design.own_cache else 0
        self.state_norm = RMSNorm(width, design.eps)
        self.token_norm = RMSNorm(width, design.eps)
        self.merge = Linear(2 * width, width, bias=False)
        self.attention_norm = RMSNorm(width, design.eps)
        self.attention_in = Linear(width, design.query_size + own_size, bias=False)
        self.attention_out = Linear(design.query_size, width, bias=False)
        self.ffn_norm = RMSNorm(width, design.eps)
        self.ffn_in = Linear(width, 2 * design.ffn_size, bias=False)
        self.gate = SwiGLU()
        self.ffn_out = Linear(design.ffn_size, width, bias=False)
        self.final_norm = RMSNorm(width, design.eps)

    def joined(self, states: Tensor, embeddings: Tensor) -> Tensor:
        return torch.cat([self.state_norm(states), self.token_norm(embeddings)], -1)

    def finish(self, stream: Tensor, attended: Tensor) -> Tensor:
        stream = stream + self.attention_out(attended)
        output: Tensor = self.final_norm(stream + self.ffn_out(self.gate(self.ffn_in(self.ffn_norm(stream)))))
        return output


class TransformerHead(Head):
    design: TransformerDesign
    design_type, flags = TransformerDesign, ("cache", "inputs", "blocks", "attention_top_k", "reuse_indices")

    def __init__(self, design: TransformerDesign) -> None:
        super().__init__(design)
        self.blocks = nn.ModuleList(Block(design) for _ in range(design.blocks))  # the last serves all later steps
        self.fuse = Linear(len(design.inputs) * design.width, design.width, bias=False) if design.inputs else None

    def block(self, step: int) -> Block:
        block = self.blocks[min(step, len(self.blocks) - 1)]
        assert isinstance(block, Block)
        return block

    def begin(
        self, step: int, states: Tensor, embeddings: Tensor, positions: Tensor, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The residual stream [rows, width], then queries, keys and values [rows, heads, head size].

        With the target's cache, its own keys and values have no heads.
        """
        design, block = self.design, self.block(step)
        stream = block.merge(block.joined(states, embeddings))
        if self.fuse is not None and hidden is not None:
            stream = stream + self.fuse(hidden.flatten(1))
        heads = block.attention_in(block.attention_norm(stream)).unflatten(-1, (-1, design.head_size))
        if not design.own_cache:
            return stream, self.rotate(heads, positions), heads[:, :0], heads[:, :0]
        queries, keys, values = heads.split([design.kv_heads * design.group, design.kv_heads, design.kv_heads], 1)
        return stream, self.rotate(queries, positions), self.rotate(keys, positions), values

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        return designs.new_options(kind, options) if parent is None else designs.continued_options(options, parent)

    @classmethod
    def design_for(cls, offer: Offer) -> TransformerDesign:
        return designs.design_for(offer)

    def initialise(self, target: Model, conversations: Sequence["Conversation"]) -> None:
        from mtpsim.heads.transformer.start import initialise

        initialise(self, target, conversations)

    def unroll(self, text: Sequences, starts: Tensor) -> Unrolling:
        from mtpsim.heads.transformer.unrolling import TransformerUnrolling

        return TransformerUnrolling(self, text, starts)

    def after_update(self, steps: int) -> None:
        """Until the later blocks are trained, they follow the first, and so set out from what it has learnt."""
        if steps == 1:
            for block in self.blocks[1:]:
                block.load_state_dict(self.blocks[0].state_dict())

    @classmethod
    def stepper(cls, stored: "StoredHead", target: Model) -> Stepper:
        if target.has_kernels:
            from mtpsim.heads.transformer import cpu_steps

            if cpu_steps.can_run(stored, target):
                return cpu_steps.CpuStepper(stored, target)
        from mtpsim.heads.transformer.torch_steps import TransformerStepper

        head = stored.module().to(target.device)
        assert isinstance(head, TransformerHead)
        return OneByOne(lambda context: TransformerStepper(head, context))
