"""What a draft step of an eagle3 head costs after `export`, beside the same head in its own folder.

    python -m experiments.speed.exported_head_speed > experiments/speed/results/exported_head_speed.json

The head is trained very briefly, since a step takes as long whatever the weights are. Keep the machine idle.
An export stores in float32 the matrices that the folder has in int8, so the ratio is also given for the same bytes.
"""

import json
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
import typer

import mtpsim
from experiments.findings.claims_variants import SMALL_MODEL
from mtpsim.drafters.choice import choose_drafters
from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.engine.drafter import BaseDrafter, DraftRequest
from mtpsim.heads.eagle.eagle3 import output_matrix
from mtpsim.heads.formats.base import OUTPUT
from mtpsim.heads.vocabulary import narrowest
from mtpsim.machine import describe_machine, keep_freed_memory
from mtpsim.policy import DEFAULT_DEPTH, DraftPolicy
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import TRIAL_PROMPTS
from mtpsim.settings import Settings

NEW_TOKENS = 64


def bytes_a_round(drafter: BaseDrafter) -> int:
    """Of the matrices that its steps read. Only the first step reads `fc`."""
    assert isinstance(drafter, HeadDrafter)
    assert isinstance(drafter.head, TrainedHead)
    head = drafter.head.source.loaded
    matrices = {name: tensor for name, tensor in head.tensors.items() if tensor.ndim == 2}
    if OUTPUT not in matrices:
        matrices[OUTPUT] = output_matrix(head.tensors, head.target)[1]
    steps = {name: 1 if name == "fc.weight" else DEFAULT_DEPTH for name in matrices}
    return sum(steps[name] * narrowest(matrix).nbytes for name, matrix in matrices.items())


@torch.no_grad()
def step_seconds(target: mtpsim.Model, drafters: list[BaseDrafter], tokens: list[int], first: int) -> list[list[float]]:
    """Each drafter's at each length of the text from `first` on. A pass of the target precedes each round."""
    cache = target.runner.new_cache(len(tokens))
    states = target.runner.forward(tokens[: first - 1], cache, scored=0).states
    context = mtpsim.Context(tokens[:first], states, cache, len(tokens), target)
    own_states = [drafter.new_state(context) for drafter in drafters]
    sampler = mtpsim.Sampler(Settings(max_new_tokens=NEW_TOKENS), target.tokenizer.size, np.random.default_rng(0))
    seconds: list[list[float]] = [[] for _ in drafters]
    for length in range(first + 1, len(tokens) - DEFAULT_DEPTH):
        for index in (0, 1) if length % 2 else (1, 0):
            cache.truncate(length - 2)
            newest = target.runner.forward([tokens[length - 2]], cache, scored=1).states
            states = torch.cat([states[: length - 2], newest])
            context = mtpsim.Context(tokens[:length], states, cache, len(tokens), target)
            request = DraftRequest(own_states[index], context, DEFAULT_DEPTH, sampler)
            started = perf_counter()
            drafters[index].propose([request], DraftPolicy(DEFAULT_DEPTH))
            seconds[index].append((perf_counter() - started) / DEFAULT_DEPTH)
    return seconds


def main(model: str = SMALL_MODEL, head: Path | None = None, prompts: int = len(TRIAL_PROMPTS)) -> None:
    """`head` is a folder to use in the place of a new one."""
    keep_freed_memory()
    target = mtpsim.Model(model, device="cpu")
    with TemporaryDirectory() as scratch:
        if head is None:
            head = Path(scratch, "head")
            mtpsim.train("eagle3", head, model=target, tokens=4000, epochs=1)
        mtpsim.export(head, Path(scratch, "exported"), model=target)
        # A weak head's trial might choose another convention by luck.
        layers = json.loads((head / "head.json").read_bytes())["design"]["inputs"]
        stated = {"layers": layers, "norm_before_residual": False, "norm_output": False}
        _, drafters = choose_drafters([head, Path(scratch, "exported")], target, options=stated)

        own: list[float] = []
        exported: list[float] = []
        same_rounds = []
        for prompt in TRIAL_PROMPTS[:prompts]:
            outputs = [
                mtpsim.generate(prompt, drafter, model=target, max_new_tokens=NEW_TOKENS) for drafter in drafters
            ]
            rounds = [[(each.drafts, each.tokens) for each in output.rounds] for output in outputs]
            same_rounds.append(rounds[0] == rounds[1])
            encoded = encode_text(target, prompt)
            seconds = step_seconds(target, drafters, encoded + outputs[0].token_ids, len(encoded) + 1)
            own += seconds[0]
            exported += seconds[1]
        own_bytes, exported_bytes = map(bytes_a_round, drafters)

    ratios = [theirs / ours for ours, theirs in zip(own, exported, strict=True)]
    results = {
        "format": 1,
        "model": model,
        "machine": describe_machine(target.device),
        "same_rounds": all(same_rounds),
        "rounds_timed": len(ratios),
        "step_seconds": {"own": median(own), "exported": median(exported)},
        "bytes_a_round": {"own": own_bytes, "exported": exported_bytes},
        "exported_over_own": median(ratios),
        "exported_over_own_quartiles": quantiles(ratios),
        "exported_over_own_for_the_same_bytes": median(ratios) * own_bytes / exported_bytes,
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
