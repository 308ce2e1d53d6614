"""One OpenVINO GenAI pipeline, which peers_openvino.py starts with OpenVINO's own Python and its telemetry off.

Its argument says how to run. Each line of its input is a batch of prompts with a limit, and gets one line of output.
"""

import json
import os
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai as genai  # type: ignore[import-not-found]

REQUEST_NUMBERS = count()
PROMPT_TOKENS_AT_ONCE = 2**15  # so that a batch's prompts are all read before any of them decodes


class Received(genai.StreamerBase):  # type: ignore[misc]
    """The tokens of one answer, and when they came."""

    def __init__(self, started: float) -> None:
        super().__init__()
        self._started = started
        self.tokens: list[int] = []
        self.arrivals: list[tuple[float, int]] = []

    def write(self, tokens: int | list[int]) -> Any:
        self.tokens += [tokens] if isinstance(tokens, int) else tokens
        self.arrivals.append((perf_counter() - self._started, len(self.tokens)))
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def as_tensor(prompt: list[int]) -> Any:
    return openvino.Tensor(np.array([prompt], np.int64))


def decode_paged(pipeline: Any, prompts: list[list[int]], config: Any) -> list[Received]:
    started = perf_counter()
    answers = [Received(started) for _ in prompts]
    handles = [pipeline.add_request(next(REQUEST_NUMBERS), as_tensor(prompt), config) for prompt in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        for answer, handle in zip(answers, handles, strict=True):
            tokens = []
            while handle.can_read():
                tokens += [token for output in handle.read().values() for token in output.generated_ids]
            if tokens:
                answer.write(tokens)
    return answers


def decode_unpaged(pipeline: Any, prompts: list[list[int]], config: Any) -> list[Received]:
    (prompt,) = prompts
    answer = Received(perf_counter())
    pipeline.generate(as_tensor(prompt), config, answer)
    return [answer]


def pipeline_for(way: dict[str, Any]) -> tuple[Any, Callable[..., list[Received]]]:
    properties = {"INFERENCE_NUM_THREADS": way["threads"], **way["properties"]}
    if "ATTENTION_BACKEND" in properties:
        return genai.LLMPipeline(way["model"], "CPU", **properties), decode_unpaged
    if "draft" in way:
        properties["draft_model"] = genai.draft_model(way["draft"], "CPU", **properties)
    elif "generation" in way:
        properties["prompt_lookup"] = True
    scheduling = genai.SchedulerConfig()
    scheduling.max_num_batched_tokens = PROMPT_TOKENS_AT_ONCE
    return genai.ContinuousBatchingPipeline(way["model"], scheduling, "CPU", properties), decode_paged


def main(way: dict[str, Any]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the library prints stays out of the replies
    pipeline, decode = pipeline_for(way)
    config = genai.GenerationConfig(Path(way["model"], "generation_config.json"))
    config.update_generation_config(do_sample=False, max_new_tokens=1, **way.get("generation", {}))
    for line in sys.stdin:
        prompts, config.max_new_tokens = json.loads(line)
        answers = decode(pipeline, prompts, config)
        streams = [(answer.tokens, answer.arrivals, len(answer.arrivals) - 1) for answer in answers]
        print(json.dumps(streams), file=replies, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
