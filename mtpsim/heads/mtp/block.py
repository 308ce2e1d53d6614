"""The sizes and the weights of the one transformer block of `mtp` and `eagle`."""

import torch
from torch import Tensor, nn

from mtpsim.heads.base import Design
from mtpsim.heads.layers import Linear, RMSNorm, SwiGLU

OWN_CACHES = ("frozen", "growing")


class MtpDesign(Design, frozen=True, kw_only=True):
    ffn_size: int
    kv_heads: int
    group: int  # query heads for each KV head
    cache: str  # target, frozen or growing
    eps: float = 1e-6
    attention_top_k: int = 0  # it attends to this many of the positions 0..t, or with 0 to all
    reuse_indices: bool = False  # those that step 0 chose

    def __post_init__(self) -> None:
        super().__post_init__()
        sound_own = self.cache in OWN_CACHES and not self.reads and self.blocks == 1
        sound_target = self.cache == "target" and len(self.reads) == self.kv_heads
        if self.attention_top_k not in range(2**31) or not (sound_own or sound_target):
            raise ValueError("the parts of its design do not go together")

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads

    @property
    def own_cache(self) -> bool:
        return self.cache != "target"

    @property
    def query_size(self) -> int:
        return self.kv_heads * self.group * self.head_size


class Block(nn.Module):
    def __init__(self, design: MtpDesign) -> None:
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
