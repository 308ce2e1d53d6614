"""`cache`: what the cache folder holds, and clearing it."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mtpsim.cache import KINDS, cache_folder, files_of, is_entry
from mtpsim.errors import checks_keywords, notice
from mtpsim.files import LOCK, PARTIAL, owning
from mtpsim.settings import names_in, one_of, records_limit


@checks_keywords
def manage_cache(clear: str | Sequence[str] = ()) -> dict[str, Any]:
    """What `mtpsim cache --json` prints. `clear` names the kinds to delete first, or is "all"."""
    asked = [one_of("a kind in --clear", kind, [*KINDS, "all"]) for kind in names_in(clear)]
    limit = records_limit()
    rows = []
    for name, kind in KINDS.items():
        cleared = _clear(name) if name in asked or "all" in asked else 0
        sizes = [stat.st_size for stat in files_of(name).values()]
        counts = {"files": len(sizes), "bytes": sum(sizes), "cleared_bytes": cleared}
        rows.append({"kind": name, "holds": kind.holds, **counts})
    return {"format": 1, "folder": str(cache_folder()), "records_limit_bytes": limit, "kinds": rows}


def _clear(kind: str) -> int:
    """Returns the bytes freed. It refuses while another process writes an entry, so any half of one is a kill's."""
    files = files_of(kind)
    ours = {path for path in files if path.suffix == PARTIAL or is_entry(path)}
    folders = sorted({path.parent for path in ours})
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(owning(folder))
        for path in ours:
            path.unlink(missing_ok=True)
    for folder in folders:
        _remove_if_empty(folder, cache_folder() / kind)
    if left := sorted(files.keys() - ours):
        notice(f"{len(left):,} of the files in {kind} are damaged or not mtpsim's, so they stay. One is {left[0]}")
    return sum(files[path].st_size for path in ours)


def _remove_if_empty(folder: Path, top: Path) -> None:
    """With its lock, and then each folder above it that this empties, short of `top`."""
    with suppress(OSError):
        if list(folder.iterdir()) == [folder / LOCK]:
            (folder / LOCK).unlink()
        while folder != top:
            folder.rmdir()
            folder = folder.parent
