"""`mtpsim measure`"""

from typing import Annotated

import mtpsim
from mtpsim.api.requests import MeasureRequest
from mtpsim.cli.options import flag, flags_of
from mtpsim.cli.summary import print_summary

SERVER = "The server"


@flags_of(
    MeasureRequest,
    server=Annotated[
        str, flag(SERVER, "Its address, such as http://localhost:8000. A key is read from $MTPSIM_API_KEY.")
    ],
    concurrency=Annotated[str, flag(SERVER, "Requests at once, such as 1,8,32; up to 1,024.")],
    baseline=Annotated[str | None, flag(SERVER, "A server that does not draft, or a saved run of one.")],
    model=Annotated[str | None, flag(SERVER, "Which of the server's models.", default="its first")],
    drafter=Annotated[str | None, flag(SERVER, "Its label in charts. plain measures a server that does not draft.")],
    depth=Annotated[int | None, flag(SERVER, "Drafts per round, where the server does not say.")],
    timeout=Annotated[float, flag(SERVER, "Seconds of silence after which a request is sent again.")],
)
def measure(request: MeasureRequest, as_json: bool) -> None:
    """Measure acceptance and speed on a running vLLM, SGLang or llama.cpp server."""
    print_summary(mtpsim.measure(**vars(request)), as_json)
