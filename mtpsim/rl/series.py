"""The callback's folder: whose training it holds, and which of its steps still count."""

import itertools
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import PARTIAL, contents, owning, require_writable
from mtpsim.results.folder import difference, earlier_request
from mtpsim.results.steps import SERIES, read_record, step_folders, write_record

ABANDONED = "abandoned"

# A trainer that raises tells no callback, so the next training in this process frees the lock that it left.
_locks: dict[Path, ExitStack] = {}


class About(msgspec.Struct):
    """series.json"""

    id: str
    request: dict[str, Any]
    is_kept: bool = False  # its training has saved a checkpoint or has ended, so no other may take its place


class Lineage(msgspec.Struct):
    """What each checkpoint's trainer_state.json keeps of the series, so that the two are saved as one."""

    series: str
    weights: dict[int, str] = {}  # their digest at each step that was measured on the way here


class SeriesFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        require_writable(self.path, "choose another out")
        if contents(self.path) and not (self.path / SERIES).exists():
            raise MtpsimError(f"{path} holds other files; give a new or empty folder as out")

    def claim(self, request: dict[str, Any], lineage: Lineage | None) -> Lineage:
        """Go on with the series that the trainer's checkpoint belongs to, or begin one."""
        self.release()
        with ExitStack() as lock:
            lock.enter_context(owning(self.path))
            request = json.loads(json.dumps(request))
            earlier = read_record(self.path / SERIES, About) if (self.path / SERIES).exists() else None
            if earlier and lineage and earlier.id == lineage.series:
                if earlier.request != request:
                    what = difference(earlier.request, request, "")
                    raise MtpsimError(f"{self.path} was measured with other settings ({what}); choose another out")
                self._about = earlier
                self.keep()
            elif earlier and earlier.is_kept:
                raise MtpsimError(
                    f"{self.path} holds the steps of another training; "
                    "choose another out, or go on with that training by resume_from_checkpoint"
                )
            else:
                self._about = About(uuid.uuid4().hex, request)
                lineage = Lineage(self._about.id)
                write_record(self.path / SERIES, self._about)
            self._set_aside_all_but(lineage)
            _locks[self.path] = lock.pop_all()
        return lineage

    def keep(self) -> None:
        if not self._about.is_kept:
            self._about.is_kept = True
            write_record(self.path / SERIES, self._about)

    def release(self) -> None:
        _locks.pop(self.path, ExitStack()).close()

    @contextmanager
    def adding(self, step: int) -> Iterator[Path]:
        with whole_folder(self.path / f"step-{step}") as partial:
            yield partial

    def _set_aside_all_but(self, lineage: Lineage) -> None:
        """The other steps are of weights that the training no longer passes through."""
        others = [
            folder
            for step, folder in step_folders(self.path).items()
            if earlier_request(folder).get("model", {}).get("weights") != lineage.weights.get(step)
        ]
        if not others:
            return
        places = (self.path / ABANDONED / str(number) for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for folder in others:
            folder.rename(place / folder.name)
        notice(f"Steps that this training does not pass through are moved to {place}: {len(others)}.")


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that replaces `path` once it is written in full."""
    partial = path.with_name(path.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    move_over(partial, path)


def move_over(folder: Path, place: Path) -> None:
    shutil.rmtree(place, ignore_errors=True)
    folder.rename(place)
