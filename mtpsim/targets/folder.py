"""A model in transformers' format: a folder of safetensors files, on this machine or on huggingface.co."""

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import safe_open

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import FLOATS, Checkpoint, as_stated
from mtpsim.targets.digests import Digests, read_tensor, weight_digests
from mtpsim.targets.hub import fetch_description, fetch_weights, name_unread, require_every_shard, weight_files
from mtpsim.targets.support import UNQUANTISED, auto_class, require_readable

SAME_LAYOUT = {"mimo": "qwen2"}  # models that come with code of their own, which adds only an MTP layer
TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*tokens*.json", "tekken.json")


class _Stored(NamedTuple):
    file: Path
    dtype: str


class FolderCheckpoint(Checkpoint):
    def __init__(self, name: str) -> None:
        from transformers import CONFIG_MAPPING, AutoConfig

        self.name = name
        self._is_local = bool(name) and Path(name).expanduser().is_dir()
        self.folder = Path(name).expanduser() if self._is_local else fetch_description(name)
        require_readable(name, self.folder)
        with blaming(name, "config"):
            alias = SAME_LAYOUT.get(self.stated.get("model_type", ""))
            if not alias and self.stated.get("model_type") not in CONFIG_MAPPING:
                cause = (
                    "needs code of its own, and none is run"
                    if "auto_map" in self.stated
                    else "has an unknown model_type"
                )
                raise MtpsimError(
                    f"{name} {cause}; give a model that transformers has built in, or upgrade transformers"
                )
            self._describe(
                CONFIG_MAPPING[alias].from_dict(
                    {key: value for key, value in self.stated.items() if key not in ("model_type", "auto_map")}
                )
                if alias
                else AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            )

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.folder / file
        return as_stated(path.read_bytes()) if path.is_file() else {}

    def for_transformers(self) -> tuple[Any, dict[str, Any]]:
        self._stored  # noqa: B018 - it names a damaged file, or weights that are quantised without a word
        arguments = {"pretrained_model_name_or_path": self.whole_folder, "use_safetensors": True}
        config = {"config": self.whole_config} if self.stated["model_type"] in SAME_LAYOUT else {}
        return auto_class(self.name, self.whole_config), arguments | config

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.folder, config=self.whole_config, trust_remote_code=False)
        if not tokenizer.chat_template:  # a multimodal model may keep it with its processor
            tokenizer.chat_template = self.read_json("chat_template.json").get("chat_template")
        return tokenizer

    @cached_property
    def tokenizer_digest(self) -> str:
        files = [path for pattern in TOKENIZER_FILES for path in sorted(self.folder.glob(pattern))]
        return digest([xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in files])

    @cached_property
    def whole_folder(self) -> Path:
        """`folder`, once the weights are in it."""
        with blaming(self.name, "weights"):
            if self.revision and not self._is_local:
                fetch_weights(self.name, self.folder)
            require_every_shard(self.name, self.folder)
            if not weight_files(self.folder):
                raise MtpsimError(f"{self.name} lacks safetensors weights, and no pickle is loaded; convert them")
            name_unread(self.name, weight_files(self.folder), list(self.folder.glob("*.safetensors")))
        return self.folder

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        stored: dict[str, _Stored] = {}
        for path in weight_files(self.whole_folder):
            with blaming(self.name, f"file {path.name}"), safe_open(path, "pt") as weights:
                stored |= {key: _Stored(path, weights.get_slice(key).get_dtype()) for key in weights.offset_keys()}
        if not self.quantisation:
            for key, (_, dtype) in stored.items():
                if key.endswith("weight") and dtype not in (*FLOATS, "F64") and not self.is_known_extra(key):
                    raise MtpsimError(
                        f"{self.name} is quantised ({key} is {dtype}), and its config does not say how; {UNQUANTISED}"
                    )
        return stored

    @cached_property
    def dtypes(self) -> dict[str, str]:
        return {key: stored.dtype for key, stored in self._stored.items()}

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    def tensor(self, key: str) -> torch.Tensor:
        return read_tensor(self._stored[key].file, key)

    @cached_property
    def digests(self) -> Digests:
        self._stored  # noqa: B018 - it names a damaged file
        with blaming(self.name, "weights"):
            return weight_digests(weight_files(self.whole_folder))
