"""Reading and writing files so that a kill, a full disk or a second process loses nothing."""

import hashlib
import json
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mtpsim.errors import MtpsimError, first_line, notice

LOCK = ".lock"
PARTIAL = ".partial"
DIGEST = "[0-9a-f]{16}"  # a pattern for what `digest` gives
MOST_SETTINGS_BYTES = 2**24
MOST_LEVELS = 100  # of nesting in a stored record
ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "utf-16-le", "utf-16-be", "utf-32le", "utf-32be", "cp1252")


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def replacing(path: Path, remedy: str = "fix that and run the same command") -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is written in full."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise MtpsimError(f"cannot write {path}: {error.strerror}; {remedy}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read one of our JSON records, refusing a format that this release does not know."""
    try:
        record = json.loads(path.read_bytes())
        _require_shallow(record)
    except (OSError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
        raise MtpsimError(f"cannot read {path}: {cause}; restore it or use another folder") from error
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise MtpsimError(f"{path} has no format version, so mtpsim did not write it; use another folder")
    if version > newest:
        raise MtpsimError(f"{path} has format {version} and this mtpsim reads up to {newest}; upgrade mtpsim")
    return dict(record)


def _require_shallow(value: object, levels: int = MOST_LEVELS) -> None:
    """A value may parse, and still be too deep to compare or to write."""
    if not levels:
        raise RecursionError
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            if type(inner) in (dict, list):  # most are token ids
                _require_shallow(inner, levels - 1)


def decode_text(data: bytes, name: str) -> str:
    """A user's file as text, with every line end as a newline."""
    from bs4.dammit import UnicodeDammit

    read = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    if data and (read.original_encoding not in ENCODINGS or read.contains_replacement_characters):
        raise MtpsimError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    if read.original_encoding == "cp1252" and b"\0" not in data:
        if not data.decode(errors="ignore").isascii():  # Windows-1252 would garble each of its sound characters
            line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
            raise MtpsimError(f"{name}, line {line} has a byte that is not UTF-8; mend it, or save the file as UTF-8")
        notice(f"{name} is not UTF-8, so it is read as Windows-1252. If it is in another encoding, save it as UTF-8.")
    return (read.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n")


def read_user_object(path: Path) -> dict[str, Any]:
    """A user's small file of named values: JSON, or TOML if it does not open with a bracket."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_SETTINGS_BYTES + 1)
        if len(data) > MOST_SETTINGS_BYTES:
            raise ValueError(f"it is over {MOST_SETTINGS_BYTES // 2**20} MiB")
        text = decode_text(data, str(path))
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
        values = json.loads(text) if is_json else tomllib.loads(text)
        if not isinstance(values, dict):
            raise ValueError("it holds no named values")
    except (OSError, ValueError, RecursionError) as error:
        raise MtpsimError(f"cannot read {path}: {first_line(error)}; give one JSON object, or TOML") from error
    return values


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from our lock and half-written files."""
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if path.name != LOCK and path.suffix != PARTIAL)


def require_ours(folder: Path, *markers: str) -> None:
    """Refuse a folder that holds files but none of the `markers` that we would have written first."""
    if contents(folder) and not any((folder / name).exists() for name in markers):
        raise MtpsimError(f"{folder} holds other files; choose a new or empty folder for --out")


def require_writable(folder: Path, remedy: str = "choose another --out") -> None:
    """Fail now, rather than after the work, if `folder` cannot be made or written. Leaves nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise MtpsimError(f"cannot write to {folder}: {nearest} is not a folder; {remedy}")
        os.rmdir(tempfile.mkdtemp(dir=nearest))
    except OSError as error:
        raise MtpsimError(f"cannot write to {folder}: {error.strerror}; {remedy}") from error


def require_space(folder: Path, needed: int, remedy: str) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if needed > free:
        raise MtpsimError(f"{folder} needs {needed / 1e9:.1f} GB and its disk has {free / 1e9:.1f} GB free; {remedy}")


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other mtpsim processes out of it. The system frees the lock after a kill."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise MtpsimError(f"another mtpsim process is writing to {folder}; wait for it to end") from error
    try:
        yield
    finally:
        lock.release()
