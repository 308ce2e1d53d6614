"""`mtpsim import`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mtpsim
from mtpsim.api.requests import ImportRequest
from mtpsim.cli import options
from mtpsim.cli.summary import print_summary


@options.flags_of(
    ImportRequest,
    file=Annotated[Path, Argument(help="A log or Prometheus dump of vLLM, SGLang, llama.cpp or TensorRT-LLM.")],
    drafter=Annotated[str | None, Option(help="Its label in charts.", show_default="the engine's name")],
    model=Annotated[str | None, Option(help="The model's name. In a dump of several, the one to take.")],
    depth=Annotated[int | None, Option(help="Drafts per round, where the file does not say.")],
    temperature=Annotated[float | None, Option(help="The requests' temperature, if you know it.")],
)
def import_log(request: ImportRequest, as_json: bool) -> None:
    """Read another engine's speculative-decoding figures into a run folder."""
    print_summary(mtpsim.import_log(**vars(request)), as_json)
