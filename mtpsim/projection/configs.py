"""From a preset's name or a transformers config.json to an architecture, without transformers."""

import os
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.files import read_user_object
from mtpsim.projection.architecture import NO_EXPERTS, Architecture, Attention, Experts, Indexer
from mtpsim.settings import PRESETS

FOLDER = Path(__file__).parent.parent / "data" / "architectures"
# Their feed-forward layers have two matrices, where others have a gate too.
UNGATED = (
    *("gpt2", "gptj", "gpt_neo", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "phi", "codegen"),
    *("starcoder2", "nemotron", "persimmon", "arcee", "apertus"),
)
ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention")
RECURRENT = ("state_size", "ssm_state_size", "mamba_d_state", "linear_conv_kernel_dim", "conv_L_cache", "lru_width")


class _Config:
    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values, self.path = {key: value for key, value in values.items() if value is not None}, path

    def number(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """The first of these fields that is there."""
        name = next((name for name in names if name in self.values), None)
        if name is None and default is not None:
            return default
        value = self.values.get(name or "")
        if type(value) is not int or not least <= value < 10**9:
            fault = f"has no {names[0]}" if name is None else f"has {name} {repr(value)[:40]}"
            raise MtpsimError(f"{self.path} {fault}; give a decoder-only model's config with a whole number there")
        return value

    def count(self, name: str, *kinds: str) -> int | None:
        """Of the layers that a list gives one of these kinds."""
        listed = self.values.get(name)
        return sum(kind in kinds for kind in listed) if isinstance(listed, list | str) else None


def load_architecture(model: str | os.PathLike[str]) -> Architecture:
    path, name = Path(model).expanduser(), str(model).lower()
    if name in PRESETS and not path.is_file():
        path = FOLDER / f"{name}.json"
    elif not (path := path / "config.json" if path.is_dir() else path).is_file():
        raise MtpsimError(f"unknown model {str(model)!r}; give one of {', '.join(PRESETS)}, or a config.json")
    values = read_user_object(path)
    inner = values.get("text_config")
    config = _Config({**values, **inner} if isinstance(inner, dict) else values, path)
    return _architecture(config, path.absolute().parent.name if path.name == "config.json" else path.stem)


def _architecture(config: _Config, name: str) -> Architecture:
    values = config.values
    layers = config.number("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    unusual = config.count("layer_types", *ATTENTION_LAYERS) not in (None, layers) or values.keys() & RECURRENT
    if unusual or values.get("is_encoder_decoder") or layers > 10_000:
        raise MtpsimError(
            f"{config.path} has recurrent, encoder or other layers that the cost model does not cover; "
            "give a decoder-only transformer"
        )
    width = config.number("hidden_size", "n_embd", "d_model", "n_embed")
    heads, vocabulary = (
        config.number("num_attention_heads", "n_head", "n_heads", "num_heads"),
        config.number("vocab_size"),
    )
    matrices = 2 if values.get("model_type") in UNGATED else 3
    ffn_names = ("intermediate_size_mlp", "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
    ffn = config.number(*ffn_names, default=4 * width if matrices == 2 else None)
    attention, attention_weights = _attention(config, width, heads)
    indexer, (sliding_layers, window) = _indexer(config, layers, width), _sliding(config, layers)
    has_mtp = config.number("num_nextn_predict_layers", "num_mtp_layers", default=0, least=0)
    return Architecture(
        *(name, layers, width, heads, vocabulary, attention, attention_weights),
        ffn_weights=matrices * width * ffn,
        embedding_weights=0 if values.get("tie_word_embeddings", True) else vocabulary * width,
        experts=_experts(config, layers, matrices * width),
        indexer=indexer,
        sliding_layers=sliding_layers,
        window=window,
        own_drafter="mtp" if values.get("model_type") == "glm_moe_dsa" else "nextn" if has_mtp else "eagle",
    )


def _attention(config: _Config, width: int, heads: int) -> tuple[Attention, int]:
    if "kv_lora_rank" in config.values:
        rank, plain, value = map(config.number, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        rotary, query_rank = (config.number(name, default=0, least=0) for name in ("qk_rope_head_dim", "q_lora_rank"))
        queries = heads * (plain + rotary)
        weights = query_rank * (width + queries) if query_rank else width * queries
        weights += width * (rank + rotary) + rank * heads * (plain + value) + heads * value * width
        return Attention.latent(heads, rank, rotary), weights
    one_key = config.values.get("multi_query") and not config.values.get("new_decoder_architecture")
    kv_heads = 1 if one_key else config.number("num_key_value_heads", "num_kv_heads", default=heads)
    head_size = config.number("head_dim", default=max(1, width // heads))
    return Attention.grouped(heads, kv_heads, head_size), 2 * width * head_size * (heads + kv_heads)


def _experts(config: _Config, layers: int, weights_a_unit: int) -> Experts:
    count = config.number("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0, least=0)
    if count < 2:
        return NO_EXPERTS
    active = config.number("num_experts_per_tok", "experts_per_token", "moe_k")
    if active > count:
        raise MtpsimError(f"{config.path} uses {active} experts a token but has {count}; correct num_experts_per_tok")
    size = config.number("moe_intermediate_size", "intermediate_size")
    always = int(str(config.values.get("model_type")).startswith("llama4"))
    shared = size * config.number("n_shared_experts", "num_shared_experts", default=always, least=0)
    shared = config.number("shared_expert_intermediate_size", "shared_intermediate_size", default=shared, least=0)
    sparse = config.count("mlp_layer_types", "sparse")
    if sparse is None:
        first = config.number("first_k_dense_replace", default=0, least=0)
        step, dense = (
            config.number("decoder_sparse_step", "interleave_moe_layer_step", default=1),
            config.values.get("mlp_only_layers"),
        )
        sparse = sum(
            (at + 1) % step == 0 and not (isinstance(dense, list) and at in dense) for at in range(first, layers)
        )
    return Experts(min(sparse, layers), count, active, weights_a_unit * size, weights_a_unit * shared)


def _indexer(config: _Config, layers: int, width: int) -> Indexer | None:
    if "index_topk" not in config.values:
        return None
    heads, size, top_k = map(config.number, ("index_n_heads", "index_head_dim", "index_topk"))
    running = config.count("indexer_types", "full") or config.count("index_topk_pattern", "F", "full")
    if not running:
        every, offset = (
            config.number("index_topk_freq", default=1),
            config.number("index_skip_topk_offset", default=2, least=0),
        )
        running = sum(max(layer - offset + 1, 0) % every == 0 for layer in range(layers))
    weights = config.number("q_lora_rank", default=width) * heads * size + width * (size + heads)
    return Indexer(running, heads, size, top_k, weights)


def _sliding(config: _Config, layers: int) -> tuple[int, int]:
    window = config.number("sliding_window", "attention_chunk_size", default=0, least=0)
    if not window or config.values.get("use_sliding_window") is False:
        return 0, 0
    listed = config.count("layer_types", "sliding_attention", "chunked_attention")
    every = config.number("sliding_window_pattern", default=2 if config.values.get("model_type") == "gemma2" else 0)
    return (layers - (layers // every if every else 0) if listed is None else listed), window
