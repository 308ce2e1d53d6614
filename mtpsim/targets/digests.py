"""Checksums of a model's weights. They do not change with sharding, or with a wider dtype."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash
from safetensors import safe_open
from torch import Tensor

from mtpsim.cache import cache_folder, recall, remember
from mtpsim.files import digest

VALUES_AT_ONCE = 2**20
SETTLED_SECONDS = 2  # a file's times are coarse, so one that has just changed could change again unseen


class Digests(NamedTuple):
    whole: str  # of every value
    sampled: str  # of about 61 values of each tensor. Heads of formats 1 and 2 know their target by this alone.


def kept_digests(files: Sequence[Path], read: Callable[[], Digests]) -> Digests:
    """Reading every weight is slow, so the result is kept for as long as the files are untouched."""
    stats = {str(path.resolve()): path.stat() for path in files}
    state = [(path, at.st_ino, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for path, at in stats.items()]
    entry = cache_folder() / "digests" / digest(state)
    if kept := recall(entry):
        return Digests(*kept)
    is_settled = all(time.time() - max(at.st_mtime, at.st_ctime) > SETTLED_SECONDS for at in stats.values())
    digests = read()
    if is_settled:
        remember(entry, digests)
    return digests


def weight_digests(files: Sequence[Path]) -> Digests:
    """Of safetensors files."""
    homes: dict[str, Path] = {}
    for path in files:
        with safe_open(path, "pt") as weights:
            homes |= dict.fromkeys(weights.offset_keys(), path)
    return kept_digests(files, lambda: digests_of(homes, lambda key: read_tensor(homes[key], key)))


def read_tensor(file: Path, key: str) -> Tensor:
    """The file is mapped afresh each time, so that its pages leave memory with the tensor."""
    with safe_open(file, "pt") as weights:
        tensor: Tensor = weights.get_tensor(key)
    return tensor


def digests_of(keys: Iterable[str], tensor: Callable[[str], Tensor]) -> Digests:
    whole = xxhash.xxh3_128()
    sampled = hashlib.sha256()
    for key in sorted(keys):
        values = tensor(key).flatten()
        whole.update(key.encode())
        for part in values.split(VALUES_AT_ONCE):
            whole.update(part.float().numpy())
        sampled.update(values[:: max(1, len(values) // 61) | 1].float().numpy().tobytes())
    return Digests(whole.hexdigest(), sampled.hexdigest()[:16])
