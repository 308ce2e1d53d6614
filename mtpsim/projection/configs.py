"""From a preset's name or a transformers config.json to an architecture, without transformers."""

import os
import re
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.files import read_user_object
from mtpsim.projection.architecture import NO_EXPERTS, Architecture, Attention, Experts, Indexer, LinearAttention
from mtpsim.report.words import short_name
from mtpsim.settings import PRESETS

FOLDER = Path(__file__).parent.parent / "data" / "architectures"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Their feed-forward layers have two matrices, where others have a gate too.
UNGATED = (
    *("gpt2", "gptj", "gpt_neo", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "phi", "codegen"),
    *("starcoder2", "nemotron", "persimmon", "arcee", "apertus"),
)
FULL = "full"
SLIDING = "sliding"
LINEAR = "linear"
LAYER_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention"), FULL),
    "sliding_attention": SLIDING,
    "chunked_attention": SLIDING,
    "linear_attention": LINEAR,
}
# Fields that, if set, mean parts that the cost model lacks.
OBSTACLES = {
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state", "conv_L_cache", "lru_width"), "recurrent layers"),
    "is_encoder_decoder": "an encoder",
    "compress_ratios": "attention over a compressed cache",
    "linear_attn_config": "linear attention of another kind than Gated DeltaNet",
    "sparse_attention_config": "block-sparse attention",
    "block_configs": "layers of unlike sizes",
    "num_kv_shared_layers": "layers that share a cache",
    "hidden_size_per_layer_input": "embeddings for each layer",
}
# What transformers takes for fields that published configs leave out. One layer in `sliding_window_pattern` is full.
GEMMA3 = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3": GEMMA3 | {"sliding_window": 4096, "sliding_window_pattern": 6},
    **{name: {"sliding_window_pattern": 2} for name in ("gemma2", "gpt_oss")},
    **{name: {"sliding_window_pattern": 4} for name in ("cohere2", "olmo3", "exaone4")},
    "gemma4": {"sliding_window_pattern": 6, "global_head_dim": 512},
    "llama4": {"sliding_window_pattern": 4, "n_shared_experts": 1, "tie_word_embeddings": False},
    **{
        name: {"full_attention_interval": 4, "attn_output_gate": True}
        for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe")
    },
}
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")


class _Config:
    def __init__(self, values: dict[str, Any], source: str) -> None:
        if isinstance(inner := values.get("text_config"), dict):
            values = values | inner
        defaults = DEFAULTS.get(str(values.get("model_type")).removesuffix("_text"), {})
        self.values = {key: value for key, value in (defaults | values).items() if value is not None}
        self.source = source

    def refusal(self, part: str) -> MtpsimError:
        return MtpsimError(f"{self.source} has {part}, which the cost model does not cover; give another model")

    def number(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """The first of these fields that is there."""
        name = next((name for name in names if name in self.values), None)
        if name is None and default is not None:
            return default
        value = self.values.get(name or "")
        if type(value) is not int or not least <= value < 10**9:
            fault = f"has no {names[0]}" if name is None else f"has {name} {repr(value)[:40]}"
            raise MtpsimError(f"{self.source} {fault}; give a decoder-only model's config with a whole number there")
        return value

    def count(self, name: str, *kinds: object) -> int | None:
        """Of the layers that a list gives one of these kinds."""
        listed = self.values.get(name)
        return sum(kind in kinds for kind in listed) if isinstance(listed, list | str) else None


def load_architecture(model: str | os.PathLike[str]) -> Architecture:
    path = Path(model).expanduser()
    name = str(model)
    if name.lower() in PRESETS and not path.is_file():
        path = FOLDER / f"{name.lower()}.json"
    elif path.is_dir():
        path = path / "config.json"
    elif not path.exists() and HUB_NAME.fullmatch(name) and path.suffix != ".json":
        from mtpsim.targets.hub import fetch_files

        return architecture_of(read_user_object(fetch_files(name, ["config.json"], "model") / "config.json"), name)
    if not path.is_file():
        raise MtpsimError(
            f"unknown model {name!r}; give one of {', '.join(PRESETS)}, a config.json, or owner/name on huggingface.co"
        )
    stem = path.absolute().parent.name if path.name == "config.json" else path.stem
    return _architecture(_Config(read_user_object(path), str(path)), stem)


def architecture_of(config: dict[str, Any], model: str) -> Architecture:
    """From the contents of a model's config.json."""
    return _architecture(_Config(config, f"the config of {model}"), short_name(model))


def _architecture(config: _Config, name: str) -> Architecture:
    values = config.values
    if field := next((field for field in OBSTACLES if values.get(field)), None):
        raise config.refusal(f"{OBSTACLES[field]} ({field})")
    layers = config.number("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if layers > 10_000:
        raise config.refusal("over 10,000 layers")
    kinds = _layer_kinds(config, layers)
    if LINEAR in kinds and "linear_key_head_dim" not in values:
        raise config.refusal(OBSTACLES["linear_attn_config"])
    width = config.number("hidden_size", "n_embd", "d_model", "n_embed")
    heads = config.number("num_attention_heads", "n_head", "n_heads", "num_heads")
    vocabulary = config.number("vocab_size")
    matrices = 2 if values.get("model_type") in UNGATED else 3
    ffn_names = ("intermediate_size_mlp", "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
    experts = _experts(config, layers, matrices * width)
    usual_ffn = 4 * width if matrices == 2 or experts.layers == layers else None  # then only an EAGLE head has one
    attention, attention_weights = _attention(config, width, heads, FULL)
    sliding, sliding_weights = _attention(config, width, heads, SLIDING)
    linear, linear_weights = _linear(config, kinds.count(LINEAR), width)
    has_mtp = config.number(*MTP_COUNTS, default=0, least=0)
    others = {SLIDING: sliding_weights, LINEAR: linear_weights}
    return Architecture(
        *(name, layers, width, heads, vocabulary, attention, attention_weights),
        ffn_weights=matrices * width * config.number(*ffn_names, default=usual_ffn),
        embedding_weights=0 if values.get("tie_word_embeddings", True) else vocabulary * width,
        experts=experts,
        indexer=_indexer(config, layers, width),
        sliding_layers=kinds.count(SLIDING),
        window=_window(config),
        own_drafter="mtp" if values.get("model_type") == "glm_moe_dsa" else "nextn" if has_mtp else "eagle",
        sliding_attention=sliding,
        linear=linear,
        other_weights=sum(others[kind] - attention_weights for kind in kinds if kind != FULL),
    )


def _window(config: _Config) -> int:
    if config.values.get("use_sliding_window") is False:
        return 0
    return config.number("sliding_window", "attention_chunk_size", default=0, least=0)


def _layer_kinds(config: _Config, layers: int) -> list[str]:
    values = config.values
    has_window = bool(_window(config))
    if isinstance(listed := values.get("layer_types"), list):
        if unknown := [kind for kind in listed[:layers] if str(kind) not in LAYER_KINDS]:
            raise config.refusal(f"layers of the type {repr(unknown[0])[:40]}")
        kinds = [LAYER_KINDS[kind] for kind in listed[:layers]]
    elif "linear_key_head_dim" in values:
        every = config.number("full_attention_interval")
        kinds = [LINEAR if (layer + 1) % every else FULL for layer in range(layers)]
    elif listed := next((values[key] for key in ("hybrid_layer_pattern", "no_rope_layers") if values.get(key)), None):
        kinds = [SLIDING if flag else FULL for flag in listed][:layers] if isinstance(listed, list) else []
    elif isinstance(letters := values.get("sliding_window_pattern"), str) and letters:
        kinds = [SLIDING if letters[layer % len(letters)] == "L" else FULL for layer in range(layers)]
    else:
        every, first = (
            config.number(key, default=0, least=0) for key in ("sliding_window_pattern", "max_window_layers")
        )
        kinds = [FULL if layer < first or (every and (layer + 1) % every == 0) else SLIDING for layer in range(layers)]
    if len(kinds) != layers:
        raise MtpsimError(f"{config.source} does not give the kind of each of its {layers} layers; correct that list")
    return [FULL if kind == SLIDING and not has_window else kind for kind in kinds]


def _linear(config: _Config, layers: int, width: int) -> tuple[LinearAttention | None, int]:
    """Gated DeltaNet, with each layer's weights. Its state is in float32, and its convolution's in 16 bits."""
    if not layers:
        return None, 0
    names = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim", "conv_kernel_dim")
    key_heads, key_size, heads, size, kernel = (config.number(f"linear_{name}") for name in names)
    mixed = 2 * key_heads * key_size + heads * size
    state = heads * key_size * size
    weights = width * (mixed + 2 * heads * size + 2 * heads) + kernel * mixed
    return LinearAttention(layers, 4 * state + 2 * (kernel - 1) * mixed, key_heads, 6 * state), weights


def _attention(config: _Config, width: int, heads: int, kind: str) -> tuple[Attention, int]:
    """Of a full or a sliding layer, with its weights."""
    if "kv_lora_rank" in config.values:
        rank, plain, value = map(config.number, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        rotary, query_rank = (config.number(name, default=0, least=0) for name in ("qk_rope_head_dim", "q_lora_rank"))
        queries = heads * (plain + rotary)
        weights = query_rank * (width + queries) if query_rank else width * queries
        weights += width * (rank + rotary) + rank * heads * (plain + value) + heads * value * width
        return Attention.latent(heads, rank, rotary), weights
    one_key = config.values.get("multi_query") and not config.values.get("new_decoder_architecture")
    own = {
        FULL: (["num_global_key_value_heads"], ["global_head_dim"], []),
        SLIDING: (["swa_num_key_value_heads"], ["swa_head_dim"], ["swa_v_head_dim"]),
    }[kind]
    names = ("num_key_value_heads", "num_kv_heads", "num_attention_groups", "multi_query_group_num")
    kv_heads = 1 if one_key else config.number(*own[0], *names, default=heads)
    head_size = config.number(*own[1], "head_dim", default=max(1, width // heads))
    value_size = config.number(*own[2], "v_head_dim", default=head_size)
    weights = (heads + kv_heads) * (head_size + value_size)
    if config.values.get("attn_output_gate"):
        weights += heads * head_size
    if config.values.get("attention_k_eq_v") and kind == FULL:
        weights -= kv_heads * value_size
    return Attention.grouped(heads, kv_heads, head_size, value_size), width * weights


def _experts(config: _Config, layers: int, weights_a_unit: int) -> Experts:
    count = config.number("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0, least=0)
    if count < 2:
        return NO_EXPERTS
    active = config.number(
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    )
    if active > count:
        raise MtpsimError(f"{config.source} uses {active} experts a token but has {count}; correct num_experts_per_tok")
    size = config.number("moe_intermediate_size", "intermediate_size")
    shared = size * config.number("n_shared_experts", "num_shared_experts", default=0, least=0)
    shared = config.number(
        "shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim", default=shared, least=0
    )
    if config.values.get("enable_moe_block"):  # the experts stand beside each layer's dense FFN
        shared = config.number("intermediate_size")
    sparse = config.count("mlp_layer_types", "sparse")
    if isinstance(config.values.get("moe_layer_freq"), list):
        sparse = config.count("moe_layer_freq", 1)
    if isinstance(listed := config.values.get("moe_layers_enum", config.values.get("moe_layers")), list | str):
        sparse = len(listed.split(",") if isinstance(listed, str) else listed)
    if sparse is None:
        first = config.number("first_k_dense_replace", default=0, least=0)
        step = config.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
        dense = config.values.get("mlp_only_layers")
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
        every = config.number("index_topk_freq", default=1)
        offset = config.number("index_skip_topk_offset", default=2, least=0)
        running = sum(max(layer - offset + 1, 0) % every == 0 for layer in range(layers))
    weights = config.number("q_lora_rank", default=width) * heads * size + width * (size + heads)
    return Indexer(running, heads, size, top_k, weights)
