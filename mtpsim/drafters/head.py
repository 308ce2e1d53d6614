"""`mtp` and `eagle`: a trained head drafts from the target's states. heads/module.py shows what lines up with what."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from mtpsim.decoding.drafter import Context
from mtpsim.decoding.sampling import Draft, Sampler
from mtpsim.heads.engines import Engine, TorchEngine
from mtpsim.heads.store import StoredHead, quantise
from mtpsim.targets.base import read_streams
from mtpsim.targets.model import Model


class HeadDrafter:
    """It scores only common tokens and the context's own: the whole output matrix would cost more than the block."""

    def __init__(self, name: str, stored: StoredHead, target: Model) -> None:
        stored.require_fit(target.checkpoint)
        target.taps.update(stored.design.inputs)
        self.name, self.stored, self._target = name, stored, target
        self._common = stored.tensors["vocabulary"].numpy()

    @cached_property
    def _engine(self) -> Engine:
        engine: Engine
        if self._target.is_tuned and not self.stored.design.attention_top_k:
            from mtpsim.heads.tuned import TunedEngine

            engine = TunedEngine(self.stored, self._target.checkpoint.kv_shape[0])
        else:
            engine = TorchEngine(self.stored, self._target.device)
        engine.set_output_rows(0, *quantise(self._target.runner.output_rows(self._common.tolist())))
        return engine

    def start(self, context: Context) -> None:
        self._engine.reset(context.capacity)
        self._vocabulary, self._known = self._common, set(self._common.tolist())
        self._learn(context.tokens)
        self._cached = 0  # rows of the head's own cache that came from the target's states
        if self.stored.design.own_cache:
            self._first_step(context)
        self._cached = len(context.states) - 1

    def propose(self, context: Context, depth: int, sampler: Sampler) -> list[Draft]:
        states, drafts = self._first_step(context), list[Draft]()
        text, vocabulary = list(context.tokens), self._vocabulary
        for step in range(depth):
            if step:
                states = self._engine.extend(states, self._target.runner.embed(text[-1:]), step, [2**step - 1])
            logits = self.weigh(self._engine.logits(states)[0, : len(vocabulary)], vocabulary, text)
            drafts.append(sampler.draft(logits, vocabulary))
            text.append(drafts[-1].token)
        return drafts

    def _first_step(self, context: Context) -> Tensor:
        """A head with its own cache drops the keys of its drafts, and makes them anew from the target's states."""
        design, last = self.stored.design, len(context.states) - 1
        self._learn(context.tokens[self._cached :])
        first, self._cached = min(self._cached, last) if design.own_cache else last, last + 1
        embeddings = self._target.runner.embed(context.tokens[first + 1 :])
        streams = read_streams(context.cache, design.inputs, first)
        return self._engine.begin(context.states[first:], streams, embeddings, first, context.cache)

    def weigh(self, logits: np.ndarray, vocabulary: np.ndarray, text: Sequence[int]) -> np.ndarray:
        """The logits to draft from after `text`, given the head's own. Replay calls this too, so it keeps no state."""
        return logits

    def _learn(self, tokens: Sequence[int]) -> None:
        if new := [token for token in dict.fromkeys(tokens) if token not in self._known]:
            self._engine.set_output_rows(len(self._vocabulary), *quantise(self._target.runner.output_rows(new)))
            self._vocabulary = np.append(self._vocabulary, new)
            self._known.update(new)
