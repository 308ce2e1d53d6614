"""A head's held-out acceptance with draft vocabularies of several sizes, and the bytes that a draft step reads.

    python -m experiments.heads.vocabulary_size HEAD > experiments/heads/results/vocabulary_size.json

HEAD is the --out of a training whose corpus is still in the cache folder.
"""

import json
from pathlib import Path

import msgspec
import torch
import typer

import mtpsim
from mtpsim.cache import cache_folder, read_entry
from mtpsim.heads.store import StoredHead
from mtpsim.training.checkpoint import trained_text
from mtpsim.training.conversation import Text
from mtpsim.training.held_out import held_out_scores
from mtpsim.training.vocabulary import common_tokens, reserved_tokens

SIZES = (4096, 8192, 12288, 16384, 32768)


def main(head: Path) -> None:
    stored = StoredHead(head)
    model = mtpsim.Model(stored.target["name"])
    data = stored.record["data"]
    entries = (
        cache_folder() / "corpora" / data["corpus"] / "text" / str(-1 - n) for n in range(data["held_out_prompts"])
    )
    prompts = [msgspec.msgpack.decode(read_entry(entry) or b"", type=Text) for entry in entries]
    counts = sum(torch.bincount(torch.tensor(tokens), minlength=model.tokenizer.size) for tokens in trained_text(head))
    weights = stored.module().state_dict()
    heads = []
    for size in SIZES:
        heads.append(stored.architecture.head_class(msgspec.structs.replace(stored.design, vocabulary_size=size)))
        vocabulary = common_tokens(torch.as_tensor(counts), size, reserved_tokens(model.tokenizer, size))
        heads[-1].load_state_dict(weights | {"vocabulary": vocabulary})
    rows = [
        {
            "size": size,
            "acceptance_length": score.acceptance_length,
            "step_bytes_over_the_targets": (stored.record["parameters"] + size * stored.design.width)
            / model.weight_bytes,
        }
        for size, score in zip(SIZES, held_out_scores(heads, model, prompts), strict=True)
    ]
    about = {
        "model": model.name,
        "tokens": data["tokens"],
        "prompts": len(prompts),
        "machine": stored.record["machine"],
    }
    print(json.dumps({"format": 1, **about, "results": rows}, indent=2))


if __name__ == "__main__":
    typer.run(main)
