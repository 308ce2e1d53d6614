"""All that training needs to go on, in its own folder: a checkpoint, and the text so far."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mtpsim.errors import MtpsimError, first_line
from mtpsim.files import write_bytes
from mtpsim.heads.store import RECORD
from mtpsim.training.conversation import Text
from mtpsim.training.held_out import Score
from mtpsim.training.pool import Pool
from mtpsim.training.recipe import Recipe

FORMAT = 3
TEXT_FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"
TEXT = "text.jsonl"
TOKENS_SUFFIX = ".tokens"  # not .jsonl, or it would be read with a folder of documents or prompts


class HeadProgress(msgspec.Struct, kw_only=True):
    recipe: Recipe
    level: float = 0.0  # of the top rate
    seconds: float = 0.0
    before: Score | None = None  # of the head that it continues
    curve: list[Score] = []


class Progress(msgspec.Struct, kw_only=True):
    pool: Pool
    held_out: list[Text]
    heads: dict[str, HeadProgress]
    has_started: bool = False  # the heads have their starting weights
    steps: int = 0
    tokens: int = 0
    checked_at: int = 0  # the step of the last held-out check
    seconds: float = 0.0  # of everything
    seconds_writing: float = 0.0
    step_seconds: float = 0.0  # of late
    text_bytes: int = 0


def save_checkpoint(folder: Path, progress: Progress, tensors: dict[str, Tensor], new_text: Sequence[Text]) -> None:
    """The text goes first. Whatever a kill left after the last checkpoint's part of it is written over."""
    rows = ({"format": TEXT_FORMAT, "index": text.index, "kind": text.kind, "tokens": text.tokens} for text in new_text)
    try:
        with (folder / TEXT).open("ab") as file:
            file.truncate(min(file.tell(), progress.text_bytes))
            file.write(msgspec.json.Encoder().encode_lines(rows))
            file.flush()
            os.fsync(file.fileno())
        progress.text_bytes = (folder / TEXT).stat().st_size
    except OSError as error:
        raise MtpsimError(
            f"cannot write {folder / TEXT}: {error.strerror}; fix that and run the same command"
        ) from error
    about = torch.frombuffer(bytearray(msgspec.msgpack.encode(progress)), dtype=torch.uint8)
    whole = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()} | {"progress": about}
    write_bytes(folder / CHECKPOINT, save(whole, {"format": str(FORMAT)}))


def load_checkpoint(folder: Path) -> tuple[Progress, dict[str, Tensor]] | None:
    if not (path := folder / CHECKPOINT).exists():
        return None
    try:
        tensors = load(path.read_bytes())
        return msgspec.msgpack.decode(tensors.pop("progress").numpy().tobytes(), type=Progress), tensors
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise MtpsimError(f"cannot read {path}: {first_line(error)}; delete it to train from the start") from error


def text_beside(folder: Path, checksum: str) -> Path:
    """Where a finished training keeps its text if that holds any of the user's."""
    folder = folder.resolve()
    return folder.with_name(f"{folder.name}.{checksum[:8]}{TOKENS_SUFFIX}")


def trained_text(path: Path) -> Iterator[list[int]]:
    """The tokens of each conversation of a training, given its folder or the file of its text."""
    if path.is_dir() and (path / TEXT).exists():
        path = path / TEXT
    elif path.is_dir():
        record = json.loads(next(path.rglob(RECORD)).read_bytes())
        path = text_beside(path, record["data"]["text"])
    with path.open("rb") as file:
        yield from (json.loads(line)["tokens"] for line in file)
