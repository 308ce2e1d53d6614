"""What two results must have in common before one is ranked or paired against the other."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtpsim.files import digest
from mtpsim.report.series import Result
from mtpsim.report.words import model_name
from mtpsim.results.migrations import ADDED_SETTINGS
from mtpsim.results.run import Run
from mtpsim.results.schema import Row

# The settings that differ between the rows of one run.
SWEPT = ("depth", "depths", "temperature", "temperatures", "tree", "batches", "chosen")
CONFIG = ("template", "end_tokens", "generation", "config")  # the parts of a model's record beside its weights
GGUF_TYPE = re.compile(r"[-._](i?q\d\w*|b?f16|f32)$", re.IGNORECASE)  # as in Qwen3-0.6B-Q4_K_M
SENT_TO_A_SERVER = ("max_new_tokens", "top_p", "top_k", "raw", "system", "template_kwargs")


class Conditions(NamedTuple):
    """A field's name is the word for it in a sentence. Most hold a digest."""

    engine: str
    model: str
    precision: str
    config: str
    prompts: str
    settings: str
    hardware: str


def unswept_settings(run: Run) -> Row:
    settings = ADDED_SETTINGS | run.about["request"].get("settings", {})
    return {name: value for name, value in settings.items() if name not in SWEPT}


def precision_of(run: Run) -> str:
    """Empty for another engine's run, which does not record it."""
    return "" if run.imported else run.setup.request.model.dtype or "float32"


def conditions_of(result: Result) -> Conditions:
    run = result.run
    request = run.about["request"]
    model = request["model"]
    return Conditions(
        engine=request.get("source", "mtpsim"),
        model=model.get("original_weights")
        or model.get("weights")
        or digest([model["name"], model.get("fingerprint")]),
        precision=precision_of(run),
        config=digest([model.get(name) for name in CONFIG]),
        prompts=digest(request.get("prompts") or request.get("digest")),  # an import's are known only to its own file
        settings=digest([unswept_settings(run), result.row.batch, run.concurrency]),
        hardware=digest([repr(run.setup.machine), request.get("runner")]),
    )


def by_conditions(results: Iterable[Result]) -> list[list[Result]]:
    alike: dict[Conditions, list[Result]] = {}
    for result in results:
        alike.setdefault(conditions_of(result), []).append(result)
    return list(alike.values())


def describe_unlike(results: Sequence[Result]) -> str:
    """Why these results, whose conditions differ, are not ranked."""
    columns = zip(*map(conditions_of, results), strict=True)
    first = next(name for name, values in zip(Conditions._fields, columns, strict=True) if len(set(values)) > 1)
    cause = f"The runs differ in their {first}"
    if first == "prompts" and results[0].run.imported and not results[0].run.served:
        cause = "An imported run does not record its prompts"
    return f"{cause}, so drafters are not ranked across runs."


def have_one_model(first: Result, second: Result) -> bool:
    """In any precision. A GGUF file has its own config, and may say only by its name which model it is."""
    ours, theirs = map(conditions_of, (first, second))
    if not any((result.run.setup.request.model.name or "").lower().endswith(".gguf") for result in (first, second)):
        return (ours.model, ours.config) == (theirs.model, theirs.config)
    names = {GGUF_TYPE.sub("", model_name(result.run)).casefold() for result in (first, second)}
    return ours.model == theirs.model or len(names) == 1


def had_the_same_requests(first: Run, second: Run) -> bool:
    """But for their prompts. This is as much as a served run can show: the model's name, and the settings sent."""
    ours, theirs = (
        [model_name(run).casefold(), *map(unswept_settings(run).get, SENT_TO_A_SERVER)] for run in (first, second)
    )
    return ours == theirs
