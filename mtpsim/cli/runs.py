"""`mtpsim compare` and `mtpsim sweep`"""

from typing import Annotated

import mtpsim
from mtpsim.api.requests import CompareRequest, SweepRequest
from mtpsim.cli.options import DRAFTING, SAMPLING, flag, flags_of
from mtpsim.cli.summary import print_summary
from mtpsim.policy import MAX_DEPTH

Depths = Annotated[str, flag(DRAFTING, f"Such as 1-5, 1,3,8 or 1-3,auto; up to {MAX_DEPTH}.", "--depths", "--depth")]
Trees = Annotated[str, flag(DRAFTING, "Sizes of trees, such as 0,5,11, each at every depth; 0 is a chain.")]


@flags_of(CompareRequest)
def compare(request: CompareRequest, as_json: bool) -> None:
    """Decode prompts plainly and with each drafter; tabulate and chart acceptance and speed."""
    print_summary(mtpsim.compare(**vars(request)), as_json)


@flags_of(
    SweepRequest,
    depths=Depths,
    tree=Trees,
    temperatures=Annotated[str, flag(SAMPLING, "Such as 0,0.7,1; 0 is greedy.", "--temperatures", "--temperature")],
    live=Annotated[bool, flag(DRAFTING, "Decode every combination for real, and measure its speed.", "--live")],
)
def sweep(request: SweepRequest, as_json: bool) -> None:
    """Run the target once, then replay every drafter and depth against its answers."""
    print_summary(mtpsim.sweep(**vars(request)), as_json)
