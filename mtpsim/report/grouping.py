"""Which runs form one sweep, and the label that tells each sweep from the others."""

from collections.abc import Callable, Sequence

from mtpsim.errors import MtpsimError
from mtpsim.report import words
from mtpsim.report.conditions import precision_of, unswept_settings
from mtpsim.results.run import Run
from mtpsim.results.schema import DecodedAbout, ResultRow

Cell = tuple[str, int | None, str, float | None, int, str | None]  # as `cell_of` lists them
# The parts of a request that follow from its drafters, depths, batch sizes and rules.
BY_METHOD = ("drafters", "cost_models", "policies", "lossy_rules", "right_answers")


def cell_of(row: ResultRow) -> Cell:
    return row.drafter, row.depth, row.mode, row.temperature, row.batch or 1, row.lossy_rule


def grouped(runs: Sequence[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        group = next((group for group in groups if all(_one_sweep(run, other) for other in group)), None)
        if group is None:
            groups.append([run])
        else:
            group.append(run)
    return groups


def _one_sweep(first: Run, second: Run) -> bool:
    """Whether the runs differ only in what a sweep varies, and have no drafting row in common."""

    def fixed(run: Run) -> list[object]:
        request = run.about["request"]
        settings = unswept_settings(run)
        if run.imported:
            return [request["source"], request["model"], request.get("prompts"), settings, run.concurrency]
        return [{**request, "settings": settings, **dict.fromkeys(BY_METHOD)}, run.about["machine"]]

    ours, theirs = (
        {drafter["name"]: drafter for drafter in run.about["request"].get("drafters", [])} for run in (first, second)
    )
    cells = [{cell_of(row) for row in run.rows if row.depth != 0} for run in (first, second)]
    same_drafters = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return fixed(first) == fixed(second) and same_drafters and not cells[0] & cells[1]


def labels_of(groups: list[list[Run]]) -> list[str]:
    """The first thing that tells all the groups apart."""
    if len(groups) == 1:
        return [""]
    labellers: list[Callable[[Run], str]] = [
        lambda run: words.model_name(run) if run.setup.request.model.name else "",
        precision_of,
        lambda run: words.set_name(run.setup.prompt_source or ""),
        _verification,
        lambda run: f"concurrency {run.concurrency}" if run.served else "",
        _kind,
        lambda run: run.name,
        lambda run: str(run.folder),
    ]
    for label_of in labellers:
        labels = [" + ".join(dict.fromkeys(filter(None, map(label_of, group)))) for group in groups]
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    raise MtpsimError("a run is given twice; give each once")


def _verification(run: Run) -> str:
    """A run with lossy rules has lossless rows too, so its label does not say how a row was verified."""
    if not isinstance(run.setup, DecodedAbout):
        return ""
    if rules := run.setup.request.lossy_rules:
        return f"run of {words.listed(dict.fromkeys(rule.name for rule in rules.values()))}"
    return f"{run.setup.request.settings.verify} verification"


def _kind(run: Run) -> str:
    if run.served:
        return "served"
    if run.imported:
        return "imported"
    return "recorded" if run.replayed else "live"
