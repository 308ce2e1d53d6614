"""Time plain decoding beside transformers' `generate`, and a verifying pass beside a plain step.

python experiments/plain_speed.py > experiments/results/plain_speed.json
"""

import json
import statistics
from time import perf_counter
from typing import Any

import torch
import typer
from peers_transformers import stock_generate

import mtpsim
from mtpsim.machine import describe_machine
from mtpsim.prompts import gather_prompts
from mtpsim.settings import DEFAULT_MODEL
from mtpsim.targets.reference import load_module


def against_transformers(model: mtpsim.Model, prompts: int, new_tokens: int) -> dict[str, Any]:
    modules = {name: load_module(model.checkpoint, dtype=getattr(torch, name)) for name in ("float32", "bfloat16")}
    for module in modules.values():
        stock_generate(module, model.tokenizer.encode_prompt("Warm up."), 4)
    answers: dict[str, list[tuple[list[int], float]]] = {name: [] for name in ("mtpsim", *modules)}
    for prompt in gather_prompts(None, prompts):
        ours = mtpsim.generate(prompt.text, "plain", model=model, max_new_tokens=new_tokens)
        answers["mtpsim"].append((ours.token_ids, sum(one.seconds for one in ours.rounds)))
        for name, module in modules.items():
            theirs = stock_generate(module, model.tokenizer.encode_prompt(prompt.text), new_tokens)
            answers[name].append((theirs.tokens, theirs.seconds))
    speeds = {name: sum(len(t) - 1 for t, _ in own) / sum(s for _, s in own) for name, own in answers.items()}
    return {
        "prompts": prompts,
        "max_new_tokens": new_tokens,
        "tokens_per_second": speeds,
        "speedup_over_faster_dtype": speeds["mtpsim"] / max(speeds[name] for name in modules),
        "same_tokens_as_float32": {
            name: sum(a == b for (a, _), (b, _) in zip(own, answers["float32"], strict=True))
            for name, own in answers.items()
        },
    }


def pass_costs(model: mtpsim.Model, context: int = 256, repeats: int = 100) -> dict[str, Any]:
    runner, tokens = model.runner, model.tokenizer.encode(" ".join(prompt.text for prompt in gather_prompts(None)))
    seconds: dict[int, list[float]] = {rows: [] for rows in (1, 2, 3, 4, 6, 9, 17)}
    cache = runner.new_cache(context + max(seconds))
    runner.forward(tokens[:context], cache, scored=1)
    for _ in range(repeats):
        for rows, times in seconds.items():
            cache.truncate(context)
            started = perf_counter()
            runner.forward(tokens[context : context + rows], cache, scored=rows)
            times.append(perf_counter() - started)
    medians = {rows: statistics.median(times) for rows, times in seconds.items()}
    return {
        "context": context,
        "plain_step_seconds": medians[1],
        "cost_by_drafts": {rows - 1: median / medians[1] for rows, median in medians.items()},
    }


def main(model: str = DEFAULT_MODEL, prompts: int = 6, max_new_tokens: int = 64) -> None:
    target = mtpsim.Model(model, runner="tuned")
    results = {"verifying": pass_costs(target), "plain": against_transformers(target, prompts, max_new_tokens)}
    about = {"format": 1, "model": target.checkpoint.identity(), "machine": describe_machine(target.device)}
    print(json.dumps(about | results, indent=2))


if __name__ == "__main__":
    typer.run(main)
