"""`mtpsim theory`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.cli import options
from mtpsim.results.alpha import expected_speedup
from mtpsim.settings import FIGURE_SIZES, THEORY_DEPTHS


def theory(
    alpha: Annotated[float | None, Option(help="The probability that a tested draft is accepted.")] = None,
    acceptance_length: Annotated[float | None, Option(help="Find the alpha that gives this length.")] = None,
    at_depth: Annotated[int | None, Option(help="The depth of --acceptance-length.")] = None,
    draft_cost: Annotated[float, Option(help="The time of one draft, relative to a pass of the target.")] = 0.0,
    verify_cost: Annotated[float, Option(help="What each draft adds to the target's pass, relative to it.")] = 0.0,
    depths: Annotated[str, Option("--depths", "--depth", help="Such as 1-16 or 1,3,8.")] = THEORY_DEPTHS,
    out: Annotated[Path | None, Option(help="A folder for charts.", rich_help_panel=options.OUTPUT)] = None,
    size: options.ChartSize = FIGURE_SIZES[0],
    as_json: options.Json = False,
) -> None:
    """Work out acceptance length and speedup from a constant alpha. It needs no model."""
    answer = mtpsim.theory(
        alpha,
        acceptance_length=acceptance_length,
        at_depth=at_depth,
        draft_cost=draft_cost,
        verify_cost=verify_cost,
        depths=depths,
        out=out,
        size=size,
    )
    if as_json:
        print(json.dumps(answer))
        return
    alpha, best, rows = float(answer["alpha"]), answer["best_depth"], answer["results"]
    if at_depth:
        print(f"An acceptance length of {acceptance_length:g} at depth {at_depth} takes an alpha of {alpha:.3f}.")
    print(f"alpha {alpha:.3f}, draft cost {draft_cost:g}, verify cost {verify_cost:g}\n")
    print("depth  acceptance length  speedup")
    for row in rows:
        print(f"{row['depth']:5}  {row['acceptance_length']:17.2f}  {row['speedup']:6.2f}x")
    speedup, deeper = (expected_speedup(alpha, depth, draft_cost, verify_cost) for depth in (best, best + 1))
    remark = ", which is no faster than plain decoding." if speedup <= 1 else "."
    if deeper > speedup:
        remark += " A deeper one would be faster" + ("." if draft_cost + verify_cost else ", since no cost is given.")
    print(f"\nThe best of these depths is {best}, at {speedup:.2f}x{remark}")
    print(f"Charts: {out}" if out else "For charts, give --out.")
