"""The folder of `report`, `theory` or `project`. The user's files in it, and another command's, are never touched."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import owning, read_versioned, require_writable, write_bytes, write_json
from mtpsim.results.run import ABOUT

FORMAT = 2  # format 1 had no subfolders
MANIFEST = "report.json"
COMMANDS = {
    "report.html": "report",
    "theory.json": "theory",
    "projection.json": "project",
}  # by a file it always writes
SUBFOLDERS = {
    **dict.fromkeys((".png", ".svg", ".pdf"), "figures/"),
    ".txt": "captions/",
    ".csv": "data/",
    **dict.fromkeys((".md", ".tex"), "tables/"),
}
FILE_NAME = re.compile(r"(\w+/)?\w+\.\w+")  # as a manifest lists it

Checksums = dict[str, list[str]]  # by a file's name: those of each version that may be there


def in_subfolders(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A report's layout."""
    return {f"{SUBFOLDERS.get(Path(name).suffix, '')}{name}": data for name, data in files.items()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace what the same command last wrote in `folder`. The manifest's checksums tell those files from others."""
    new = {name: [_checksum(data)] for name, data in files.items()}
    command = _command_of(files)
    # When a run ends or is extended, it draws charts that have the names of a report's and of theory's.
    if command != "project" and (folder / ABOUT).exists():
        raise MtpsimError(f"{folder} holds a run; choose another --out, such as {folder / command}")
    subfolders = {(folder / name).parent for name in files}
    with owning(folder):
        old = _read_manifest(folder)
        both = {name: [*old.get(name, []), *new.get(name, [])] for name in (*old, *new)}
        present = [name for name in sorted(both) if os.path.lexists(folder / name)]
        ours = [name for name in present if _is_unchanged(folder / name, both[name])]
        if _command_of(old) != command:
            if any(name in old for name in ours):
                raise MtpsimError(f"{folder} holds the files of `mtpsim {_command_of(old)}`; choose another --out")
            both = new
        theirs = [name for name in present if name not in ours]
        if clash := next((folder / name for name in theirs if name in files), None):
            raise MtpsimError(f"{clash} was edited, or no report wrote it; move it away or choose another --out")
        for subfolder in subfolders:
            require_writable(subfolder, "move it away or choose another --out")
        write_json(folder / MANIFEST, {"format": FORMAT, "files": both})  # after a kill, either version is ours
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, data)
        _remove(folder, [name for name in ours if name not in files])
        write_json(folder / MANIFEST, {"format": FORMAT, "files": new})
    if theirs:
        notice(f"In {folder}, these edited files of an earlier report are kept, and not current: {', '.join(theirs)}.")


def _remove(folder: Path, names: Collection[str]) -> None:
    """They would no longer match the captions and data beside them."""
    for name in names:
        (folder / name).unlink()
    for subfolder in {(folder / name).parent for name in names}:
        with suppress(OSError):  # it stays if it holds anything else
            subfolder.rmdir()


def _read_manifest(folder: Path) -> Checksums:
    if not (folder / MANIFEST).exists():
        return {}
    listed = read_versioned(folder / MANIFEST, FORMAT).get("files")
    if not isinstance(listed, dict) or not all(isinstance(sums, list) for sums in listed.values()):
        raise MtpsimError(f"{folder / MANIFEST} is not the list of a report's files; choose another --out")
    return {name: sums for name, sums in listed.items() if FILE_NAME.fullmatch(name)}


def _command_of(names: Collection[str]) -> str:
    return next((command for name, command in COMMANDS.items() if name in names), "report")


def _is_unchanged(path: Path, checksums: list[str]) -> bool:
    return path.is_file() and not path.is_symlink() and _checksum(path.read_bytes()) in checksums


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
