"""Read heads that speculators saved, and compare every step's logits with those of its own forward pass.

python -m venv OTHER && OTHER/bin/pip install speculators==0.9.0
python experiments/speculators_check.py FOLDER OTHER/bin/python > experiments/results/speculators_check.json
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import typer
from claims_variants import SMALL_MODEL
from safetensors import safe_open

import mtpsim
from mtpsim.heads.formats.detection import loader_of
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.heads.steppers import Branches


def main(folder: Path, python: str) -> None:
    command = [python, str(Path(__file__).with_name("speculators_heads.py")), str(folder), SMALL_MODEL]
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})
    with safe_open(folder / "logits.safetensors", "pt") as saved:
        theirs = {name: saved.get_tensor(name) for name in saved.offset_keys()}
        start = int(saved.metadata()["start"])
    text = theirs.pop("text").tolist()
    model = mtpsim.Model(SMALL_MODEL, device="cpu")
    results = {}
    for name, wanted in theirs.items():
        loader = loader_of(HeadFiles(str(folder / name)), model)
        head = loader.load(loader.stated)
        model.hidden_layers.update(head.outline.design.inputs)
        cache = model.runner.new_cache(len(text))
        states = model.runner.forward(text[: start + 1], cache, 0).states
        context = mtpsim.Context(text[: start + 2], states, cache, len(text), model)
        memory = head.stepper.new_memory(context)
        steps = [head.stepper.begin([memory], [context])]
        for step, token in enumerate(text[start + 2 :][: len(wanted) - 1], start=1):
            steps.append(head.stepper.extend([Branches(memory, [token], [2**step - 1])]))
        ours = torch.cat([torch.as_tensor(head.vocabulary.logits(draft_states)) for draft_states in steps])
        results[name] = {
            "largest_logit": wanted.abs().max().item(),
            "largest_error": (ours - wanted).abs().max().item(),
        }
    print(json.dumps({"format": 1, "model": SMALL_MODEL, "results": results}, indent=2))


if __name__ == "__main__":
    typer.run(main)
