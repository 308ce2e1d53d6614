"""A finished run, read from its folder. docs/results.md describes the files."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mtpsim.errors import MtpsimError, checks_keywords, first_line
from mtpsim.files import read_versioned
from mtpsim.results import schema
from mtpsim.results.intervals import Sums, by_prompt
from mtpsim.results.migrations import ADDED_TO_ROWS, add_policy, migrate_summary, with_figures_from, with_served_copying
from mtpsim.results.records import Output
from mtpsim.results.schema import About, LoadRow, ResultRow, Row, ServedAnswer, Summary, known

if TYPE_CHECKING:
    import pandas

FORMAT = 2  # format 1 had no batches, and its readers would take every row for one of batch 1
ABOUT = "run.json"
SUMMARY = "summary.json"
OUTPUTS = "outputs.jsonl"
ROUNDS = "rounds.jsonl"
EXTENDED = ".mtpsim-extended"  # inside a run: the files that replace its own

# By the mode of a run's request. Any other is "live" or "replay".
FOREIGN: dict[str, tuple[type[About], type[Summary]]] = {
    "import": (schema.ImportedAbout, schema.Summary),
    "measure": (schema.ServedAbout, schema.ServedSummary),
}
DECODED = (schema.DecodedAbout, schema.DecodedSummary)


@dataclass(frozen=True)
class Run:
    """Users read the plain `about`, `summary` and `results`. mtpsim reads the typed `setup`, `figures` and `rows`."""

    folder: Path
    about: dict[str, Any]  # run.json: the request and the machine
    figures: Summary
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
    def scoring(self) -> schema.Scoring | None:
        """What a run of `score` has beside an ordinary replay."""
        return (self.figures.scoring or None) if isinstance(self.figures, schema.DecodedSummary) else None

    @property
    def load(self) -> list[LoadRow]:
        """A served run's speeds at each concurrency."""
        return self.figures.load if isinstance(self.figures, schema.ServedSummary) else []

    @property
    def concurrency(self) -> int | None:
        """That at which a served run's row was measured: its lowest."""
        return self.load[0].concurrency if self.load else None

    @cached_property
    def setup(self) -> About:
        about_type, _ = _types_of(self.about)
        return msgspec.convert(self.about, about_type)

    @property
    def rows(self) -> list[ResultRow]:
        return self.figures.results

    @cached_property
    def summary(self) -> dict[str, Any]:
        """summary.json, in today's format."""
        return {"format": FORMAT, **msgspec.to_builtins(self.figures)}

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

    @checks_keywords
    def to_pandas(self, what: str = "summary") -> "pandas.DataFrame":
        """The summary, or its "categories", "outputs" or "rounds", with one number or text in each cell."""
        from mtpsim.results.frames import frame_of

        return frame_of(self, what)

    def _repr_html_(self) -> str:
        from mtpsim.results.frames import overview_in_html

        return overview_in_html(self)

    def counts_by_prompt(self, row: ResultRow) -> Sums:
        """The tokens and rounds behind a row, by the prompt's text. Empty if they were not kept."""
        if self.has_outputs:
            outputs = (output for output in self.read_outputs() if output.combination == row.combination)
            return by_prompt((output.cluster, len(output.token_ids) - 1, len(output.rounds)) for output in outputs)
        return by_prompt((answer.prompt, answer.new_tokens - 1, answer.rounds or 0) for answer in self.served_answers())

    def served_answers(self) -> list[ServedAnswer]:
        """The answers behind a served run's row, which are those at its lowest concurrency."""
        with _naming_damage(self.folder, OUTPUTS):
            answers = msgspec.convert(list(self.read_requests()), list[ServedAnswer])
        return [answer for answer in answers if answer.concurrency == self.concurrency]

    def read_requests(self) -> Iterator[Row]:
        """The lines of a served run's outputs.jsonl, one for each request that the server answered."""
        path = self._absolute / OUTPUTS
        if not self.served or not path.exists():
            return
        try:
            yield from _read_lines(path)
        except ValueError as error:
            raise damaged(self.folder, error) from error

    def read_outputs(self) -> Iterator[Output]:
        """One at a time, prompt by prompt. They are checked against the summary."""
        if self.imported:
            return
        prompts_left = {row.combination: known(row.prompts) for row in self.rows}
        rounds_left = {row.combination: known(row.rounds) for row in self.rows}
        try:
            rounds = _read_lines(self._absolute / ROUNDS)
            for line in _read_lines(self._absolute / OUTPUTS):
                lines = list(islice(rounds, line["rounds"]))
                output = output_from(line, lines)
                strays = any(
                    (one["prompt_index"], one["drafter"]) != (output.prompt_index, output.drafter) for one in lines
                )
                if len(output.pieces) != len(output.token_ids):
                    raise ValueError(f"an answer in {OUTPUTS} lacks the text of some tokens")
                emitted = [token for round_ in output.rounds for token in round_.tokens]
                if strays or emitted != output.token_ids[1:]:
                    raise ValueError(f"{ROUNDS} does not match {OUTPUTS}")
                if output.combination not in prompts_left:
                    raise ValueError(f"{OUTPUTS} does not match {SUMMARY}")
                prompts_left[output.combination] -= 1
                rounds_left[output.combination] -= len(lines)
                yield output
            if any(prompts_left.values()) or any(rounds_left.values()):
                raise ValueError(f"{OUTPUTS} does not match {SUMMARY}")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(self.folder, error) from error


@checks_keywords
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
    about_type, summary_type = _types_of(about)
    is_foreign = summary_type is not schema.DecodedSummary
    is_earlier = False
    with suppress(KeyError, TypeError, AttributeError):  # a damaged summary is named by the check below
        is_earlier = migrate_summary(summary, is_foreign)
    with _naming_damage(path, ABOUT):
        msgspec.convert(about, about_type)
    with _naming_damage(path, SUMMARY):
        run = Run(path, about, msgspec.convert(summary, summary_type))
        for index, (stored, row) in enumerate(zip(summary["results"], run.rows, strict=True)):
            if missing := msgspec.to_builtins(row).keys() - stored.keys() - set(ADDED_TO_ROWS):
                raise ValueError(f"there is no field `{min(missing)}` - at `$.results[{index}]`")
            row.require_fit(is_foreign)
    if is_earlier:
        # If the large files are damaged the summary still opens, and whatever needs them names the damage.
        with suppress(MtpsimError, KeyError, TypeError):
            return replace(run, figures=msgspec.structs.replace(run.figures, results=_rows_completed_from_text(run)))
    return run


def _types_of(about: dict[str, Any]) -> tuple[type[About], type[Summary]]:
    request = about.get("request")
    mode = request.get("mode") if isinstance(request, dict) else None
    return FOREIGN.get(str(mode), DECODED)


@contextmanager
def _naming_damage(folder: Path, file: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, ValueError) as error:
        raise damaged(folder, ValueError(f"{file}: {error}")) from error


def _rows_completed_from_text(run: Run) -> list[ResultRow]:
    if run.served:
        return [with_served_copying(run.rows[0], run.served_answers())]
    if isinstance(run.setup, schema.DecodedAbout) and run.has_outputs:
        return with_figures_from(run.rows, run.read_outputs(), run.setup.request.settings.system)
    return run.rows


def settle(folder: Path) -> None:
    """An extended run counts from the moment that it stands whole in EXTENDED. Whoever comes next moves it in."""
    with suppress(FileNotFoundError):
        for path in sorted((folder / EXTENDED).iterdir()):
            path.replace(folder / path.name)
        (folder / EXTENDED).rmdir()


def damaged(folder: Path, error: Exception) -> MtpsimError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
    return MtpsimError(f"the run in {folder} is damaged: {cause}; restore it, or make it again in another folder")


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
