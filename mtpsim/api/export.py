"""`export`: a head's folder in a form that a serving engine loads."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from safetensors.torch import save

from mtpsim.drafters.choice import names_published_head, stored_head
from mtpsim.errors import MtpsimError, checks_keywords
from mtpsim.files import contents, owning, require_writable, write_bytes, write_json
from mtpsim.heads.formats.export import exported, from_anywhere
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.settings import EXPORT_FORMATS, one_of
from mtpsim.targets.model import Model, as_model

UNSERVED = {
    "mtp": "it reads KV heads from several of the target's layers, which no engine hands to a drafter",
    "eagle": "its inputs, norms and output are not those of the published EAGLE-3",
    "medusa": "it drafts through the target's output layer over a vocabulary that grows with the text",
}


@checks_keywords
def export(
    head: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str = "speculators",
    model: str | Model | None = None,
) -> dict[str, Any]:
    """Write an eagle3 or dspark head to `out`. `model` is its target, if that is no longer where its record says."""
    form = one_of("--format", format, EXPORT_FORMATS)
    folder = Path(out).expanduser()
    if names_published_head(head):
        raise MtpsimError(f"{head} is no folder that `mtpsim train` wrote; a published head needs no export")
    stored = stored_head(head)
    if (kind := stored.design.kind) not in ("eagle3", "dspark") or stored.architecture.source:
        reason = UNSERVED.get(kind, "its architecture is your own")
        raise MtpsimError(f"no engine runs this {kind} head: {reason}; train one with --drafter eagle3 or dspark")
    if contents(folder):
        raise MtpsimError(f"{folder} holds other files; choose a new or empty folder for --out")
    require_writable(folder)
    target = as_model(model or stored.target["name"])
    stored.require_fit(target)
    config, tensors = exported(stored, target, form)
    commands = _commands(form, folder, target, config)
    weights = save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"format": "pt"})
    with owning(folder):
        write_bytes(folder / "model.safetensors", weights)
        write_json(folder / "config.json", config)
    return {"format": 1, "out": str(folder), "commands": commands}


def _commands(form: str, folder: Path, target: Model, config: dict[str, Any]) -> dict[str, list[str]]:
    head = shlex.quote(str(folder.absolute()))
    model = shlex.quote(from_anywhere(target))
    if form == "speculators":
        depth = config.get("block_size", DEFAULT_DEPTH)  # vLLM runs only as many rows of a block as it drafts
        method = config["speculators_model_type"]
        drafting = {"method": method, "model": str(folder.absolute()), "num_speculative_tokens": depth}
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
