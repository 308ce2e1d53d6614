"""`mtpsim theory`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.api.requests import TheoryRequest
from mtpsim.cli.options import OUTPUT, flags_of
from mtpsim.results.alpha import expected_speedup


@flags_of(
    TheoryRequest,
    alpha=Annotated[float | None, Option(help="The probability that a tested draft is accepted.")],
    acceptance_length=Annotated[float | None, Option(help="Find the alpha that gives this length.")],
    at_depth=Annotated[int | None, Option(help="The depth of --acceptance-length.")],
    draft_cost=Annotated[float, Option(help="The time of one draft, relative to a pass of the target.")],
    verify_cost=Annotated[float, Option(help="What each draft adds to the target's pass, relative to it.")],
    depths=Annotated[str, Option("--depths", "--depth", help="Such as 1-16 or 1,3,8.")],
    out=Annotated[Path | None, Option(help="A folder for charts.", rich_help_panel=OUTPUT)],
)
def theory(request: TheoryRequest, as_json: bool) -> None:
    """Work out acceptance length and speedup from a constant alpha. It needs no model."""
    answer = mtpsim.theory(**vars(request))
    if as_json:
        print(json.dumps(answer))
        return
    alpha = float(answer["alpha"])
    if request.at_depth:
        length = request.acceptance_length
        print(f"An acceptance length of {length:g} at depth {request.at_depth} takes an alpha of {alpha:.3f}.")
    print(f"alpha {alpha:.3f}, draft cost {request.draft_cost:g}, verify cost {request.verify_cost:g}\n")
    print("depth  acceptance length  speedup")
    for row in answer["results"]:
        print(f"{row['depth']:5}  {row['acceptance_length']:17.2f}  {row['speedup']:6.2f}x")
    print(f"\n{_conclusion(alpha, answer['best_depth'], request.draft_cost, request.verify_cost)}")
    print(f"Charts: {request.out}" if request.out else "For charts, give --out.")


def _conclusion(alpha: float, best: int, draft_cost: float, verify_cost: float) -> str:
    speedup = expected_speedup(alpha, best, draft_cost, verify_cost)
    text = f"The best of these depths is {best}, at {speedup:.2f}x"
    text += ", which is no faster than plain decoding." if speedup <= 1 else "."
    if expected_speedup(alpha, best + 1, draft_cost, verify_cost) > speedup:
        text += " A deeper one would be faster" + ("." if draft_cost + verify_cost else ", since no cost is given.")
    return text
