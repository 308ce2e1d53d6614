"""The best depth at every batch size, in the forms that vLLM and TensorRT-LLM take."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import msgspec

from mtpsim.projection.answer import Schedules, TensorRtLlmSchedule, VllmSchedule
from mtpsim.projection.results import Projection


class BatchRange(NamedTuple):
    """The batch sizes from `first` to `last`, which share their best depth. 0 is no drafting."""

    first: int
    last: int
    depth: int


class ScheduleFile(NamedTuple):
    engine: str
    name: str
    text: str


def schedules_for(projection: Projection, context: int) -> Schedules:
    """An engine gets None if there is no schedule to give it."""
    ranges = [] if projection.tree else _best_ranges(projection, context, projection.depths)
    if not any(batches.depth for batches in ranges):
        return Schedules(context, None, None)
    return Schedules(context, _for_vllm(ranges), _for_tensorrt_llm(projection, context, ranges))


def _for_vllm(ranges: list[BatchRange]) -> VllmSchedule:
    """As its vllm/v1/spec_decode/dynamic/utils.py reads one: inclusive ranges from batch 1, where a depth may be 0."""
    return VllmSchedule(max(batches.depth for batches in ranges), [list(batches) for batches in ranges])


def _for_tensorrt_llm(projection: Projection, context: int, ranges: list[BatchRange]) -> TensorRtLlmSchedule | None:
    """Its `validate_draft_len_schedule_and_sort` requires the first depth to be `max_draft_len`.

    Its `get_draft_len_for_batch_size` takes a key for the last batch size of a range, and drafts nothing above them.
    """
    first_depth = ranges[0].depth
    if not first_depth:
        return None
    if any(batches.depth > first_depth for batches in ranges):
        ranges = _best_ranges(projection, context, [depth for depth in projection.depths if depth <= first_depth])
    if not ranges[-1].depth:
        ranges = ranges[:-1]
    return TensorRtLlmSchedule(first_depth, {str(batches.last): batches.depth for batches in ranges})


def _best_ranges(projection: Projection, context: int, depths: Sequence[int]) -> list[BatchRange]:
    """Up to the largest batch that fits. Sizes an eighth apart are tried, and each change is then found exactly."""
    largest = projection.largest_batch(context)

    @cache
    def best_at(batch: int) -> int:
        depth, _ = projection.fastest(context, batch, depths)
        return depth

    def last_like(first: int) -> int:
        last = first
        while last < largest:
            probe = min(last + 1 + last // 8, largest, *(batch for batch in projection.batches if batch > last))
            if best_at(probe) != best_at(first):
                between = range(last + 1, probe)
                return last + bisect_left(between, True, key=lambda batch: best_at(batch) != best_at(first))
            last = probe
        return last

    ranges = []
    first = 1
    while first <= largest:
        ranges.append(BatchRange(first, last_like(first), best_at(first)))
        first = ranges[-1].last + 1
    return ranges


def schedule_files(schedules: Schedules) -> list[ScheduleFile]:
    """TensorRT-LLM's is YAML, whose keys can be numbers."""
    files = []
    if schedules.vllm:
        files.append(ScheduleFile("vLLM", "vllm_schedule.json", json.dumps(msgspec.to_builtins(schedules.vllm))))
    if schedule := schedules.tensorrt_llm:
        pairs = ", ".join(f"{batch}: {depth}" for batch, depth in schedule.draft_len_schedule.items())
        text = f"{{max_draft_len: {schedule.max_draft_len}, draft_len_schedule: {{{pairs}}}}}"
        files.append(ScheduleFile("TensorRT-LLM", "tensorrt_llm_schedule.yaml", text))
    return files
