"""One step's run: a sweep without timings, and the policy's entropy along the same answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from mtpsim.machine import describe_machine
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import SCORED_AT_ONCE, Trace
from mtpsim.results.folder import RunFolder
from mtpsim.results.intervals import by_prompt, interval, pooled
from mtpsim.results.metrics import summarise
from mtpsim.results.run import Run
from mtpsim.results.schema import known
from mtpsim.results.steps import Entropy
from mtpsim.running.plan import Plan
from mtpsim.running.replayed import replay_chunk


def measure(plan: Plan, asked: dict[str, Any], source: str | None, path: Path) -> tuple[Run, list[Entropy]]:
    folder = RunFolder(path)
    folder.claim({"mode": "replay", **asked, **plan.request()}, describe_machine(plan.target.device), source)
    plan.record_histories(progress=False)
    store = TraceStore(plan.target, [drafter.needs for drafter in plan.drafters])
    indices = range(len(plan.prompts))
    nats = defaultdict[float, list[tuple[str, float, int]]](list)
    done = 0
    for chunk in store.chunks([plan.plain_requests(index) for index in indices]):
        own = indices[done : done + len(chunk)]
        for index, answers in zip(own, replay_chunk(plan, chunk, own), strict=True):
            folder.save_prompt(plan.outputs(index, answers))
        for trace in chain.from_iterable(chunk):
            if temperature := trace.settings.temperature:
                nats[temperature].append((str(trace.prompt), sum(entropies_along(trace)), len(trace.tokens)))
        done += len(chunk)
    run = folder.with_summary(summarise(folder.gather(indices), plan.settings))
    folder.finish(run)
    return run, [_entropy(temperature, parts) for temperature, parts in nats.items()]


def entropies_along(trace: Trace) -> Iterator[float]:
    """Of the distribution that each token of a sampled answer was drawn from, before top-k and top-p."""
    target = trace.target
    for states in trace.states[len(trace.prompt) - 1 : len(trace.text) - 1].split(SCORED_AT_ONCE):
        logits = torch.as_tensor(target.runner.score(states))[:, : target.tokenizer.size]
        yield from torch.special.entr((logits / trace.settings.temperature).softmax(1)).sum(1).tolist()


def _entropy(temperature: float, parts: Sequence[tuple[str, float, int]]) -> Entropy:
    sums = by_prompt(parts)
    return Entropy(temperature, known(pooled(sums)), interval(sums))
