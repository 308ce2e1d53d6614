"""A GGUF file's weights, unchanged, under the names and in the order that transformers has them."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.kernels.decode.blocks import Blocks
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import as_stated
from mtpsim.targets.digests import Digests, digests_of, kept_digests
from mtpsim.targets.gguf.config import ORIGINAL, ROPE_DIVISORS, config_of
from mtpsim.targets.gguf.files import GgufFiles
from mtpsim.targets.gguf.tokenizer import end_tokens_of, tokenizer_of
from mtpsim.targets.tensor_checkpoint import TensorCheckpoint

OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}
BLOCK_BITS = {"Q8_0": 8, "Q4_0": 4}
# Quantising leaves a model's norms as they are. From the checksum of those to that of all the weights, for the default
# model and the default draft model.
ORIGINALS = {
    "c645cb73310df7fa3798eed8de56900f": "453d6b624525ca7951063e04893cb813",
    "af37a6c0ec41c5e62fd24f54d7af6448": "08fd06c42a0e8a07d6e8b647634f2f16",
}


class GgufCheckpoint(TensorCheckpoint):
    def __init__(self, name: str) -> None:
        self.name = name
        with blaming(name, "config"):
            self._gguf = GgufFiles(Path(name).expanduser())
            config = config_of(name, self._gguf)
        self.folder = self._gguf.paths[0]
        tensors = self._gguf.tensors
        self._tensors = {self._key_of(own, config): tensors[own] for own in tensors if own != ROPE_DIVISORS}
        self._types = Counter(tensor.tensor_type.name for tensor in self._tensors.values() if len(tensor.shape) > 1)
        self._matrix_type = next(iter(self._types)) if len(self._types) == 1 else None
        config.dtype = HALVES.get(self._matrix_type or "", torch.float32)
        self.block_bits = BLOCK_BITS.get(self._types.most_common(1)[0][0])
        self._files = {
            "config.json": as_stated(config.to_json_string()),
            "generation_config.json": {"eos_token_id": end_tokens_of(self._gguf.metadata)},
        }
        self._describe(config)

    def _key_of(self, own: str, config: Any) -> str:
        if (found := re.fullmatch(r"(\w+)\.weight", own)) and found[1] in OUTER_NAMES:
            return f"{OUTER_NAMES[found[1]]}.weight"
        found = re.fullmatch(r"blk\.(\d+)\.(\w+)\.(weight|bias)", own)
        if not found or found[2] not in LAYER_NAMES or (found[3] == "bias" and config.model_type != "qwen2"):
            raise MtpsimError(f"{self.name} stores {own}, which is not read from GGUF; {ORIGINAL}")
        return f"model.layers.{found[1]}.{LAYER_NAMES[found[2]]}.{found[3]}"

    @property
    def file_type(self) -> str:
        """As llama-quantize names it, or else the commonest type of its matrices."""
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        return str(names.get(self._gguf.metadata.get("general.file_type")) or self._types.most_common(1)[0][0])

    @cached_property
    def dtypes(self) -> dict[str, str]:
        """Of what `tensor` gives."""
        of_matrices = self._matrix_type if self._matrix_type in HALVES else "F32"
        return {key: of_matrices if len(tensor.shape) > 1 else "F32" for key, tensor in self._tensors.items()}

    def _rows(self, key: str) -> np.ndarray:
        """As stored. It undoes llama.cpp's order for Llama's queries and keys, with rotated pairs side by side."""
        data = np.asarray(self._tensors[key].data)
        if self.config.model_type != "llama" or not re.search(r"\.[qk]_proj\.", key):
            return data
        return data.reshape(-1, self.config.head_dim // 2, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)

    def tensor(self, key: str) -> torch.Tensor:
        kind = self._tensors[key].tensor_type
        if self.dtypes[key] in HALVES:
            return torch.tensor(self._rows(key)).view(HALVES[kind.name])
        try:
            return torch.tensor(gguf.dequantize(self._rows(key), kind))
        except NotImplementedError as error:
            raise MtpsimError(f"{self.name} has weights in {kind.name}, which is not read; {ORIGINAL}") from error

    def blocks(self, key: str, most_bits: int) -> Blocks | None:
        bits = BLOCK_BITS.get(self._tensors[key].tensor_type.name)
        return Blocks(bits, self._rows(key)) if bits and bits <= most_bits else None

    @property
    def weights_in_blocks(self) -> dict[int, int]:
        return {
            bits: sum(int(tensor.n_elements) for tensor in self._tensors.values() if tensor.tensor_type.name == kind)
            for kind, bits in BLOCK_BITS.items()
        }

    @cached_property
    def digests(self) -> Digests:
        return kept_digests(self._gguf.paths, lambda: digests_of(self._tensors, self.tensor))

    @property
    def original_weights(self) -> str | None:
        norms = [key for key in self._tensors if key.endswith("norm.weight")]
        return ORIGINALS.get(digests_of(norms, self.tensor).whole)

    def load_tokenizer(self) -> Any:
        return tokenizer_of(self.name, self._gguf.paths[0])

    @cached_property
    def tokenizer_digest(self) -> str:
        return digest({key: value for key, value in self._gguf.metadata.items() if key.startswith("tokenizer.ggml.")})
