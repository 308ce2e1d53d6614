"""What a caption says of a drafter beside its name: which model it is, how it was read, or what it remembered."""

import json
from collections.abc import Iterator

from mtpsim.report.words import counted, one_line, short_name
from mtpsim.results.run import Run
from mtpsim.results.schema import DecodedAbout, DrafterRecord, MemoryRecord


def drafter_record(run: Run, name: str) -> DrafterRecord:
    """It has only the name if the run has no record of that drafter."""
    drafters = run.setup.request.drafters if isinstance(run.setup, DecodedAbout) else []
    return next((drafter for drafter in drafters if drafter.name == name), DrafterRecord(name))


def drafter_notes(run: Run, name: str, label: str) -> Iterator[str]:
    drafter = drafter_record(run, name)
    if drafter.model and drafter.model.name and (model := short_name(drafter.model.name)) not in label:
        yield f"{label} drafts with {model}"
    if changes := (drafter.published or {}).get("against_config"):
        flags = " ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changes.items())
        yield one_line(f"{label} was not read as its config says, but with {flags}")
    if drafter.memory:
        yield f"{label} {_remembers(drafter.memory)}"


def _remembers(memory: MemoryRecord) -> str:
    start = "from an empty memory"
    if log := memory.log:
        start = f"after {counted(log.answers, 'answer')} of {one_line(log.source or 'a log')}"
    repeats = ", even those to the same prompt" if memory.repeats else ""
    return (
        f"remembers earlier answers{repeats}, so its figures are for these requests in this order, {start}, "
        "and its intervals are over stretches of the run"
    )
