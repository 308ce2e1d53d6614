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

from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.targets.blame import blaming
from mtpsim.targets.hub import fetch_files

CONFIG = "config.json"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
SAFETENSORS = "*.safetensors"
PICKLES = "pytorch_model*.bin"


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
        self.folder = Path(name).expanduser() if self._is_local else fetch_files(name, CONFIG, what="drafter")
        self.revision = self.folder.name if self.folder.parent.name == "snapshots" else None
        with blaming(name, "config"):
            self.config: dict[str, Any] = dict(json.loads((self.folder / CONFIG).read_bytes()))

    @cached_property
    def _weight_files(self) -> list[Path]:
        for pattern in (SAFETENSORS, PICKLES):
            if not self._is_local:
                fetch_files(self.name, pattern, what="drafter", revision=self.revision)
            found = sorted(self.folder.glob(pattern))
            if files := [path for path in found if path.name.startswith(("model", "pytorch_model"))] or found:
                return files
        raise MtpsimError(
            f"{self.name} has no weights; put its model.safetensors or pytorch_model.bin beside its config"
        )

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self._weight_files:
            with blaming(self.name, f"file {path.name}"):
                tensors |= load_file(path) if path.match(SAFETENSORS) else self._unpickled(path)
        return tensors

    @cached_property
    def digest(self) -> str:
        """Of its config and weights."""
        checksum = xxhash.xxh3_128()
        for name, tensor in sorted(self.tensors.items()):
            checksum.update(name.encode())
            checksum.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest([self.config, checksum.hexdigest()])

    def _unpickled(self, path: Path) -> dict[str, Tensor]:
        """torch's weights-only loader runs no code."""
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise MtpsimError(
                f"{path} holds more than tensors, or is damaged, and no code in a pickle is run; "
                "get the head as safetensors"
            ) from error
        if not isinstance(content, dict) or not all(isinstance(part, Tensor) for part in content.values()):
            raise MtpsimError(f"{path} is not a plain table of tensors; save the head's state_dict alone")
        return content
