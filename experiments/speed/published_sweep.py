"""What a sweep of depths 1-8 costs for a head in a published format, beside the recording that it replays.

    python -m experiments.speed.published_sweep HEAD MODEL > experiments/speed/results/published_sweep.json

served_head.py leaves such a head in FOLDER/exported. Keep the machine idle.
"""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import typer

import mtpsim
from mtpsim.drafters.choice import choose_drafters
from mtpsim.engine.answer import Request
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.policy import DraftPolicy
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import gather_prompts
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.store import TraceStore
from mtpsim.settings import Settings

NEW_TOKENS = 128
DEPTHS = range(1, 9)


def main(head: str, model: str, prompts: str = "spec-bench", every: int = 10) -> None:
    keep_freed_memory()
    target, (drafter,) = choose_drafters([head], model)  # its trial loads the weights, and compiles the kernels
    chosen = gather_prompts(prompts, every=every)
    settings = Settings(max_new_tokens=NEW_TOKENS)
    requests = [Request(encode_text(target, prompt.text), 0, settings) for prompt in chosen]
    with TemporaryDirectory() as scratch:
        os.environ["MTPSIM_CACHE"] = scratch
        started = perf_counter()
        traces = list(TraceStore(target, [drafter.needs]).traces(requests))
        recorded = perf_counter()
        for trace in traces:
            replay_rounds(drafter, trace, [DraftPolicy(depth) for depth in DEPTHS])
        replayed = perf_counter()
        mtpsim.sweep(
            [drafter], chosen, model=target, depths=DEPTHS, max_new_tokens=NEW_TOKENS, out=Path(scratch, "run")
        )
        seconds = {"recording": recorded - started, "replay": replayed - recorded, "sweep": perf_counter() - replayed}
    about = {"format": 1, "model": target.identity, "machine": describe_machine(target.device), "prompts": len(chosen)}
    shares = {f"{name}_over_recording": seconds[name] / seconds["recording"] for name in ("replay", "sweep")}
    print(json.dumps({**about, "seconds": seconds, **shares}, indent=2))


if __name__ == "__main__":
    typer.run(main)
