"""The folder of `report`, `theory` or `project`. The user's files in it, and another command's, are never touched."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path

from mtpsim.errors import MtpsimError
from mtpsim.files import owning, read_versioned, write_bytes, write_json
from mtpsim.results.run import ABOUT

FORMAT = 1
MANIFEST = "report.json"
COMMANDS = {
    "report.html": "report",
    "theory.json": "theory",
    "projection.json": "project",
}  # by a file it always writes

Checksums = dict[str, list[str]]  # by a file's name: those of each version that may be there


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace what the same command last wrote in `folder`. The manifest's checksums tell those files from others."""
    new = {name: [_checksum(data)] for name, data in files.items()}
    command = _command_of(files)
    # When a run ends or is extended, it draws charts that have the names of a report's and of theory's.
    if command != "project" and (folder / ABOUT).exists():
        raise MtpsimError(f"{folder} holds a run; choose another --out, such as {folder / command}")
    with owning(folder):
        old = _read_manifest(folder)
        both = {name: [*old.get(name, []), *new.get(name, [])] for name in (*old, *new)}
        present = [path for path in sorted(folder.iterdir()) if path.name in both]
        ours = [path for path in present if _is_unchanged(path, both[path.name])]
        if _command_of(old) != command:
            if any(path.name in old for path in ours):
                raise MtpsimError(f"{folder} holds the files of `mtpsim {_command_of(old)}`; choose another --out")
            both = new
        if theirs := [path for path in present if path not in ours and path.name in files]:
            raise MtpsimError(f"{theirs[0]} was edited, or no report wrote it; move it away or choose another --out")
        write_json(folder / MANIFEST, {"format": FORMAT, "files": both})  # after a kill, either version is ours
        for name, data in files.items():
            write_bytes(folder / name, data)
        for path in ours:
            if path.name not in files:  # it would no longer match the captions and data beside it
                path.unlink()
        write_json(folder / MANIFEST, {"format": FORMAT, "files": new})


def _read_manifest(folder: Path) -> Checksums:
    if not (folder / MANIFEST).exists():
        return {}
    listed = read_versioned(folder / MANIFEST, FORMAT).get("files")
    if not isinstance(listed, dict) or not all(isinstance(sums, list) for sums in listed.values()):
        raise MtpsimError(f"{folder / MANIFEST} is not the list of a report's files; choose another --out")
    return listed


def _command_of(names: Collection[str]) -> str:
    return next((command for name, command in COMMANDS.items() if name in names), "report")


def _is_unchanged(path: Path, checksums: list[str]) -> bool:
    return path.is_file() and not path.is_symlink() and _checksum(path.read_bytes()) in checksums


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
