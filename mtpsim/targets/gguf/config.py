"""The config.json that a GGUF file's metadata stands for, with llama.cpp's defaults for what it leaves out."""

from typing import Any

import numpy as np

from mtpsim.errors import MtpsimError
from mtpsim.targets.gguf.files import GgufFiles
from mtpsim.targets.rotary import rotary_frequencies

CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
ROPE_DIVISORS = "rope_freqs.weight"  # of each frequency, which is how a file holds Llama 3's scaling
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
SCALING_KEYS = {"type", "factor", "original_context_length", "finetuned"}
ORIGINAL = "give the model that it was converted from, in safetensors"


def _decimal(value: float) -> float:
    """The shortest decimal that gives this float32, so that 1e-5 reads as it was written."""
    return float(str(np.float32(value)))


def config_of(name: str, files: GgufFiles) -> Any:
    from transformers import AutoConfig

    if "token_embd.weight" not in files.tensors:
        raise MtpsimError(f"{name} has no token embeddings, so it is no whole model; give the model's own file")
    family = files.metadata["general.architecture"]
    own = {key.removeprefix(f"{family}."): value for key, value in files.metadata.items()}
    if family not in CLASSES or own.get("expert_count"):
        raise MtpsimError(
            f"{name} has the architecture {family}{' with experts' if own.get('expert_count') else ''}, and only dense "
            f"{', '.join(CLASSES)} models are read from GGUF; {ORIGINAL}"
        )
    try:
        heads = own["attention.head_count"]
        head_size = own.get("attention.key_length", own["embedding_length"] // heads)
        config = AutoConfig.for_model(
            family,
            architectures=[CLASSES[family]],
            vocab_size=int(files.tensors["token_embd.weight"].shape[1]),
            hidden_size=own["embedding_length"],
            intermediate_size=own["feed_forward_length"],
            num_hidden_layers=own["block_count"],
            num_attention_heads=heads,
            num_key_value_heads=own.get("attention.head_count_kv", heads),
            head_dim=head_size,
            max_position_embeddings=own["context_length"],
            rms_norm_eps=_decimal(own["attention.layer_norm_rms_epsilon"]),
            rope_parameters=_rope_of(name, own, files),
            tie_word_embeddings="output.weight" not in files.tensors,
            bos_token_id=own.get("tokenizer.ggml.bos_token_id"),
            eos_token_id=own.get("tokenizer.ggml.eos_token_id"),
        )
    except KeyError as error:
        raise MtpsimError(f"{name} does not state its {error.args[0]}; convert the model again") from error
    if own.get("rope.dimension_count", head_size) != head_size or not _has_the_files_frequencies(config, files):
        raise MtpsimError(f"{name} rotates its keys in a way that is not read from GGUF; {ORIGINAL}")
    return config


def _rope_of(name: str, own: dict[str, Any], files: GgufFiles) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": _decimal(own.get("rope.freq_base", 10000))}
    if ROPE_DIVISORS in files.tensors:
        rope |= {"rope_type": "llama3", "factor": _decimal(files.tensors[ROPE_DIVISORS].data.max()), **LLAMA3}
    kind = own.get("rope.scaling.type", "linear")
    factor = _decimal(own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1)
    stated = {key.removeprefix("rope.scaling.") for key in own if key.startswith("rope.scaling.")}
    is_scaled = kind != "none" and factor != 1
    if stated - SCALING_KEYS or kind not in ("none", "linear", "yarn") or (is_scaled and "factor" in rope):
        raise MtpsimError(f"{name} has a rotary scaling that is not read from GGUF; {ORIGINAL}")
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if is_scaled and kind == "yarn":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        rope["original_max_position_embeddings"] = original
    return rope


def _has_the_files_frequencies(config: Any, files: GgufFiles) -> bool:
    if ROPE_DIVISORS not in files.tensors:
        return True
    unscaled = config.rope_parameters["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    scaled = np.asarray(rotary_frequencies(config, config.head_dim))
    return bool(np.allclose(unscaled / scaled, files.tensors[ROPE_DIVISORS].data, rtol=1e-4))
