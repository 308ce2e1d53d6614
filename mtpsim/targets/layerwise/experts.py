"""A mixture's experts, one at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtpsim.targets.layerwise.products import FastProducts
from mtpsim.targets.layerwise.spill import RowFile
from mtpsim.targets.layerwise.weights import Weights

ROWS_AT_ONCE = 512  # through one expert
ROUTES_AT_ONCE = 2**16  # rows, in which an expert's own are looked for


class Experts:
    """transformers' module, made to hold one expert. A call of it reads each expert that the call needs."""

    def __init__(self, weights: Weights, module: Any) -> None:
        self.module = module
        self.names = [name for name in weights.within(module) if weights.empty[name].dim() > 1]
        self.count = len(weights.empty[self.names[0]])
        self.bytes_each = weights.bytes_of(self.names) // self.count
        self.device = weights.device
        self._weights = weights
        self._held: int | None = None
        self._forward = module.forward
        module.num_experts = 1
        module.forward = self._mixture

    def hold(self, expert: int) -> None:
        if expert != self._held:
            self._held = None
            self._weights.load_expert(self.names, expert)
            self._held = expert

    def weighted_outputs(self, expert: int, states: Tensor, shares: Tensor) -> Tensor:
        self.hold(expert)
        with FastProducts():
            outputs: Tensor = self._forward(states, shares.new_zeros(len(states), 1, dtype=torch.long), shares[:, None])
        return outputs

    def unload(self) -> None:
        self._held = None
        self._weights.unload(self.names)

    def _mixture(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            total[rows] += self.weighted_outputs(expert, hidden_states[rows], top_k_weights[rows, ranks])
        return total


def experts_in(weights: Weights, part: nn.Module) -> list[Experts]:
    """transformers marks each module that takes rows, their experts and those experts' shares."""
    return [Experts(weights, module) for module in part.modules() if hasattr(module, "has_gate")]


class ExpertQueue:
    """All texts' rows wait on disk, so that each expert is read once for all of them."""

    def __init__(self, experts: Experts, folder: Path) -> None:
        self._experts = experts
        self._inputs = RowFile(folder)
        self._routes = RowFile(folder)
        self._shares = RowFile(folder)
        self._sums = RowFile(folder)
        self._taken = 0

    def close(self) -> None:
        for file in (self._inputs, self._routes, self._shares, self._sums):
            file.close()

    def add(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> None:
        self._inputs.append(hidden_states)
        self._routes.append(top_k_index)
        self._shares.append(top_k_weights)
        self._sums.append(torch.zeros(hidden_states.shape, dtype=torch.float32))

    def run(self, on_expert: Callable[[], object]) -> None:
        for expert in range(self._experts.count):
            for first in range(0, self._routes.length, ROUTES_AT_ONCE):
                rows, ranks = torch.where(self._routes.span(first, ROUTES_AT_ONCE) == expert)
                shares = self._shares.span(first, ROUTES_AT_ONCE)[rows, ranks]
                for start in range(0, len(rows), ROWS_AT_ONCE):
                    some = slice(start, start + ROWS_AT_ONCE)
                    self._add_outputs(expert, (first + rows[some]).tolist(), shares[some])
            on_expert()

    def _add_outputs(self, expert: int, rows: list[int], shares: Tensor) -> None:
        device = self._experts.device
        outputs = self._experts.weighted_outputs(expert, self._inputs.read(rows).to(device), shares.to(device))
        self._sums.write(rows, self._sums.read(rows).add_(outputs.cpu()))

    def take(self, hidden_states: Tensor) -> Tensor:
        """The mixture's output for the next rows, in the order in which they were added."""
        sums = self._sums.span(self._taken, len(hidden_states))
        self._taken += len(hidden_states)
        return sums.to(hidden_states)
