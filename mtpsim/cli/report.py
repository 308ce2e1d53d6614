"""`mtpsim report`"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

import mtpsim
from mtpsim.api.requests import ReportRequest
from mtpsim.cli.options import OUTPUT, flag, flags_of
from mtpsim.errors import MtpsimError
from mtpsim.policy import DEFAULT_DEPTH

SHOWN = "What to show"
FIGURE_NAMES = (
    "training, headline, damage, rounds, acceptance_length, speedup, batch, throughput, position_acceptance, "
    "round_lengths, categories, temperature, context_length, answer_position, memory, drafting_cost, confidence"
)


@flags_of(
    ReportRequest,
    runs=Annotated[
        list[Path], Argument(help="Run folders, or an AcceptanceCallback's. Several are laid over each other.")
    ],
    labels=Annotated[
        str | None, flag(SHOWN, "A name for each run, separated by commas.", default="what tells the runs apart")
    ],
    depth=Annotated[
        int | None, flag(SHOWN, "For figures that show one depth.", default=f"{DEFAULT_DEPTH}, or the deepest")
    ],
    temperature=Annotated[float | None, flag(SHOWN, "For figures that show one temperature.", default="the lowest")],
    batch=Annotated[
        int | None,
        flag(SHOWN, "For figures that show one batch size.", default="the smallest of those with the most rows"),
    ],
    drafters=Annotated[str | None, flag(SHOWN, "Show only these, in this order, separated by commas.")],
    names=Annotated[
        list[str] | None, flag(SHOWN, 'A drafter\'s name, such as mtp="MTP head". Repeat it for more.', "--rename")
    ],
    length=Annotated[
        str | None,
        flag(
            SHOWN,
            "The acceptance length that figures draw: all-text, or new-text, which leaves copying out.",
            default="all-text; new-text beside published curves",
        ),
    ],
    published=Annotated[bool, flag(SHOWN, "Add the published curves of large models.", "--published")],
    theory=Annotated[bool, flag(SHOWN, "Add the curves that a constant alpha predicts.", "--theory")],
    prompt=Annotated[int, flag(SHOWN, "The prompt of the figure `rounds`, counted from 1.")],
    rounds=Annotated[int, flag(SHOWN, "How many rounds that figure shows of each drafter.")],
    figures=Annotated[
        str | None, flag(SHOWN, f"Draw only some of these: {FIGURE_NAMES}.", default="all that have data")
    ],
    margin=Annotated[
        float | None,
        flag(
            SHOWN,
            "Count the prompts needed for a 95% interval of plus or minus this in acceptance length: half its width.",
            default="0.1",
        ),
    ],
    size=Annotated[str, flag(OUTPUT, "column is 3.3 inches wide, for a paper. slide is 16:9, with a title.")],
    style=Annotated[str | None, flag(OUTPUT, "A matplotlib style: a .mplstyle file, or a name such as ggplot.")],
    formats=Annotated[str, flag(OUTPUT, "Of the figures, separated by commas.")],
    out=Annotated[
        Path | None, flag(OUTPUT, "The report's folder.", default="RUN/report; for several runs, a new one under runs/")
    ],
)
def report(request: ReportRequest, as_json: bool) -> None:
    """Draw figures, tables and an HTML page from saved runs. It needs no model."""
    request = replace(request, names=_new_names(request.names or []))
    folder = mtpsim.write_report(**vars(request))
    if as_json:
        print(json.dumps({"format": 1, "folder": str(folder)}))
        return
    if request.margin is not None:
        _print_prompts_needed(request, request.margin)
    print(f"Open {folder / 'report.html'}\nFigures, captions, data and tables are in folders beside it.")


def _print_prompts_needed(request: ReportRequest, margin: float) -> None:
    from mtpsim.api.report import material_of
    from mtpsim.report.markup import print_table
    from mtpsim.report.tables.comparisons import prompts_needed_table
    from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL

    table = prompts_needed_table(material_of(request).overlay, margin)
    if table.rows:
        print_table(table)
        print(f"\n{table.caption}\n")
    else:
        print(f"The prompts needed cannot be told without intervals from at least {LEAST_PROMPTS_TO_TELL} prompts.")


def _new_names(pairs: Iterable[str]) -> dict[str, str]:
    names = {}
    for pair in pairs:
        drafter, equals, name = pair.partition("=")
        if not equals:
            raise MtpsimError(f'--rename is {pair!r}; give a drafter and its new name, such as mtp="MTP head"')
        names[drafter.strip()] = name
    return names
