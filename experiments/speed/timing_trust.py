"""How far speedups can be trusted: beside a busy process, and as a replay estimates them.

    python -m experiments.speed.timing_trust FOLDER > experiments/speed/results/timing_trust.json

It takes about 10 minutes on two cores, and needs them to itself. After a kill, the same command goes on.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer

import mtpsim
from experiments.resumable import once
from mtpsim.machine import describe_machine

SWEEPS = 5
SIZE: dict[str, Any] = {"limit": 6, "max_new_tokens": 64}


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def speedups(out: Path, command: Callable[..., mtpsim.Run], busy: bool) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    with busy_core() if busy else nullcontext():
        rows = command(out=out).results
    return {
        f"{row['drafter']}, depth {row['depth']}, batch {row['batch']}": row["speedup"] for row in rows if row["depth"]
    }


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = mtpsim.Model(device="cpu")
    compare = partial(mtpsim.compare, ["mtp", "draft", "lookup"], model=model, **SIZE)
    sweep = partial(mtpsim.sweep, ["mtp"], model=model, depths="1-8", batch=[1, 4], **SIZE)

    def run(name: str, command: Callable[..., mtpsim.Run], busy: bool = False) -> Any:
        return once(folder / f"{name}.json", partial(speedups, folder / name, command, busy))

    sweeps = [
        {"estimated": run(f"replay-{turn}", sweep), "live": run(f"live-{turn}", partial(sweep, live=True))}
        for turn in range(SWEEPS)
    ]
    idle = run("idle", compare)
    busy = run("busy", compare, busy=True)

    methods = list(sweeps[0]["live"])
    estimated = np.array([[pair["estimated"][method] for method in methods] for pair in sweeps])
    live = np.array([[pair["live"][method] for method in methods] for pair in sweeps])
    errors = estimated.mean(0) / live.mean(0) - 1
    results = {
        "format": 2,
        "machine": describe_machine(model.device),
        "idle": idle,
        "busy": busy,
        "busy_over_idle": {key: busy[key] / idle[key] for key in idle},
        "same_ranking": sorted(idle, key=idle.get) == sorted(busy, key=busy.get),
        "sweeps": sweeps,
        "errors_of_the_means": dict(zip(methods, errors.tolist(), strict=True)),
        "largest_error_of_each_sweep": np.abs(estimated / live - 1).max(1).tolist(),
        "largest_spread_between_live_sweeps": (live.max(0) / live.min(0) - 1).max(),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
