"""A model, wherever it is stored: its config at once, and its weights one tensor at a time when they are needed."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from mtpsim.cache import cache_folder
from mtpsim.errors import MtpsimError
from mtpsim.kernels.decode.blocks import Blocks
from mtpsim.targets.digests import Digests, digests_of
from mtpsim.targets.rotary import scaled_window
from mtpsim.targets.support import (
    LINEAR,
    UNQUANTISED,
    require_supported,
    size_of,
)

WINDOW_NAMES = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "n_positions", "seq_length")
# Keys of a config that change nothing in a forward pass, and that a trainer or a converter may rewrite.
IDLE_KEYS = re.compile("dtype|use_cache|_token_id|architectures|initializer_range|_name_or_path|_version")
FLOATS = {"BF16", "F16", "F32"}
# A built-in MTP head, the other senses of a multimodal model, and tables that older releases of transformers stored.
KNOWN_EXTRAS = re.compile(
    r"\bmtp|nextn|vision|visual|audio|multi_modal_projector|rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$"
)


def as_stated(text: str | bytes) -> dict[str, Any]:
    """One of a model's JSON files, without what says who saved it."""
    stated = json.loads(text, parse_constant=str)
    return {key: value for key, value in stated.items() if key not in ("transformers_version", "_name_or_path")}


class Checkpoint(ABC):
    name: str
    folder: Path  # or the file, for GGUF
    is_lasting = True  # whether its weights will be met again, so that what is made from them is worth keeping
    block_bits: int | None = None  # of its commonest type of matrix, if `blocks` gives that type

    @abstractmethod
    def read_json(self, file: str) -> dict[str, Any]:
        """One of transformers' small files, such as config.json. It is empty if the model has none."""

    @cached_property
    @abstractmethod
    def dtypes(self) -> dict[str, str]:
        """Of each tensor, as safetensors spells them."""

    @abstractmethod
    def tensor(self, key: str) -> torch.Tensor: ...

    @abstractmethod
    def load_tokenizer(self) -> Any: ...

    @cached_property
    @abstractmethod
    def tokenizer_digest(self) -> str: ...

    @abstractmethod
    def for_transformers(self) -> tuple[Any, dict[str, Any]]:
        """The class that loads it, and the arguments of that class's `from_pretrained`."""

    @cached_property
    def digests(self) -> Digests:
        return digests_of(self.dtypes, self.tensor)

    @cached_property
    def whole_folder(self) -> Path:
        """The folder that has its weights in safetensors."""
        raise MtpsimError(f"this needs {self.name} as a folder of safetensors files; give such a folder as the model")

    @property
    def revision(self) -> str | None:
        """The hub commit, for a model that came from there."""
        return None

    def _describe(self, whole_config: Any) -> None:
        self.whole_config = whole_config
        self.config: Any = whole_config.get_text_config()
        require_supported(self.name, whole_config)
        self.parameters, self.layer_count = size_of(self.name, whole_config)

    @cached_property
    def stated(self) -> dict[str, Any]:
        return self.read_json("config.json")

    def changes_since(self, stated: Mapping[str, Any]) -> list[str]:
        """The keys in which its config differs from an earlier one, however each of the two is spelt."""
        given = {key: value for key, value in stated.items() if key not in ("model_type", "auto_map")}
        before = type(self.whole_config).from_dict(deepcopy(given)).to_dict()
        now = self.whole_config.to_dict()
        return [key for key in now if before.get(key, now[key]) != now[key] and not IDLE_KEYS.search(key)]

    def is_the_model_of(self, identity: Mapping[str, Any]) -> bool:
        """By the identity in a head's record. Heads before format 3 recorded only a sample of the weights."""
        width = identity.get("config", {}).get("hidden_size")
        if width not in (None, self.config.hidden_size):
            return False  # without reading every weight of a large model
        if "weights" in identity:
            return identity["weights"] == self.original_weights or bool(identity["weights"] == self.digests.whole)
        return bool(identity["fingerprint"] == self.digests.sampled)

    @property
    def file_type(self) -> str | None:
        """How a GGUF file stores its weights."""
        return None

    @property
    def original_weights(self) -> str | None:
        """The checksum of the weights that these were quantised from, if that is known."""
        return None

    @property
    def cache_folder(self) -> Path:
        """For all that is keyed on its weights."""
        return cache_folder()

    @property
    def quantisation(self) -> dict[str, Any]:
        """The config's account of it, which is empty for plain weights."""
        return dict(getattr(self.whole_config, "quantization_config", None) or {})

    @property
    def window(self) -> int:
        """The most positions that the model can take."""
        stated = next(filter(None, (getattr(self.config, name, None) for name in WINDOW_NAMES)), 2**20)
        return scaled_window(self.config, int(stated))

    @property
    def has_mtp_layer(self) -> bool:
        layers = self.config.num_hidden_layers
        return any(re.search(rf"\bmtp(_layers|_block)?\.|\blayers\.{layers}\.eh_proj", key) for key in self.dtypes)

    @property
    def is_latent(self) -> bool:
        return bool(getattr(self.config, "kv_lora_rank", None))

    @cached_property
    def kv_shapes(self) -> list[tuple[int, int]]:
        """The KV heads and their size, as `Cache.read` gives them, for each layer that has a cache of its own.

        A layer of linear attention has no heads.
        """
        config = self.config
        layers = config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
        if self.is_latent:
            return [(1, config.kv_lora_rank + config.qk_rope_head_dim)] * layers
        one_key = getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False)
        kinds = getattr(config, "layer_types", None) or [None] * layers
        shapes = []
        for layer, kind in zip(list(config.per_layer_config)[:layers], kinds, strict=False):
            size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
            heads = 1 if one_key else getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
            shapes.append((0 if kind == LINEAR else heads, size))
        return shapes

    @property
    def kv_shape(self) -> tuple[int, int]:
        """The most KV heads that a layer has, and the largest size. A head reads smaller ones padded with zeros."""
        return max(heads for heads, _ in self.kv_shapes), max(size for _, size in self.kv_shapes)

    @property
    def last_kv_heads(self) -> list[tuple[int, int]]:
        """Those of the last layer that has a cache."""
        last = max(layer for layer, (heads, _) in enumerate(self.kv_shapes) if heads)
        return [(last, head) for head in range(self.kv_shapes[last][0])]

    def values_kept(self, kv_heads: int | None = None, hidden: int = 0) -> int:
        """The numbers that one position has in its final state, in `hidden` other states, and in some KV heads.

        None stands for every KV head of every layer.
        """
        kv_heads = sum(heads for heads, _ in self.kv_shapes) if kv_heads is None else kv_heads
        each = 2 * self.kv_shape[1] + 2 * (getattr(self.config, "index_topk", None) or 0)
        return int((1 + hidden) * self.config.hidden_size + kv_heads * each)

    def blocks(self, key: str, most_bits: int) -> Blocks | None:
        """A matrix as it is stored, if the tuned runner multiplies by such blocks and they have no more bits."""
        return None

    @property
    def weights_in_blocks(self) -> dict[int, int]:
        """How many weights `blocks` gives, by their bits."""
        return {}

    def require_all_used(self, unused: Iterable[str]) -> None:
        """A tensor that no layer takes, such as a quantisation scale, means that the model would not be itself."""
        if stray := sorted(key for key in unused if not self.is_known_extra(key)):
            if re.search(r"scale|zero_point|qweight|qzeros", stray[0]):
                raise MtpsimError(
                    f"{self.name} is quantised, by scales such as {stray[0]} that nothing applies; {UNQUANTISED}"
                )
            remedy = (
                "merge the adapter into the weights"
                if "lora" in stray[0].lower()
                else "correct config.json, or remove it"
            )
            raise MtpsimError(f"{self.name} stores {stray[0]}, for which its config has no place; {remedy}")

    def is_known_extra(self, key: str) -> bool:
        """A built-in MTP head may stand as further layers after the last."""
        layer = re.search(r"\blayers\.(\d+)\.", key)
        beyond = int(layer[1]) - self.config.num_hidden_layers if layer else -1
        return bool(KNOWN_EXTRAS.search(key)) or 0 <= beyond < (
            getattr(self.config, "num_nextn_predict_layers", None) or 0
        )
