"""`mtpsim score`"""

from typing import Annotated

from typer import Argument

import mtpsim
from mtpsim.api.requests import ScoreRequest
from mtpsim.cli.options import HARDWARE, PROMPTS, SAMPLING, flag, flags_of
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
    limit=Annotated[int | None, flag(PROMPTS, "Take the first N rows that have answers.", default="all")],
    every=Annotated[int, flag(PROMPTS, "Take one row in N, before any --limit.")],
    answer_field=Annotated[
        str | None, flag(PROMPTS, "The column or field that holds the answer, or a path such as result.text.")
    ],
    unfit=Annotated[
        str, flag(PROMPTS, "For answers that the model did not write with these settings: refuse, skip or keep.")
    ],
    max_new_tokens=Annotated[int | None, flag(SAMPLING, "Score only so many tokens of each answer.", default="all")],
    temperature=Annotated[float, flag(SAMPLING, "That of the answers whose rows give none; 0 is greedy.")],
    timing=Annotated[bool, flag(HARDWARE, "Estimate speeds on this machine.", "--timing/--no-timing")],
    max_memory=Annotated[
        str | None,
        flag(HARDWARE, "Such as 12GB. A model that needs more runs a layer at a time.", default="the machine's"),
    ],
)
def score(request: ScoreRequest, as_json: bool) -> None:
    """Replay every drafter and depth along answers that you already have, such as a server's log."""
    print_summary(mtpsim.score(**vars(request)), as_json)
