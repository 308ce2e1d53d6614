"""The batch scheduler: many sequences share each pass of the target, and a new one starts whenever one ends."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

from mtpsim.targets.base import Cache, Pass, Runner
from mtpsim.targets.model import Model

T = TypeVar("T")
Feed = tuple[Sequence[int], Cache]
STARTED_AT_ONCE = 8  # a new sequence brings its whole prompt, and no pass should be long


class Job(NamedTuple, Generic[T]):
    steps: Generator[Feed, Pass, T]  # it yields the tokens to run, is sent their pass, and returns its result
    cache_bytes: int


def memory_budget(target: Model, on_cpu: int, gpu_share: float = 1 / 3) -> int:
    """The bytes that a batch may take. On a GPU that is a share of what the weights leave free.

    The usual share is for caches, of which each step makes a padded copy.
    """
    if target.device.type != "cuda":
        return on_cpu
    device = target.runner.device  # this loads the weights
    free, _ = torch.cuda.mem_get_info(device)
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(gpu_share * (free + reusable))


def run_jobs(runner: Runner, jobs: Iterable[Job[T]], widest: int, most_bytes: float) -> Iterator[T]:
    """Each job's result, as it ends.

    At most `widest` run at once, and their caches fit `most_bytes` if one alone does.
    """
    waiting, running = iter(jobs), list[tuple[Job[T], Feed]]()
    upcoming = next(waiting, None)
    while upcoming or running:
        resumed: list[tuple[Job[T], Pass | None]] = []
        if running:
            passes = runner.forward_batch([feed for _, feed in running])
            resumed += [(job, result) for (job, _), result in zip(running, passes, strict=True)]
        for _ in range(min(widest - len(resumed), STARTED_AT_ONCE)):
            if upcoming is None or (
                resumed and upcoming.cache_bytes + sum(job.cache_bytes for job, _ in resumed) > most_bytes
            ):
                break
            resumed.append((upcoming, None))
            upcoming = next(waiting, None)
        running, ended = [], []
        for job, result in resumed:
            try:
                running.append((job, next(job.steps) if result is None else job.steps.send(result)))
            except StopIteration as ending:
                ended.append(ending.value)
        yield from ended  # only now, since the caller may use the runner, whose next pass can overwrite this one
