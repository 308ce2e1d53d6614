"""`mtpsim measure`"""

from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.api.requests import MeasureRequest
from mtpsim.cli import options
from mtpsim.cli.summary import print_summary


@options.flags_of(
    MeasureRequest,
    server=Annotated[
        str, Option(help="Its address, such as http://localhost:8000. A key is read from $MTPSIM_API_KEY.")
    ],
    concurrency=Annotated[str, Option(help="Requests at once, such as 1,8,32.")],
    baseline=Annotated[str | None, Option(help="A server that does not draft, or a saved run of one.")],
    model=Annotated[str | None, Option(help="Which of the server's models.", show_default="its first")],
    drafter=Annotated[str | None, Option(help="Its label in charts. plain measures a server that does not draft.")],
    depth=Annotated[int | None, Option(help="Drafts per round, where the server does not say.")],
    timeout=Annotated[float, Option(help="Seconds of silence after which a request is sent again.")],
)
def measure(request: MeasureRequest, as_json: bool) -> None:
    """Measure acceptance and speed on a running vLLM, SGLang or llama.cpp server."""
    print_summary(mtpsim.measure(**vars(request)), as_json)
