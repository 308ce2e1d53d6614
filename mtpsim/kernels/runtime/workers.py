"""How threads work through a program's stages, without going back to Python between them.

Each stage's tasks are dealt into a lane for each worker. A worker empties its own lane, then helps with the others,
and only ever waits for tasks that another has begun. So a thread that comes late, or never, holds nobody up.
While it waits, it fetches the weights that it will need next, which keeps memory busy from one product to the next.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mtpsim.kernels.runtime.compiler import kernel
from mtpsim.kernels.runtime.cpu import INSTRUCTION_SET
from mtpsim.kernels.runtime.tile import I64, call, fetch

# A stage has TASKS tasks for every ROWS rows. The next product's weights lie at WEIGHTS, in PARTS of PART_BYTES.
FUNCTION, TASKS, ROWS, WEIGHTS, PARTS, PART_BYTES, ARGUMENTS = range(7)
FETCHED_BYTES = 2**18  # half of a small second-level cache
PATIENCE = 2000  # looks at the count, after which a worker offers its core to other threads
LINGER = 2000  # offers of its core, about a millisecond on an idle one, before a helper with no job goes to sleep


@intrinsic
def _add(_typing: Any, address: Any, amount: Any) -> Any:
    """Atomically, to an int64. Returns what it held before."""

    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        return b.atomic_rmw("add", b.inttoptr(args[0], I64.as_pointer()), args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def _read(_typing: Any, address: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> Any:
        return b.load_atomic(b.inttoptr(args[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _pause(_typing: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, _args: Any) -> None:
        if INSTRUCTION_SET in ("AVX2", "AVX-512"):
            call(b, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def _invoke(_typing: Any, function: Any, arguments: Any, workspace: Any, rows: Any, index: Any) -> Any:
    def emit(_context: Any, b: Any, _signature: Any, args: Any) -> None:
        b.call(b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()), args[1:])

    return types.void(*[types.int64] * 5), emit


@kernel(forceinline=True)
def _wait(looks: int, give_way: int) -> int:
    if looks < PATIENCE:
        _pause()
    else:
        _invoke(give_way, 0, 0, 0, 0)
    return looks + 1


@kernel()
def _work(worker: int, workers: int, stages: Any, workspace: int, rows: int, counts: Any, give_way: int) -> int:
    """counts[lane, stage] is the tasks taken, and the last row holds the number finished. Returns the number in all."""
    finished = counts[workers].ctypes.data
    due = 0
    weights = 0
    fetched = 0
    last = 0
    for index in range(len(stages)):
        stage = stages[index]
        looks = 0
        if stage[WEIGHTS] != weights:
            weights = stage[WEIGHTS]
            fetched = weights + stage[PARTS] * worker // workers * stage[PART_BYTES]
            last = fetched + min(FETCHED_BYTES, stage[PARTS] * stage[PART_BYTES] // workers)
        while _read(finished) < due:
            if fetched < last:
                for line in range(8):
                    fetch(fetched + 64 * line)
                fetched += 512
            else:
                looks = _wait(looks, give_way)

        tasks = stage[TASKS] * ((rows + stage[ROWS] - 1) // stage[ROWS])
        done = 0
        for turn in range(workers):
            lane = (worker + turn) % workers
            first = tasks * lane // workers
            taken = counts[lane, index:].ctypes.data
            size = tasks * (lane + 1) // workers - first
            while _read(taken) < size:
                task = _add(taken, 1)
                if task >= size:
                    break
                _invoke(stage[FUNCTION], stage[ARGUMENTS:].ctypes.data, workspace, rows, first + task)
                done += 1
        if done:
            _add(finished, done)
        due += tasks
    return due


@kernel()
def take_part(
    worker: int, stages: Any, workspace: Any, rows: int, counts: Any, latest: Any, number: int, give_way: int
) -> None:
    """One worker's share of job `number`. `counts` starts as zeros, with a row for each worker and one more.

    Worker 0 announces the job in `latest`, and returns when all of it is done. The others return once a later job is
    announced, or when they have waited long enough for one.
    """
    workers = len(counts) - 1
    announced = latest.ctypes.data
    if worker == 0:
        _add(announced, number - _read(announced))
    tasks = _work(worker, workers, stages, np.int64(workspace.ctypes.data), rows, counts, give_way)
    if worker == 0:
        looks = 0
        while _read(counts[workers].ctypes.data) < tasks:
            looks = _wait(looks, give_way)
        return
    for _ in range(LINGER):
        if _read(announced) > number:
            break
        _invoke(give_way, 0, 0, 0, 0)
