"""DFlash in torch.

The block is the newest token and then masks, at their true positions. It attends to itself, and to keys and values that
each layer makes from the target's hidden states. A mask predicts the token at its own position.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mtpsim.heads.base import Step, StepOutput
from mtpsim.heads.layers import Linear, RMSNorm
from mtpsim.heads.llama import BlockDesign, Layer, LlamaHead
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.policy import MAX_DEPTH
from mtpsim.targets.model import Model


class DFlashHead(LlamaHead):
    design: BlockDesign
    mask_embedding: Tensor  # [width]

    def __init__(self, design: BlockDesign) -> None:
        super().__init__(design)
        sizes = self.sizes._replace(windows=design.windows)
        self.fc = Linear(len(design.inputs) * design.width, sizes.width, bias=False)
        self.hidden_norm = RMSNorm(sizes.width, sizes.eps)
        self.layers = nn.ModuleList(Layer(sizes, index, design.tensor_names) for index in range(len(sizes.windows)))
        self.norm = RMSNorm(sizes.width, sizes.eps)
        self.register_buffer("mask_embedding", torch.zeros(sizes.width, device="cpu"))

    def step(self, step: Step) -> StepOutput:
        """Step 0 drafts the block, and each step hands out one row of it."""
        block = step.states if step.index else self._block(step)  # [rounds, rows still to come, width]
        return StepOutput(block[:, 0], block[:, 1:])

    def _block(self, step: Step) -> Tensor:
        design = self.design
        features = self.hidden_norm(self.fc(step.raw_hidden))
        anchors = step.embeddings[step.rounds, None]  # [rounds, 1, width]
        masks = self.mask_embedding.expand(len(anchors), design.block_size - 1, -1)
        stream = torch.cat([anchors, masks], 1).flatten(0, 1)  # [rounds x block size, width]
        offsets = torch.arange(design.block_size, device=stream.device)
        positions = (step.positions[step.rounds, None] + offsets).flatten()
        for layer, is_causal in zip(self.layers, design.causal_layers, strict=True):
            attention = layer.self_attn
            step.cache.add(layer.index, *attention.keys_and_values(features, step.positions - 1, self.rotary))
            inputs = layer.input_layernorm(stream)
            queries = attention.queries(inputs, positions, self.rotary)
            own = attention.keys_and_values(inputs, positions, self.rotary)
            attended = step.cache.attend_in_blocks(layer.index, queries, own, layer.window, is_causal)
            stream = layer.finish(stream, attended)
        block: Tensor = self.norm(stream).unflatten(0, (-1, design.block_size))
        return block[:, design.first_draft :]

    @property
    def deepest(self) -> int:
        return min(MAX_DEPTH, self.design.block_size - self.design.first_draft)

    @property
    def drafts_trees(self) -> bool:
        return False

    def cpu_stepper(self, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> Stepper | None:
        from mtpsim.heads.dflash.cpu import BlockStepper, can_mask  # numba is slow to import

        if not (self.suits_kernels and can_mask(self.design)):
            return None
        return BlockStepper(self, self.design, tensors, embed)
