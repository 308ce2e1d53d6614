"""Runs along a training: those that AcceptanceCallback writes, and ordinary runs of saved checkpoints.

The callback's folder holds series.json and an ordinary run for each step, with a step.json beside its other files.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from mtpsim.errors import MtpsimError
from mtpsim.files import digest, read_versioned, write_json
from mtpsim.results.run import Run, damaged, load_run
from mtpsim.results.schema import DecodedAbout, Interval, Number

FORMAT = 1
SERIES = "series.json"
STEP = "step.json"
ONLINE = " online"  # after the name of a head, for its copy that trains with the policy
# transformers and TRL write checkpoint-N, verl global_step_N, and slime's Megatron iter_000000N.
NUMBERED = re.compile(r"(?<![a-z])(?:checkpoint|global_step|step|iter)[-_](\d{1,12})(?!\d)", re.IGNORECASE)

Record = TypeVar("Record", bound=msgspec.Struct)


class Entropy(msgspec.Struct, frozen=True):
    """Of the policy's distribution at a temperature, before any cut, over the tokens that it wrote there."""

    temperature: Number
    nats: Number  # a token
    nats_ci95: Interval | None


class Step(msgspec.Struct, frozen=True):
    """step.json"""

    step: int
    series: str  # the `id` in series.json
    entropy: list[Entropy]  # at each temperature above 0


class Point(NamedTuple):
    step: int
    run: Run
    entropy: list[Entropy]


def write_record(path: Path, record: msgspec.Struct) -> None:
    write_json(path, {"format": FORMAT, **msgspec.to_builtins(record)})


def read_record(path: Path, kind: type[Record]) -> Record:
    try:
        return msgspec.convert(read_versioned(path, FORMAT), kind)
    except msgspec.ValidationError as error:
        raise damaged(path.parent, ValueError(f"{path.name}: {error}")) from error


def step_folders(folder: Path) -> dict[int, Path]:
    """Those in the callback's folder, in order."""
    found = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def load_runs(source: Run | str | os.PathLike[str]) -> list[Run]:
    """Each step of the callback's folder, or else the one run."""
    if isinstance(source, Run):
        return [source]
    folder = Path(source).expanduser()
    if not (folder / SERIES).is_file():
        return [load_run(source)]
    read_versioned(folder / SERIES, FORMAT)
    if not (steps := step_folders(folder)):
        raise MtpsimError(f"{folder} has no measured step yet; wait for its training to measure one")
    return list(map(load_run, steps.values()))


def trainings_among(runs: Iterable[Run]) -> dict[str, list[Point]]:
    """Those that have runs of two steps or more, each under a name that tells it from the others.

    Saved checkpoints belong together if their paths differ only in the step, and they ran in the same way. The model
    that they all set out from has no step in its path, or one of an earlier training, so its run's folder is named as
    step 0.
    """
    found = defaultdict[tuple[str, str], list[Point]](list)
    starts = []
    for run in runs:
        if (run.folder / STEP).is_file():
            record = read_record(run.folder / STEP, Step)
            found[str(run.folder.parent), record.series].append(Point(record.step, run, record.entropy))
        elif numbered := _step_of(run):
            name, step = numbered
            if step:
                found[name, _way_of(run)].append(Point(step, run, []))
            else:
                starts.append((name, run))

    trainings: dict[str, list[Point]] = {}
    for (name, way), points in found.items():
        alike = [(own, run) for own, run in starts if _way_of(run) == way]
        first = [run for own, run in alike if own == name] or _nearest([run for _, run in alike], points)
        points += [Point(0, run, []) for run in first]
        points.sort(key=lambda point: point.step)
        if points[0].step != points[-1].step:
            trainings[f"{name}, to {points[-1].run.folder}" if name in trainings else name] = points
    return trainings


def _step_of(run: Run) -> tuple[str, int] | None:
    by_folder = _numbered(str(run.folder))
    if by_folder and by_folder[1] == 0 and NUMBERED.search(run.folder.name):
        return by_folder
    return _numbered(run.setup.request.model.name or "") or by_folder


def _nearest(starts: Sequence[Run], points: Sequence[Point]) -> list[Run]:
    """The runs of the model that these steps set out from. Of several, it is the one whose run lies beside theirs."""
    parents = {point.run.folder.absolute().parent for point in points}
    beside = [run for run in starts if run.folder.absolute().parent in parents]
    for runs in (starts, beside):
        if len({run.setup.request.model.name for run in runs}) == 1:
            return list(runs)
    return []


def _numbered(path: str) -> tuple[str, int] | None:
    """The path with N in the place of its last step, and that step."""
    if not (matches := list(NUMBERED.finditer(path))):
        return None
    start, end = matches[-1].span(1)
    return f"{path[:start]}N{path[end:]}".rstrip("/"), int(path[start:end])


def _way_of(run: Run) -> str:
    """What two steps must share to stand on one line. Scored rollouts have other prompts at each step."""
    request = run.about["request"]
    settings = request.get("settings", {})
    sampling = [settings.get(name) for name in ("top_p", "top_k", "seed", "raw", "system", "template_kwargs")]
    if isinstance(run.setup, DecodedAbout):
        sampling += [settings["greedy_drafts"], run.setup.request.settings.verify]
    prompts = None if run.scoring else (request.get("prompts", {}).get("digest"), settings.get("max_new_tokens"))
    return digest([prompts, sampling, run.setup.request.model.dtype])
