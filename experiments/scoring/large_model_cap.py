"""`score` within a cap on memory, against the same command with the whole model in memory.

    python -m experiments.scoring.large_model_cap FOLDER > experiments/scoring/results/large_model_cap.json

The model first writes sampled answers, which stay in FOLDER with its packed weights and kernels, so a second launch
skips that. The timed runs have only `lookup` to replay, so nearly all their time is the model's. A draft model is then
replayed on each record. Its drafts are accepted by the target's probabilities, so its rounds show whether those agree.
Keep the machine idle. It needs Linux.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import typer

from mtpsim import load_run
from mtpsim.machine import describe_machine

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def launch(cache: Path, *arguments: object) -> dict[str, float]:
    started = perf_counter()
    command = [sys.executable, "-m", "mtpsim", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=sys.stderr, env={**os.environ, "MTPSIM_CACHE": str(cache)})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"mtpsim {arguments[0]} failed")
    return {
        "seconds": perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_resident_gb": usage.ru_maxrss * 1024 / 1e9,
    }


def rounds_in(folder: Path) -> list[list[tuple[list[int], list[int]]]]:
    return [[(one.drafts, one.tokens) for one in output.rounds] for output in load_run(folder).outputs]


def main(folder: Path, model: str = MODEL, max_memory: str = "2GB", answers: int = 24) -> None:
    cache = folder / "cache"
    written = folder / "answers"
    target = ["--model", model, "--device", "cpu"]
    size = ["--limit", answers, "--max-new-tokens", 256]
    method = ["--temperatures", 0.7, "--drafters", "lookup", "--depths", 1]
    launch(cache, "sweep", *target, *size, *method, "--out", written)
    launch(cache, "cache", "--clear", "records,layers")

    runs: dict[str, dict[str, dict[str, float]]] = {"lookup": {}, "draft": {}}
    rounds = {}
    with TemporaryDirectory(dir=folder) as scratch:
        for way, cap in {"in_memory": [], "capped": ["--max-memory", max_memory]}.items():
            for drafter, more in {"lookup": [], "draft": ["--draft-model", DRAFT_MODEL, "--depths", 4]}.items():
                out = Path(scratch, f"{drafter}-{way}")
                flags = ["--drafters", drafter, *more, *cap, "--no-timing", "--out", out]
                runs[drafter][way] = launch(cache, "score", written, *target, *flags)
                rounds[drafter, way] = rounds_in(out)

    plain = [output for output in load_run(written).outputs if output.drafter == "plain"]
    result = {
        "format": 1,
        "model": model,
        "machine": describe_machine(torch.device("cpu")),
        "max_memory": max_memory,
        "answers": len(plain),
        "answer_tokens": sum(len(output.token_ids) for output in plain),
        "runs": runs,
        "time_ratio": runs["lookup"]["capped"]["seconds"] / runs["lookup"]["in_memory"]["seconds"],
        "same_rounds": {drafter: rounds[drafter, "capped"] == rounds[drafter, "in_memory"] for drafter in runs},
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    typer.run(main)
