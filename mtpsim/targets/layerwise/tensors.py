"""A checkpoint's tensors, whole or by rows, in 16 or 32 bits or block-scaled FP8.

They are read and not mapped, since a mapped file's pages count as resident memory.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.hub import weight_files

HOST = torch.device("cpu")
FP8 = "F8_E4M3"
DTYPES = {
    FP8: torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
SCALES = "_scale_inv"  # follows the name of an FP8 tensor
READABLE = "give the model in bfloat16 or in block-scaled FP8"
SAMPLES = 16  # of each file
SAMPLE_BYTES = 4096


class _Place(NamedTuple):
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the host."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host it comes from numpy, which asks for huge pages. Faulting in small ones takes longer than reading."""
    if device != HOST or not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def require_layerwise_format(checkpoint: Checkpoint) -> None:
    """By the config alone."""
    quantisation = checkpoint.quantisation
    method = quantisation.get("quant_method")
    if quantisation and not (method == "fp8" and quantisation.get("weight_block_size")):
        how = "fp8 that has no blocks" if method == "fp8" else method
        raise MtpsimError(f"{checkpoint.name} is quantised with {how}, which is not read a layer at a time; {READABLE}")


def files_digest(checkpoint: Checkpoint) -> str:
    """Of the size, the time and a few samples of each file of weights. A digest of every value would read them all."""
    checksum = xxhash.xxh3_128()
    for path in weight_files(checkpoint.whole_folder):
        stat = path.stat()
        checksum.update(f"{path.name} {stat.st_size} {stat.st_mtime_ns}".encode())
        with path.open("rb") as file:
            for sample in range(SAMPLES):
                file.seek(stat.st_size * sample // SAMPLES)
                checksum.update(file.read(SAMPLE_BYTES))
    return f"files-{checksum.hexdigest()}"


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        require_layerwise_format(checkpoint)
        checkpoint.dtypes  # noqa: B018 - it names a damaged file, so the headers below are sound
        self.name = checkpoint.name
        self._block: Sequence[int] = checkpoint.quantisation.get("weight_block_size", ())
        self._places: dict[str, _Place] = {}
        for path in weight_files(checkpoint.whole_folder):
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                for key, entry in header.items():
                    offset = file.tell() + entry["data_offsets"][0]
                    self._places[key] = _Place(path, offset, tuple(entry["shape"]), entry["dtype"])

    @property
    def keys(self) -> list[str]:
        """Scales are a part of the tensor that they scale."""
        scales = {key + SCALES for key, place in self._places.items() if place.dtype == FP8}
        return [key for key in self._places if key not in scales]

    def shape(self, key: str) -> tuple[int, ...]:
        return self._places[key].shape

    def is_scaled(self, key: str) -> bool:
        return self._places[key].dtype == FP8

    def stored_bytes(self, key: str) -> int:
        return math.prod(self.shape(key)) * DTYPES[self._places[key].dtype].itemsize

    def require_readable(self, key: str) -> None:
        place = self._places[key]
        if place.dtype not in DTYPES:
            raise MtpsimError(f"{self.name} stores {key} as {place.dtype}, which is not read; {READABLE}")
        if place.dtype != FP8:
            return
        blocks = (math.ceil(size / block) for size, block in zip(place.shape[-2:], self._block, strict=False))
        scales = self._places.get(key + SCALES)
        if scales is None or scales.shape != (*place.shape[:-2], *blocks) or scales.dtype not in DTYPES:
            raise MtpsimError(f"{self.name} lacks {key + SCALES}, with a float for each block of {key}; {READABLE}")

    def stored(self, key: str, rows: Sequence[int] | None = None) -> Tensor:
        """The tensor as it is stored, or some indices of its first dimension."""
        place = self._places[key]
        shape = place.shape if rows is None else (len(rows), *place.shape[1:])
        tensor = allocate(shape, DTYPES[place.dtype], HOST)
        memory = as_bytes(tensor)
        size = len(memory) // len(rows) if rows else len(memory)
        with place.file.open("rb") as file:
            for index, row in enumerate([0] if rows is None else rows):
                file.seek(place.offset + row * size)
                if file.readinto(memory[index * size : (index + 1) * size]) != size:
                    raise MtpsimError(f"{place.file} ends within {key}; copy or download it again")
        return tensor

    def values(self, key: str, dtype: torch.dtype, device: torch.device, row: int | None = None) -> Tensor:
        """With its scales applied. `row` is one index of the first dimension, such as an expert, which is kept."""
        shape = self.shape(key) if row is None else (1, *self.shape(key)[1:])
        out = allocate(shape, dtype, device)
        self.read_into(out, key, row)
        return out

    def read_into(self, out: Tensor, key: str, row: int | None = None) -> None:
        rows = None if row is None else [row]
        stored = self.stored(key, rows).to(out.device).view(out.shape)
        if not self.is_scaled(key):
            out.copy_(stored)
            return
        scales = self.stored(key + SCALES, rows).to(out.device, torch.float32)
        matrices = (tensor.view(-1, *tensor.shape[-2:]) for tensor in (out, stored, scales))
        for matrix, codes, matrix_scales in zip(*matrices, strict=True):
            _dequantise(matrix, codes, matrix_scales, self._block)


def _dequantise(out: Tensor, codes: Tensor, scales: Tensor, block: Sequence[int]) -> None:
    """One row of blocks at a time, which stays in a CPU's cache.

    torch converts FP8 one value at a time. But with its sign moved up by eight bits and the rest by seven, a code is
    the float16 of a 256th of its value, and that converts several times faster.
    """
    height, width = block
    by_column = (256 * scales).repeat_interleave(width, 1)[:, : codes.shape[1]]
    for part, some_codes, column_scales in zip(out.split(height), codes.split(height), by_column, strict=True):
        bits = some_codes.view(torch.int8).to(torch.int16)
        bits <<= 7
        bits &= ~0x4000  # the second copy of the sign
        part.copy_(bits.view(torch.float16))
        part *= column_scales
