"""Telling a published head's format from its config, and from its tensors where the config says too little."""

import re
from typing import Any

from mtpsim import registry
from mtpsim.errors import MtpsimError, first_line, is_out_of_memory, notice
from mtpsim.heads.formats.base import Loader
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.targets.model import Model

KNOWN = "EAGLE-1, 2 or 3, P-EAGLE, DFlash, DFlash2, DSpark, Domino, DFlare, or Gemma 4's assistant"
BLOCKS = "dflash"  # one loader reads every block drafter
SPECULATORS = {"eagle3": "eagle3", "peagle": "eagle3", "dflash": BLOCKS, "dflash2": BLOCKS, "dspark": BLOCKS}
BLOCK_KEYS = {"dflash_config", "dflare_config", "markov_rank", "target_layer_ids"}


def format_of(files: HeadFiles) -> str | None:
    """None for what is no head of a known format, such as a whole model."""
    config = files.config
    architecture = str(config.get("architectures")).lower()
    if stated := config.get("speculators_model_type"):
        if stated == "mtp":
            raise MtpsimError(
                f"{files.name} is an MTP layer apart from its model; put it back with `speculators stitch-mtp`, "
                "and give that model with the drafter `native`"
            )
        if str(stated) not in SPECULATORS:
            raise MtpsimError(f"{files.name} is a head of an unknown variant, {stated}; give {KNOWN}")
        return SPECULATORS[stated]
    if str(config.get("model_type")).startswith("gemma4") and "backbone_hidden_size" in config:
        return "assistant"
    if "medusa_num_heads" in config or "medusa" in architecture:
        raise MtpsimError(f"{files.name} is a published Medusa head, which is not read; give {KNOWN}")
    if re.search("eagle3|peagle", architecture):
        return "eagle3"
    if BLOCK_KEYS & config.keys():
        return BLOCKS
    if "draft_vocab_size" in config:
        return "eagle3"
    if isinstance(layers := config.get("num_hidden_layers"), int) and layers <= 4:  # no whole model is downloaded
        names = {name.removeprefix("model.") for name in files.tensors}
        if "fc.weight" in names:
            return "eagle3" if any("hidden_norm" in name for name in names) else "eagle"
    return None


def loader_of(files: HeadFiles, target: Model) -> Loader:
    kind = format_of(files)
    if kind is None:
        raise MtpsimError(f"{files.name} is no head of a known format; give {KNOWN}")
    tensors = files.tensors
    if kind != "assistant":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    target.tokenizer  # noqa: B018 - a fault of the target's is not to be blamed on the head
    loader_class = registry.load(registry.FORMATS, kind)
    try:
        config = dict[str, Any](files.config)
        config = {**(config.pop("transformer_layer_config", None) or {}), **config}  # speculators nests it
        loader: Loader = loader_class(files.name, target, config, tensors)
    except MtpsimError:
        raise
    except Exception as error:  # transformers checks a config with errors of its own
        if is_out_of_memory(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise MtpsimError(
            f"cannot read the config of {files.name} as {kind}: {cause}; correct it, or give another head"
        ) from error
    for remark in loader.remarks:
        notice(remark)
    return loader
