"""Continuous batching: sequences share each step, and a waiting one takes the place of each that ends."""

import math
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import torch

from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.sequence import Sequence
from mtpsim.engine.step import step
from mtpsim.policy import NO_DRAFTS, DraftPolicy
from mtpsim.targets.model import Model

S = TypeVar("S", bound=Sequence)
MOST_PENDING = 512  # tokens. A step takes in no further prompt once it has this many to run.


class Scheduler(Generic[S]):
    """It takes a sequence from `waiting` only when there is room, so an iterator may make each as it is asked for."""

    def __init__(
        self,
        target: Model,
        waiting: Iterable[S],
        batch: int,
        drafter: BaseDrafter | None = None,
        policy: DraftPolicy = NO_DRAFTS,
        most_bytes: float = math.inf,
    ) -> None:
        """At most `batch` run at once, and none joins once their caches take `most_bytes`."""
        self._target = target
        self._waiting = iter(waiting)
        self._batch = batch
        self._drafter = drafter
        self._policy = policy
        self._most_bytes = most_bytes
        self.running: list[S] = []

    def step(self) -> list[S]:
        """Fill the batch and take a step. Returns the sequences that have ended."""
        while self._has_room() and (sequence := next(self._waiting, None)) is not None:
            if sequence.is_finished:  # its first token ended it
                return [sequence]
            self.running.append(sequence)
        if self.running:
            step(self._target, self.running, self._drafter, self._policy)
        finished = [sequence for sequence in self.running if sequence.is_finished]
        self.running = [sequence for sequence in self.running if not sequence.is_finished]
        return finished

    def __iter__(self) -> Iterator[S]:
        """Each sequence as it ends, until none is left."""
        while (finished := self.step()) or self.running:
            yield from finished

    def _has_room(self) -> bool:
        if len(self.running) == self._batch:
            return False
        prompt_tokens = sum(len(sequence.pending) - 1 for sequence in self.running)
        cache_bytes = sum(self._target.cache_bytes(sequence.capacity) for sequence in self.running)
        return not self.running or (prompt_tokens < MOST_PENDING and cache_bytes < self._most_bytes)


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
