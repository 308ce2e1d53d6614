"""A run as pandas tables, with one number or text in each cell."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from mtpsim.errors import MtpsimError
from mtpsim.results.grading import is_right
from mtpsim.results.records import Output
from mtpsim.results.schema import Row
from mtpsim.results.spreadsheet import with_damage_columns, with_interval_ends
from mtpsim.settings import one_of

BY_POSITION = ("position_acceptance", "conditional_acceptance", "round_length_histogram")
DERIVED = ("acceptance_length", "acceptance_length_new_text", "copied_share", "seconds", "tokens_per_second")
NAMING = ("drafter", "depth", "temperature", "mode", "batch", "lossy_rule")
OVERVIEW = (
    *NAMING,
    *("acceptance_length", "acceptance_length_ci95_low", "acceptance_length_ci95_high"),
    *("copied_share", "acceptance_length_new_text", "looping_outputs", "acceptance_rate"),
    *("tokens_per_second", "total_tokens_per_second", "speedup", "speedup_ci95_low", "speedup_ci95_high"),
    *("speedup_estimated", "speedup_noisy", "fault"),
    *("forgiven_share", "log_likelihood_change", "accuracy", "plain_accuracy"),
)


class SavedRun(Protocol):
    """What the tables read of a `Run`."""

    @property
    def folder(self) -> Path: ...

    @property
    def results(self) -> list[Row]: ...

    @property
    def served(self) -> bool: ...

    @property
    def has_outputs(self) -> bool: ...

    def read_outputs(self) -> Iterator[Output]: ...

    def read_requests(self) -> Iterator[Row]: ...


def frame_of(run: SavedRun, what: str) -> pd.DataFrame:
    tables = {"summary": _summary, "categories": _categories, "outputs": _outputs, "rounds": _rounds}
    what = one_of("the table", what, list(tables))
    if what in ("outputs", "rounds") and not (run.has_outputs or (run.served and what == "outputs")):
        raise MtpsimError(f"{run.folder} keeps no {what}; ask for its summary")
    frame = pd.DataFrame(map(_flat, tables[what](run)))
    return frame.astype({name: float for name in frame if frame[name].isna().all()})


def overview_in_html(run: SavedRun) -> str:
    """The summary's main columns, for a notebook."""
    frame = frame_of(run, "summary").filter(OVERVIEW).dropna(axis="columns", how="all")
    return str(frame.to_html(index=False, na_rep="-", float_format="{:.2f}".format))


def _flat(row: Mapping[str, Any]) -> Row:
    flat = {
        name: value for name, value in with_interval_ends(row).items() if not isinstance(value, list | tuple | dict)
    }
    flat = {name: value for name, value in flat.items() if not name.endswith(("_ci95", "_noise", *BY_POSITION))}
    return flat | {f"{name}_{at}": value for name in BY_POSITION for at, value in enumerate(row.get(name) or [], 1)}


def _summary(run: SavedRun) -> Iterator[Row]:
    return ({name: row[name] for name in (*NAMING, *row)} for row in map(with_damage_columns, run.results))


def _categories(run: SavedRun) -> Iterator[Row]:
    return ({name: row[name] for name in NAMING} | own for row in run.results for own in row["by_category"])


def _outputs(run: SavedRun) -> Iterator[Row]:
    if run.served:
        yield from run.read_requests()
    for output in run.read_outputs():
        yield {
            **output.combination.fields,
            **vars(output),
            "new_tokens": len(output.token_ids),
            "rounds": len(output.rounds),
            "proposed": sum(round_.proposed for round_ in output.rounds),
            "accepted": sum(round_.accepted for round_ in output.rounds),
            "forgiven": len(output.forgiven),
            "is_right": is_right(output),
            **{name: getattr(output, name) for name in DERIVED},
        }


def _rounds(run: SavedRun) -> Iterator[Row]:
    for output in run.read_outputs():
        whose = {**output.combination.fields, "prompt_index": output.prompt_index, "category": output.category}
        context = output.prompt_tokens + 1
        for number, (round_, is_new) in enumerate(zip(output.rounds, output.starts_in_new_text, strict=True)):
            counts = {"round": number, "context": context, "length": len(round_.tokens), "accepted": round_.accepted}
            own = {name: value for name, value in vars(round_).items() if name != "batch_work"}
            step = {f"batch_{name}": count for name, count in round_.work._asdict().items()}
            yield whose | counts | {"new_text": is_new} | own | {"forgiven": len(round_.forgiven)} | step
            context += len(round_.tokens)
