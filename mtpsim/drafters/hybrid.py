"""`mtp+lookup`: a head or a draft model, and the context lookup. It is a hybrid, and never stands for MTP."""

import json
from collections.abc import Callable
from functools import cache, cached_property
from importlib import resources
from typing import Any

import numpy as np

from mtpsim.drafters.head import HeadDrafter
from mtpsim.files import digest
from mtpsim.settings import HYBRID
from mtpsim.targets.logits import Logits, on_host


@cache
def gate_text(name: str) -> str:
    """A draft model copies far better than a head, so each has a gate of its own."""
    return (resources.files("mtpsim") / "data" / "gates" / f"{name}.json").read_text(encoding="utf-8")


@cache
def _layers(name: str) -> list[np.ndarray]:
    """A small network from a token's evidence to what its logit gains. experiments/heads/hybrid_gate.py fits it."""
    gate = json.loads(gate_text(name))
    return [np.array(part, np.float32) for part in (list(gate["inputs"].values()), *gate["later"].values())]


class HybridDrafter(HeadDrafter):
    """The head's distribution, with each likely token of the text raised or lowered by the evidence for it.

    So a long match overrules the head, and a short one only tips a close call. Either way the head takes the next step.
    """

    suffix = HYBRID

    @property
    def identity(self) -> dict[str, Any]:
        return {**super().identity, "gate": digest(gate_text(self.head.gate))}

    def process_logits(self, logits: Logits, tokens: np.ndarray, text: str) -> Logits:
        return self._gated(text, on_host(logits), tokens, _layers(self.head.gate))

    @cached_property
    def _gated(self) -> Callable[..., np.ndarray]:
        from mtpsim.drafters.evidence import gated  # numba is slow to import

        return gated
