"""Time `mtpsim score` beside the bare prompt passes over the same tokens. Run it on an idle machine.

    python -m experiments.scoring.score_speed FOLDER > experiments/scoring/results/score_speed.json

The answers are written first, and kept in FOLDER. `score` starts with an empty cache, so its time includes compiling
the kernels, and it reads the answers as text. Half of the passes are timed before it and half after. What a first
launch spends on compiling and on packing the weights is found apart, from one answer scored twice.
"""

import json
import tempfile
from pathlib import Path
from time import perf_counter

import typer

import mtpsim
from experiments.speed.sweep_speed import NEW_TOKENS, timed
from mtpsim.machine import describe_machine
from mtpsim.prompts.encoding import encode_text

MOST_RATIO = 1.25
SPARE_SECONDS = 20


def passes(model: mtpsim.Model, texts: list[list[int]]) -> float:
    model.runner.forward(texts[0], model.runner.new_cache(len(texts[0])), scored=1)  # loading is no part of the time
    started = perf_counter()
    for text in texts:
        model.runner.forward(text, model.runner.new_cache(len(text)), scored=1)
    return perf_counter() - started


def main(folder: Path, prompts: str = "spec-bench", every: int = 2) -> None:
    model = mtpsim.Model()
    outputs = mtpsim.sweep(
        [], prompts, every=every, model=model, max_new_tokens=NEW_TOKENS, out=folder / "answers"
    ).outputs
    rows = [{"prompt": output.prompt, "category": output.category, "response": output.text} for output in outputs]
    log = folder / "answers.jsonl"
    log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    texts = [encode_text(model, output.prompt) + output.token_ids for output in outputs]

    seconds = passes(model, texts[::2])
    with tempfile.TemporaryDirectory() as out:
        score = timed("score", log, "--drafters", "mtp", "--depths", "1-8", "--out", out)
    seconds += passes(model, texts[1::2])
    with tempfile.TemporaryDirectory() as scratch:
        one = ["score", log, "--limit", 1, "--drafters", "mtp", "--no-timing"]
        first, second = (
            timed(*one, "--max-new-tokens", tokens, "--out", Path(scratch, str(tokens)), cache=Path(scratch, "cache"))
            for tokens in (8, 9)  # so that the second has no record either
        )
    results = {
        "format": 1,
        "model": model.name,
        "machine": describe_machine(model.device),
        "answers": len(texts),
        "tokens": sum(map(len, texts)),
        "answer_tokens": sum(len(output.token_ids) for output in outputs),
        "prompt_pass_seconds": seconds,
        "score": score,
        "first_launch_seconds": first["seconds"] - second["seconds"],
        "ratio": score["seconds"] / seconds,
        "allowed_seconds": MOST_RATIO * seconds + SPARE_SECONDS,
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
