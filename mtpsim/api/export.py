"""`export`: a head's folder in a form that a serving engine loads."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from safetensors.torch import save

from mtpsim.drafters.choice import names_published_head, stored_head
from mtpsim.errors import MtpsimError
from mtpsim.files import contents, owning, require_writable, write_bytes, write_json
from mtpsim.heads.eagle.eagle3 import usual_layers
from mtpsim.heads.formats.eagle3 import LAYER_IDS, published_form
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.settings import EXPORT_FORMATS, one_of
from mtpsim.targets.model import Model, as_model

SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
UNSERVED = {
    "mtp": "it reads KV heads from several of the target's layers, which no engine hands to a drafter",
    "eagle": "its inputs, norms and output are not those of the published EAGLE-3",
    "medusa": "it drafts through the target's output layer over a vocabulary that grows with the text",
}


def export(
    head: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "speculators",
    model: str | Model | None = None,
) -> dict[str, Any]:
    """Write an eagle3 head to `out`. `model` is its target, if that is no longer where its record says."""
    form, folder = one_of("--format", format, EXPORT_FORMATS), Path(out).expanduser()
    if names_published_head(head):
        raise MtpsimError(f"{head} is no folder that `mtpsim train` wrote; a published head needs no export")
    stored = stored_head(head)
    if (kind := stored.design.kind) != "eagle3" or stored.architecture.source:
        reason = UNSERVED.get(kind, "its architecture is your own")
        raise MtpsimError(f"no engine runs this {kind} head: {reason}; train one with --drafter eagle3")
    if contents(folder):
        raise MtpsimError(f"{folder} holds other files; choose a new or empty folder for --out")
    require_writable(folder)
    stored.require_fit(target := as_model(model or stored.target["name"]))
    config, tensors = published_form(stored, target)
    if form == "speculators":
        config = _for_speculators(config, "layers.0.self_attn.q_norm.weight" in tensors, target)
    else:
        config = _for_sglang(config, "layers.0.self_attn.q_norm.weight" in tensors, target)
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    with owning(folder):
        write_bytes(
            folder / "model.safetensors",
            save({name: part.contiguous() for name, part in tensors.items()}, {"format": "pt"}),
        )
        write_json(folder / "config.json", config)
    return {"format": 1, "out": str(folder), "commands": _commands(form, folder, target, config)}


def _for_speculators(config: dict[str, Any], has_head_norms: bool, target: Model) -> dict[str, Any]:
    """Its layer id i means what enters layer i, as ours does."""
    outer = {key: config.pop(key) for key in ("draft_vocab_size", LAYER_IDS)}
    outer |= {key: bool(config.pop(key, False)) for key in SWITCHES}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEFAULT_DEPTH}],
            "default_proposal_method": "greedy",
            "verifier": {
                "name_or_path": _from_anywhere(target),
                "architectures": target.checkpoint.stated.get("architectures", []),
            },
        },
        "transformer_layer_config": {"model_type": "qwen3" if has_head_norms else "llama", **config},
        **outer,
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


def _from_anywhere(target: Model) -> str:
    """A server is seldom started in this folder."""
    folder = Path(target.name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else target.name


def _commands(form: str, folder: Path, target: Model, config: dict[str, Any]) -> dict[str, list[str]]:
    head = shlex.quote(str(folder.absolute()))
    model = shlex.quote(_from_anywhere(target))
    if form == "speculators":
        drafting = {"method": "eagle3", "model": str(folder.absolute()), "num_speculative_tokens": DEFAULT_DEPTH}
        flags = f"--speculative-config {shlex.quote(json.dumps(drafting))} --per-request-spec-decode-metrics summary"
        return {"vLLM": [f"vllm serve {model} {flags}"]}
    sglang = (
        f"python -m sglang.launch_server --model-path {model} --speculative-algorithm EAGLE3 "
        f"--speculative-draft-model-path {head} --speculative-num-steps {DEFAULT_DEPTH} --speculative-eagle-topk 1 "
        f"--speculative-num-draft-tokens {DEFAULT_DEPTH + 1}"
    )
    files = shlex.quote(str(target.checkpoint.whole_folder.absolute()))
    llama_cpp = [
        f"python convert_hf_to_gguf.py {files} --outfile target.gguf",
        f"python convert_hf_to_gguf.py {head} --target-model-dir {files} --outfile head.gguf",
        "llama-server -m target.gguf -md head.gguf --spec-type draft-eagle3 --spec-draft-n-max "
        f"{DEFAULT_DEPTH} --spec-draft-p-min 0",
    ]
    return {"SGLang": [sglang]} | ({} if "eagle_config" in config else {"llama.cpp": llama_cpp})
