"""The target answers many prompts at once. Each answer is the one that plain decoding gives."""

from collections.abc import Generator, Iterator, Sequence

import torch

from mtpsim.engine.decoder import capacity_for, stop_reason
from mtpsim.engine.drafter import Needs
from mtpsim.engine.sampling import Sampler, confidence, rng_for
from mtpsim.engine.scheduler import Feed, Job, memory_budget, run_jobs
from mtpsim.replay.trace import Request, Trace, kept_tensors
from mtpsim.targets.base import Pass
from mtpsim.targets.model import Model

# Past about a dozen rows a pass costs in proportion, so a wider batch would only take memory.
WIDEST_BATCH, CACHE_BYTES = 24, 400 * 2**20
WIDEST_ON_A_GPU = 64


def record(target: Model, by_prompt: Sequence[Sequence[Request]], kept: Needs) -> Iterator[list[Trace]]:
    """Each prompt's answers, as they end. The requests of one prompt share a pass over it."""
    position_bytes, jobs = 4 * target.checkpoint.values_kept(), []
    for requests in by_prompt:
        capacity = capacity_for(target, requests[0].prompt, requests[0].settings.max_new_tokens)
        jobs.append(Job(_answers(target, requests, capacity, kept), position_bytes * capacity))
    widest = WIDEST_ON_A_GPU if target.device.type == "cuda" else WIDEST_BATCH
    return run_jobs(target.runner, jobs, widest, memory_budget(target, on_cpu=CACHE_BYTES))


def _answers(
    target: Model, requests: Sequence[Request], capacity: int, kept: Needs
) -> Generator[Feed, Pass, list[Trace]]:
    prompt, cache, size, traces = requests[0].prompt, target.runner.new_cache(capacity), target.tokenizer.size, []
    prompt_pass = target.runner.forward(prompt, cache, scored=1)
    for request in requests:
        cache.truncate(len(prompt))
        sampler = Sampler(request.settings, size, rng_for(prompt, request.settings.seed, request.repeat))
        latest, states, tokens, confidences = prompt_pass, [], list[int](), []
        while True:
            states.append(latest.states.clone())  # a view would keep the whole batch's rows alive
            logits = target.generation.adjusted(latest.logits, prompt + tokens, len(prompt))
            tokens.append(sampler.choose(logits[0]))
            confidences += confidence(logits[:, :size])
            if stop := stop_reason(target, prompt, tokens, request.settings.max_new_tokens, request.stop):
                break
            latest = yield tokens[-1:], cache
        tensors = {"states": torch.cat(states), **kept_tensors(cache, kept.kv_heads, kept.hidden_layers)}
        traces.append(Trace(target, request, tokens, confidences, stop, tensors))
    return traces
