"""The target writes many conversations at once, and its states and cache are kept as it goes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from mtpsim.engine.drafter import Needs
from mtpsim.engine.scheduler import Feed, Job, memory_budget, run_jobs
from mtpsim.targets.base import Cache, Pass, hidden_sizes, read_heads, read_hidden_states
from mtpsim.targets.logits import Logits, on_host
from mtpsim.targets.model import Model
from mtpsim.training.conversation import Text
from mtpsim.training.scripts import Script
from mtpsim.training.turns import Gap

CACHE_BYTES = 3 * 2**30  # reserved for the conversations under way, of which most use about half
CANDIDATES = 64  # tokens are drawn from this many of the likeliest

States = dict[str, Tensor]  # by the field of Conversation


class Writer:
    def __init__(self, model: Model, kept: Needs, seed: int) -> None:
        self._model, self._kept, self._seed = model, kept, seed
        if not model.is_tuned:
            model.hidden_layers.update(kept.hidden_layers)
        self._runner = model.load_runner("writing", kept.hidden_layers) if model.is_tuned else model.runner

    def write(
        self, scripts: Iterable[Script], widest: int, go_on: Callable[[int], bool]
    ) -> Iterator[tuple[Text, States | None]]:
        """Each conversation as it ends. A held-out prompt has no states.

        `go_on` is told the tokens of each pass. Once it is false, the conversations under way are cut short.
        """
        jobs = (self._job(script, go_on) for script in takewhile(lambda _: go_on(0), scripts))
        return filter(None, run_jobs(self._runner, jobs, widest, memory_budget(self._model, on_cpu=CACHE_BYTES)))

    def read(self, text: Text) -> States:
        """The states of a text that was written earlier."""
        cache = self._runner.new_cache(len(text.tokens))
        (latest,) = self._runner.forward_batch([(text.tokens, cache)])
        return self._states([latest.states], cache)

    def _job(self, script: Script, go_on: Callable[[int], bool]) -> Job[tuple[Text, States | None] | None]:
        checkpoint = self._model.checkpoint
        longest = sum(part.most if isinstance(part, Gap) else len(part.tokens) for part in script.parts)
        capacity = min(longest, checkpoint.window)
        value_bytes = 2 if self._model.is_tuned else 8  # transformers keeps float32, and a padded copy for each step
        return Job(self._converse(script, capacity, go_on), value_bytes * capacity * checkpoint.values_kept())

    def _converse(
        self, script: Script, capacity: int, go_on: Callable[[int], bool]
    ) -> Generator[Feed, Pass, tuple[Text, States | None] | None]:
        cache, rng = self._runner.new_cache(capacity), np.random.default_rng([self._seed, script.index % 2**63])
        ends, tokenizer = self._model.generation.end_tokens, self._model.tokenizer
        tokens, roles, states = list[int](), list[int](), list[Tensor]()
        for part in script.parts:
            if not isinstance(part, Gap):
                tokens, roles = tokens + part.tokens, roles + [part.role] * len(part.tokens)
                continue
            for written in range(part.most):
                if cache.length == capacity or not go_on(0):
                    break
                latest = yield tokens[cache.length : capacity], cache
                states.append(latest.states.clone())
                go_on(len(latest.states))
                candidates, logits = _likeliest(latest.logits[0, : tokenizer.size])
                if written < part.least:
                    logits = np.where(np.isin(candidates, list(ends)), -np.inf, logits)
                token = int(candidates[np.argmax(logits + part.temperature * rng.gumbel(size=len(logits)))])
                if token in ends:  # the text that follows closes the turn
                    break
                tokens.append(token)
                roles.append(part.role)
                if part.stops and written >= part.least and tokenizer.decode([token]).endswith(part.stops):
                    break
        if script.index < 0:
            return Text(script.index, script.kind, tokens, bytes(roles)), None
        text = Text(script.index, script.kind, tokens[: cache.length], bytes(roles[: cache.length]))
        return (text, self._states(states, cache)) if states else None

    def _states(self, final: list[Tensor], cache: Cache) -> States:
        keys, values, chosen = read_heads(cache, self._kept.kv_heads, self._model.checkpoint.kv_shape[1])
        hidden = read_hidden_states(cache, self._kept.hidden_layers)
        assert hidden is not None
        parts = {"states": torch.cat(final), "hidden": hidden, "keys": keys, "values": values}
        halves = {name: part.clamp(-65504, 65504).half().cpu().contiguous() for name, part in parts.items()}
        sizes = hidden_sizes(cache, self._kept.hidden_layers)
        assert sizes is not None
        halves["hidden_sizes"] = sizes.cpu()  # these can pass the range of float16
        return halves if chosen is None else halves | {"chosen": chosen.int().cpu().contiguous()}


def _likeliest(logits: Logits) -> tuple[np.ndarray, np.ndarray]:
    """The candidates, and their logits. The commonest tokens, which come first, give a bar that few others pass."""
    count = min(CANDIDATES, len(logits))
    if isinstance(logits, Tensor):
        top = logits.topk(count)
        return on_host(top.indices), on_host(top.values)
    above = np.flatnonzero(logits >= np.partition(logits[: 64 * CANDIDATES], -count)[-count])
    candidates = above[np.argsort(-logits[above], kind="stable")[:count]]
    return candidates, logits[candidates]
