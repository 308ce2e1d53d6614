"""Train every variant of the head on a small target, measure each, and draw the figures of docs/findings.md.

    python -m experiments.findings.claims FOLDER    # goes on after a kill
    python -m experiments.findings.claims           # only redraws, from results/claims/measured.json
    python -m experiments.findings.claims FOLDER --no-training    # only finds how much those counts' answers copy

It ends by timing the heads' work on a prompt, so keep the machine idle then.
"""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer

import mtpsim
from experiments.findings.claims_figures import MEASURED, draw
from experiments.findings.claims_variants import CONTINUED, EPOCHS, GLM_DEPTH, SAMPLED, SMALL_MODEL, TOKENS, VARIANTS
from mtpsim.drafters.choice import choose_drafters
from mtpsim.engine.drafter import Context
from mtpsim.files import write_bytes
from mtpsim.heads.store import StoredHead
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import describe_source, gather_prompts
from mtpsim.training.corpus import Corpus

NEW_TOKENS = 128
SHARES = 2
TIMED_TOKENS = 800
MEASUREMENTS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "greedy": ([*VARIANTS, *CONTINUED], {"depths": 5}),
    "sampled_drafts": (SAMPLED, {"depths": GLM_DEPTH, "temperatures": 1}),
    "greedy_drafts": (SAMPLED[:2], {"depths": GLM_DEPTH, "temperatures": 1, "greedy_drafts": True}),
}


@cache
def target() -> mtpsim.Model:
    keep_freed_memory()
    return mtpsim.Model(SMALL_MODEL)


def train(folder: Path, name: str) -> None:
    options = {"drafter": None, "tokens": TOKENS, "epochs": EPOCHS, **(VARIANTS | CONTINUED)[name]}
    parent = folder / "heads/mtp" if name in CONTINUED else None
    record = mtpsim.train(out=folder / "heads" / name, model=target(), from_head=parent, corpus_seed=0, **options)
    print(f"{name}: held-out acceptance length {record['held_out_acceptance_length']:.3f}", flush=True)


def measure(folder: Path, way: str, prompts: list[mtpsim.Prompt], share: int) -> dict[str, list[list[int]]]:
    """For each head and prompt: the tokens, the rounds, whether the answer loops, and the first two on new text."""
    names, settings = MEASUREMENTS[way]
    heads = [folder / "heads" / name for name in names]
    out = folder / "runs" / f"{way}-{share}"
    run = mtpsim.sweep([*heads, "lookup"], prompts, model=target(), max_new_tokens=NEW_TOKENS, out=out, **settings)
    counts: dict[str, list[list[int]]] = {}
    for output in (output for output in run.outputs if output.depth):
        new = [len(latest.tokens) for latest in output.new_text_rounds]
        row = [len(output.token_ids) - 1, len(output.rounds), int(output.loops), sum(new), len(new)]
        counts.setdefault(output.drafter.split(":")[-1], []).append(row)
    return counts


def copied_tokens(folder: Path, prompts: list[mtpsim.Prompt], counts: dict[str, Any]) -> dict[str, list[int | None]]:
    """Of each answer, greedy and sampled. No head is needed, since every head was replayed against the same text.

    An answer counts as that text if `lookup` takes the rounds on it that it took then. Any other gets None.
    """
    depths = [5, GLM_DEPTH]
    out = folder / "runs/answers"
    run = mtpsim.sweep(
        ["lookup"], prompts, model=target(), depths=depths, temperatures=[0, 1], max_new_tokens=NEW_TOKENS, out=out
    )
    copied = {}
    for name, way, setting in (("greedy", "greedy", (5, 0)), ("sampled", "sampled_drafts", (GLM_DEPTH, 1))):
        outputs = [output for output in run.outputs if (output.depth, output.temperature) == setting]
        copied[name] = [
            output.copied_tokens if [len(output.token_ids) - 1, len(output.rounds)] == stored[:2] else None
            for output, stored in zip(outputs, counts[way]["lookup"], strict=True)
        ]
    return copied


def prompt_costs(folder: Path, names: Iterable[str]) -> dict[str, dict[str, float]]:
    """Each head's own cache and its work on a prompt, as shares of the target's."""
    model = target()
    names = list(names)
    _, drafters = choose_drafters([folder / "heads" / name for name in names], model)
    tokens = next(talk.tokens for talk in Corpus(model).first(TOKENS) if len(talk.tokens) > TIMED_TOKENS)
    text = tokens[: TIMED_TOKENS + 1].tolist()
    shares = dict[str, list[float]]()
    for _ in range(9):
        started = model.clock()
        kept = model.runner.new_cache(len(text))
        context = Context(text, model.runner.forward(text[:-1], kept, scored=1).states, kept, len(text), model)
        prompt_pass = model.clock() - started
        for name, drafter in zip(names, drafters, strict=True):
            started = model.clock()
            drafter.new_state(context)
            shares.setdefault(name, []).append((model.clock() - started) / prompt_pass)
    designs = {name: StoredHead(folder / "heads" / name).design for name in names}
    target_heads = model.checkpoint.kv_shape[0] * model.checkpoint.config.num_hidden_layers
    return {
        name: {
            "cache_bytes_a_token": design.own_cache * 8 * design.kv_heads * design.head_size,
            "cache_share": round(design.own_cache * design.kv_heads / target_heads, 4),
            "prompt_time_share": round(median(shares[name]), 4),
        }
        for name, design in designs.items()
    }


def about(folder: Path, name: str) -> dict[str, Any]:
    record = StoredHead(folder / "heads" / name).record
    return {
        "parameters": record["parameters"],
        "text": record["data"]["text"],
        "tokens": record["training"]["tokens"],
        "held_out": round(record["held_out_acceptance_length"], 3),
    }


def in_parallel(workers: int, work: Callable[..., Any], tasks: Iterable[tuple[Any, ...]]) -> list[Any]:
    """A process for each core gets more done than threads that wait for each other."""
    before = dict(os.environ)
    threads = str(max(1, torch.get_num_threads() // workers))
    os.environ.update(OMP_NUM_THREADS=threads, NUMBA_NUM_THREADS=threads)
    try:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            return list(pool.map(work, *zip(*tasks, strict=True)))
    finally:
        os.environ.clear()
        os.environ.update(before)


def train_and_measure(folder: Path, shares: list[list[mtpsim.Prompt]], source: str, workers: int) -> dict[str, Any]:
    machine = describe_machine(target().device)
    train(folder, "mtp")  # alone, since it writes the corpus that the rest share
    for names in (VARIANTS, CONTINUED):
        in_parallel(workers, train, [(folder, name) for name in names])
    counts = {}
    for way in MEASUREMENTS:
        parts = in_parallel(workers, measure, [(folder, way, part, share) for share, part in enumerate(shares)])
        counts[way] = {name: [row for part in parts for row in part[name]] for name in parts[0]}
    return {
        **{"format": 1, "model": SMALL_MODEL, "machine": machine, "max_new_tokens": NEW_TOKENS},
        "prompt_source": describe_source(source),
        "prompt_tokens": [len(encode_text(target(), prompt.text)) for part in shares for prompt in part],
        "heads": {name: about(folder, name) for name in VARIANTS | CONTINUED},
        "prompt_costs": prompt_costs(folder, ["mtp", "last-layer", "own-frozen", "eagle-1", "eagle-3"]),
        "counts": counts,
    }


def main(
    folder: Annotated[Path | None, typer.Argument()] = None,
    prompts: str = "spec-bench",
    every: int = 4,
    workers: int = 2,
    training: bool = True,
) -> None:
    if folder is not None:
        chosen = gather_prompts(prompts, every=every)
        shares = [chosen[share::SHARES] for share in range(SHARES)]
        measured = (
            train_and_measure(folder, shares, prompts, workers) if training else json.loads(MEASURED.read_bytes())
        )
        in_order = [prompt for part in shares for prompt in part]
        measured["copied_tokens"] = copied_tokens(folder, in_order, measured["counts"])
        MEASURED.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(MEASURED, json.dumps(measured, separators=(",", ":")).encode())
    draw()


if __name__ == "__main__":
    typer.run(main)
