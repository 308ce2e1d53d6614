"""transformers' own `generate`, as a peer."""

from time import perf_counter
from typing import Any

import torch

from experiments.speed.peers_answer import Answer
from mtpsim import Model


class _Clock:
    """A streamer. It is given the prompt, and then the tokens of each pass."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


def stock_generate(module: Any, model: Model, prompt: list[int], new_tokens: int, **options: Any) -> Answer:
    clock = _Clock()
    ids = torch.tensor([prompt])
    options |= {"do_sample": False, "max_new_tokens": new_tokens, "streamer": clock}
    tokens = module.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
    before = clock.times[0]
    first = clock.times[1]
    last = clock.times[-1]
    return Answer(model.tokenizer.decode(tokens), sum(clock.counts[2:]), last - first, first - before)
