"""The metadata and the tensors of a GGUF file, or of the several files that it is split into."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType
from transformers.integrations.gguf.reader import read_gguf_metadata

from mtpsim.errors import MtpsimError, first_line

SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
SPELT_OUT = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")  # any other list of strings is read as its length
AGAIN = "copy or download it again"


class _TensorReader(GGUFReader):  # type: ignore[misc]
    """It steps over the metadata's lists. GGUFReader makes an array of each item, which takes seconds a vocabulary."""

    def _get_field_parts(self, start: int, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return super()._get_field_parts(start, kind)
        item_kind, count = struct.unpack_from("<IQ", self.data, start)
        end = start + 12
        if item_kind == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", self.data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item_kind]).itemsize
        return end - start, [], [], [GGUFValueType.ARRAY]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise MtpsimError(f"there is no file {path}; give the path of a GGUF file, with all its parts if it is split")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            remedy = AGAIN if path.suffix.lower() == ".gguf" else "for a model in safetensors, give its folder"
            raise MtpsimError(f"{path} does not begin as a GGUF file does; {remedy}")
    try:
        yield
    except (struct.error, ValueError, IndexError, KeyError, OverflowError) as error:
        if re.search("GGMLQuantizationType|GGUF v|version", str(error)):
            raise MtpsimError(
                f"{path} is of a kind that is not read ({first_line(error)}); upgrade gguf, or give another file"
            ) from error
        raise MtpsimError(f"{path} is cut short or damaged; {AGAIN}") from error


def _require_filled(path: Path, reader: GGUFReader) -> None:
    """A download that sets its space aside first, and then stops, leaves zeros. No model has a norm of zeros."""
    for tensor in reader.tensors:
        if tensor.name.endswith("_norm.weight") and not tensor.data.any():
            raise MtpsimError(f"{path} has only zeros for {tensor.name}, as an unfinished download has; {AGAIN}")


def _parts_of(path: Path) -> list[Path]:
    """By the names that llama-gguf-split gives. Any part stands for the whole."""
    if not (named := SPLIT.fullmatch(path.name)):
        return [path]
    count = int(named[2])
    return [path.with_name(f"{named[1]}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)] or [path]


class GgufFiles:
    def __init__(self, path: Path) -> None:
        self.paths = _parts_of(path)
        self.tensors: dict[str, Any] = {}  # gguf's ReaderTensor, whose data is mapped and not yet read
        for part in self.paths:
            with _reading(part):
                reader = _TensorReader(part)
                self.tensors |= {tensor.name: tensor for tensor in reader.tensors}
            _require_filled(part, reader)
            if (count := reader.get_field("split.count")) and count.contents() > len(self.paths):
                raise MtpsimError(
                    f"{part} is one of {count.contents()} parts; give it the name that llama-gguf-split gave it, "
                    "with the others beside it"
                )
        with _reading(self.paths[0]):
            self.metadata: dict[str, Any] = read_gguf_metadata(str(self.paths[0]), SPELT_OUT)[0]
