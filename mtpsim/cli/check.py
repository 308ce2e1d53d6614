"""`mtpsim check`"""

import json
from dataclasses import replace
from typing import Annotated, Any

from typer import Exit

import mtpsim
from mtpsim.api.requests import CheckRequest
from mtpsim.cli.options import PROMPTS, SAMPLING, Depth, flag, flags_of


def _show(outcome: dict[str, Any]) -> None:
    status = "FAILED" if outcome["status"] == "failed" else outcome["status"]
    print(f"{status:9}{outcome['drafter'] or 'verifier'}: {outcome['check']} ({outcome['detail']})", flush=True)


@flags_of(
    CheckRequest,
    limit=Annotated[int, flag(PROMPTS, "Take the first N prompts.")],
    samples=Annotated[int, flag(SAMPLING, "Tokens that each drafter's sampled test draws.")],
    depth=Depth,
    temperature=Annotated[float, flag(SAMPLING, "Of the sampled test.")],
)
def check(request: CheckRequest, as_json: bool) -> None:
    """Test that decoding is lossless, and that replay agrees with it, for a model and its drafters."""
    answer = mtpsim.check(**vars(replace(request, on_outcome=None if as_json else _show)))
    model = answer["model"]["name"]
    failed = sum(outcome["status"] == "failed" for outcome in answer["checks"])
    verdict = (
        f"{failed or 'None'} of {len(answer['checks'])} checks failed, on {model} with the {answer['runner']} runner."
    )
    if "lossy_rules" in answer:
        verdict += " A lossy rule fails wherever it changes the text; `mtpsim compare` measures by how much."
    print(json.dumps(answer) if as_json else f"\n{verdict}")
    if failed:
        raise Exit(1)
