"""The lossy rules of TensorRT-LLM, SGLang and vLLM. A field is a key of --verify-option. docs/lossy.md has sources."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from mtpsim.engine.lossy import DraftChain
from mtpsim.errors import MtpsimError
from mtpsim.settings import Settings

Count = Annotated[int, Meta(ge=1)]
Probability = Annotated[float, Meta(ge=0, le=1)]
WIDEST_WINDOW = 6


class BuiltInRule(ABC):
    @abstractmethod
    def accepts(self, chain: DraftChain, at: int) -> bool | float:
        """As in `Rule`."""

    def completed(self, can_think: bool) -> Self:
        """With the defaults that depend on the target, or on other options."""
        return self

    def by_depth(self) -> dict[str, list[int]]:
        """The defaults that follow the depth, from depth 1 on. The last value holds for all greater depths."""
        return {}

    @abstractmethod
    def remark(self, settings: Settings) -> str | None:
        """Where these settings leave it nothing to do, or take it beyond its engine."""


def _largest(probs: np.ndarray, count: int) -> np.ndarray:
    count = min(count, len(probs))
    return np.partition(probs, -count)[-count:]


@dataclass(frozen=True)
class Relaxed(BuiltInRule):
    """TensorRT-LLM's. The candidates are the `top_k` likeliest tokens within `delta` of the best one's probability."""

    top_k: Count = 10
    delta: Probability = 0.6
    only_thinking: bool | None = None

    def accepts(self, chain: DraftChain, at: int) -> bool:
        if not self.delta or (self.only_thinking and not chain.is_thinking):
            return False
        probs = chain.probs(at)
        top = _largest(probs, self.top_k)
        candidates = top[(top >= top.max() - self.delta) & (top > 0)]
        # With sampling, a lone candidate is left to the lossless test. Always keeping it would cool the target down.
        return len(candidates) > 1 and bool(probs[chain.drafts[at].token] >= candidates.min())

    def completed(self, can_think: bool) -> Self:
        if self.only_thinking and not can_think:
            raise MtpsimError("only_thinking needs a model with tokens such as <think>; leave that option out")
        return replace(self, only_thinking=can_think) if self.only_thinking is None else self

    def remark(self, settings: Settings) -> str | None:
        if settings.temperature:
            return "TensorRT-LLM's relaxed acceptance is greedy. Its form for sampling is mtpsim's own."
        return None


@dataclass(frozen=True)
class Threshold(BuiltInRule):
    """SGLang's. It accepts a draft whose probability reaches `single`, and divides the usual chance by `acc`."""

    single: Probability | None = None
    acc: Annotated[float, Meta(gt=0, le=1)] | None = None

    def accepts(self, chain: DraftChain, at: int) -> bool | float:
        assert self.single is not None
        assert self.acc is not None
        if not chain.temperature:
            return False
        return bool(chain.probs(at)[chain.drafts[at].token] >= self.single) or chain.ratio(at) / self.acc

    def completed(self, can_think: bool) -> Self:
        """An option that is left out is SGLang's 1. Both together would be lossless, so that default is ours."""
        if self.single is None and self.acc is None:
            return replace(self, single=1.0, acc=0.5)
        return replace(self, single=1.0 if self.single is None else self.single, acc=self.acc or 1.0)

    def remark(self, settings: Settings) -> str | None:
        if not settings.temperature:
            return "As in SGLang, the thresholds change nothing at temperature 0."
        if settings.samples_drafts:
            return "SGLang's thresholds test greedy drafts, as with --greedy-drafts. Sampled ones are tested by p / q."
        return None


@dataclass(frozen=True)
class Fly(BuiltInRule):
    """vLLM's FLy. Where the target is unsure, it keeps a draft if the lossless rule accepts the `window` after it."""

    window: Count | None = None  # by default it follows the depth
    threshold: Annotated[float, Meta(ge=0, le=1e9)] = 0.3  # of the entropy, which is at most 1
    top_k: Count = 3

    def accepts(self, chain: DraftChain, at: int) -> bool:
        window = self._window_at(chain.depth)
        if at + window >= len(chain.drafts) or self._entropy(chain.probs(at)) < self.threshold:
            return False
        return all(map(chain.passes, range(at + 1, at + 1 + window)))

    def remark(self, settings: Settings) -> str | None:
        if self._window_at(settings.policy.depth) >= settings.policy.depth:
            return f"FLy changes nothing below depth {(self.window or 1) + 1}, where its window does not fit."
        return None

    def by_depth(self) -> dict[str, list[int]]:
        return {} if self.window else {"window": [self._window_at(depth) for depth in range(1, WIDEST_WINDOW + 2)]}

    def _window_at(self, depth: int) -> int:
        return self.window or max(1, min(WIDEST_WINDOW, depth - 1))

    def _entropy(self, probs: np.ndarray) -> float:
        """Of the `top_k` likeliest tokens alone, as a share of the most that it can be."""
        top = _largest(probs, self.top_k)
        shares = top[top > 0] / top.sum()
        return float(-(shares * np.log(shares)).sum()) / math.log(len(top)) if len(top) > 1 else 0.0
