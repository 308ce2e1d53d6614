"""The best depth at every batch size, in the forms that vLLM and TensorRT-LLM take."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from mtpsim.projection.results import LARGEST_BATCH, Projection


class Stretch(NamedTuple):
    """The batch sizes from `first` to `last`, which share their best depth. 0 is no drafting."""

    first: int
    last: int
    depth: int


def schedule(projection: Projection, context: int) -> dict[str, Any]:
    """Each engine's settings, or None if there is no schedule to give it."""
    stretches = [] if projection.tree else best_stretches(projection, context, projection.depths)
    deepest = max((stretch.depth for stretch in stretches), default=0)
    vllm = None
    tensorrt_llm = None
    if deepest:
        vllm = {
            "num_speculative_tokens": deepest,
            "num_speculative_tokens_per_batch_size": [list(stretch) for stretch in stretches],
        }
    if deepest and (opening := stretches[0].depth):
        # It refuses a schedule whose first depth is not its deepest, and drafts nothing above its last key.
        if deepest > opening:
            stretches = best_stretches(projection, context, [depth for depth in projection.depths if depth <= opening])
        if not stretches[-1].depth:
            stretches = stretches[:-1]
        tensorrt_llm = {
            "max_draft_len": opening,
            "draft_len_schedule": {str(stretch.last): stretch.depth for stretch in stretches},
        }
    return {"context": context, "vllm": vllm, "tensorrt_llm": tensorrt_llm}


def best_stretches(projection: Projection, context: int, depths: Sequence[int]) -> list[Stretch]:
    """Up to the largest batch that fits. Sizes an eighth apart are tried, and each change is then found exactly."""

    @cache
    def best_at(batch: int) -> int:
        return max((0, *depths), key=lambda depth: projection.speedup(context, batch, depth) if depth else 1.0)

    largest = min(LARGEST_BATCH, projection.server.largest_batch(context))

    def last_like(first: int) -> int:
        last = first
        while last < largest:
            probe = min(last + 1 + last // 8, largest, *(batch for batch in projection.batches if batch > last))
            if best_at(probe) != best_at(first):
                between = range(last + 1, probe)
                return last + bisect_left(between, True, key=lambda batch: best_at(batch) != best_at(first))
            last = probe
        return last

    stretches = []
    first = 1
    while first <= largest:
        stretches.append(Stretch(first, last_like(first), best_at(first)))
        first = stretches[-1].last + 1
    return stretches


def schedule_files(found: Mapping[str, Any]) -> dict[str, str]:
    """By name. TensorRT-LLM's is YAML, whose keys can be numbers."""
    files = {}
    if vllm := found["vllm"]:
        files["vllm_schedule.json"] = json.dumps(vllm)
    if tensorrt_llm := found["tensorrt_llm"]:
        pairs = ", ".join(f"{batch}: {depth}" for batch, depth in tensorrt_llm["draft_len_schedule"].items())
        deepest = tensorrt_llm["max_draft_len"]
        files["tensorrt_llm_schedule.yaml"] = f"{{max_draft_len: {deepest}, draft_len_schedule: {{{pairs}}}}}"
    return files
