"""A head beside its target, ready to draft. store.py makes one of our own folder, and formats/ of another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mtpsim.engine.drafter import BEFORE_FINAL_NORM, Needs
from mtpsim.heads.base import Head
from mtpsim.heads.layers import Linear
from mtpsim.heads.rounds import TorchStepper
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.heads.vocabulary import DraftVocabulary, PackedVocabulary
from mtpsim.targets.model import Model


def dequantised(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An int8 matrix is stored beside the scales of its rows, under its own name and `_scales`."""
    return {
        name: tensor * tensors[f"{name}_scales"][:, None] if f"{name}_scales" in tensors else tensor
        for name, tensor in tensors.items()
        if not (name.endswith("_scales") and name.removesuffix("_scales") in tensors)
    }


@dataclass(frozen=True, eq=False)
class LoadedHead:
    """Each of its forms is made when it is first needed. On the kernels, it never has a copy in float32."""

    outline: Head  # it tells the design, and need hold no weights
    tensors: Mapping[str, Tensor]  # as they are stored
    target: Model
    embed: Embed
    make_module: Callable[[], Head]
    make_vocabulary: Callable[[type[DraftVocabulary]], DraftVocabulary]  # given the class that suits the caller

    @property
    def needs(self) -> Needs:
        design = self.outline.design
        last = self.target.checkpoint.layer_count
        return Needs(tuple(BEFORE_FINAL_NORM if layer == last else layer for layer in design.inputs), design.reads)

    @property
    def may_use_kernels(self) -> bool:
        return self.target.has_kernels and self.outline.input_dtype == torch.float32

    @cached_property
    def torch_stepper(self) -> TorchStepper:
        module = self.make_module().to(self.target.device)
        if self.target.is_tuned:
            for layer in module.modules():
                if isinstance(layer, Linear):
                    layer.freeze_on_kernels()
        return TorchStepper(module, self.embed)

    @cached_property
    def stepper(self) -> Stepper:
        """For live decoding: on the CPU kernels where they can run it."""
        if self.may_use_kernels:
            return self.outline.cpu_stepper(self.tensors, self.target, self.embed) or self.torch_stepper
        return self.torch_stepper

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        """For live decoding, which scores a few rows at a time."""
        return self.make_vocabulary(PackedVocabulary if self.target.has_kernels else DraftVocabulary)

    @cached_property
    def replay_vocabulary(self) -> DraftVocabulary:
        return self.vocabulary if self.target.is_tuned else self.make_vocabulary(DraftVocabulary)
