"""The backbone of every block drafter, in torch.

The block is the newest token, called the anchor, and then masks, at their true positions. It attends to itself, and to
keys and values that each layer makes from the target's hidden states.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtpsim.heads.base import Step
from mtpsim.heads.layers import Linear, RMSNorm
from mtpsim.heads.llama import Attention, Layer, LlamaDesign, LlamaHead, Rotary, Sizes
from mtpsim.policy import MAX_DEPTH

FUSION_WEIGHTS = "layer_fusion_weights"  # DFlare's


class BlockDesign(LlamaDesign, frozen=True, kw_only=True):
    block_size: int
    mask_token: int
    first_draft: int  # the row that gives it: 0 if each row predicts the next position, 1 if a mask predicts its own
    windows: tuple[int | None, ...]  # of each layer
    causal_layers: tuple[bool, ...]  # whether each layer hides a row's successors in the block from it
    conv_taps: int = 0  # DFlash2's
    conv_groups: int = 0

    @property
    def is_dflare(self) -> bool:
        """Each of its layers mixes the target's layers in its own way, and has other projections for the result."""
        return FUSION_WEIGHTS in self.tensor_names


class Convolution(nn.Module):
    """DFlash2 mixes each row with those before it in the block, on the way into a sublayer and on the way out."""

    def __init__(self, design: BlockDesign, width: int) -> None:
        super().__init__()
        self._design = design
        self.base_kernel = nn.Parameter(torch.zeros(2, design.conv_taps, width))
        self.kernel_projection = Linear(width, 2 * design.conv_taps * design.conv_groups, bias=False)

    def forward(self, sublayer: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        design = self._design
        by_group = self.kernel_projection(rows).reshape(-1, design.block_size, 2, design.conv_taps, design.conv_groups)
        kernels = self.base_kernel + by_group.repeat_interleave(rows.shape[1] // design.conv_groups, -1)
        going_in, coming_out = kernels.unbind(2)
        return _convolved(sublayer(_convolved(rows, going_in)), coming_out)


def _convolved(rows: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` are [rounds, block size, taps, width]."""
    rounds, size, taps, width = kernels.shape
    blocks = rows.reshape(rounds, size, width)
    earlier = torch.stack([functional.pad(blocks, (0, 0, tap, 0))[:, :size] for tap in range(taps)], 2)
    return (kernels * earlier).sum(2).flatten(0, 1)


class BlockLayer(Layer):
    def __init__(self, sizes: Sizes, index: int, design: BlockDesign) -> None:
        super().__init__(sizes, index, design.tensor_names)
        self._design = design
        if design.conv_taps:
            self.attention_conv = Convolution(design, sizes.width)
            self.mlp_conv = Convolution(design, sizes.width)
        if design.is_dflare:
            has_bias = f"layers.{index}.k_proj_target.bias" in design.tensor_names
            self.k_proj_target = Linear(sizes.width, sizes.kv_heads * sizes.head_size, bias=has_bias)
            self.v_proj_target = Linear(sizes.width, sizes.kv_heads * sizes.head_size, bias=has_bias)

    def context_entries(self, features: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """The keys and values of the verified text."""
        if not self._design.is_dflare:
            return self.self_attn.keys_and_values(features, positions, rotary)
        assert isinstance(self.self_attn, Attention)
        keys = self.k_proj_target(features).reshape(len(features), -1, self.sizes.head_size)
        values = self.v_proj_target(features).reshape(keys.shape)
        return rotary(self.self_attn.k_norm(keys), positions), values

    def forward(self, stream: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        inputs = self.input_layernorm(stream)
        if not self._design.conv_taps:
            return self.finish(stream, attend(inputs))
        stream = stream + self.attention_conv(lambda rows: self.self_attn.o_proj(attend(rows)), inputs)
        output: Tensor = stream + self.mlp_conv(self.mlp, self.post_attention_layernorm(stream))
        return output


class DFlashHead(LlamaHead):
    design: BlockDesign
    mask_embedding: Tensor  # [width]

    def __init__(self, design: BlockDesign) -> None:
        super().__init__(design)
        sizes = self.sizes._replace(windows=design.windows)
        count = len(design.windows)
        if design.is_dflare:
            self.layer_fusion_weights = nn.Parameter(torch.zeros(count, len(design.inputs)))
        else:
            self.fc = Linear(len(design.inputs) * design.width, sizes.width, bias=False)
        self.hidden_norm = RMSNorm(sizes.width, sizes.eps)
        self.layers = nn.ModuleList(BlockLayer(sizes, index, design) for index in range(count))
        self.norm = RMSNorm(sizes.width, sizes.eps)
        self.register_buffer("mask_embedding", torch.zeros(sizes.width, device="cpu"), persistent=False)

    def step(self, step: Step) -> Tensor:
        """Its only one. BlockRounds takes it from there."""
        return self.blocks(step, step.raw_hidden, step.embeddings[step.rounds], self.mask_embedding)

    def blocks(self, step: Step, hidden: Tensor, anchors: Tensor, mask: Tensor) -> Tensor:
        """The draft hidden states, [rounds, drafts, width]."""
        design = self.design
        masks = mask.expand(len(anchors), design.block_size - 1, -1)
        stream = torch.cat([anchors[:, None], masks], 1).flatten(0, 1)  # [rounds x block size, width]
        offsets = torch.arange(design.block_size, device=stream.device)
        positions = (step.positions[step.rounds, None] + offsets).flatten()
        for layer, features in zip(self.layers, self.features(hidden), strict=True):
            step.cache.add(layer.index, *layer.context_entries(features, step.positions - 1, self.rotary))
            stream = layer(stream, partial(self._attend, step, layer, positions))
        blocks: Tensor = self.norm(stream).unflatten(0, (-1, design.block_size))
        return blocks[:, design.first_draft :]

    def features(self, hidden: Tensor) -> list[Tensor]:
        """For each layer, what it makes the keys and values of the verified text from."""
        if not self.design.is_dflare:
            return [self.hidden_norm(self.fc(hidden))] * len(self.layers)
        by_layer = hidden.reshape(len(hidden), len(self.design.inputs), -1)
        return [self.hidden_norm(shares @ by_layer) for shares in self.layer_fusion_weights.softmax(1)]

    def _attend(self, step: Step, layer: BlockLayer, positions: Tensor, inputs: Tensor) -> Tensor:
        queries = layer.self_attn.queries(inputs, positions, self.rotary)
        own = layer.self_attn.keys_and_values(inputs, positions, self.rotary)
        is_causal = self.design.causal_layers[layer.index]
        return step.cache.attend_in_blocks(layer.index, queries, own, layer.window, is_causal)

    @property
    def deepest(self) -> int:
        return min(MAX_DEPTH, self.design.block_size - self.design.first_draft)

    @property
    def suits_kernels(self) -> bool:
        return super().suits_kernels and not self.design.is_dflare
