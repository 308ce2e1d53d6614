"""`mtpsim theory`"""

import json
from pathlib import Path
from typing import Annotated

import mtpsim
from mtpsim.api.requests import TheoryRequest
from mtpsim.cli.options import OUTPUT, flag, flags_of
from mtpsim.results.alpha import expected_speedup

ACCEPTANCE = "Acceptance"
COSTS = "Depths and costs"


@flags_of(
    TheoryRequest,
    alpha=Annotated[float | None, flag(ACCEPTANCE, "The probability that a tested draft is accepted.")],
    acceptance_length=Annotated[float | None, flag(ACCEPTANCE, "Find the alpha that gives this length.")],
    at_depth=Annotated[int | None, flag(ACCEPTANCE, "The depth of --acceptance-length.")],
    draft_cost=Annotated[float, flag(COSTS, "The time of one draft, relative to a pass of the target.")],
    verify_cost=Annotated[float, flag(COSTS, "What each draft adds to the target's pass, relative to it.")],
    depths=Annotated[str, flag(COSTS, "Such as 1-16 or 1,3,8.", "--depths", "--depth")],
    out=Annotated[Path | None, flag(OUTPUT, "A folder for charts.")],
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
