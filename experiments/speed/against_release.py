"""Decoding at batch 1 beside another checkout of mtpsim, such as the last release: its rounds, and its speed.

    python -m experiments.speed.against_release CHECKOUT

Each checkout runs in a process of its own, and they take turns at every answer. Both draft with this checkout's heads.
A process keeps a speed of its own, since its weights lie in other pages of memory, so both are launched several times.
It takes about 5 minutes on two cores, and needs them to itself.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import typer

import mtpsim
from mtpsim.machine import describe_machine
from mtpsim.prompts.sources import gather_prompts

HERE = Path(__file__).resolve().parents[2]
DRAFTERS = ["plain", "mtp", "eagle"]

# It uses only names from the user's docs, which every release has.
WORKER = """
import json, sys, mtpsim
model = mtpsim.Model(device="cpu")
print(json.dumps(mtpsim.__version__), flush=True)
for line in sys.stdin:
    prompt, drafter = json.loads(line)
    output = mtpsim.generate(prompt, drafter, model=model, max_new_tokens=64)
    rounds = [[each.drafts, each.tokens] for each in output.rounds]
    drafting = sum(each.draft_seconds for each in output.rounds)
    print(json.dumps({"rounds": rounds, "seconds": output.seconds, "drafting": drafting}), flush=True)
"""


class Checkout:
    def __init__(self, path: Path, cache: Path, stack: ExitStack) -> None:
        environment = {**os.environ, "PYTHONPATH": str(path.resolve()), "MTPSIM_CACHE": str(cache)}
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


def time_ratio(pairs: list[tuple[Any, Any]]) -> float:
    """Each pair has this checkout's answer, and the other's."""
    return float(sum(ours["seconds"] for ours, _ in pairs) / sum(theirs["seconds"] for _, theirs in pairs))


def compared(launches: list[list[tuple[Any, Any]]]) -> dict[str, Any]:
    pairs = list(chain(*launches))
    return {
        "answers": len(pairs),
        "same_rounds": sum(ours["rounds"] == theirs["rounds"] for ours, theirs in pairs),
        "time_over_the_others": time_ratio(pairs),
        "by_launch": list(map(time_ratio, launches)),
        "drafting_seconds": [sum(answer["drafting"] for answer in side) for side in zip(*pairs, strict=True)],
    }


def main(checkout: Path, launches: int = 4, prompts_a_launch: int = 10) -> None:
    prompts = [prompt.text for prompt in gather_prompts(None, launches * prompts_a_launch)]
    pairs: dict[str, list[list[tuple[Any, Any]]]] = {drafter: [[] for _ in range(launches)] for drafter in DRAFTERS}
    with TemporaryDirectory() as caches:
        for launch in range(launches):
            with ExitStack() as stack:
                ours = Checkout(HERE, Path(caches, "ours"), stack)
                theirs = Checkout(checkout, Path(caches, "theirs"), stack)
                for side, drafter in product((ours, theirs) if launch % 2 else (theirs, ours), DRAFTERS):
                    side.answer(prompts[0], drafter)  # it loads the weights and compiles the kernels
                for (index, prompt), drafter in product(enumerate(prompts[launch::launches]), DRAFTERS):
                    order = (ours, theirs) if index % 2 else (theirs, ours)
                    answers = {side: side.answer(prompt, drafter) for side in order}
                    pairs[drafter][launch].append((answers[ours], answers[theirs]))
    results = {
        "format": 1,
        "machine": describe_machine(mtpsim.Model(device="cpu").device),
        "other_version": theirs.version,
        "drafters": {drafter: compared(by_launch) for drafter, by_launch in pairs.items()},
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
