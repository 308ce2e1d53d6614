"""What the shipped `mtp` head would gain from 4 bits, integer products or fewer common tokens. Keep the machine idle.

    python -m experiments.speed.rounded_heads FOLDER > experiments/speed/results/rounded_heads.json

Each variant is decoded live, on the prompts that mtpsim keeps for trials. Those that round a product's input are not
what replay computes, so their acceptance could not be replayed.
"""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import typer

import mtpsim
from mtpsim.drafters.choice import choose_drafters
from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.heads.cpu import Packer
from mtpsim.heads.loaded import dequantised
from mtpsim.heads.vocabulary import PackedVocabulary
from mtpsim.kernels.decode.extended import ExtendedMatrix
from mtpsim.kernels.decode.rounded import RoundedMatrix
from mtpsim.machine import describe_machine
from mtpsim.prompts.trial import MANY_TRIAL_PROMPTS

# The bits of the head's matrices and of the common tokens' rows, and how many of those there are. None is as shipped.
VARIANTS = {
    "as shipped": (None, None, None),
    "int8 products": (8, 8, None),
    "int4 vocabulary": (None, 4, None),
    "int4": (4, 4, None),
    "half the common tokens": (None, None, 4096),
}
FIELDS = "drafter", "acceptance_length", "draft_seconds_per_round", "tokens_per_second", "speedup", "speedup_ci95"


def variant(target: mtpsim.Model, name: str) -> HeadDrafter:
    matrix_bits, vocabulary_bits, common = VARIANTS[name]
    (drafter,) = choose_drafters(["mtp"], target)[1]
    assert isinstance(drafter, HeadDrafter)
    assert isinstance(drafter.head, TrainedHead)
    drafter.name = name
    head = drafter.head.source.loaded
    weights = dequantised(head.tensors)
    with ExitStack() as patches:
        if matrix_bits:
            matrices = {
                key: RoundedMatrix.of(matrix_bits, weight) for key, weight in weights.items() if weight.ndim == 2
            }
            patches.enter_context(patch.object(Packer, "matrix", lambda _, key: matrices[f"{key}.weight"]))
        head.stepper  # noqa: B018 - it is made now, and kept
    tokens = head.vocabulary.tokens[:common].tolist()
    vars(head)["vocabulary"] = vocabulary = PackedVocabulary(target, tokens)
    if vocabulary_bits:
        vocabulary._common = ExtendedMatrix(RoundedMatrix.of(vocabulary_bits, target.output_layer.rows(tokens)))
    return drafter


def main(folder: Path, dtype: str = "int4", depth: int = 3, prompts: int = 12, new_tokens: int = 64) -> None:
    target = mtpsim.Model(dtype=dtype)
    drafters = [variant(target, name) for name in VARIANTS]
    texts = MANY_TRIAL_PROMPTS[:prompts]
    run = mtpsim.compare(drafters, list(texts), model=target, depth=depth, max_new_tokens=new_tokens, out=folder)
    rows: list[dict[str, Any]] = [{field: row[field] for field in FIELDS} for row in run.results]
    about = {"dtype": dtype, "depth": depth, "prompts": len(texts), "new_tokens": new_tokens}
    print(json.dumps({"format": 1, "machine": describe_machine(torch.device("cpu")), **about, "rows": rows}, indent=2))


if __name__ == "__main__":
    typer.run(main)
