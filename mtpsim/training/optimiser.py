"""How a head's weights are updated, and averaged."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from mtpsim.heads.base import Head
from mtpsim.heads.products import has_kernels, linear

BETAS = 0.9, 0.98
COVARIANCE_EVERY = 2
BASIS_EVERY = 20


class RotatedAdam(torch.optim.Optimizer):
    """Adam in the eigenbasis of each matrix's gradients: one-sided SOAP (Vyas et al., 2024).

    It takes two products for each matrix and step. Muon takes fifteen, which on a CPU cost more than the batch does.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                gradient = weight.grad
                if weight.ndim == 2 and len(weight) < weight.shape[1]:  # rotate the shorter side
                    weight = weight.T
                    gradient = gradient.T
                if not state:
                    state.update(count=0, mean=torch.zeros(weight.shape, device=weight.device))
                    state["square"] = state["mean"].clone()
                state["count"] += 1
                if weight.ndim == 2:
                    _track_basis(state, gradient)
                    direction = _adam(state, linear(gradient, state["basis"]))
                    # The product is formed in the weight's own layout, which makes the update a plain sweep.
                    basis = state["basis"].T
                    direction = linear(direction, basis) if weight.is_contiguous() else linear(basis, direction).T
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                else:
                    direction = _adam(state, gradient)
                weight.sub_(direction, alpha=group["lr"])


def _adam(state: dict[str, Any], gradient: Tensor) -> Tensor:
    """The direction to step in. It may take the gradient's memory."""
    first, second = (1 - beta ** state["count"] for beta in BETAS)
    if has_kernels(gradient.device):
        from mtpsim.kernels.train.gradients import adam

        adam(*(x.view(-1).numpy() for x in (gradient, state["mean"], state["square"])), *BETAS, first / second**0.5)
        return gradient
    state["mean"].lerp_(gradient, 1 - BETAS[0])
    state["square"].mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
    spread = state["square"].sqrt().add_(1e-10).mul_(first / second**0.5)
    return torch.div(state["mean"], spread, out=spread)


def _track_basis(state: dict[str, Any], gradient: Tensor) -> None:
    """Keep state["basis"], whose rows are eigenvectors of the gradient's covariance, up to date."""
    count = state["count"]
    if count == 1 or count % COVARIANCE_EVERY == 0:
        covariance = linear(gradient.T, gradient.T)
        state["covariance"] = state.get("covariance", covariance).lerp(covariance, 0.1)
    if count in (1, 2, 4, 8) or count % BASIS_EVERY == 0:
        scaled = state["covariance"] / state["covariance"].trace().clamp(min=1e-30)
        if scaled.is_mps:  # MPS has no eigh
            scaled = scaled.cpu()
        basis = torch.linalg.eigh(scaled + 1e-9 * torch.eye(len(scaled), device=scaled.device))[1]
        basis = basis.T.contiguous().to(gradient.device)
        if "basis" in state:
            turn = basis @ state["basis"].T
            state["mean"] = linear(state["mean"], turn)
            state["square"] = state["square"] @ turn.square().T
        state["basis"] = basis


class WeightAverage:
    """The mean of a head's weights along its training, which is what is judged and stored.

    The latest weights know the text in the pool by heart, and have forgotten much that came before. Their mean has not.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        self.weights = dict[str, Tensor]()

    @torch.no_grad()
    def take_in(self, earlier: int) -> None:
        """Add the latest weights, after so many others. The nth have the weight n (n + 1), whenever training ends."""
        for name, weight in self._head.named_parameters():
            if earlier:
                self.weights[name].lerp_(weight, 3 / (earlier + 3))
            else:
                self.weights[name] = weight.clone()

    def head(self) -> Head:
        """A copy of the head, with the mean weights if there are any yet."""
        head = deepcopy(self._head)
        head.load_state_dict(self.weights, strict=False)
        return head
