"""The steps of EAGLE-1, 2 and 3 on the CPU kernels."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Context
from mtpsim.heads.cpu import CacheLayout, CpuStepper, Packer, ReadTarget, StepProgram, hidden_states, llama_cos_sin
from mtpsim.heads.llama import LlamaDesign, LlamaHead
from mtpsim.heads.steppers import Embed
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.rotary import rotate
from mtpsim.kernels.decode.rowwise import add_and_norm, norm
from mtpsim.kernels.runtime.program import Rows


def eagle1_stepper(head: LlamaHead, state_first: bool, tensors: Mapping[str, Tensor], embed: Embed) -> CpuStepper:
    design = head.design
    packer = Packer(tensors)
    sizes = head.sizes
    unused_norm = np.ones(sizes.width, np.float32)  # the kernels end each sum with a norm, and this head has none
    blocks = packer.llama_blocks(head.layers, unused_norm)
    step = StepProgram(sizes.width, sizes.head_size)
    program = step.program
    if design.inputs:
        step.from_target = {step.states: hidden_states(design.inputs[0])}

    left, right = (step.states, step.embeddings) if state_first else (step.embeddings, step.states)
    from_left = packer.matrix("fc", columns=slice(sizes.width)).times(program, left, "half")
    from_right = packer.matrix("fc", columns=slice(sizes.width, None)).times(program, right, "update")
    if "fc.bias" in packer:  # with no heads to turn, this stage only adds the bias
        rotate(program, from_left, 0, sizes.head_size, packer.vector("fc", part="bias"), None, sizes.eps)
    stream = program.rows("stream", sizes.width)
    add_and_norm(program, from_left, from_right, unused_norm, sizes.eps, stream)
    step.add_blocks(blocks, stream, stream)
    step.output = stream
    step.carried = stream
    return CpuStepper([step], CacheLayout.growing(blocks), llama_cos_sin(head.rotary, -1), embed)


def eagle3_stepper(head: LlamaHead, tensors: Mapping[str, Tensor], embed: Embed) -> CpuStepper:
    design = head.design
    packer = Packer(tensors)
    sizes = head.sizes
    blocks = packer.llama_blocks(head.layers, packer.vector("norm"))
    first = StepProgram(sizes.width, sizes.head_size)
    features = first.states
    if design.inputs:
        features = _fused(first, design, packer, tensors["input_sizes"].float().numpy(), sizes.eps)
    _add_layers(first, features, design, packer, blocks)
    later = StepProgram(sizes.width, sizes.head_size)
    _add_layers(later, later.states, design, packer, blocks)
    return CpuStepper([first, later], CacheLayout.growing(blocks), llama_cos_sin(head.rotary, -1), embed)


def _fused(step: StepProgram, design: LlamaDesign, packer: Packer, input_sizes: np.ndarray, eps: float) -> Rows:
    """The features of step 0, from the target's hidden states."""
    program = step.program
    fc = packer.matrix("fc")
    hidden = program.rows("hidden", fc.k)
    if design.config.get("fc_norm"):
        step.from_target = {}
        for index, layer in enumerate(design.inputs):
            part = program.rows(f"hidden {index}", design.width)
            step.from_target[part] = _side_by_side([layer], input_sizes[[index]])
            norm(program, part, packer.vector(f"fc_norm.{index}"), eps, hidden, column=index * design.width)
    else:
        step.from_target = {hidden: _side_by_side(design.inputs, input_sizes)}
        if design.config.get("norm_before_fc"):
            norm(program, hidden, packer.vector("input_norm"), eps, hidden)
    return fc.times(program, hidden, "features")


def _side_by_side(layers: Sequence[int], sizes: np.ndarray) -> ReadTarget:
    readers = [hidden_states(layer) for layer in layers]

    def read(context: Context, first: int) -> np.ndarray:
        parts = zip(readers, sizes, strict=True)
        return np.concatenate([read_layer(context, first) / size for read_layer, size in parts], 1)

    return read


def _add_layers(step: StepProgram, features: Rows, design: LlamaDesign, packer: Packer, blocks: list[Block]) -> None:
    program = step.program
    width = step.states.width
    eps = blocks[0].eps
    hidden_norm = packer.vector("layers.0.hidden_norm")
    joined = program.rows("joined", 2 * width)
    norm(program, step.embeddings, packer.vector("layers.0.input_layernorm"), eps, joined)
    norm(program, features, hidden_norm, eps, joined, column=width)
    if design.config.get("norm_before_residual"):
        norm(program, features, hidden_norm, eps, features)
    step.add_blocks(blocks, features, joined)
    if not design.config.get("norm_output"):
        step.carried = features
