"""transformers' own `generate`, as a peer in 16 bits at batch 1."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch

from experiments.speed.peers_answer import Chooser, Start, Stream
from mtpsim import Model
from mtpsim.targets.hf.modules import load_module

NAME = "transformers"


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


def stock_generate(module: Any, model: Model, prompt: list[int], new_tokens: int, **options: Any) -> Stream:
    clock = _Clock()
    ids = torch.tensor([prompt])
    options |= {"do_sample": False, "max_new_tokens": new_tokens, "streamer": clock}
    tokens = module.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
    seconds = [at - clock.times[0] for at in clock.times[1:]]
    arrivals = list(zip(seconds, accumulate(clock.counts[1:]), strict=True))
    return Stream(model.tokenizer.decode(tokens), arrivals, len(arrivals) - 1)


def modes(target: Model, small: Model, choose: Chooser) -> Iterator[tuple[str, str, Start]]:
    """Each mode gets its own dtype, since bf16 can be the faster for one row and far the slower for several."""

    def start(module: Any, **options: Any) -> Start:
        return lambda: nullcontext(
            lambda prompts, limit: [stock_generate(module, target, prompts[0], limit, **options)]
        )

    by_mode: dict[str, dict[str, Start]] = {"plain": {}, "draft model": {}, "lookup": {}}
    for dtype in ("float32", "bfloat16"):
        module, assistant = (load_module(each.checkpoint, dtype=getattr(torch, dtype)) for each in (target, small))
        by_mode["plain"][dtype] = start(module)
        by_mode["draft model"][dtype] = start(module, assistant_model=assistant)
        for depth in (3, 10):
            by_mode["lookup"][f"{dtype}, {depth} tokens"] = start(module, prompt_lookup_num_tokens=depth)
    for mode, ways in by_mode.items():
        way = choose(f"{NAME}, {mode}", ways)
        yield mode, way, ways[way]
