"""A finished run, read from its folder. docs/results.md describes the files."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mtpsim.errors import MtpsimError, first_line
from mtpsim.files import read_versioned
from mtpsim.policy import DraftPolicy
from mtpsim.results import schema
from mtpsim.results.intervals import Sums, by_prompt
from mtpsim.results.migrations import add_batches, add_figures, add_policy, add_served_copying, migrate_summary
from mtpsim.results.records import Combination, Output
from mtpsim.results.schema import Row as Row

if TYPE_CHECKING:
    import pandas

FORMAT = 2  # format 1 had no batches, and its readers would take every row for one of batch 1
ABOUT, SUMMARY, OUTPUTS, ROUNDS = "run.json", "summary.json", "outputs.jsonl", "rounds.jsonl"
EXTENDED = ".mtpsim-extended"  # inside a run: the files that replace its own

FOREIGN: dict[str, tuple[type, type]] = {
    "import": (schema.ImportedAbout, schema.ImportedSummary),
    "measure": (schema.ServedAbout, schema.ServedSummary),
}


@dataclass(frozen=True)
class Run:
    folder: Path
    about: dict[str, Any]  # run.json: the request and the machine
    summary: dict[str, Any]  # summary.json
    _absolute: Path = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_absolute", self.folder.absolute())  # outputs are read later, perhaps from elsewhere

    @property
    def name(self) -> str:
        return self._absolute.resolve().name

    @property
    def replayed(self) -> bool:
        return bool(self.about["request"]["mode"] == "replay")

    @property
    def imported(self) -> bool:
        """From another engine's log or server. Any figure, and the depth and temperature, may then be None."""
        return self.about["request"]["mode"] in FOREIGN

    @property
    def served(self) -> bool:
        """By `measure`. Its outputs.jsonl has each request's counts, and it has no rounds."""
        return bool(self.about["request"]["mode"] == "measure")

    @property
    def concurrency(self) -> int | None:
        """That at which a served run's row was measured: its lowest."""
        return int(self.summary["load"][0]["concurrency"]) if self.served else None

    @property
    def results(self) -> list[Row]:
        return list(self.summary["results"])

    @cached_property
    def outputs(self) -> list[Output]:
        return list(self.read_outputs())

    @property
    def has_outputs(self) -> bool:
        """run.json and summary.json may be shared without the large files."""
        return not self.imported and any((self._absolute / name).exists() for name in (OUTPUTS, ROUNDS))

    def to_pandas(self, what: str = "summary") -> "pandas.DataFrame":
        """The summary, or its "categories", "outputs" or "rounds", with one number or text in each cell."""
        from mtpsim.results.frames import frame_of

        return frame_of(self, what)

    def _repr_html_(self) -> str:
        from mtpsim.report.markup import as_html
        from mtpsim.report.overlay import Overlay
        from mtpsim.report.tables import results_table

        return as_html(results_table(Overlay([self])))

    def counts_by_prompt(self, row: Row) -> Sums:
        """The tokens and rounds behind a row, by the prompt's text. Empty if they were not kept."""
        if not self.served:
            outputs = (
                (each for each in self.read_outputs() if each.combination == combination_of(row))
                if self.has_outputs
                else ()
            )
            return by_prompt((output.conversation, len(output.token_ids) - 1, len(output.rounds)) for output in outputs)
        try:
            lines = self.first_requests()
            return by_prompt((line["prompt"], line["new_tokens"] - 1, line["rounds"] or 0) for line in lines)
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(self.folder, error) from error

    def first_requests(self) -> Iterator[Row]:
        """Those behind a served run's row."""
        return (line for line in self.read_requests() if line["concurrency"] == self.concurrency)

    def read_requests(self) -> Iterator[Row]:
        """Those that a server answered."""
        try:
            yield from _read_lines(path) if (path := self._absolute / OUTPUTS).exists() else ()
        except ValueError as error:
            raise damaged(self.folder, error) from error

    def read_outputs(self) -> Iterator[Output]:
        """One at a time, prompt by prompt. They are checked against the summary."""
        if self.imported:
            return
        left = {combination_of(row): [row["prompts"], row["rounds"]] for row in self.results}
        try:
            rounds = _read_lines(self._absolute / ROUNDS)
            for line in _read_lines(self._absolute / OUTPUTS):
                lines = list(islice(rounds, line["rounds"]))
                output = output_from(line, lines)
                strays = any(
                    (each["prompt_index"], each["drafter"]) != (output.prompt_index, output.drafter) for each in lines
                )
                if len(output.pieces) != len(output.token_ids):
                    raise ValueError(f"an answer in {OUTPUTS} lacks the text of some tokens")
                if strays or [token for latest in output.rounds for token in latest.tokens] != output.token_ids[1:]:
                    raise ValueError(f"{ROUNDS} does not match {OUTPUTS}")
                left[output.combination][0] -= 1
                left[output.combination][1] -= len(lines)
                yield output
            if any(counts != [0, 0] for counts in left.values()):
                raise ValueError(f"{OUTPUTS} does not match {SUMMARY}")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(self.folder, error) from error


def load_run(folder: str | os.PathLike[str]) -> Run:
    """The finished run in a folder that `compare`, `sweep` or `generate` wrote."""
    path = Path(folder).expanduser()
    if path.name in (ABOUT, SUMMARY) and path.is_file():
        path = path.parent
    if not (path / ABOUT).is_file():
        inside = sorted(path.glob(f"*/{ABOUT}")) if path.is_dir() else []
        remedy = (
            f"give one inside it, such as {inside[-1].parent}" if inside else "give one that compare or sweep wrote"
        )
        raise MtpsimError(f"{path} {'is no run folder' if path.exists() else 'does not exist'}; {remedy}")
    settle(path)
    about = read_versioned(path / ABOUT, FORMAT)
    if not (path / SUMMARY).exists():
        raise MtpsimError(f"the run in {path} is unfinished; run its command again with --out {shlex.quote(str(path))}")
    summary = read_versioned(path / SUMMARY, FORMAT)
    mode = about["request"].get("mode") if isinstance(about.get("request"), dict) else None
    is_earlier = False
    with suppress(KeyError, TypeError, AttributeError):  # a damaged summary is named by the check below
        is_earlier = migrate_summary(summary)
        add_batches(summary, is_foreign=mode in FOREIGN)
    types = FOREIGN.get(str(mode), (schema.About, schema.Summary))
    for name, record, record_type in zip((ABOUT, SUMMARY), (about, summary), types, strict=True):
        try:
            msgspec.convert(record, record_type)
        except msgspec.ValidationError as error:
            raise damaged(path, ValueError(f"{name}: {error}")) from error
    run = Run(path, about, summary)
    if is_earlier:
        # If the large files are damaged the summary still opens, and whatever needs them names the damage.
        with suppress(MtpsimError, KeyError, TypeError):
            _add_figures_from_text(run)
    return run


def _add_figures_from_text(run: Run) -> None:
    if run.served:
        add_served_copying(run.results[0], run.first_requests())
    elif run.has_outputs:
        rows = {combination_of(row): row for row in run.results}
        add_figures(rows, run.read_outputs(), run.about["request"]["settings"].get("system"))


def settle(folder: Path) -> None:
    """An extended run counts from the moment that it stands whole in EXTENDED. Whoever comes next moves it in."""
    with suppress(FileNotFoundError):
        for path in sorted((folder / EXTENDED).iterdir()):
            path.replace(folder / path.name)
        (folder / EXTENDED).rmdir()


def damaged(folder: Path, error: Exception) -> MtpsimError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
    return MtpsimError(f"the run in {folder} is damaged: {cause}; restore it, or make it again in another folder")


def policy_of(row: Row) -> DraftPolicy:
    return DraftPolicy(row["depth"], row["tree"], row["adaptive"])


def combination_of(row: Row) -> Combination:
    return Combination(row["drafter"], policy_of(row), row["temperature"], row.get("batch") or 1)


def output_from(line: dict[str, Any], rounds: list[dict[str, Any]]) -> Output:
    add_policy(line)
    return msgspec.convert({**line, "rounds": rounds}, Output)


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                try:
                    yield json.loads(line)
                except json.JSONDecodeError as error:
                    raise ValueError(f"line {number} of {path.name} is not JSON") from error
                except RecursionError as error:
                    raise ValueError(f"line {number} of {path.name} is nested too deeply") from error
