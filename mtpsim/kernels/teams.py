"""Work for several cores that never wait for each other, where kernels would meet hundreds of times a pass."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numba

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _pool(teams: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(teams, initializer=numba.set_num_threads, initargs=(threads,))


def in_teams(
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], costs: Sequence[float], least: int
) -> list[Result]:
    """`work(items)`, shared evenly among as many teams of threads as have `least` items each."""
    threads = numba.get_num_threads()
    teams = max(
        count for count in range(1, threads + 1) if count == 1 or (threads % count == 0 and count * least <= len(items))
    )
    if teams == 1 or numba.threading_layer() == "workqueue":  # that one takes no calls from two threads
        return work(items)
    shares, loads = [list[int]() for _ in range(teams)], [0.0] * teams
    for index in sorted(range(len(items)), key=lambda index: -costs[index]):
        shares[team := loads.index(min(loads))].append(index)
        loads[team] += costs[index]
    done = _pool(teams, threads // teams).map(work, ([items[index] for index in share] for share in shares))
    placed = {
        index: one for share, own in zip(shares, done, strict=True) for index, one in zip(share, own, strict=True)
    }
    return [placed[index] for index in range(len(items))]
