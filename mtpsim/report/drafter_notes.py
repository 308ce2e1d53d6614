"""What a caption says of a drafter beside its name: which model it is, how it was read, or what it remembered."""

import json
from collections.abc import Iterator

from mtpsim.report.words import counted, one_line, set_name, short_name
from mtpsim.results.run import Run
from mtpsim.results.schema import DecodedAbout, DrafterRecord, MemoryRecord


def drafter_record(run: Run, name: str) -> DrafterRecord:
    """It has only the name if the run has no record of that drafter."""
    drafters = run.setup.request.drafters if isinstance(run.setup, DecodedAbout) else []
    return next((drafter for drafter in drafters if drafter.name == name), DrafterRecord(name))


def drafter_notes(run: Run, name: str, label: str) -> Iterator[str]:
    drafter = drafter_record(run, name)
    if drafter.model and drafter.model.name and (model := _model_name(run, drafter.model.name)) not in label:
        yield f"{label} drafts with {model}"
    if changes := (drafter.published or {}).get("against_config"):
        flags = " ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changes.items())
        yield one_line(f"{label} was not read as its config says, but with {flags}")
    if drafter.memory:
        yield f"{label} {_remembers(drafter.memory)}"


def _model_name(run: Run, name: str) -> str:
    """In full if another drafter's model has the same short name."""
    records = (drafter_record(run, row.drafter) for row in run.rows)
    others = {record.model.name for record in records if record.model and record.model.name} - {name}
    return one_line(name) if short_name(name) in map(short_name, others) else short_name(name)


def _remembers(memory: MemoryRecord) -> str:
    start = "from an empty memory"
    if log := memory.log:
        start = f"after {counted(log.answers, 'answer')} of {set_name(log.source or 'a log')}"
    repeats = ", even those to the same prompt" if memory.repeats else ""
    return (
        f"remembers up to {counted(memory.memory_tokens, 'token')} of earlier answers{repeats}, so its figures are for "
        f"these requests in this order, {start}, and its intervals resample stretches of prompts"
    )
