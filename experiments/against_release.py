"""Decoding at batch 1 beside another checkout of mtpsim, such as the last release: its rounds, and its speed.

    python experiments/against_release.py CHECKOUT > experiments/results/against_release.json

Each checkout runs in a process of its own, and they take turns at every answer. Both draft with this checkout's heads.
It takes about 3 minutes on two cores, and needs them to itself.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import typer

import mtpsim
from mtpsim.machine import describe_machine
from mtpsim.prompts.sources import gather_prompts

HERE = Path(__file__).resolve().parent.parent
DRAFTERS = ["plain", "lookup", "mtp", "eagle"]
RESAMPLES = 2000

# It uses only names from the user's docs, which every release has.
WORKER = """
import json, sys, mtpsim
model = mtpsim.Model(device="cpu")
print(json.dumps(mtpsim.__version__), flush=True)
for line in sys.stdin:
    prompt, drafter = json.loads(line)
    output = mtpsim.generate(prompt, drafter, model=model, max_new_tokens=64)
    rounds = [[each.drafts, each.tokens] for each in output.rounds]
    print(json.dumps({"rounds": rounds, "seconds": output.seconds}), flush=True)
"""


class Checkout:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        cache = stack.enter_context(TemporaryDirectory())
        environment = {**os.environ, "PYTHONPATH": str(path.resolve()), "MTPSIM_CACHE": cache}
        process = subprocess.Popen(
            [sys.executable, "-c", WORKER],
            cwd=path,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._process = stack.enter_context(process)
        self.version = self._read()

    def answer(self, prompt: str, drafter: str) -> Any:
        head = HERE / "mtpsim/data/heads" / drafter
        print(json.dumps([prompt, str(head) if head.is_dir() else drafter]), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> Any:
        assert self._process.stdout is not None
        return json.loads(self._process.stdout.readline())


def compared(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Each pair has this checkout's answer, and the other's."""
    seconds = np.array([[ours["seconds"], theirs["seconds"]] for ours, theirs in pairs])
    picks = np.random.default_rng(0).integers(len(pairs), size=(RESAMPLES, len(pairs)))
    resampled = seconds[picks].sum(1)
    return {
        "answers": len(pairs),
        "same_rounds": sum(ours["rounds"] == theirs["rounds"] for ours, theirs in pairs),
        "time_over_the_others": seconds[:, 0].sum() / seconds[:, 1].sum(),
        "ci95": np.quantile(resampled[:, 0] / resampled[:, 1], [0.025, 0.975]).tolist(),
    }


def main(checkout: Path, limit: int = 24) -> None:
    prompts = [prompt.text for prompt in gather_prompts(None, limit)]
    pairs: dict[str, list[tuple[Any, Any]]] = {drafter: [] for drafter in DRAFTERS}
    with ExitStack() as stack:
        ours = Checkout(HERE, stack)
        theirs = Checkout(checkout, stack)
        for side, drafter in product((ours, theirs), DRAFTERS):
            side.answer(prompts[0], drafter)  # it compiles the kernels
        for (index, prompt), drafter in product(enumerate(prompts), DRAFTERS):
            order = (ours, theirs) if index % 2 else (theirs, ours)
            answers = {side: side.answer(prompt, drafter) for side in order}
            pairs[drafter].append((answers[ours], answers[theirs]))
    results = {
        "format": 1,
        "machine": describe_machine(mtpsim.Model(device="cpu").device),
        "other_version": theirs.version,
        "drafters": {drafter: compared(own) for drafter, own in pairs.items()},
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
