"""Medusa's heads in torch. Head k scores h + SiLU(W h + b), where h is the target's last state, for token t + k + 2."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn import functional

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import Design, Head, Step
from mtpsim.heads.layers import Linear
from mtpsim.heads.options import Options
from mtpsim.heads.steppers import Stepper
from mtpsim.targets.model import Model

if TYPE_CHECKING:
    from mtpsim.heads.store import StoredHead
    from mtpsim.training.conversation import Conversation
    from mtpsim.training.objective import Objective

HEADS, DECAY = 5, 0.8  # as in the paper: each head's loss counts for this much of the one before


class MedusaHead(Head):
    flags = ("blocks",)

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

    def initialise(self, target: Model, conversations: Sequence["Conversation"]) -> None:
        """Each head starts as the target's own output layer."""
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def loss(self, objective: "Objective") -> Tensor:
        """No head depends on another, so all learn from the first batch on, and from every position."""
        return objective.unrolled(self, self.deepest, decay=DECAY, only_after_right_drafts=False)

    @property
    def deepest(self) -> int:
        return len(self.layers)

    @classmethod
    def stepper(cls, stored: "StoredHead", target: Model) -> Stepper:
        if not target.has_kernels:
            return super().stepper(stored, target)
        from mtpsim.heads.medusa.cpu_steps import CpuStepper

        return CpuStepper(stored)
