"""The draft policy: how deep a round drafts, whether as a tree, and whether only as far as pays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

AUTO = "auto"
CHAIN = "chain"
FASTEST = "fastest"
DEFAULT_DEPTH = 5
AUTO_DEPTH = 8
MAX_DEPTH = 16
MAX_TREE = 32
MAX_BATCH = 256
# Of a draft that is not yet made, if all before it are accepted: equally likely confidences, and their mean.
USUAL_CONFIDENCES = (0.2, 0.4, 0.55, 0.85, 1.0)
USUAL_ACCEPTANCE = fmean(USUAL_CONFIDENCES)


@dataclass(frozen=True)
class CostModel:
    """What drafting costs a batch on one machine, in tokens that the same time would otherwise have brought."""

    passes: tuple[float, ...]  # of the target, by the number of drafts in the whole batch, never falling
    step: float  # of the drafter, for one sequence
    further_sequence: float = 0.0  # what each other sequence adds to that step
    start: float = 0.0  # what a batch's first step must gain beyond that

    @property
    def fields(self) -> dict[str, Any]:
        """As a run records it."""
        batched = {name: value for name in ("further_sequence", "start") if (value := getattr(self, name))}
        return {"passes": self.passes, "step": self.step, **batched}

    def verifying(self, drafts: int) -> float:
        """Past the widest pass that was timed, each row costs the mean."""
        widest = len(self.passes) - 1
        beyond = max(0, drafts - widest) * (self.passes[-1] - self.passes[0]) / max(1, widest)
        return self.passes[min(drafts, widest)] + beyond

    def row(self, drafts: int) -> float:
        """Of verifying one more than these."""
        return self.verifying(drafts + 1) - self.verifying(drafts)


@dataclass(frozen=True)
class DraftPolicy:
    depth: int = DEFAULT_DEPTH  # 0 is plain decoding. An adaptive policy drafts at most this deep.
    tree: int = 0  # the most tokens in it; 0 is a chain
    adaptive: bool = False
    cost_model: CostModel | None = field(default=None, compare=False)  # an adaptive policy gets one before it decodes

    @property
    def is_fixed_chain(self) -> bool:
        return not self.tree and not self.adaptive

    @property
    def mode(self) -> str:
        """Its label in results. Nothing reads a policy back from this."""
        if not self.tree:
            return AUTO if self.adaptive else CHAIN
        return f"tree {self.tree} {AUTO}" if self.adaptive else f"tree {self.tree}"

    @property
    def fields(self) -> dict[str, Any]:
        """As outputs, rounds and summary rows store it."""
        return {"depth": self.depth, "mode": self.mode, "tree": self.tree, "adaptive": self.adaptive}


NO_DRAFTS = DraftPolicy(0)


class DraftBudget:
    """One round's rows, spent over a batch's chains a step at a time. Without a cost model it pays for everything.

    A draft's survival is the product of the drafter's confidences up to it, and the rows go to the highest, as in
    DSpark. Each draft is admitted before it is drawn, and none is taken back. A search for the best set of rows after
    all were drawn would let a token decide its own admission, and sampling would no longer be exact.
    """

    def __init__(self, cost_model: CostModel | None, sequences: int) -> None:
        self._costs = cost_model
        self._survival = [1.0] * sequences
        self._rows = 0
        self._start = cost_model.start if cost_model else 0.0

    @property
    def is_adaptive(self) -> bool:
        """Otherwise no confidence need be worked out."""
        return self._costs is not None

    def worth_a_step(self, sequences: Sequence[int]) -> list[int]:
        """Those whose next drafts are expected to gain more than the drafter's step costs."""
        if (costs := self._costs) is None:
            return list(sequences)
        chosen: list[int] = []
        profit = costs.further_sequence - costs.step - self._start
        self._start = 0.0
        rows = float(self._rows)
        for sequence in sorted(sequences, key=lambda sequence: -self._survival[sequence]):
            # The row is paid for only if the draft turns out to be worth it.
            gains = [self._survival[sequence] * usual - costs.row(int(rows)) for usual in USUAL_CONFIDENCES]
            gain = sum(gain for gain in gains if gain > 0) / len(gains) - costs.further_sequence
            if gain <= 0:
                break
            chosen.append(sequence)
            profit += gain
            rows += sum(gain > 0 for gain in gains) / len(gains)
        return sorted(chosen) if profit >= 0 else []

    def worth_a_row(self, confidences: Mapping[int, float]) -> list[int]:
        """The sequences whose next draft is to be verified, given the drafter's confidence in each one's."""
        if (costs := self._costs) is None:
            return list(confidences)
        for sequence, confidence in confidences.items():
            self._survival[sequence] *= confidence
        chosen = []
        for sequence in sorted(confidences, key=lambda sequence: -self._survival[sequence]):
            if self._survival[sequence] < costs.row(self._rows):
                break
            chosen.append(sequence)
            self._rows += 1
        return sorted(chosen)
