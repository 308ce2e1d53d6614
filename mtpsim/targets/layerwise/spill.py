"""What waits on disk between layers and within one, so that memory does not grow with the number of texts."""

import io
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtpsim.cache import read_entry, write_entry
from mtpsim.files import digest
from mtpsim.targets.layerwise.tensors import as_bytes


@dataclass
class TextState:
    """A text that has passed `layer` layers. Its tensors are on the host."""

    layer: int = 0
    outputs: list[Any] = field(default_factory=list)  # all that the last of them returned, for each chunk
    shared_kv: dict[str, tuple[Tensor, ...]] = field(default_factory=dict)  # that later layers attend to
    chosen: Tensor | None = None  # by the last indexer
    kept: dict[str, Tensor] = field(default_factory=dict)  # for the record


def _packed(value: Any) -> memoryview:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getbuffer()


def _unpacked(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


class TextStates:
    """A file for each text, which is replaced after each layer. A missing or damaged one is a text at its start."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, text: list[int]) -> TextState:
        data = read_entry(self.folder / digest(text))
        return TextState() if data is None else TextState(**_unpacked(data))

    def save(self, text: list[int], state: TextState) -> None:
        write_entry(self.folder / digest(text), [_packed(vars(state))])

    def remove(self, text: list[int]) -> None:
        (self.folder / digest(text)).unlink(missing_ok=True)


class Scratch:
    """A file with no name, which a kill cannot leave behind. The system's own folder for those may be in memory."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()


class ValueFile(Scratch):
    """Nested lists, tuples and dicts of tensors: first all are appended, and then they are read in order."""

    def append(self, value: Any) -> None:
        data = _packed(value)
        self._file.write(len(data).to_bytes(8))
        self._file.write(data)

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        while size := int.from_bytes(self._file.read(8)):
            yield _unpacked(self._file.read(size))


class RowFile(Scratch):
    """A matrix. Its first rows decide its width and dtype."""

    length = 0

    def append(self, rows: Tensor) -> None:
        self._row = torch.empty_like(rows[0], device="meta")
        self._file.seek(self.length * self._row.nbytes)
        self._file.write(as_bytes(rows.cpu().contiguous()))
        self.length += len(rows)

    def span(self, first: int, count: int) -> Tensor:
        rows = self._empty(min(count, self.length - first))
        self._file.seek(first * self._row.nbytes)
        self._file.readinto(as_bytes(rows))
        return rows

    def read(self, indices: Sequence[int]) -> Tensor:
        rows = self._empty(len(indices))
        for row in self._at_each(indices, rows):
            self._file.readinto(row)
        return rows

    def write(self, indices: Sequence[int], rows: Tensor) -> None:
        for row in self._at_each(indices, rows):
            self._file.write(row)

    def _empty(self, count: int) -> Tensor:
        return torch.empty(count, *self._row.shape, dtype=self._row.dtype)

    def _at_each(self, indices: Sequence[int], rows: Tensor) -> Iterator[memoryview]:
        """The memory of each row, with the file at its place."""
        memory = as_bytes(rows)
        size = self._row.nbytes
        for row, index in enumerate(indices):
            self._file.seek(index * size)
            yield memory[row * size : (row + 1) * size]
