"""`mtpsim score`"""

from typing import Annotated

from typer import Argument, Option

import mtpsim
from mtpsim.api.requests import ScoreRequest
from mtpsim.cli.options import DECODING, MODELS, flags_of
from mtpsim.cli.runs import Depths, Trees
from mtpsim.cli.summary import print_summary


@flags_of(
    ScoreRequest,
    answers=Annotated[
        list[str],
        Argument(help="Logs, a batch's input and output, data sets, folders of those, runs, or - for standard input."),
    ],
    depths=Depths,
    tree=Trees,
    limit=Annotated[int | None, Option(help="Take the first N rows that have answers.", show_default="all")],
    every=Annotated[int, Option(help="Take one row in N, before any --limit.")],
    answer_field=Annotated[
        str | None, Option(help="The column or field that holds the answer, or a path such as result.text.")
    ],
    max_new_tokens=Annotated[
        int | None,
        Option(help="Score only so many tokens of each answer.", show_default="all", rich_help_panel=DECODING),
    ],
    temperature=Annotated[
        float, Option(help="That of the answers whose rows give none; 0 is greedy.", rich_help_panel=DECODING)
    ],
    unfit=Annotated[str, Option(help="For answers that the model did not write so: refuse, skip or keep.")],
    timing=Annotated[bool, Option("--timing/--no-timing", help="Estimate speeds on this machine.")],
    max_memory=Annotated[
        str | None,
        Option(help="Such as 12GB. A model that needs more runs a layer at a time.", rich_help_panel=MODELS),
    ],
)
def score(request: ScoreRequest, as_json: bool) -> None:
    """Replay every drafter and depth along answers that you already have, such as a server's log."""
    print_summary(mtpsim.score(**vars(request)), as_json)
