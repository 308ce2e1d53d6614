"""What published_configs.py shares with the modules that run the authors' own classes."""

import importlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file
from torch import Tensor

START = 16  # the last verified position of the round that is compared
STEPS = 3
WIDTH = 64
VOCABULARY = 128
DRAFTED = 48
MASK = 2
SIZES: dict[str, Any] = {
    **{"hidden_size": WIDTH, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"head_dim": 16, "vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0},
}
# Their logging, data, losses and communication, which need packages or devices that play no part in a head's logits
STOOD_IN = (
    *("specforge.utils", "specforge.distributed", "specforge.core.loss"),
    *("torchspec.utils.logging", "torchspec.utils.distributed"),
    "speculators.train.data",
    "angelslim.compressor.speculative.train.data.data_utils",
)


class Case(NamedTuple):
    repository: str
    name: str  # the config's path in it
    config: dict[str, Any]  # shrunk
    target: Any  # a transformers model
    target_folder: Path
    text: Tensor  # [1, length]
    hidden: tuple[Tensor, ...]  # the target's `hidden_states` for it
    folder: Path  # for the head


def make_importable(checkout: Path) -> None:
    """Its packages' own __init__ files import whole training stacks, so they are passed over."""
    sys.path.append(str(checkout))
    package = checkout / checkout.name.lower()
    sys.modules.update({name: MagicMock() for name in STOOD_IN})
    if package.name == "speculators":
        return
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        module = ModuleType(".".join(folder.relative_to(checkout).parts))
        module.__path__ = [str(folder)]
        sys.modules[module.__name__] = module


def theirs(path: str) -> Any:
    """What `module:name` names in a checkout."""
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def randomise(module: torch.nn.Module) -> None:
    """Attention comes out sharp enough for a wrong rotation to show. A draft vocabulary is drawn too."""
    for name, weight in [*module.named_parameters(), *module.named_buffers()]:
        if isinstance(weight, torch.nn.Parameter) or name.endswith("layer_scalar"):
            weight.copy_(("norm" in name or "scalar" in name) + 0.15 * torch.randn_like(weight))
    if isinstance(offsets := getattr(module, "d2t", None), Tensor):
        tokens = torch.randperm(VOCABULARY)[: len(offsets)].sort().values
        module.d2t = tokens - torch.arange(len(tokens))
        module.t2d = torch.isin(torch.arange(VOCABULARY), tokens)
    module.eval()


def save(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, default=str))
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
