"""Serve an exported eagle3 head with a real vLLM, sound and with faults in its config, and see what `score` says.

    mtpsim train --drafter eagle3 --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 40000 --out HEAD
    MTPSIM_VLLM='vllm serve {model} --host 127.0.0.1 --port {port} --gpu-memory-utilization 0.2' \
        python -m experiments.engines.served_faults HEAD FOLDER > experiments/engines/results/served_faults.json

Each faulty server's run is scored twice: with the faulty config, as when its owner has it too, and with the sound
one, as when the server reads a config otherwise than it was meant. The same command goes on after a kill.
"""

import json
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import typer

import mtpsim
from experiments.engines.llama_server import running
from mtpsim.files import write_json
from mtpsim.heads.formats.eagle3 import LAYER_IDS
from mtpsim.heads.store import StoredHead
from mtpsim.results.run import SUMMARY, load_run

PROMPTS = 12
NEW_TOKENS = 48
DEPTH = 3


def configs_of(sound: dict[str, Any]) -> dict[str, dict[str, Any]]:
    layer = {key: value for key, value in sound["transformer_layer_config"].items() if key != "rope_theta"}
    return {
        "sound": sound,
        "layers": sound | {LAYER_IDS: [layer - 1 for layer in sound[LAYER_IDS]]},  # as SGLang numbers them
        "norm_before_residual": sound | {"norm_before_residual": True},
        "rope_theta": sound | {"transformer_layer_config": layer},  # so it is the default, 10,000
    }


def served(head: Path, model: str, out: Path) -> mtpsim.Run:
    if (out / SUMMARY).exists():
        return load_run(out)
    drafter = {"method": "eagle3", "model": str(head.absolute()), "num_speculative_tokens": DEPTH}
    command: list[object] = [word.replace("{model}", model) for word in shlex.split(os.environ["MTPSIM_VLLM"])]
    command += ["--speculative-config", json.dumps(drafter), "--per-request-spec-decode-metrics", "summary"]
    with running(command, out.with_suffix(".log")) as address:
        return mtpsim.measure(address, limit=PROMPTS, max_new_tokens=NEW_TOKENS, timeout=3600, out=out, progress=True)


def main(head: Path, folder: Path) -> None:
    record = StoredHead(head).record
    model = mtpsim.Model(record["target"]["name"])
    sound = folder / "sound"
    if not sound.exists():
        mtpsim.export(head, sound, model=model)

    runs = {}
    for name, config in configs_of(json.loads((sound / "config.json").read_bytes())).items():
        if name != "sound":
            shutil.copytree(sound, folder / name, dirs_exist_ok=True)
            write_json(folder / name / "config.json", config)
        runs[name] = served(folder / name, model.name, folder / f"served-{name}")

    cases = []
    for name, run in runs.items():
        for given in dict.fromkeys([name, "sound"]):
            out = folder / f"scored-{name}-with-{given}"
            scored = mtpsim.score(run, model=model, drafters=[folder / given], depths=DEPTH, timing=False, out=out)
            (diagnosis,) = scored.summary["scoring"]["served"]
            cases.append({"served_config": name, "scored_config": given, **diagnosis})
    results = {
        "format": 1,
        "model": model.name,
        "machine": scored.about["machine"],
        "vllm": runs["sound"].about["request"]["version"],
        "tokens_trained": record["training"]["tokens"],
        "cases": cases,
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
