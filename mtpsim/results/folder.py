"""Writing a run folder. Only one prompt's outputs are in memory at a time."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import contents, read_versioned, replacing, require_ours, require_writable, write_bytes, write_json
from mtpsim.results.migrations import as_first_release_recorded, comparable, is_from_first_release, migrate_request
from mtpsim.results.records import Output
from mtpsim.results.run import ABOUT, FORMAT, OUTPUTS, ROUNDS, SUMMARY, Run, output_from, settle
from mtpsim.results.schema import Summary
from mtpsim.results.spreadsheet import as_csv, with_damage_columns
from mtpsim.settings import HYBRID

RUNS = Path("runs")
FIRST_COLUMNS = ("drafter", "depth", "temperature", "mode", "batch", "lossy_rule")
PROGRESS = "unfinished"
# The files in PROGRESS: a prompt's outputs, how its saved answer fits, or a server's replies at one concurrency.
SAVED = re.compile(r"\d+(\.json|-fit\.json|-\w*outputs\.jsonl?)(\.partial)?")
EXTENDABLE = ("depth", "depths", "temperature", "temperatures", "tree", "chosen", "batches")


def new_folder(prefix: str = "") -> Path:
    RUNS.mkdir(exist_ok=True)
    stamp = prefix + datetime.now().strftime("%Y-%m-%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def require_room(out: str | os.PathLike[str] | None) -> None:
    """Fail now, rather than after the work, if a run cannot go there."""
    require_writable(RUNS if out is None else folder_for(out))
    if out is not None:
        require_ours(folder_for(out), ABOUT)


def folder_for(out: str | os.PathLike[str] | None) -> Path:
    return new_folder() if out is None else Path(out).expanduser()


def difference(old: Any, new: Any, name: str) -> str:
    """The first thing that differs, by its path."""
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in (*new, *old) if key not in old or key not in new or old[key] != new[key])
        return difference(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        before, now = next(pair for pair in zip(old, new, strict=True) if pair[0] != pair[1])
        if isinstance(before, dict) and isinstance(now, dict) and before.get("name") == now.get("name"):
            return difference(before, now, f"{name}.{now.get('name')}")
    both = f"is {'not given' if old is None else old} there and {'not given' if new is None else new} here"
    is_checksum = isinstance(old, str) and re.fullmatch("[0-9a-f]{16,}", old)
    return f"{name} changed" if is_checksum or len(both) > 100 else f"{name} {both}"


def obstacle_to_extending(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """What differs between two requests, apart from their drafters, depths, temperatures, lossy rules and prompts."""
    if is_from_first_release(old):
        return "it is from mtpsim 0.1, which did not record the model's config or a drafter's code"
    if "scored" in old or "scored" in new:
        return "a run of `score` is not added to"
    if old["mode"] != new["mode"]:
        return "it was replayed, as `sweep` does" if old["mode"] == "replay" else "it was decoded live"
    drafters = [{drafter["name"]: drafter for drafter in comparable(request)["drafters"]} for request in (old, new)]
    shared_rules = sorted(old.get("lossy_rules", {}).keys() & new.get("lossy_rules", {}).keys())
    for (before, recorded), (after, asked) in itertools.product(drafters[0].items(), drafters[1].items()):
        if before not in drafters[1] and after not in drafters[0] and _is_renamed(recorded, asked):
            return f"its {before} would be run again as {after}, which is the same drafter"
    then, now = (
        {
            **{name: request[name] for name in ("model", "runner", "device")},
            "settings": {name: value for name, value in request["settings"].items() if name not in EXTENDABLE},
            "fastest": "chosen" in request["settings"],
            "drafters": {name: own[name] for name in drafters[0] if name in drafters[1]},
            "lossy_rules": {label: request["lossy_rules"][label] for label in shared_rules},
        }
        for request, own in zip((old, new), drafters, strict=True)
    )
    return None if then == now else difference(then, now, "")


def _is_renamed(recorded: dict[str, Any], asked: dict[str, Any]) -> bool:
    same_kind = recorded["name"].endswith(HYBRID) == asked["name"].endswith(HYBRID)
    return bool(same_kind and recorded | {"name": asked["name"]} == asked)


def earlier_request(out: str | os.PathLike[str] | None) -> dict[str, Any]:
    """That of the run in the folder, if there is one."""
    if out is None or not (path := folder_for(out) / ABOUT).is_file():
        return {}
    request = read_versioned(path, FORMAT).get("request")
    if not isinstance(request, dict):
        return {}
    migrate_request(request)
    return request


class RunFolder:
    """Each prompt is saved as it ends. summary.json is written last, so it marks a finished run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    def claim(self, request: dict[str, Any], machine: dict[str, Any] | None, source: str | None) -> None:
        """Start a run in an empty folder, or make sure that the run in it is this one."""
        if not contents(self.path):
            started = datetime.now(UTC).isoformat(timespec="seconds")
            about = {"started": started, "prompt_source": source, "request": request, "machine": machine}
            write_json(self.path / ABOUT, {"format": FORMAT, **about})
            return
        settle(self.path)
        about = read_versioned(self.path / ABOUT, FORMAT)
        earlier = comparable(earlier_request(self.path))
        request = comparable(json.loads(json.dumps(request)))
        doubt = ""
        if self.finished and is_from_first_release(earlier):
            request = as_first_release_recorded(request, earlier)
            doubt = " It is from mtpsim 0.1, which did not record the model's config or a drafter's code."
        if earlier != request:
            what = difference(earlier, request, "")
            remedy = "choose another --out"
            with suppress(KeyError, TypeError):  # an import has no drafters
                if self.finished and not obstacle_to_extending(earlier, request):
                    remedy += ", or add to it with --extend"
            raise MtpsimError(f"{self.path} holds a run with other settings ({what}); {remedy}")
        if self.finished:
            notice(
                f"{self.path} already holds this run.{doubt} These are its saved results; another --out measures anew."
            )
        elif about.get("machine") != machine:
            what = difference(about.get("machine"), machine, "")
            raise MtpsimError(f"{self.path} holds a run begun on another set-up ({what}); choose another --out")

    def has_prompt(self, index: int) -> bool:
        return self._prompt_file(index).exists()

    def save_prompt(self, outputs: Sequence[Output]) -> None:
        (self.path / PROGRESS).mkdir(parents=True, exist_ok=True)
        record = json.dumps({"format": FORMAT, "outputs": msgspec.to_builtins(outputs)})
        write_bytes(self._prompt_file(outputs[0].prompt_index), record.encode())

    def saved(self, index: int) -> list[Output]:
        return [
            output_from(line, line["rounds"]) for line in read_versioned(self._prompt_file(index), FORMAT)["outputs"]
        ]

    def gather(
        self, prompts: Iterable[int], priced: Callable[[Output], Output] = lambda output: output
    ) -> Iterator[Output]:
        """Yield the saved outputs of these prompts, numbered from 0, and join them into the two large files."""
        with (
            replacing(self.path / OUTPUTS) as outputs_path,
            replacing(self.path / ROUNDS) as rounds_path,
            outputs_path.open("wb") as outputs,
            rounds_path.open("wb") as rounds,
        ):
            for index, saved in enumerate(prompts):
                for output in (priced(replace(output, prompt_index=index)) for output in self.saved(saved)):
                    derived = {"mode": output.mode, "copied_share": output.copied_share, "rounds": len(output.rounds)}
                    outputs.write(_lines([vars(output) | derived]))
                    whose = {**output.combination.fields, "replayed": output.replayed, "prompt_index": index}
                    rounds.write(
                        _lines(
                            {**whose, "round": number, "accepted": round_.accepted, **vars(round_)}
                            for number, round_ in enumerate(output.rounds)
                        )
                    )
                    yield output

    def with_summary(self, summary: Summary) -> Run:
        return Run(self.path, read_versioned(self.path / ABOUT, FORMAT), summary)

    def finish(self, run: Run) -> None:
        flat = map(with_damage_columns, run.results)
        rows = [{name: row[name] for name in (*FIRST_COLUMNS, *row) if name != "by_category"} for row in flat]
        write_bytes(self.path / "summary.csv", as_csv(rows))
        write_json(self.path / SUMMARY, run.summary)
        with suppress(OSError):  # the folder stays if it holds anything else
            for path in (self.path / PROGRESS).iterdir():
                if SAVED.fullmatch(path.name):
                    path.unlink()
            (self.path / PROGRESS).rmdir()

    def _prompt_file(self, index: int) -> Path:
        return self.path / PROGRESS / f"{index}.json"


def _lines(lines: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps({"format": FORMAT, **line}) + "\n" for line in lines).encode()
