"""The head in torch: one transformer block, whose weights serve every draft step.

Step i of a round that starts at position t (the last that the target has run):

    input     the target's state h[t] if i = 0, else the head's last output; and the token x[t+1+i]
    position  t + 1 + i
    reads     mtp:   the target's keys and values at positions 0..t; with sparse attention, at those chosen for t
              eagle: its own, made from (h[j], x[j+1]) for j = 0..t, and from steps 1..i
    output    a guess at h[t+1+i], which the target's output matrix turns into a draft of x[t+2+i]
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Design:
    kind: str
    width: int
    ffn_size: int
    head_size: int
    kv_heads: int  # for mtp, over all the layers that it reads
    group: int  # query heads for each KV head
    layers: tuple[int, ...]  # the layers of the target's cache that it reads; none for eagle
    vocabulary_size: int
    eps: float = 1e-6

    @property
    def own_cache(self) -> bool:
        return self.kind == "eagle"

    @property
    def query_size(self) -> int:
        return self.kv_heads * self.group * self.head_size


class Head(nn.Module):
    frequencies: Tensor  # [head size / 2], rotary; zeros where the keys are not rotated
    vocabulary: Tensor  # the tokens that it may always draft; those of the context are added

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, width = design, design.width
        own_size = 2 * design.kv_heads * design.head_size if design.own_cache else 0
        self.state_norm = nn.RMSNorm(width, design.eps)
        self.token_norm = nn.RMSNorm(width, design.eps)
        self.merge = nn.Linear(2 * width, width, bias=False)
        self.attention_norm = nn.RMSNorm(width, design.eps)
        self.attention_in = nn.Linear(width, design.query_size + own_size, bias=False)
        self.attention_out = nn.Linear(design.query_size, width, bias=False)
        self.ffn_norm = nn.RMSNorm(width, design.eps)
        self.ffn_in = nn.Linear(width, 2 * design.ffn_size, bias=False)
        self.ffn_out = nn.Linear(design.ffn_size, width, bias=False)
        self.final_norm = nn.RMSNorm(width, design.eps)
        self.register_buffer("frequencies", torch.zeros(design.head_size // 2))
        self.register_buffer("vocabulary", torch.zeros(design.vocabulary_size, dtype=torch.long))

    def begin(self, states: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The residual stream [rows, width], then queries, keys and values [rows, heads, head size].

        An mtp head's keys and values have no heads.
        """
        design = self.design
        stream = self.merge(torch.cat([self.state_norm(states), self.token_norm(embeddings)], -1))
        heads = self.attention_in(self.attention_norm(stream)).unflatten(-1, (-1, design.head_size))
        own = design.kv_heads * design.own_cache
        queries, keys, values = heads.split([design.kv_heads * design.group, own, own], 1)
        angles = (positions[:, None] * self.frequencies)[:, None]
        cos, sin = angles.cos(), angles.sin()
        return stream, _rotate(queries, cos, sin), _rotate(keys, cos, sin), values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor:
        """[rows, query size], for one sequence. Keys and values are [positions, heads, head size]."""
        q, k, v = (part.transpose(0, 1)[None] for part in (queries, keys, values))
        return functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1).flatten(1)

    def sparse_mask(self, chosen: Tensor, length: int) -> Tensor:
        """[query heads, rows, length], from each row's positions in each layer that is read: [rows, layers, top k]."""
        inside = torch.where((chosen >= 0) & (chosen < length), chosen, length).long()
        mask = chosen.new_zeros(*chosen.shape[:2], length + 1, dtype=torch.bool).scatter_(2, inside, True)[..., :length]
        return mask.transpose(0, 1).repeat_interleave(self.design.kv_heads * self.design.group // chosen.shape[1], 0)

    def finish(self, stream: Tensor, attended: Tensor) -> Tensor:
        stream = stream + self.attention_out(attended)
        gate, up = self.ffn_in(self.ffn_norm(stream)).chunk(2, -1)
        output: Tensor = self.final_norm(stream + self.ffn_out(functional.silu(gate) * up))
        return output


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
