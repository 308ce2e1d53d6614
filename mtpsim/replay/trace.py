"""One recorded answer, and the drafts that live decoding would have made on its way to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mtpsim.engine.answer import Request, capacity_for
from mtpsim.engine.sampling import best_index, distribution, draw, rng_for
from mtpsim.engine.verifier import ReplayableVerifier, verifier_named
from mtpsim.errors import MtpsimError
from mtpsim.targets.base import EVERY_HEAD, Cache, KVHead
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model

FIRST_CARRY = 1.0
SCORED_AT_ONCE = 48  # positions
SCORED_KEPT = 4  # blocks of those


def replayable_verifier(name: str) -> ReplayableVerifier:
    if not isinstance(verifier := verifier_named(name), ReplayableVerifier):
        raise MtpsimError(f"--verify {name} cannot be replayed; use --live")
    return verifier


class NotFiniteError(Exception):
    """A drafter's logits give no distribution, so its chains are not the fixed ones that a fast replay takes."""


class Trace:
    """`tensors` holds the target's states, and some parts of its cache, at every position but the last."""

    def __init__(
        self,
        target: Model,
        request: Request,
        tokens: list[int],
        confidence: list[float],
        stop: str,
        tensors: dict[str, Tensor],
    ) -> None:
        self.request = request
        self.prompt = request.prompt
        self.settings = request.settings
        self.tokens = tokens
        self.confidence = confidence
        self.stop = stop
        self.tensors = tensors
        self.text = self.prompt + tokens
        self.capacity = capacity_for(target, self.prompt, self.settings.max_new_tokens)
        self.grown = False  # whether `tensors` has gained a part
        self.target = target
        self._target_probs: dict[int, list[np.ndarray]] = {}

    @cached_property
    def states(self) -> Tensor:
        return self.tensors["states"].to(self.target.device)

    def part(self, name: str, layer: int, head: int | None = None) -> Tensor | None:
        """A KV head's keys or values, or a layer's chosen positions or hidden states.

        What was not kept costs one pass.
        """
        layer = layer if name == "hidden" else layer % len(self.target.checkpoint.kv_shapes)
        key = f"{name}.{layer}" if head is None else f"{name}.{layer}.{head}"
        if name == "chosen" and not any(kept.startswith(f"keys.{layer}.") for kept in self.tensors):
            self.part("keys", layer, 0)  # a layer's choice is kept with any of its heads
        elif name != "chosen" and key not in self.tensors:
            heads, hidden = ([], [layer]) if head is None else ([(layer, head)], [])
            self.tensors |= kept_tensors(self._whole_cache, heads, hidden)
            self.grown = True
        tensor = self.tensors.get(key)
        return None if tensor is None else tensor.to(self.target.device)

    @cached_property
    def _whole_cache(self) -> Cache:
        cache = self.target.runner.new_cache(len(self.text))
        self.target.runner.forward(self.text[:-1], cache, scored=0)
        return cache

    def drafts_for(
        self, position: int, logits: Logits, tokens: np.ndarray | None, carries: Iterable[float]
    ) -> dict[float, tuple[int, float]]:
        """The draft that these logits gave for `text[position]`, drawn in the knowledge of that token.

        It equals the token if and only if it was accepted. `tokens` is as in `Sampler.draft`. Some rules carry a number
        from one position of a round to the next, so each of `carries` gets a draft and the next carry.
        """
        if tokens is None:
            logits = logits[: self.target.tokenizer.size]
            tokens = np.arange(len(logits))
        if (best := best_index(logits)) is None:
            raise NotFiniteError
        if not self.settings.samples_drafts:
            return {carry: (int(tokens[best]), carry) for carry in carries}
        token = self.text[position]
        (coin, pick) = self._uniforms[position - len(self.prompt)]
        draft_probs = distribution(logits, self.settings)
        drafts = {}
        if not len(found := np.flatnonzero(tokens == token)):  # the drafter cannot draft it
            found = np.array([len(tokens)])
            tokens = np.append(tokens, token)
            draft_probs = np.append(draft_probs, 0)
        target_probs = self._probs_at(position)[tokens]
        index = int(found[0])
        for carry in carries:
            accept_prob, rejected, carried = self._verifier.couple(target_probs, draft_probs, index, carry)
            rejected[index] = 0
            is_accepted = coin < accept_prob or not rejected.any()  # only rounding leaves nothing to reject
            drafts[carry] = token if is_accepted else int(tokens[draw(rejected, pick)]), carried
        return drafts

    @cached_property
    def _verifier(self) -> ReplayableVerifier:
        return replayable_verifier(self.settings.verify)

    @cached_property
    def _uniforms(self) -> np.ndarray:
        """Two for each token, apart from those that drew it.

        A walk tests a token at most once, so all drafters and depths can share them. Their differences are then
        less noisy, and none depends on what else is in the sweep.
        """
        return self.spare_rng(0).random((len(self.tokens), 2))

    def spare_rng(self, stream: int) -> np.random.Generator:
        return rng_for(self.prompt, self.settings.seed, self.request.repeat).spawn(stream + 1)[stream]

    def _probs_at(self, position: int) -> np.ndarray:
        block, row = divmod(position - len(self.prompt), SCORED_AT_ONCE)
        if block not in self._target_probs:
            if len(self._target_probs) == SCORED_KEPT:
                del self._target_probs[next(iter(self._target_probs))]
            first = position - row - 1
            logits = self.target.runner.score(self.states[first : first + SCORED_AT_ONCE])
            logits = self.target.generation.adjusted(logits, self.text[: first + len(logits)], len(self.prompt))
            size = self.target.tokenizer.size
            rows = zip(logits[:, :size], self.text[first + 1 :], strict=False)
            self._target_probs[block] = [self._distribution_with(token, scores) for scores, token in rows]
        return self._target_probs[block][row]

    def _distribution_with(self, token: int, logits: Logits) -> np.ndarray:
        """The token was drawn, so it lay inside the cuts, even if other rounding now puts it just outside."""
        probs = distribution(logits, self.settings)
        if not probs[token]:
            odds = math.exp(float(logits[token] - logits.max()) / self.settings.temperature)
            probs[token] = max(odds * probs.max(), 1e-300)
        return probs


@dataclass(frozen=True)
class TraceCache:
    """The target's cache as it was when it held `length` positions."""

    trace: Trace
    length: int

    def copy(self) -> "TraceCache":
        return self

    def truncate(self, length: int) -> None:
        raise ValueError("a drafter may only read the target's cache")

    def keep_path(self, first: int, rows: Sequence[int]) -> None:
        self.truncate(first)

    def read(self, layer: int, heads: slice = EVERY_HEAD) -> tuple[Tensor, Tensor]:
        keys, values = (
            torch.stack(
                [
                    self._part(name, layer, head)
                    for head in range(self.trace.target.checkpoint.kv_shapes[layer][0])[heads]
                ]
            )
            for name in ("keys", "values")
        )
        return keys, values

    def chosen(self, layer: int) -> Tensor | None:
        chosen = self.trace.part("chosen", layer)
        return None if chosen is None else chosen[: self.length]

    def hidden_states(self, layer: int) -> Tensor:
        return self._part("hidden", layer)

    def _part(self, name: str, layer: int, head: int | None = None) -> Tensor:
        part = self.trace.part(name, layer, head)
        assert part is not None
        return part[: self.length]


def kept_names(heads: Iterable[KVHead], hidden: Iterable[int]) -> set[str]:
    """Those that `kept_tensors` gives for every model."""
    return {*(f"hidden.{layer}" for layer in hidden), *(f"keys.{layer}.{head}" for layer, head in heads)}


def kept_tensors(cache: Cache, heads: Iterable[KVHead], hidden: Iterable[int]) -> dict[str, Tensor]:
    """Copies, since layers may share a tensor, and a file cannot."""
    parts: dict[str, Tensor | None] = {f"hidden.{layer}": cache.hidden_states(layer) for layer in hidden}
    for layer, head in heads:
        keys, values = cache.read(layer, slice(head, head + 1))
        parts |= {f"keys.{layer}.{head}": keys[0], f"values.{layer}.{head}": values[0]}
        parts[f"chosen.{layer}"] = cache.chosen(layer)
    return {name: tensor.clone() for name, tensor in parts.items() if tensor is not None}
