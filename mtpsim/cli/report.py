"""`mtpsim report`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mtpsim
from mtpsim.cli import options
from mtpsim.errors import MtpsimError
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.settings import FIGURE_FORMATS, FIGURE_SIZES, SHOWN_ROUNDS


def report(
    runs: Annotated[list[Path], Argument(help="Run folders. Several are laid over each other.")],
    labels: Annotated[str | None, Option(help="A name for each run, separated by commas.")] = None,
    depth: Annotated[
        int | None, Option(help="For figures that show one depth.", show_default=f"{DEFAULT_DEPTH}, or the deepest")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="For figures that show one temperature.", show_default="the lowest")
    ] = None,
    batch: Annotated[
        int | None, Option(help="For figures that show one batch size.", show_default="the smallest")
    ] = None,
    drafters: Annotated[str | None, Option(help="Show only these, in this order, separated by commas.")] = None,
    rename: Annotated[list[str] | None, Option(help='Such as mtp="MTP head". Repeat it for more.')] = None,
    figures: Annotated[
        str | None, Option(help="Draw only these, such as headline,rounds.", show_default="all that have data")
    ] = None,
    theory: Annotated[bool, Option("--theory", help="Add the curves that a constant alpha predicts.")] = False,
    prompt: Annotated[int, Option(help="The prompt of the picture of rounds, counted from 1.")] = 1,
    rounds: Annotated[int, Option(help="How many rounds that picture shows of each drafter.")] = SHOWN_ROUNDS,
    style: Annotated[str | None, Option(help="A matplotlib style: a .mplstyle file, or a name.")] = None,
    published: Annotated[bool, Option("--published", help="Add the published curves of large models.")] = False,
    length: Annotated[
        str | None,
        Option(
            help="The acceptance length that figures draw: all-text, or new-text, which leaves copying out.",
            show_default="all-text; new-text beside published curves",
        ),
    ] = None,
    size: Annotated[str, Option(help=f"{' or '.join(FIGURE_SIZES)}.")] = FIGURE_SIZES[0],
    formats: Annotated[str, Option(help="Of the figures, separated by commas.")] = ",".join(FIGURE_FORMATS),
    out: Annotated[
        Path | None,
        Option(
            help="The report's folder.",
            show_default="RUN/report; for several runs, a new one under runs/",
            rich_help_panel=options.OUTPUT,
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Draw figures, tables and an HTML page from saved runs. It needs no model."""
    for pair in (pair for pair in rename or [] if "=" not in pair):
        raise MtpsimError(f'--rename is {pair!r}; give a drafter and its new name, such as mtp="MTP head"')
    folder = mtpsim.write_report(
        runs,
        out,
        labels=labels,
        depth=depth,
        temperature=temperature,
        batch=batch,
        drafters=drafters,
        names={old.strip(): new for old, _, new in (pair.partition("=") for pair in rename or [])},
        figures=figures,
        length=length,
        published=published,
        theory=theory,
        prompt=prompt,
        rounds=rounds,
        size=size,
        style=style,
        formats=formats,
    )
    if as_json:
        print(json.dumps({"format": 1, "folder": str(folder)}))
    else:
        print(f"Open {folder / 'report.html'}\nFigures, their data and captions, and tables are beside it.")
