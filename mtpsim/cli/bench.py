"""`mtpsim bench`"""

import json
from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.api.requests import BenchRequest
from mtpsim.cli import options
from mtpsim.settings import BENCH_PROMPTS


@options.flags_of(
    BenchRequest,
    limit=Annotated[
        int | None, Option(help="Decode the first N prompts.", show_default=f"all of a file; {BENCH_PROMPTS} built in")
    ],
    context=Annotated[int, Option(help="The tokens of context at which the parts are timed.")],
    long_context=Annotated[int, Option(help="Time a step at this context too; 0 skips it.")],
    laps=Annotated[int, Option(help="How often each part is timed.")],
)
def bench(request: BenchRequest, as_json: bool) -> None:
    """Time each part of a round on this machine, then decoding from end to end."""
    answer = mtpsim.bench(**vars(request))
    if as_json:
        print(json.dumps(answer))
        return
    from mtpsim.cli.bench_text import print_bench

    print_bench(answer)
