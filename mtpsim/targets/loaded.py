"""A transformers model that is already in memory, read as the checkpoint that it would save.

The user's module is only read. It is never run, moved or hooked, and the runners are built from its config and weights.
"""

import json
import shutil
import tempfile
import weakref
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtpsim.errors import MtpsimError, first_line
from mtpsim.files import digest
from mtpsim.targets.checkpoint import as_stated
from mtpsim.targets.support import UNQUANTISED
from mtpsim.targets.tensor_checkpoint import TensorCheckpoint

DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
COMPILED = "_orig_mod."  # torch.compile puts this into the names of a layer's weights
MERGE = "give copy.deepcopy(model).merge_and_unload()"


class Loaded:
    """The user's own module and tokenizer, which may change between one call of mtpsim and the next."""

    def __init__(self, given: torch.nn.Module, tokenizer: Any) -> None:
        from transformers import PreTrainedTokenizerBase

        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise MtpsimError(
                "a model that is already loaded needs its tokenizer; give mtpsim.Model(model, tokenizer), "
                "or for a processor mtpsim.Model(model, processor.tokenizer)"
            )
        self.tokenizer = tokenizer
        self.module = _unwrapped(given)
        self.name: str = self.module.name_or_path or type(self.module).__name__


def _unwrapped(given: torch.nn.Module) -> Any:
    """The transformers model inside any wrappers, such as those of torch.compile, DDP and peft."""
    from transformers import PreTrainedModel

    kind = type(given).__name__
    module: Any = next((part for part in given.modules() if isinstance(part, PreTrainedModel)), None)
    if module is None or not module.can_generate():
        raise MtpsimError(f"{kind} is no transformers model that writes text; load it with AutoModelForCausalLM")
    if type(module).forward is not _built_in_class(module).forward:
        raise MtpsimError(
            f"{type(module).__name__} has a forward pass of its own, and none is run; "
            "give a model that transformers has built in"
        )
    inside = set(module.parameters())
    if outside := [name for name, weight in given.named_parameters() if weight not in inside]:
        raise MtpsimError(
            f"{kind} has {outside[0]} outside its transformers model, and that would not be applied; "
            "if it does not change the text, give the model inside"
        )
    return module


def _built_in_class(module: Any) -> Any:
    """The module's class, or the nearest one above it that comes with transformers."""
    return next(kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))


def _weights_of(name: str, module: Any) -> dict[str, Tensor]:
    """They share the module's memory, except where an adapter is merged into them."""
    if getattr(module.config, "quantization_config", None):
        raise MtpsimError(f"{name} is loaded quantised; {UNQUANTISED}, or its folder")
    for key, weight in module.named_parameters():
        if weight.is_meta or hasattr(weight, "placements") or hasattr(weight, "ds_id"):  # a DTensor, or under ZeRO-3
            raise MtpsimError(
                f"{name} has {key} sharded or offloaded; gather its weights, or save it and give the folder"
            )
    weights: dict[str, Tensor] = module.state_dict()
    for path, part in module.named_modules():
        if hasattr(part, "get_base_layer"):  # a layer of peft's
            weights = {key: weight for key, weight in weights.items() if not key.startswith(f"{path}.")}
            weights |= _merged(name, part).state_dict(prefix=f"{path}.")
    if stray := [key for key in weights if ".original_module." in key or ".token_adapter." in key]:
        raise MtpsimError(f"{name} has an adapter that replaces {stray[0]}, which is not applied; {MERGE}")
    return {key.replace(COMPILED, ""): weight for key, weight in weights.items()}


def _merged(name: str, adapted: Any) -> Any:
    """A copy of the layer with its active adapters in its weights. In 16 bits, a small change would round away."""
    layer = deepcopy(adapted).float()
    try:
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not layer.disable_adapters and not layer.merged:
            layer.merge()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise MtpsimError(
            f"the adapter of {name} cannot be merged into its weights: {first_line(error)}; give a LoRA adapter"
        ) from error
    return layer.get_base_layer()


def _tied_copies(module: Any, weights: dict[str, Tensor]) -> list[str]:
    """The names that a checkpoint leaves out. There are none if the config ties weights that have since parted."""
    ties = module.get_expanded_tied_weights_keys(all_submodels=True)
    are_tied = all(weights[copy].data_ptr() == weights[source].data_ptr() for copy, source in ties.items())
    return list(ties) if are_tied else []


class LoadedCheckpoint(TensorCheckpoint):
    """The module and its tokenizer as they are at this moment. `state` differs once they have changed."""

    is_lasting = False
    folder = Path()

    def __init__(self, loaded: Loaded) -> None:
        module = loaded.module
        self.name = loaded.name
        self._weights = _weights_of(self.name, module)
        config = json.loads(module.config.to_json_string())
        config["dtype"] = str(module.dtype).removeprefix("torch.")
        config["architectures"] = [_built_in_class(module).__name__]
        copies = _tied_copies(module, self._weights)
        config["tie_word_embeddings"] = bool(copies)
        for key in copies:
            del self._weights[key]
        self._files = {
            "config.json": as_stated(json.dumps(config)),
            "generation_config.json": as_stated(module.generation_config.to_json_string()),
        }
        self._describe(type(module.config).from_dict(config))
        self._tokenizer = deepcopy(loaded.tokenizer)  # encoding resets a tokenizer's padding and truncation
        places = [weight.data_ptr() for weight in module.parameters()]
        self.state = self.digests, places, self._files, self.tokenizer_digest, self._tokenizer.chat_template

    @cached_property
    def cache_folder(self) -> Path:
        """A temporary one, which goes when this checkpoint does."""
        folder = tempfile.mkdtemp(prefix="mtpsim-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @cached_property
    def dtypes(self) -> dict[str, str]:
        return {key: DTYPE_NAMES.get(weight.dtype, str(weight.dtype)) for key, weight in self._weights.items()}

    def tensor(self, key: str) -> Tensor:
        return self._weights[key].cpu()

    def _state_dict(self) -> dict[str, Tensor]:
        """On their own devices, so that a runner in their dtype needs no second copy."""
        return {key: weight.detach() for key, weight in self._weights.items()}

    def load_tokenizer(self) -> Any:
        return self._tokenizer

    @cached_property
    def tokenizer_digest(self) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            return digest([tokenizer.get_vocab(), tokenizer.special_tokens_map])
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        return digest([tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map])
