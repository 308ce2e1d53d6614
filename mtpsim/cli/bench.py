"""`mtpsim bench`"""

import json
from typing import Annotated

import mtpsim
from mtpsim.api.requests import BenchRequest
from mtpsim.cli.options import PROMPTS, flag, flags_of
from mtpsim.settings import BENCH_PROMPTS

PARTS = "Timing the parts of a round"


@flags_of(
    BenchRequest,
    limit=Annotated[
        int | None, flag(PROMPTS, "Decode the first N prompts.", default=f"all of a file; {BENCH_PROMPTS} built in")
    ],
    context=Annotated[int, flag(PARTS, "The tokens of context at which the parts are timed.")],
    long_context=Annotated[int, flag(PARTS, "Time a step at this context too; 0 skips it.")],
    laps=Annotated[int, flag(PARTS, "How often each part is timed.")],
)
def bench(request: BenchRequest, as_json: bool) -> None:
    """Time each part of a round on this machine, then decoding from end to end."""
    answer = mtpsim.bench(**vars(request))
    if as_json:
        print(json.dumps(answer))
        return
    from mtpsim.cli.bench_text import print_bench

    print_bench(answer)
