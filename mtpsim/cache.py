"""The cache folder: all that can be made again. Every entry has a checksum, and a damaged one counts as missing."""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from mtpsim.errors import MtpsimError
from mtpsim.files import LOCK, replacing

ELSEWHERE = "free some space with `mtpsim cache`, or set MTPSIM_CACHE to another folder"
KINDS = {
    "records": "the target's answers, which sweeps replay",
    "corpora": "text and states that heads train on",
    "weights": "weights packed for the tuned runner",
    "kernels": "compiled kernels",
    "costs": "timings behind --depth auto and --fastest",
    "digests": "checksums and probes of models",
    "heads": "published heads, converted for `train --from`",
    "prompts": "public prompt sets",
}
CHECKSUM_BYTES = 16


def cache_folder() -> Path:
    if chosen := os.environ.get("MTPSIM_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtpsim"


def write_entry(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """The parts, then their checksum. Two processes that come to write the same entry take turns."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / LOCK), replacing(path, ELSEWHERE) as partial, partial.open("wb") as file:
            checksum = xxhash.xxh3_128()
            for part in parts:
                file.write(part)
                checksum.update(part)
            file.write(checksum.digest())
    except OSError as error:
        raise MtpsimError(f"cannot write {path}: {error.strerror}; {ELSEWHERE}") from error


def is_sound(entry: memoryview) -> bool:
    return xxhash.xxh3_128_digest(entry[:-CHECKSUM_BYTES]) == entry[-CHECKSUM_BYTES:]


def read_entry(path: Path) -> bytes | None:
    """None if it is missing or damaged."""
    with suppress(OSError):
        if is_sound(memoryview(data := path.read_bytes())):
            return data[:-CHECKSUM_BYTES]
    return None


def remember(path: Path, value: Any) -> None:
    """Keep a small JSON value if that can be done. Otherwise it is worked out again next time."""
    with suppress(MtpsimError):
        write_entry(path, [json.dumps(value).encode()])


def recall(path: Path) -> Any:
    return json.loads(read_entry(path) or "null")


def files_of(kind: str) -> dict[Path, os.stat_result]:
    found = {}
    for path in (cache_folder() / kind).rglob("*"):
        with suppress(OSError):  # another process may remove it meanwhile
            if path.is_file() and path.name != LOCK:
                found[path] = path.stat()
    return found


def evict(kind: str, most_bytes: float, in_use: Collection[Path] = ()) -> None:
    """Remove the entries that were used longest ago, until the rest take at most `most_bytes`."""
    files = files_of(kind)
    excess = sum(stat.st_size for stat in files.values()) - most_bytes
    for path in sorted(files.keys() - set(in_use), key=lambda path: files[path].st_mtime_ns):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= files[path].st_size
