"""Export an eagle3 head, serve it with a real llama-server on loopback, and set its acceptance beside mtpsim's.

    mtpsim train --drafter eagle3 --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 400000 --epochs 2 --out HEAD
    python -m experiments.engines.served_head HEAD FOLDER LLAMA_SERVER LLAMA_CPP_SOURCE \\
        > experiments/engines/results/served_head.json

The source is needed for its convert_hf_to_gguf.py. The script also shifts the exported head's layer ids by one, and
records what `mtpsim check` says of that.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import typer

import mtpsim
from experiments.engines.llama_server import beside_mtpsim, converted
from mtpsim.files import write_json
from mtpsim.heads.formats.eagle3 import LAYER_IDS
from mtpsim.heads.store import StoredHead


def shifted(head: Path, folder: Path, model: mtpsim.Model, shift: int) -> dict[str, Any]:
    shutil.rmtree(out := folder / f"shifted{shift:+}", ignore_errors=True)
    mtpsim.export(head, out, model=model)
    config = json.loads((out / "config.json").read_bytes())
    write_json(out / "config.json", config | {LAYER_IDS: [layer + shift for layer in config[LAYER_IDS]]})
    checks = mtpsim.check([out], model=model, limit=1, samples=8, max_new_tokens=8)["checks"]
    return {"right_layers": config[LAYER_IDS], **next(check for check in checks if "reading" in check["check"])}


def main(head: Path, folder: Path, server: Path, source: Path) -> None:
    record = StoredHead(head).record
    model = mtpsim.Model(record["target"]["name"])
    exported = folder / "exported"
    if not exported.exists():
        mtpsim.export(head, exported, format="sglang", model=model)
    target = model.checkpoint.whole_folder
    files = converted(source, target, folder / "target.gguf"), converted(source, exported, folder / "head.gguf", target)
    results = beside_mtpsim(server, *files, "draft-eagle3", folder, drafters=[exported], model=model)
    results |= {
        "tokens_trained": record["training"]["tokens"],
        "shifted": [shifted(head, folder, model, shift) for shift in (1, -1)],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
