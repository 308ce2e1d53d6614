"""How far the tuned runner's rounding takes a model from its stored weights."""

from collections.abc import Sequence

import torch

from mtpsim.checking.greedy import Case, fresh_logits
from mtpsim.checking.outcome import FAILED, PASSED, Outcome
from mtpsim.targets.model import Model

NAME = "its precision keeps it near the unrounded model"
# The largest error of the logits, as a share of their spread. Logits that are unrelated to the model's give 1 or more.
MOST_ERROR = {"bfloat16": 0.1, "int8": 0.2, "stored blocks": 0.2, "int4": 0.8}


def _centred(logits: torch.Tensor) -> torch.Tensor:
    return logits - logits.mean(1, keepdim=True)


def check_precision(cases: Sequence[Case], unrounded: Model) -> Outcome:
    target = cases[0].target
    rows = [(case.logits, fresh_logits(unrounded, case.request.prompt, case.plain)) for case in cases]
    ours, exact = (torch.cat(list(map(torch.from_numpy, side))) for side in zip(*rows, strict=True))
    allowed = exact.isfinite().all(0)  # a generation config may ban some tokens
    ours = ours[:, allowed]
    exact = exact[:, allowed]
    error = float(_centred(ours - exact).norm() / _centred(exact).norm())
    divergence = torch.nn.functional.kl_div(ours.log_softmax(1), exact.softmax(1), reduction="batchmean")
    same = (ours.argmax(1) == exact.argmax(1)).float().mean()
    detail = (
        f"in {target.dtype_name}, logits move by {error:.1%} of their spread, the KL divergence is {divergence:.2g}, "
        f"and {same:.0%} of {len(ours)} first choices stay"
    )
    return Outcome(NAME, None, PASSED if error <= MOST_ERROR[target.precision] else FAILED, detail)
