"""The run folder. docs/results.md describes its files."""

import csv
import io
import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.files import contents, read_versioned, write_bytes, write_json
from mtpsim.results.records import Output, Round

FORMAT = 1
RUNS = Path("runs")
ABOUT, SUMMARY, PROGRESS = "run.json", "summary.json", "unfinished"


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    about: dict[str, Any]  # run.json: the request and the machine
    results: list[dict[str, Any]]  # the rows of summary.json
    outputs: list[Output]

    @property
    def summary(self) -> dict[str, Any]:
        return {"format": FORMAT, "results": self.results}


def new_folder() -> Path:
    RUNS.mkdir(exist_ok=True)
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = RUNS / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
    return folder


def _difference(old: Any, new: Any, name: str) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in (*new, *old) if key not in old or key not in new or old[key] != new[key])
        return _difference(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    return f"{name} differ" if isinstance(old, dict | list) else f"{name} is {old} there and {new} here"


class RunFolder:
    """Each prompt is saved as it ends. summary.json is written last, so it marks a finished run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    def claim(self, request: dict[str, Any], machine: dict[str, Any]) -> None:
        """Start a run in an empty folder, or make sure that the run in it is this one."""
        if not contents(self.path):
            started = datetime.now(UTC).isoformat(timespec="seconds")
            write_json(
                self.path / ABOUT, {"format": FORMAT, "started": started, "request": request, "machine": machine}
            )
            return
        about = read_versioned(self.path / ABOUT, FORMAT)
        if about.get("request") != request:
            what = _difference(about.get("request"), request, "")
            raise MtpsimError(f"{self.path} holds a run with other settings ({what}); choose another --out")
        if self.finished:
            notice(f"{self.path} already holds this run. These are its saved results; another --out measures anew.")
        elif about.get("machine") != machine:
            what = _difference(about.get("machine"), machine, "")
            raise MtpsimError(f"{self.path} holds a run begun on another set-up ({what}); choose another --out")

    def save_prompt(self, outputs: Sequence[Output]) -> None:
        (self.path / PROGRESS).mkdir(exist_ok=True)
        record = {"format": FORMAT, "outputs": [asdict(output) for output in outputs]}
        write_json(self.path / PROGRESS / f"{outputs[0].prompt_index}.json", record)

    def saved_prompt(self, index: int) -> list[Output] | None:
        if not (path := self.path / PROGRESS / f"{index}.json").exists():
            return None
        return [_output(line, line["rounds"]) for line in read_versioned(path, FORMAT)["outputs"]]

    def write_records(self, outputs: Sequence[Output], results: list[dict[str, Any]]) -> Run:
        """Everything but the charts and the mark of a finished run."""
        rounds = (
            {"drafter": output.drafter, "prompt_index": output.prompt_index, "round": index}
            | {"proposed": len(one.drafts), "accepted": one.accepted, **asdict(one)}
            for output in outputs
            for index, one in enumerate(output.rounds)
        )
        _write_lines(self.path / "rounds.jsonl", rounds)
        _write_lines(
            self.path / "outputs.jsonl", ({**asdict(output), "rounds": len(output.rounds)} for output in outputs)
        )
        table = io.StringIO()
        writer = csv.DictWriter(table, list(results[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            {key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()} for row in results
        )
        write_bytes(self.path / "summary.csv", table.getvalue().encode())
        return Run(self.path, read_versioned(self.path / ABOUT, FORMAT), results, list(outputs))

    def finish(self, run: Run) -> None:
        write_json(self.path / SUMMARY, run.summary)
        shutil.rmtree(self.path / PROGRESS, ignore_errors=True)

    def load(self) -> Run:
        about, summary = (read_versioned(self.path / name, FORMAT) for name in (ABOUT, SUMMARY))
        try:
            rounds = defaultdict(list)
            for line in _read_lines(self.path / "rounds.jsonl"):
                rounds[line["drafter"], line["prompt_index"]].append(line)
            lines = _read_lines(self.path / "outputs.jsonl")
            outputs = [_output(line, rounds[line["drafter"], line["prompt_index"]]) for line in lines]
            if [line["rounds"] for line in lines] != [len(output.rounds) for output in outputs] or not lines:
                raise ValueError("some rounds are missing")
            return Run(self.path, about, summary["results"], outputs)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MtpsimError(
                f"the run in {self.path} is damaged: {first_line(error)}; choose another --out"
            ) from error


def _output(line: dict[str, Any], rounds: Iterable[dict[str, Any]]) -> Output:
    own = {field.name: line[field.name] for field in fields(Output)}
    own["rounds"] = [Round(*(one[field.name] for field in fields(Round))) for one in rounds]
    return Output(**own)


def _write_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    write_bytes(path, "".join(json.dumps({"format": FORMAT, **line}) + "\n" for line in lines).encode())


def _read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
