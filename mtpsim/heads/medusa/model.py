"""Medusa's heads in torch. Head k scores h + SiLU(W h + b), where h is the target's last state, for token t + k + 2."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import Design, Head, Sample, Step
from mtpsim.heads.layers import Linear
from mtpsim.heads.options import Options
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.targets.model import Model

HEADS = 5  # as in the paper


class MedusaHead(Head):
    flags = ("blocks",)
    has_independent_steps = True
    loss_decay = 0.8  # as in the paper

    def __init__(self, design: Design) -> None:
        super().__init__(design)
        self.layers = nn.ModuleList(Linear(design.width, design.width) for _ in range(design.blocks))

    def step(self, step: Step) -> Tensor:
        return step.target_states + functional.silu(self.layers[step.index](step.target_states))

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        if options.steps:
            raise MtpsimError("a medusa head has no use for --steps; --blocks sets how deep it drafts")
        return replace(options, blocks=parent.blocks if parent else options.blocks or HEADS, loss=options.loss or "kl")

    def initialise(self, target: Model, sample: Sample) -> None:
        """Each head starts as the target's own output layer."""
        for weight in self.parameters():
            nn.init.zeros_(weight)

    @property
    def deepest(self) -> int:
        return len(self.layers)

    def cpu_stepper(self, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> Stepper:
        from mtpsim.heads.medusa.cpu import MedusaStepper  # numba is slow to import

        return MedusaStepper(self.deepest, tensors)
