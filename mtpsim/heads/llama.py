"""The Llama-style layers that EAGLE and DFlash are made of, under the names that their files use."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtpsim.heads.base import Design, Head, Step
from mtpsim.heads.layers import Linear, RMSNorm


class LlamaDesign(Design, frozen=True, kw_only=True):
    config: dict[str, Any]  # as a published head's config.json has it
    tensor_names: tuple[str, ...] = ()  # of a published head, which tell of biases and further norms


class BlockDesign(LlamaDesign, frozen=True, kw_only=True):
    """Of a block drafter."""

    block_size: int
    mask_token: int
    first_draft: int  # the row of the block that gives it
    windows: tuple[int | None, ...]  # of each layer
    causal_layers: tuple[bool, ...]  # whether each layer hides a row's successors in the block from it


class Sizes(NamedTuple):
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    windows: Sequence[int | None]  # of each layer

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Sizes":
        if (activation := config.get("hidden_act", "silu")) != "silu":
            raise ValueError(f"its activation is {activation}, and only silu is known")
        width = config["hidden_size"]
        heads = config["num_attention_heads"]
        window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        layers = config.get("num_hidden_layers", 1)
        kinds = config.get("layer_types") or ["sliding_attention"] * layers
        return cls(
            width=width,
            ffn=config["intermediate_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or width // heads,
            eps=config.get("rms_norm_eps", 1e-6),
            windows=[window if kind == "sliding_attention" else None for kind in kinds[:layers]],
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
        self._size = int(share * head_size)
        window = config.get("max_position_embeddings", 2048)
        sizes: dict[str, Any] = {"hidden_size": self._size, "num_attention_heads": 1, "head_dim": self._size}
        with torch.device("cpu"):
            self._tables = LlamaRotaryEmbedding(
                LlamaConfig(**sizes, max_position_embeddings=window, rope_parameters=rope)
            )
        self.frequencies: Tensor = self._tables.inv_freq
        self.scale: float = self._tables.attention_scaling
        # Whether it turns all of a head, by frequencies that do not depend on the length of the text
        self.is_plain = self._size == head_size and kind not in ("dynamic", "longrope")

    def __call__(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (table[0, :, None] for table in self._tables.to(heads.device)(heads, positions[None]))
        turned = heads[..., : self._size]
        rest = heads[..., self._size :]
        low, high = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1)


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
        self.sizes = sizes
        self.index = index
        self.window = sizes.windows[index]
        prefix = f"layers.{index}."
        stored = {name.removeprefix(prefix).removeprefix("self_attn.") for name in names if name.startswith(prefix)}
        self.input_layernorm: nn.Module = RMSNorm(sizes.width, sizes.eps)
        self.self_attn = Attention(sizes, input_width or sizes.width, stored)
        self.post_attention_layernorm = RMSNorm(sizes.width, sizes.eps)
        self.mlp = Mlp(sizes, "mlp.up_proj.bias" in stored)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        stream: Tensor = residual + self.self_attn.o_proj(attended)
        return stream + self.mlp.forward(self.post_attention_layernorm(stream))


class FirstEagle3Layer(Layer):
    """Its attention takes the token's embedding and the features side by side."""

    def __init__(self, sizes: Sizes, names: Collection[str]) -> None:
        super().__init__(sizes, 0, names, 2 * sizes.width)
        self.hidden_norm = RMSNorm(sizes.width, sizes.eps)

    def inputs(self, features: Tensor, embeddings: Tensor, norm_before_residual: bool) -> tuple[Tensor, Tensor]:
        """The residual, and what attention takes."""
        normed = self.hidden_norm(features)
        return normed if norm_before_residual else features, torch.cat([self.input_layernorm(embeddings), normed], 1)


class LlamaHead(Head):
    """A head of such layers, with a cache of its own. A subclass makes `layers`."""

    design: LlamaDesign
    scales_embeddings = True
    layers: Any  # a ModuleList of Layer

    def __init__(self, design: LlamaDesign) -> None:
        super().__init__(design)
        self.sizes = Sizes.of(design.config)
        self.rotary = Rotary(design.config, self.sizes.head_size)

    @property
    def has_own_cache(self) -> bool:
        return True

    @property
    def suits_kernels(self) -> bool:
        """They have a bias only for queries, keys and values, and one kind of rotation."""
        has_other_biases = any(name.endswith(("o_proj.bias", "up_proj.bias")) for name in self.design.tensor_names)
        return self.rotary.is_plain and not has_other_biases

    def through_layers(self, step: Step, stream: Tensor, inputs: Tensor) -> Tensor:
        """The residual stream after them, [rounds, width]. `inputs` are what the first one's attention takes."""
        positions = step.positions - 1  # an entry stands at the position of its state
        for layer in self.layers:
            attention = layer.self_attn
            if layer.index:
                inputs = layer.input_layernorm(stream)
            step.cache.add(layer.index, *attention.keys_and_values(inputs, positions, self.rotary))
            is_last = layer is self.layers[-1]
            if is_last:  # the other rows were wanted only for their keys and values
                stream, inputs, positions = (rows[step.rounds] for rows in (stream, inputs, positions))
            queries = attention.queries(inputs, positions, self.rotary)
            attended = step.cache.attend(layer.index, queries, every_row=not is_last, window=layer.window)
            stream = layer.finish(stream, attended)
        return stream
