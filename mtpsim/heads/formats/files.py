"""A published head's config and tensors, from a folder or from huggingface.co."""

import json
import pickle
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.targets.blame import blaming
from mtpsim.targets.hub import WEIGHTS, fetch_files, fetch_weights, name_unread, require_every_shard, weight_files

CONFIG = "config.json"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
SAFETENSORS = "*.safetensors"
SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")
PICKLE = "pytorch_model.bin"
MASK_EMBEDDING = "mask_embedding.pt"  # vLLM reads it beside a block drafter's weights
TENSOR_FILES = (".safetensors", ".bin", ".pt", ".pth")
TRAINING_STATE = re.compile("optim|scheduler|training_|rng_state")


def is_published(name: str) -> bool:
    """A folder with a config, or else a name on the hub that is no path into a folder here."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return (path / CONFIG).is_file()
    return bool(HUB_NAME.fullmatch(name)) and not path.parent.exists()


class HeadFiles:
    def __init__(self, name: str) -> None:
        self.name = name
        self._is_local = Path(name).expanduser().is_dir()
        self.folder = Path(name).expanduser()
        if not self._is_local:
            self.folder = fetch_files(name, [CONFIG, "*.index.json", MASK_EMBEDDING], "drafter")
        self.revision = self.folder.name if self.folder.parent.name == "snapshots" else None
        with blaming(name, "config"):
            self.config: dict[str, Any] = dict(json.loads((self.folder / CONFIG).read_bytes()))

    def _weight_files(self) -> list[Path]:
        """Those that transformers would load, or else the only safetensors file that there is."""
        for whole in (WEIGHTS, PICKLE):
            if not self._is_local:
                fetch_weights(self.name, self.folder, whole, "drafter")
            require_every_shard(self.name, self.folder, whole)
            if files := weight_files(self.folder, whole):
                return files
        if not self._is_local:
            fetch_files(self.name, [SAFETENSORS], "drafter", self.revision)
        files = sorted(self.folder.glob(SAFETENSORS))
        shards = [found for path in files if (found := SHARD.search(path.name))]
        if shards and len(shards) < (count := int(shards[0][1])):
            raise MtpsimError(
                f"{self.name} has only {len(shards)} of its {count} shards; copy or download the rest, and their index"
            )
        if len(files) > 1:
            raise MtpsimError(
                f"{self.name} has {files[0].name} and {files[1].name}, and no index says which hold its weights; "
                f"name the right one {WEIGHTS}, or add the index"
            )
        if not files:
            raise MtpsimError(f"{self.name} has no weights; put its {WEIGHTS} or {PICKLE} beside its config")
        return files

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        with blaming(self.name, "weights"):
            files = self._weight_files()
        mask_file = self.folder / MASK_EMBEDDING
        beside = [path for path in self.folder.iterdir() if path.suffix in TENSOR_FILES and path != mask_file]
        name_unread(self.name, files, [path for path in beside if not TRAINING_STATE.match(path.name)])
        tensors: dict[str, Tensor] = {}
        for path in files:
            with blaming(self.name, f"file {path.name}"):
                tensors |= load_file(path) if path.match(SAFETENSORS) else _table_in(path)
        if mask_file.is_file():
            notice(f"{self.name} takes the embedding of its mask token from {MASK_EMBEDDING}.")
            with blaming(self.name, f"file {MASK_EMBEDDING}"):
                content = _unpickled(mask_file)
                tensors["mask_embedding"] = (content["embedding"] if isinstance(content, dict) else content).flatten()
        return tensors

    @cached_property
    def digest(self) -> str:
        """Of its config and weights."""
        checksum = xxhash.xxh3_128()
        for name, tensor in sorted(self.tensors.items()):
            checksum.update(name.encode())
            checksum.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest([self.config, checksum.hexdigest()])


def _unpickled(path: Path) -> Any:
    """torch's weights-only loader runs no code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise MtpsimError(
            f"{path} holds more than tensors, or is damaged, and no code in a pickle is run; "
            "get the head as safetensors"
        ) from error


def _table_in(path: Path) -> dict[str, Tensor]:
    content = _unpickled(path)
    if not isinstance(content, dict) or not all(isinstance(part, Tensor) for part in content.values()):
        raise MtpsimError(f"{path} is not a plain table of tensors; save the head's state_dict alone")
    return content
