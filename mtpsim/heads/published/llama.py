"""The Llama-style layers that EAGLE and DFlash are made of, under the names that their files use."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtpsim.heads.attention import attend
from mtpsim.heads.layers import Linear, RMSNorm


class Sizes(NamedTuple):
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    windows: list[int | None]  # of each layer

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Sizes":
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise ValueError(f"its activation is {activation}, and only silu is known")
        width, heads = config["hidden_size"], config["num_attention_heads"]
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        kinds = config.get("layer_types") or ["sliding_attention"] * config.get("num_hidden_layers", 1)
        return cls(
            *(width, config["intermediate_size"], heads, config.get("num_key_value_heads") or heads),
            *(config.get("head_dim") or width // heads, config.get("rms_norm_eps", 1e-6)),
            [window if kind == "sliding_attention" else None for kind in kinds[: config.get("num_hidden_layers", 1)]],
        )


class Rotary:
    """transformers works out the frequencies, for every kind of scaling that it knows."""

    def __init__(self, config: Mapping[str, Any], head_size: int) -> None:
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        stated = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
        share = stated.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor") or 1
        kind = stated.pop("rope_type", None) or stated.get("type", "default")
        rope = {key: value for key, value in stated.items() if key != "type" and not key.startswith("mrope")}
        rope = {"rope_theta": config.get("rope_theta", 10_000.0), **rope}
        rope["rope_type"] = "default" if kind == "mrope" else kind  # on text alone, its axes are all the same
        self._size, window = int(share * head_size), config.get("max_position_embeddings", 2048)
        sizes: dict[str, Any] = {"hidden_size": self._size, "num_attention_heads": 1, "head_dim": self._size}
        with torch.device("cpu"):
            self._tables = LlamaRotaryEmbedding(
                LlamaConfig(**sizes, max_position_embeddings=window, rope_parameters=rope)
            )

    def __call__(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (table[0, :, None] for table in self._tables.to(heads.device)(heads, positions[None]))
        turned, rest = heads[..., : self._size], heads[..., self._size :]
        low, high = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1)


class KeysAndValues:
    """A head's own cache. Each layer's are [entries, KV heads, head size]."""

    def __init__(self) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        old_keys, old_values = self.layers.get(layer, (keys[:0], values[:0]))
        self.layers[layer] = torch.cat([old_keys, keys]), torch.cat([old_values, values])
        return self.layers[layer]

    def crop(self, change: int) -> None:
        self.layers = {layer: (keys[:change], values[:change]) for layer, (keys, values) in self.layers.items()}


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, input_width: int, stored: Collection[str]) -> None:
        """The names of its `stored` tensors tell whether it has biases, and norms on queries and keys."""
        super().__init__()
        queries = sizes.heads * sizes.head_size
        keys = sizes.kv_heads * sizes.head_size
        self._head_size = sizes.head_size
        self.q_proj = Linear(input_width, queries, bias="q_proj.bias" in stored)
        self.k_proj = Linear(input_width, keys, bias="q_proj.bias" in stored)
        self.v_proj = Linear(input_width, keys, bias="q_proj.bias" in stored)
        self.o_proj = Linear(queries, sizes.width, bias="o_proj.bias" in stored)
        has_norms = "q_norm.weight" in stored
        self.q_norm = nn.RMSNorm(sizes.head_size, sizes.eps) if has_norms else nn.Identity()
        self.k_norm = nn.RMSNorm(sizes.head_size, sizes.eps) if has_norms else nn.Identity()

    def queries(self, inputs: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
        return rotary(self.q_norm(self._heads(self.q_proj(inputs))), positions)

    def keys_and_values(self, inputs: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        return rotary(self.k_norm(self._heads(self.k_proj(inputs))), positions), self._heads(self.v_proj(inputs))

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.reshape(len(rows), -1, self._head_size)


class Mlp(nn.Module):
    def __init__(self, sizes: Sizes, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(sizes.width, sizes.ffn, bias=bias)
        self.up_proj = Linear(sizes.width, sizes.ffn, bias=bias)
        self.down_proj = Linear(sizes.ffn, sizes.width, bias=bias)

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(rows)) * self.up_proj(rows))
        return output


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, index: int, names: Collection[str], input_width: int | None = None) -> None:
        """`names` are those of all the head's tensors."""
        super().__init__()
        prefix, self._index, self.window = f"layers.{index}.", index, sizes.windows[index]
        stored = {name.removeprefix(prefix).removeprefix("self_attn.") for name in names if name.startswith(prefix)}
        self.input_layernorm: nn.Module = RMSNorm(sizes.width, sizes.eps)
        self.self_attn = Attention(sizes, input_width or sizes.width, stored)
        self.post_attention_layernorm = RMSNorm(sizes.width, sizes.eps)
        self.mlp = Mlp(sizes, "mlp.up_proj.bias" in stored)

    def forward(
        self, residual: Tensor, inputs: Tensor, cache: KeysAndValues, positions: Tensor, visible: Tensor, rotary: Rotary
    ) -> Tensor:
        """`inputs` are normed already. `positions` are those of the cache's entries, and then of these rows."""
        own = positions[len(positions) - len(inputs) :]
        keys, values = cache.add(self._index, *self.self_attn.keys_and_values(inputs, own, rotary))
        if self.window:
            visible = visible & (own[:, None] - positions < self.window)
        return self.finish(residual, attend(self.self_attn.queries(inputs, own, rotary), keys, values, visible))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        stream: Tensor = residual + self.self_attn.o_proj(attended)
        return stream + self.mlp.forward(self.post_attention_layernorm(stream))
