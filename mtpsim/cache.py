"""The cache folder: all that can be made again. Every entry has a checksum, and a damaged one counts as missing.

The folder may hold the user's files too. So a file is removed only if both its path and its checksum are an entry's.
"""

import hashlib
import json
import mmap
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from filelock import FileLock

from mtpsim.errors import MtpsimError
from mtpsim.files import DIGEST, LOCK, PARTIAL, replacing


class Kind(NamedTuple):
    holds: str
    paths: str  # a pattern for its entries, within its folder


ELSEWHERE = "free some space with `mtpsim cache`, or set MTPSIM_CACHE to another folder"
KINDS = {
    "records": Kind("the target's answers, which sweeps replay", f"{DIGEST}/{DIGEST}"),
    "layers": Kind("texts that are part of the way through a model larger than memory", f"{DIGEST}/{DIGEST}"),
    "corpora": Kind("text and states that heads train on", rf"{DIGEST}/(text/-?\d+|states-{DIGEST}/-?\d+-{DIGEST})"),
    "weights": Kind("weights packed for the tuned runner", rf"{DIGEST}-{DIGEST}\.bin"),
    "kernels": Kind("compiled kernels", f"{DIGEST}/[^/]+-{DIGEST}"),
    "costs": Kind("timings behind --depth auto and --fastest", DIGEST),
    "digests": Kind("checksums and probes of models", f"([a-z]+-)?({DIGEST})+"),
    "heads": Kind("published heads, converted for `train --from`", rf"{DIGEST}/head\.(json|safetensors)"),
    "prompts": Kind("public prompt sets", DIGEST),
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


def files_of(kind: str, cache: Path | None = None) -> dict[Path, os.stat_result]:
    """Those with an entry's path, whole or half written. No link inside the kind's folder is followed."""
    top = (cache or cache_folder()) / kind
    pattern = re.compile(f"({KINDS[kind].paths})({re.escape(PARTIAL)})?")
    found = {}
    for folder, _, names in os.walk(top):
        for path in (Path(folder, name) for name in names):
            with suppress(OSError):  # another process may remove it meanwhile
                if pattern.fullmatch(path.relative_to(top).as_posix()) and path.is_file() and not path.is_symlink():
                    found[path] = path.stat()
    return found


def is_entry(path: Path) -> bool:
    """Whether the checksum of one of `files_of` shows that mtpsim wrote it."""
    try:
        if path.stem == "head":
            return _is_converted_head(path.parent)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return is_sound(memoryview(mapped))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return False


def _is_converted_head(folder: Path) -> bool:
    """A head keeps its checksum in its record. One that the user trained has no `published` there."""
    record = json.loads((folder / "head.json").read_bytes())
    with (folder / "head.safetensors").open("rb") as weights:
        return "published" in record and record["sha256"] == hashlib.file_digest(weights, "sha256").hexdigest()


def evict(kind: str, most_bytes: float, in_use: Collection[Path] = (), cache: Path | None = None) -> None:
    """Remove the entries that were used longest ago, until the rest take at most `most_bytes`."""
    files = files_of(kind, cache)
    excess = sum(stat.st_size for stat in files.values()) - most_bytes
    for path in sorted(files.keys() - set(in_use), key=lambda path: files[path].st_mtime_ns):
        if excess <= 0:
            break
        if is_entry(path):
            path.unlink(missing_ok=True)
            excess -= files[path].st_size
