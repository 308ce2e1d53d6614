"""The Llama-style layers that EAGLE and DFlash are made of, under the names that their files use.

The names of a head's tensors tell which variant it has: Llama's or Qwen's, Gemma 4's, or DeepSeek's latent attention.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mtpsim.heads.base import Design, Head, Step
from mtpsim.heads.layers import Linear, RMSNorm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}
DEFAULT_THETA = 10_000.0
GEMMA_NORM = "pre_feedforward_layernorm.weight"
LATENT_NORM = "kv_a_layernorm.weight"


class LlamaDesign(Design, frozen=True, kw_only=True):
    config: dict[str, Any]  # as a published head's config.json has it
    tensor_names: tuple[str, ...] = ()  # of a published head, which tell of biases and further norms


class LatentSizes(NamedTuple):
    """Of latent attention. A query or key has an unrotated part, and then a rotated one of `Sizes.head_size`."""

    query_rank: int | None
    kv_rank: int
    unrotated: int
    value_size: int
    scale: float  # YaRN's, on the scores

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "LatentSizes":
        rope = rope_settings(config)
        stretch = log(max(1, rope["factor"])) if rope["rope_type"] == "yarn" else 0
        scale = (1 + 0.1 * stretch * (rope.get("mscale_all_dim") or 0)) ** 2
        return cls(
            config.get("q_lora_rank"), config["kv_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"], scale
        )


class Sizes(NamedTuple):
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    windows: Sequence[int | None]  # of each layer
    activation: str = "silu"
    latent: LatentSizes | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Sizes":
        activation = config.get("hidden_activation") or config.get("hidden_act", "silu")
        if activation not in ACTIVATIONS:
            raise ValueError(f"its activation is {activation}, and only {' and '.join(ACTIVATIONS)} are known")
        latent = LatentSizes.of(config) if config.get("kv_lora_rank") else None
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
            head_size=config["qk_rope_head_dim"] if latent else config.get("head_dim") or width // heads,
            eps=config.get("rms_norm_eps", 1e-6),
            windows=[window if kind == "sliding_attention" else None for kind in kinds[:layers]],
            activation=activation,
            latent=latent,
        )


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's rotary settings, however it spells them, with a `rope_type` and a `rope_theta`."""
    stated = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    stated = stated.get("full_attention") or stated  # Gemma has them for each kind of layer
    kind = stated.get("rope_type") or stated.get("type", "default")
    return {key: value for key, value in stated.items() if key != "type" and not key.startswith("mrope")} | {
        "rope_type": "default" if kind == "mrope" else kind,  # on text alone, its axes are all the same
        "rope_theta": float(stated.get("rope_theta") or config.get("rope_theta") or DEFAULT_THETA),
    }


class Rotary:
    """transformers works out the frequencies, for every kind of scaling that it knows."""

    def __init__(self, config: Mapping[str, Any], head_size: int) -> None:
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        rope = rope_settings(config)
        kind = rope["rope_type"]
        share = 1
        if kind != "proportional":  # which gives the pairs beyond its share a frequency of 0
            share = rope.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor") or 1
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


class GemmaAttention(Attention):
    """Its scores are not scaled, and its values are normed. Without a `v_proj` they come from the keys' projection."""

    def __init__(self, sizes: Sizes, input_width: int, stored: Collection[str]) -> None:
        super().__init__(sizes, input_width, stored)
        self.v_norm = nn.RMSNorm(sizes.head_size, sizes.eps, elementwise_affine=False)
        if "v_proj.weight" not in stored:
            del self.v_proj

    def queries(self, inputs: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
        queries: Tensor = super().queries(inputs, positions, rotary) * self._head_size**0.5
        return queries

    def keys_and_values(self, inputs: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        keys = self._heads(self.k_proj(inputs))
        values = self._heads(self.v_proj(inputs)) if hasattr(self, "v_proj") else keys
        return rotary(self.k_norm(keys), positions), self.v_norm(values)


class LatentAttention(nn.Module):
    """DeepSeek's. The cache holds each head's keys and values, and not the latent vector that they come from."""

    def __init__(self, sizes: Sizes, latent: LatentSizes, input_width: int) -> None:
        super().__init__()
        self._sizes = sizes
        self._latent = latent
        queries = sizes.heads * (latent.unrotated + sizes.head_size)
        if latent.query_rank:
            self.q_a_proj = Linear(input_width, latent.query_rank, bias=False)
            self.q_a_layernorm = RMSNorm(latent.query_rank, sizes.eps)
            self.q_b_proj = Linear(latent.query_rank, queries, bias=False)
        else:
            self.q_proj = Linear(input_width, queries, bias=False)
        self.kv_a_proj_with_mqa = Linear(input_width, latent.kv_rank + sizes.head_size, bias=False)
        self.kv_a_layernorm = RMSNorm(latent.kv_rank, sizes.eps)
        self.kv_b_proj = Linear(latent.kv_rank, sizes.heads * (latent.unrotated + latent.value_size), bias=False)
        self.o_proj = Linear(sizes.heads * latent.value_size, sizes.width, bias=False)

    def queries(self, inputs: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
        latent = self._latent
        rows = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(inputs))) if latent.query_rank else self.q_proj(inputs)
        unrotated, pairs = self._parts(rows)
        return latent.scale * torch.cat([unrotated, rotary(_apart(pairs), positions)], -1)

    def keys_and_values(self, inputs: Tensor, positions: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        compressed, pairs = self.kv_a_proj_with_mqa(inputs).tensor_split([self._latent.kv_rank], -1)
        unrotated, values = self._parts(self.kv_b_proj(self.kv_a_layernorm(compressed)))
        rotated = rotary(_apart(pairs[:, None]), positions).expand(-1, self._sizes.heads, -1)
        return torch.cat([unrotated, rotated], -1), values

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The unrotated part of each head, and the rest of it."""
        return rows.reshape(len(rows), self._sizes.heads, -1).tensor_split([self._latent.unrotated], -1)


def _apart(pairs: Tensor) -> Tensor:
    """From rotary pairs that lie side by side, to pairs half a head apart."""
    return torch.cat([pairs[..., 0::2], pairs[..., 1::2]], -1)


class Mlp(nn.Module):
    def __init__(self, sizes: Sizes, bias: bool) -> None:
        super().__init__()
        self._activation = ACTIVATIONS[sizes.activation]
        self.gate_proj = Linear(sizes.width, sizes.ffn, bias=bias)
        self.up_proj = Linear(sizes.width, sizes.ffn, bias=bias)
        self.down_proj = Linear(sizes.ffn, sizes.width, bias=bias)

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self._activation(self.gate_proj(rows)) * self.up_proj(rows))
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
        self._is_gemma = GEMMA_NORM in stored
        input_width = input_width or sizes.width
        self.self_attn: Attention | LatentAttention
        if sizes.latent:
            self.self_attn = LatentAttention(sizes, sizes.latent, input_width)
        else:
            self.self_attn = (GemmaAttention if self._is_gemma else Attention)(sizes, input_width, stored)
        self.post_attention_layernorm = RMSNorm(sizes.width, sizes.eps)
        self.mlp = Mlp(sizes, "mlp.up_proj.bias" in stored)
        if self._is_gemma:
            self.pre_feedforward_layernorm = RMSNorm(sizes.width, sizes.eps)
            self.post_feedforward_layernorm = RMSNorm(sizes.width, sizes.eps)
            self.layer_scalar = nn.Parameter(torch.ones(1))

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        stream: Tensor = self.self_attn.o_proj(attended)
        if not self._is_gemma:
            stream = residual + stream
            return stream + self.mlp.forward(self.post_attention_layernorm(stream))
        stream = residual + self.post_attention_layernorm(stream)
        stream = stream + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(stream)))
        output: Tensor = stream * self.layer_scalar
        return output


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
        """They have Llama's layer, with a bias only for queries, keys and values, and one kind of rotation."""
        others = ("o_proj.bias", "up_proj.bias", GEMMA_NORM, LATENT_NORM)
        has_others = any(name.endswith(others) for name in self.design.tensor_names)
        return self.rotary.is_plain and self.sizes.activation == "silu" and not has_others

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
