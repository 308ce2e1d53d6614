"""The target writes many conversations at once, and its states and cache are kept as it goes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

import numpy as np
from torch import Tensor

from mtpsim.engine.drafter import Needs
from mtpsim.engine.sampling import Sampler
from mtpsim.engine.scheduler import Scheduler, memory_budget
from mtpsim.engine.sequence import Sequence
from mtpsim.results.records import Round
from mtpsim.settings import Settings
from mtpsim.targets.base import Cache, hidden_sizes, read_heads, read_hidden_states
from mtpsim.targets.logits import Logits, on_host
from mtpsim.targets.model import Model
from mtpsim.training.conversation import Text
from mtpsim.training.scripts import Script
from mtpsim.training.turns import Gap

# Reserved for the conversations under way, of which most use about half. transformers also makes a padded copy.
TUNED_CACHE_BYTES = 3 * 2**30
TRANSFORMERS_CACHE_BYTES = TUNED_CACHE_BYTES // 2
CANDIDATES = 64  # tokens are drawn from this many of the likeliest

States = dict[str, Tensor]  # by the field of Conversation
GoOn = Callable[[int], bool]


class Writer:
    def __init__(self, model: Model, kept: Needs, seed: int) -> None:
        self._model = model.in_precision("int8 products") if model.is_tuned and model.precision == "exact" else model
        self._model.hidden_layers.update(kept.hidden_layers)
        self._kept = kept
        self._seed = seed

    def write(self, scripts: Iterable[Script], widest: int, go_on: GoOn) -> Iterator[tuple[Text, States | None]]:
        """Each conversation as it ends. A held-out prompt has no states.

        `go_on` is told the tokens of each pass. Once it is false, the conversations under way are cut short.
        """
        model = self._model
        waiting = (_Conversation(model, script, self._seed, go_on) for script in takewhile(lambda _: go_on(0), scripts))
        most_bytes = memory_budget(model, on_cpu=TUNED_CACHE_BYTES if model.is_tuned else TRANSFORMERS_CACHE_BYTES)
        for written in Scheduler(model, waiting, widest, most_bytes=most_bytes):
            if written.script.index < 0:
                yield written.text(len(written.tokens)), None
            elif written.cache.length:
                yield written.text(written.cache.length), self._states(written.states, written.cache)

    def read(self, text: Text) -> States:
        """The states of a text that was written earlier."""
        cache = self._model.runner.new_cache(len(text.tokens))
        return self._states(self._model.runner.forward(text.tokens, cache, scored=1).states, cache)

    def _states(self, final: Tensor, cache: Cache) -> States:
        keys, values, top_k_indices = read_heads(cache, self._kept.kv_heads, self._model.checkpoint.kv_shape[1])
        hidden = read_hidden_states(cache, self._kept.hidden_layers)
        assert hidden is not None
        parts = {"states": final, "hidden": hidden, "keys": keys, "values": values}
        halves = {name: part.clamp(-65504, 65504).half().cpu().contiguous() for name, part in parts.items()}
        sizes = hidden_sizes(cache, self._kept.hidden_layers)
        assert sizes is not None
        halves["hidden_sizes"] = sizes.cpu()  # these can pass the range of float16
        if top_k_indices is not None:
            halves["chosen"] = top_k_indices.int().cpu().contiguous()
        return halves


class _GapSampler(Sampler):
    """It draws the tokens of one gap of a script after another."""

    gap: Gap
    written = 0  # in this gap

    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        super().__init__(Settings(max_new_tokens=1), model.tokenizer.size, rng)
        self._end_tokens = list(model.generation.end_tokens)

    def choose(self, logits: Logits) -> int:
        self._best_token(logits)
        candidates, logits = _likeliest(logits[: self.vocabulary_size])
        if self.written < self.gap.least:
            logits = np.where(np.isin(candidates, self._end_tokens), -np.inf, logits)
        return int(candidates[np.argmax(logits + self.gap.temperature * self._rng.gumbel(size=len(logits)))])


class _Conversation(Sequence):
    """A script's given parts are added as they come, and the target fills its gaps."""

    sampler: _GapSampler

    def __init__(self, model: Model, script: Script, seed: int, go_on: GoOn) -> None:
        longest = sum(part.most if isinstance(part, Gap) else len(part.tokens) for part in script.parts)
        capacity = min(longest, model.checkpoint.window)
        sampler = _GapSampler(model, np.random.default_rng([seed, script.index % 2**63]))
        super().__init__(model, [], capacity, model.runner.new_cache(capacity), sampler)
        self.script = script
        self._parts = iter(script.parts)
        self._roles: list[int] = []
        self._go_on = go_on
        self._counted = 0  # the tokens that `go_on` has been told of
        self._go_to_next_gap()

    def text(self, length: int) -> Text:
        return Text(self.script.index, self.script.kind, self.tokens[:length], bytes(self._roles[:length]))

    def record(self, round_: Round, logits: Logits) -> None:
        gap = self.sampler.gap
        token = self.tokens[-1]
        may_stop = gap.stops and self.sampler.written >= gap.least
        self.sampler.written += 1
        if token in self.target.generation.end_tokens:
            self.tokens.pop()  # the text that follows closes the turn
            self._go_to_next_gap()
        else:
            self._roles.append(gap.role)
            has_stopped = may_stop and self.target.tokenizer.decode([token]).endswith(gap.stops)
            if has_stopped or self.sampler.written == gap.most:
                self._go_to_next_gap()
        if not self._go_on(self.cache.length - self._counted) or self.cache.length == self.capacity:
            self.is_finished = True
        self._counted = self.cache.length

    def _go_to_next_gap(self) -> None:
        for part in self._parts:
            if isinstance(part, Gap):
                self.sampler.gap = part
                self.sampler.written = 0
                del self.tokens[self.capacity :]
                return
            self.tokens += part.tokens
            self._roles += [part.role] * len(part.tokens)
        self.is_finished = True


def _likeliest(logits: Logits) -> tuple[np.ndarray, np.ndarray]:
    """The candidates, and their logits. The commonest tokens, which come first, give a bar that few others pass."""
    count = min(CANDIDATES, len(logits))
    if isinstance(logits, Tensor):
        top = logits.topk(count)
        return on_host(top.indices), on_host(top.values)
    above = np.flatnonzero(logits >= np.partition(logits[: 64 * CANDIDATES], -count)[-count])
    candidates = above[np.argsort(-logits[above], kind="stable")[:count]]
    return candidates, logits[candidates]
