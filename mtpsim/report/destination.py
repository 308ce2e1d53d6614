"""A report's folder. It may hold the user's own files, and those are never touched."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from mtpsim.errors import MtpsimError
from mtpsim.files import owning, read_versioned, write_bytes, write_json

FORMAT, MANIFEST = 1, "report.json"


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace the last report in `folder`. The manifest's checksums tell its files from the user's."""
    new = {name: [_checksum(data)] for name, data in files.items()}
    with owning(folder):
        old = read_versioned(folder / MANIFEST, FORMAT).get("files") if (folder / MANIFEST).exists() else {}
        if not isinstance(old, dict) or not all(isinstance(sums, list) for sums in old.values()):
            raise MtpsimError(f"{folder / MANIFEST} is not the list of a report's files; choose another --out")
        both = {name: [*old.get(name, []), *new.get(name, [])] for name in (*old, *new)}
        present = [path for path in sorted(folder.iterdir()) if path.name in both]
        ours = [path for path in present if path.is_file() and _checksum(path.read_bytes()) in both[path.name]]
        if theirs := [path for path in present if path not in ours and path.name in files]:
            raise MtpsimError(f"{theirs[0]} was edited, or no report wrote it; move it away or choose another --out")
        write_json(folder / MANIFEST, {"format": FORMAT, "files": both})  # after a kill, either version is ours
        for name, data in files.items():
            write_bytes(folder / name, data)
        for path in ours:
            if path.name not in files:  # it would no longer match the captions and data beside it
                path.unlink()
        write_json(folder / MANIFEST, {"format": FORMAT, "files": new})


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
