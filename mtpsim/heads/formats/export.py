"""An eagle3 or dspark head of our own in the forms that serving engines load."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.heads.dflash.dspark import DSparkDesign, published_tensors
from mtpsim.heads.eagle.eagle3 import output_matrix, usual_layers
from mtpsim.heads.formats.base import OFFSETS, OUTPUT
from mtpsim.heads.formats.eagle3 import LAYER_IDS
from mtpsim.heads.loaded import dequantised
from mtpsim.heads.store import StoredHead
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.targets.model import Model

SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def exported(stored: StoredHead, target: Model, form: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What its config.json and model.safetensors are to hold."""
    if isinstance(stored.design, DSparkDesign):
        if form != "speculators":
            raise MtpsimError("a dspark head is exported for vLLM alone; give --format speculators")
        return _dspark_for_speculators(stored, target)
    config, tensors = _published_form(stored, target)
    has_head_norms = "layers.0.self_attn.q_norm.weight" in tensors
    if form == "speculators":
        return _for_speculators(config, has_head_norms, target), tensors
    renamed = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    return _for_sglang(config, has_head_norms, target), renamed


def _published_form(stored: StoredHead, target: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and tensors of a head of our own, under speculators' names."""
    design = stored.design
    size = target.checkpoint.config.vocab_size
    tensors = {name: weight.data for name, weight in stored.module().named_parameters()}
    tensors["fc.weight"] = tensors["fc.weight"] / stored.tensors["input_sizes"].repeat_interleave(design.width)
    tokens, tensors[OUTPUT] = output_matrix(stored.tensors, target)
    tensors |= _token_maps(tokens, size)
    config = {**design.config, "vocab_size": size, "draft_vocab_size": len(tokens), LAYER_IDS: list(design.inputs)}
    return config, tensors


def _for_speculators(config: dict[str, Any], has_head_norms: bool, target: Model) -> dict[str, Any]:
    """Its layer id i means what enters layer i, as ours does."""
    outer = {key: config.pop(key) for key in ("draft_vocab_size", LAYER_IDS)}
    outer |= {key: bool(config.pop(key, False)) for key in SWITCHES}
    return {
        "architectures": ["Eagle3DraftModel"],
        **_speculators_keys("eagle3", DEFAULT_DEPTH, target),
        "transformer_layer_config": {"model_type": "qwen3" if has_head_norms else "llama", **config},
        **outer,
    }


def _dspark_for_speculators(stored: StoredHead, target: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    design: DSparkDesign = stored.design
    size = target.checkpoint.config.vocab_size
    tokens, tensors = published_tensors(stored.tensors, target)
    config = {
        "architectures": ["DSparkDraftModel"],
        **_speculators_keys("dspark", design.block_size, target),
        "transformer_layer_config": {"model_type": "qwen3", **design.config, "vocab_size": size},
        "draft_vocab_size": len(tokens),
        "aux_hidden_state_layer_ids": list(design.inputs),
        "block_size": design.block_size,
        "mask_token_id": design.mask_token,
        "sample_from_anchor": True,
        "markov_rank": design.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    # vLLM has no place for the maps of a head that drafts every token.
    return config, dequantised(tensors) | (_token_maps(tokens, size) if len(tokens) < size else {})


def _token_maps(tokens: Tensor, size: int) -> dict[str, Tensor]:
    return {OFFSETS: tokens - torch.arange(len(tokens)), "t2d": torch.isin(torch.arange(size), tokens)}


def _speculators_keys(algorithm: str, depth: int, target: Model) -> dict[str, Any]:
    return {
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "default_proposal_method": "greedy",
            "verifier": {
                "name_or_path": from_anywhere(target),
                "architectures": target.checkpoint.stated.get("architectures", []),
            },
        },
    }


def _for_sglang(config: dict[str, Any], has_head_norms: bool, target: Model) -> dict[str, Any]:
    """SGLang's id i means what leaves layer i, and llama.cpp's what enters it. Their usual layers are the same."""
    if unusual := [key for key in SWITCHES if config.get(key)] + ["norms on queries and keys"] * has_head_norms:
        raise MtpsimError(f"the head has {unusual[0]}, which is not in the original form; give --format speculators")
    layers = config.pop(LAYER_IDS)
    if layers != usual_layers(target.checkpoint.config.num_hidden_layers):
        if not min(layers):
            raise MtpsimError(
                "the head reads the embeddings, for which SGLang has no layer id; give --format speculators"
            )
        config["eagle_config"] = {"use_aux_hidden_state": True, LAYER_IDS: [layer - 1 for layer in layers]}
    # SGLang picks the class by `architectures`. transformers' Llama config refuses a width that the heads do not
    # divide, and its Qwen2 config has the same fields without that check.
    is_divisible = config["hidden_size"] % config["num_attention_heads"] == 0
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama" if is_divisible else "qwen2",
        "dtype": _dtype_in_sglang(target),
        "tie_word_embeddings": False,
        **config,
    }


def _dtype_in_sglang(target: Model) -> str:
    """It casts each model to the 16-bit type of its own config, and a head must have its target's."""
    stated = target.checkpoint.stated
    dtype = stated.get("dtype") or stated.get("torch_dtype") or target.checkpoint.config.dtype
    name = str(dtype).removeprefix("torch.")
    if name in ("bfloat16", "float16"):
        return name
    return "bfloat16" if stated["model_type"].startswith("gemma") else "float16"


def from_anywhere(target: Model) -> str:
    """A server is seldom started in this folder."""
    folder = Path(target.name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else target.name
