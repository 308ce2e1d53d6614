"""The steps of `mtp` and `eagle` on the CPU kernels."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.cpu import CacheLayout, CpuStepper, Packer, StepProgram
from mtpsim.heads.mtp.block import MtpDesign
from mtpsim.heads.steppers import Embed
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rotary import Rotary
from mtpsim.kernels.decode.rowwise import add_and_norm, norm
from mtpsim.targets.base import read_hidden_states
from mtpsim.targets.cpu.runner import TunedRunner
from mtpsim.targets.model import Model
from mtpsim.targets.support import INDEXED, layer_types


class _Weights:
    """Those of one block."""

    def __init__(self, packer: Packer, design: MtpDesign, index: int, slots: np.ndarray) -> None:
        at = f"blocks.{index}"
        self.state_norm = packer.vector(f"{at}.state_norm")
        self.token_norm = packer.vector(f"{at}.token_norm")
        self.merge = packer.matrix(f"{at}.merge")
        self.attention_norm = packer.vector(f"{at}.attention_norm")
        self.block = Block(
            attention_in=packer.matrix(f"{at}.attention_in"),
            attention_out=packer.matrix(f"{at}.attention_out"),
            ffn_norm=packer.vector(f"{at}.ffn_norm"),
            ffn_in=packer.matrix(f"{at}.ffn_in"),
            ffn_out=packer.matrix(f"{at}.ffn_out"),
            next_norm=packer.vector(f"{at}.final_norm"),
            slots=slots,
            head_size=design.head_size,
            eps=design.eps,
        )


def _step(design: MtpDesign, weights: _Weights, fuse: Matrix | None) -> StepProgram:
    def hidden_side_by_side(context: Context, first: int) -> np.ndarray:
        hidden = read_hidden_states(context.cache, design.inputs, first)
        assert hidden is not None
        return hidden.flatten(1).numpy()

    step = StepProgram(design.width, design.head_size)
    program = step.program
    joined = program.rows("joined", 2 * design.width)
    norm(program, step.states, weights.state_norm, design.eps, joined)
    norm(program, step.embeddings, weights.token_norm, design.eps, joined, column=design.width)
    stream = weights.merge.times(program, joined, "stream")
    if fuse is None:
        normed = norm(program, stream, weights.attention_norm, design.eps, program.rows("normed", design.width))
    else:
        hidden = program.rows("hidden", fuse.k)
        step.from_target[hidden] = hidden_side_by_side
        update = fuse.times(program, hidden, "update")
        normed = add_and_norm(program, stream, update, weights.attention_norm, design.eps, stream)
    step.add_blocks([weights.block], stream, normed)
    return step


def stepper(design: MtpDesign, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> CpuStepper | None:
    """The kernels attend to every position, and rotate all heads alike."""
    frequencies = tensors["frequencies"]
    is_sparse = design.attention_top_k or (design.reads and INDEXED in layer_types(target.checkpoint.config))
    if is_sparse or (frequencies - frequencies[0]).abs().max() >= 1e-6:
        return None
    slots = np.arange(design.kv_heads)
    if design.reads and isinstance(target.runner, TunedRunner):  # its cache is read in place
        per_layer = target.checkpoint.kv_shape[0]
        slots = np.array([layer * per_layer + head for layer, head in design.reads])
    packer = Packer(tensors)
    blocks = [_Weights(packer, design, index, slots) for index in range(design.blocks)]
    first = _step(design, blocks[0], packer.matrix("fuse") if design.inputs else None)
    later = [_step(design, block, None) for block in blocks[1:] or blocks]
    layout = CacheLayout(design.cache, slots, design.head_size, design.reads, tensors["key_order"])
    return CpuStepper([first, *later], layout, Rotary(frequencies[0].numpy()).at, embed)
