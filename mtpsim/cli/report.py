"""`mtpsim report`"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mtpsim
from mtpsim.api.requests import ReportRequest
from mtpsim.cli import options
from mtpsim.errors import MtpsimError
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.settings import FIGURE_SIZES


@options.flags_of(
    ReportRequest,
    runs=Annotated[list[Path], Argument(help="Run folders. Several are laid over each other.")],
    labels=Annotated[str | None, Option(help="A name for each run, separated by commas.")],
    depth=Annotated[
        int | None, Option(help="For figures that show one depth.", show_default=f"{DEFAULT_DEPTH}, or the deepest")
    ],
    temperature=Annotated[
        float | None, Option(help="For figures that show one temperature.", show_default="the lowest")
    ],
    batch=Annotated[
        int | None,
        Option(help="For figures that show one batch size.", show_default="the smallest of those with the most rows"),
    ],
    drafters=Annotated[str | None, Option(help="Show only these, in this order, separated by commas.")],
    names=Annotated[list[str] | None, Option("--rename", help='Such as mtp="MTP head". Repeat it for more.')],
    figures=Annotated[
        str | None, Option(help="Draw only these, such as headline,rounds.", show_default="all that have data")
    ],
    theory=Annotated[bool, Option("--theory", help="Add the curves that a constant alpha predicts.")],
    prompt=Annotated[int, Option(help="The prompt of the picture of rounds, counted from 1.")],
    rounds=Annotated[int, Option(help="How many rounds that picture shows of each drafter.")],
    style=Annotated[str | None, Option(help="A matplotlib style: a .mplstyle file, or a name.")],
    published=Annotated[bool, Option("--published", help="Add the published curves of large models.")],
    length=Annotated[
        str | None,
        Option(
            help="The acceptance length that figures draw: all-text, or new-text, which leaves copying out.",
            show_default="all-text; new-text beside published curves",
        ),
    ],
    size=Annotated[str, Option(help=f"{' or '.join(FIGURE_SIZES)}.")],
    formats=Annotated[str, Option(help="Of the figures, separated by commas.")],
    out=Annotated[
        Path | None,
        Option(
            help="The report's folder.",
            show_default="RUN/report; for several runs, a new one under runs/",
            rich_help_panel=options.OUTPUT,
        ),
    ],
)
def report(request: ReportRequest, as_json: bool) -> None:
    """Draw figures, tables and an HTML page from saved runs. It needs no model."""
    request = replace(request, names=_new_names(request.names or []))
    folder = mtpsim.write_report(**vars(request))
    if as_json:
        print(json.dumps({"format": 1, "folder": str(folder)}))
    else:
        print(f"Open {folder / 'report.html'}\nFigures, their data and captions, and tables are beside it.")


def _new_names(pairs: Iterable[str]) -> dict[str, str]:
    names = {}
    for pair in pairs:
        drafter, equals, name = pair.partition("=")
        if not equals:
            raise MtpsimError(f'--rename is {pair!r}; give a drafter and its new name, such as mtp="MTP head"')
        names[drafter.strip()] = name
    return names
