"""How far each precision's predictions lie from the stored model's, beside llama.cpp's Q8_0 and Q4_0:

    python -m experiments.engines.divergence FOLDER LLAMA_CPP_PROGRAMS LLAMA_CPP_SOURCE > \\
        experiments/engines/results/divergence.json

The programs are llama-quantize and llama-results, and the source is needed for its convert_hf_to_gguf.py.
Each text is a built-in prompt and the stored model's answer. It has no chat template, since llama-results reads no
special tokens. Every position counts, and the intervals are over the texts.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
import typer

import mtpsim
from experiments.engines.llama_server import converted
from mtpsim.machine import describe_machine
from mtpsim.results.intervals import Sums, interval, paired_interval, pooled

TEXTS = 16
NEW_TOKENS = 96
LIKES = {"int8": "Q8_0", "int4": "Q4_0"}


def quantised(programs: Path, whole: Path, kind: str) -> Path:
    out = whole.with_name(f"{kind}.gguf")
    if not out.exists():
        partial = out.with_suffix(".partial")
        subprocess.run([programs / "llama-quantize", whole, partial, kind], check=True, stdout=sys.stderr)
        partial.rename(out)
    return out


def their_logits(programs: Path, file: Path, text: str) -> tuple[list[int], np.ndarray]:
    """The tokens that llama.cpp reads the text as, and its logits for each."""
    out = file.with_name("logits.gguf")
    command = [programs / "llama-results", "-m", file, "-o", out, "-c", 1024, "-t", torch.get_num_threads(), "-p", text]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    return found["tokens"].tolist(), found["logits"].reshape(len(found["tokens"]), -1)


def our_logits(model: mtpsim.Model, tokens: list[int]) -> np.ndarray:
    return np.asarray(model.runner.forward(tokens, model.runner.new_cache(len(tokens)), len(tokens)).logits)


def main(folder: Path, programs: Path, source: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = mtpsim.Model()
    whole = converted(source, stored.checkpoint.whole_folder, folder / "bf16.gguf", precision="bf16")
    files = {kind: quantised(programs, whole, kind) for kind in LIKES.values()}
    models = {dtype: mtpsim.Model(dtype=dtype, runner="tuned") for dtype in ("bfloat16", *LIKES)}
    models |= {f"{kind} on the tuned runner": mtpsim.Model(file) for kind, file in files.items()}
    run = mtpsim.compare([], model=stored, limit=TEXTS, max_new_tokens=NEW_TOKENS, batch=8, out=folder / "answers")
    divergences: dict[str, Sums] = defaultdict(dict)
    agreements: dict[str, Sums] = defaultdict(dict)
    for output in run.outputs:
        text = f"{output.prompt}\n\n{output.text}"
        logits = {}
        for kind, file in files.items():
            tokens, logits[kind] = their_logits(programs, file, text)
        logits |= {name: our_logits(model, tokens) for name, model in models.items()}
        expected = torch.tensor(our_logits(stored, tokens)).double().log_softmax(1)
        chances = expected.exp()
        for name, own in logits.items():
            found = torch.tensor(own).double().log_softmax(1)
            divergences[name][text] = float((chances * (expected - found)).sum()), len(tokens)
            agreements[name][text] = int((expected.argmax(1) == found.argmax(1)).sum()), len(tokens)

    rows = {
        name: {"kl_divergence": pooled(sums), "ci95": interval(sums), "same_top_token": pooled(agreements[name])}
        for name, sums in divergences.items()
    }
    for ours, theirs in LIKES.items():
        rows[ours][f"minus_{theirs}_ci95"] = paired_interval(divergences[ours], divergences[theirs])
    version = subprocess.run([programs / "llama-results", "--version"], check=True, capture_output=True, text=True)
    about = {
        "format": 1,
        "model": stored.name,
        "machine": describe_machine(stored.device),
        "llama_cpp": next(line for line in version.stderr.splitlines() if line.startswith("version")),
        "texts": len(run.outputs),
        "tokens": sum(count for _, count in divergences["int8"].values()),
    }
    print(json.dumps({**about, "precisions": rows}, indent=2))


if __name__ == "__main__":
    typer.run(main)
