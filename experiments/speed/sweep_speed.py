"""Time a replayed sweep beside transformers and `--live`, and check its figures against the live ones.

    python -m experiments.speed.sweep_speed FOLDER > experiments/speed/results/sweep_speed.json

It takes about an hour on two cores, on Linux or macOS. After a kill, the same command repeats only the step that
was running. Every sweep starts with an empty cache, so its time includes compiling the kernels.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import typer

import mtpsim
from experiments.resumable import once
from experiments.speed.peers_transformers import stock_generate
from mtpsim.cache import cache_folder
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import gather_prompts
from mtpsim.targets.hf.modules import load_module

NEW_TOKENS = 128


def timed(*arguments: object, cache: Path | None = None) -> dict[str, float]:
    """With an empty cache folder, unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        cache = cache or Path(empty)
        if (cache_folder() / "prompts").exists():  # a download is not part of the job
            shutil.copytree(cache_folder() / "prompts", cache / "prompts", dirs_exist_ok=True)
        command = [sys.executable, "-m", "mtpsim", *map(str, arguments)]
        started = perf_counter()
        process = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"MTPSIM_CACHE": str(cache)})
        _, status, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - started
    if status:
        sys.exit(f"error: {' '.join(command)} failed")
    return {"seconds": seconds, "peak_gib": usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)}


def transformers_run(prompts: list[mtpsim.Prompt]) -> dict[str, Any]:
    """One plain `generate` call for each prompt, in the dtype that is faster on the first. Loading is not timed."""
    model = mtpsim.Model(device="cpu")
    encoded = [encode_text(model, prompt.text) for prompt in prompts]
    modules = {name: load_module(model.checkpoint, dtype=getattr(torch, name)) for name in ("float32", "bfloat16")}

    def seconds(dtype: str, texts: list[list[int]], new_tokens: int) -> float:
        started = perf_counter()
        for text in texts:
            stock_generate(modules[dtype], model, text, new_tokens)
        return perf_counter() - started

    # The trial has prompt and answer in about the proportion of the whole set.
    trial = [[token for text in encoded for token in text][: sum(map(len, encoded)) // len(encoded) // 4] + encoded[0]]
    dtype = min(modules, key=lambda name: min(seconds(name, trial, NEW_TOKENS // 4) for _ in range(2)))
    return {"dtype": dtype, "seconds": seconds(dtype, encoded, NEW_TOKENS)}


def agreement(replayed: mtpsim.Run, live: mtpsim.Run) -> dict[str, Any]:
    pairs = [(ours, real) for ours, real in zip(replayed.results, live.results, strict=True) if ours["depth"]]
    outputs = [(ours, real) for ours, real in zip(replayed.outputs, live.outputs, strict=True) if ours.depth]
    errors: dict[str, list[float]] = {}
    for ours, real in pairs:
        errors.setdefault(ours["drafter"], []).append(ours["speedup"] / real["speedup"] - 1)

    def rounds(output: mtpsim.Output) -> list[Any]:
        return [(latest.tokens, latest.proposed, latest.rejected) for latest in output.rounds]

    return {
        "outputs": len(outputs),
        "outputs_with_the_same_rounds": sum(rounds(ours) == rounds(real) for ours, real in outputs),
        "largest_length_error": max(abs(a["acceptance_length"] / b["acceptance_length"] - 1) for a, b in pairs),
        "largest_speedup_error": max(abs(error) for by_depth in errors.values() for error in by_depth),
        "speedup_errors_by_depth": errors,
    }


def main(folder: Path, prompts: str = "spec-bench", every: int = 10, live_every: int = 3) -> None:
    """`--live-every N` decodes only one in N of the prompts live. All of them would take longer still."""
    folder.mkdir(parents=True, exist_ok=True)
    chosen = gather_prompts(prompts, every=every)

    def sweep(name: str, *flags: object) -> Any:
        def measure() -> dict[str, float]:
            shutil.rmtree(folder / name, ignore_errors=True)
            return timed(
                "sweep",
                "--device",
                "cpu",
                "--depths",
                "1-8",
                "--max-new-tokens",
                NEW_TOKENS,
                "--out",
                folder / name,
                *flags,
            )

        return once(folder / f"{name}.json", measure)

    part = ["--prompts", prompts, "--every", every * live_every]
    results = {
        "replay": sweep("replay", "--prompts", prompts, "--every", every),
        "replay_part": sweep("replay_part", *part),
        "live_part": sweep("live_part", *part, "--live"),
        "built_in_6": sweep("built_in_6", "--limit", 6),
        "built_in_60": sweep("built_in_60", "--limit", 60),
        "report": once(folder / "report.json", lambda: timed("report", folder / "replay")),
        "help": once(folder / "help.json", lambda: timed("--help")),
        # Last, since a child's peak memory starts from this process's.
        "transformers": once(folder / "transformers.json", lambda: transformers_run(chosen)),
    }

    def ratio(top: str, bottom: str, of: str = "seconds") -> float:
        return float(results[top][of] / results[bottom][of])

    ratios = {
        "replay_over_transformers": ratio("replay", "transformers"),
        "live_over_replay_on_the_part": ratio("live_part", "replay_part"),
        "time_for_10x_prompts": ratio("built_in_60", "built_in_6"),
        "memory_for_10x_prompts": ratio("built_in_60", "built_in_6", "peak_gib"),
    }
    replayed = mtpsim.load_run(folder / "replay_part")
    live = mtpsim.load_run(folder / "live_part")
    about = {"format": 1, "model": live.about["request"]["model"], "machine": live.about["machine"]}
    counts = {"prompts": len(chosen), "prompts_in_the_part": len(chosen[::live_every])}
    measured = {
        "seconds": {name: step["seconds"] for name, step in results.items()},
        "peak_gib": {name: results[name]["peak_gib"] for name in ("replay", "built_in_6", "built_in_60")},
        "transformers_dtype": results["transformers"]["dtype"],
    }
    print(json.dumps({**about, **counts, **measured, **ratios, "agreement": agreement(replayed, live)}, indent=2))


if __name__ == "__main__":
    typer.run(main)
