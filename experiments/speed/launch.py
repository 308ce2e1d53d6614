"""Time `mtpsim generate` from launch to its first token, and take its peak memory.

    python -m experiments.speed.launch > experiments/speed/results/launch.json

The first launch has an empty cache folder, so it compiles the kernels. The model is downloaded beforehand.
"""

import json
import os
import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import typer

from mtpsim.machine import describe_machine
from mtpsim.targets.model import Model

ARGUMENTS = ["generate", "Why is the sea salty?", "--drafter", "mtp", "--max-new-tokens", "128", "--device", "cpu"]


def launch(cache: str) -> dict[str, float]:
    command = [sys.executable, "-m", "mtpsim", *ARGUMENTS]
    started = perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "MTPSIM_CACHE": cache})
    assert process.stdout is not None
    process.stdout.read(1)
    seconds = perf_counter() - started
    process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("mtpsim generate failed")
    return {"first_token_seconds": seconds, "peak_gib": usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)}


def main(launches: int = 5) -> None:
    model = Model().identity
    with TemporaryDirectory() as cache:
        first, *later = (launch(cache) for _ in range(1 + launches))
    usual = {name: median(launch[name] for launch in later) for name in first}
    about = {"format": 1, "model": model, "machine": describe_machine(torch.device("cpu")), "arguments": ARGUMENTS}
    print(json.dumps(about | {"first": first, "later": later, "median_of_later": usual}, indent=2))


if __name__ == "__main__":
    typer.run(main)
