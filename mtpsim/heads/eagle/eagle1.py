"""EAGLE-1 and EAGLE-2 (Li et al., 2024), which have the same weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mtpsim.heads.base import Step
from mtpsim.heads.layers import Linear
from mtpsim.heads.llama import Layer, LlamaDesign, LlamaHead
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.targets.model import Model


class Eagle1Design(LlamaDesign, frozen=True, kw_only=True):
    """With `inputs`, it takes the target's states from before its final norm."""

    state_first: bool


class Eagle1Head(LlamaHead):
    design: Eagle1Design

    def __init__(self, design: Eagle1Design) -> None:
        super().__init__(design)
        sizes = self.sizes
        self.fc = Linear(2 * sizes.width, sizes.width, bias="fc.bias" in design.tensor_names)
        self.layers = nn.ModuleList(Layer(sizes, index, design.tensor_names) for index in range(len(sizes.windows)))
        self.layers[0].input_layernorm = nn.Identity()

    def step(self, step: Step) -> Tensor:
        states = step.raw_hidden if self.design.inputs and not step.index else step.states
        pair = [states, step.embeddings] if self.design.state_first else [step.embeddings, states]
        stream = self.fc(torch.cat(pair, 1))
        return self.through_layers(step, stream, stream)

    def cpu_stepper(self, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> Stepper | None:
        from mtpsim.heads.eagle.cpu import eagle1_stepper  # numba is slow to import

        return eagle1_stepper(self, self.design.state_first, tensors, embed) if self.suits_kernels else None
