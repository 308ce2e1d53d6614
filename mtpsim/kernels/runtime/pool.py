"""The helper threads of a program. The calling thread works too, and never waits for a helper to arrive.

An OpenMP team ends each call at a barrier. Beside a busy process that costs a time slice, which is several times a
head's whole draft step.
"""

import ctypes
import itertools
import sys
import threading
from typing import Any

import numpy as np
import torch

from mtpsim.kernels.runtime.workers import take_part

_GIVE_WAY = ctypes.cast(
    ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield,
    ctypes.c_void_p,
).value
_numbers = itertools.count(1)
_latest = np.zeros(16, np.int64)


class _Helper(threading.Thread):
    def __init__(self, worker: int) -> None:
        super().__init__(name=f"mtpsim-helper-{worker}", daemon=True)
        self._worker = worker
        self._asleep = threading.Lock()
        self._job: tuple[Any, ...] = ()  # it keeps the job's arrays alive for a helper that comes late
        self._asleep.acquire()
        self.start()

    def offer(self, job: tuple[Any, ...]) -> None:
        self._job = job
        if self._asleep.locked():
            self._asleep.release()

    def run(self) -> None:
        while self._asleep.acquire():
            take_part(self._worker, *self._job)


_helpers: list[_Helper] = []


def run_stages(stages: np.ndarray, workspace: np.ndarray, rows: int) -> None:
    """On as many threads as torch uses, which counts physical cores and obeys OMP_NUM_THREADS."""
    workers = torch.get_num_threads()
    counts = np.zeros((workers + 1, len(stages) + 16), np.int64)  # the spare columns keep rows on separate cache lines
    job = stages, workspace, rows, counts, _latest, next(_numbers), _GIVE_WAY
    while len(_helpers) < workers - 1:
        _helpers.append(_Helper(len(_helpers) + 1))
    for helper in _helpers[: workers - 1]:
        helper.offer(job)
    take_part(0, *job)
