"""Telling a published head's format from its config, and from its tensors where the config says too little."""

from typing import Any

from mtpsim import registry
from mtpsim.errors import MtpsimError, first_line
from mtpsim.heads.formats.base import Loader
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.targets.model import Model

KNOWN = "EAGLE-1, 2 or 3, DFlash, or Gemma 4's assistant"


def format_of(files: HeadFiles) -> str:
    config = files.config
    architecture = " ".join(map(str, config.get("architectures") or []))
    if stated := config.get("speculators_model_type"):
        if stated not in ("eagle3", "dflash"):
            raise MtpsimError(f"{files.name} is a head of an unknown variant, {stated}; give {KNOWN}")
        return str(stated)
    if str(config.get("model_type")).startswith("gemma4") and "backbone_hidden_size" in config:
        return "assistant"
    if "dflash_config" in config or "target_layer_ids" in config:
        return "dflash"
    if "draft_vocab_size" in config or "eagle3" in architecture.lower():
        return "eagle3"
    if isinstance(layers := config.get("num_hidden_layers"), int) and layers <= 4:  # no whole model is downloaded
        names = {name.removeprefix("model.") for name in files.tensors}
        if "fc.weight" in names:
            return "eagle3" if any("hidden_norm" in name for name in names) else "eagle"
    raise MtpsimError(
        f"{files.name} is no head of a known format ({KNOWN}); if it is a whole model, give it as --draft-model "
        "with the drafter `draft`"
    )


def loader_of(files: HeadFiles, target: Model) -> Loader:
    kind = format_of(files)
    config = dict[str, Any](files.config)
    config = {**(config.pop("transformer_layer_config", None) or {}), **config}  # speculators nests it
    tensors = files.tensors
    if kind != "assistant":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    target.tokenizer  # noqa: B018 - a fault of the target's is not to be blamed on the head
    try:
        loader: Loader = registry.load(registry.FORMATS, kind)(files.name, target, config, tensors)
    except MtpsimError:
        raise
    except Exception as error:  # transformers checks a config with errors of its own
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise MtpsimError(
            f"cannot read the config of {files.name} as {kind}: {cause}; correct it, or give another head"
        ) from error
    return loader
