"""GLM-5's architecture from end to end, at toy size: train a model and both heads, then measure.

    python -m experiments.findings.tiny_glm FOLDER > experiments/findings/results/tiny_glm.json

It shows the mechanism, not GLM's figures. After a kill, the same command keeps what was finished.
"""

import json
import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import typer

import mtpsim
from experiments.findings.tiny_glm_model import library_sources, train_model
from mtpsim.files import write_json
from mtpsim.projection.configs import load_architecture
from mtpsim.targets.hf.runner import TransformersRunner

FIELDS = (
    *("drafter", "temperature", "acceptance_length", "acceptance_length_ci95"),
    *("looping_outputs", "acceptance_length_without_loops"),
    *("copied_share", "acceptance_length_new_text"),
)


def snippets(texts: list[str], count: int) -> list[str]:
    """A few lines from the start of a function."""
    starts = [text[at : at + 200] for text in texts for at in range(len(text)) if text.startswith("\ndef ", at)]
    return [start.strip("\n").rsplit("\n", 1)[0] for start in random.Random(0).sample(starts, min(count, len(starts)))]


def experts_touched(model: mtpsim.Model, head: Path, prompts: list[str]) -> list[dict[str, Any]]:
    """The distinct experts of a layer in real verifying passes, beside what independent routing would give."""
    runner = model.runner
    counts = defaultdict(list)
    assert isinstance(runner, TransformersRunner)

    def count(_router: Any, _inputs: Any, output: Any) -> None:
        counts[len(output[2])].append(len(output[2].unique()))

    routers = [layer.mlp.gate for layer in runner.module.model.layers if hasattr(layer.mlp, "gate")]
    hooks = [router.register_forward_hook(count) for router in routers]
    for depth in (1, 3, 5):
        for prompt in prompts:
            mtpsim.generate(prompt, head, model=model, depth=depth, temperature=1.0, max_new_tokens=32)
    for hook in hooks:
        hook.remove()
    experts = load_architecture(model.name).experts
    return [
        {
            "depth": rows - 1,
            "measured": fmean(counts[rows]),
            "if_independent": experts.touched(rows),
            "of": experts.count,
        }
        for rows in (1, 2, 4, 6)
    ]


def main(folder: Path, steps: int = 800, corpus_tokens: int = 40_000, prompts: int = 32) -> None:
    if not (about := folder / "model.json").exists():
        write_json(about, train_model(folder / "model", steps))
    model = mtpsim.Model(str(folder / "model"), runner="transformers")
    (seen, unseen) = library_sources()
    heads = [folder / kind for kind in ("mtp", "eagle")]
    chosen = snippets(unseen, prompts)
    for head in heads:
        mtpsim.train(
            head.name, head, model=model, prompts=snippets(seen, 400), tokens=corpus_tokens, epochs=16, progress=True
        )
    run = mtpsim.sweep(
        [*heads, "lookup"], chosen, model=model, depths=5, temperatures=[0, 1], out=folder / "sweep", progress=True
    )
    results = {
        "format": 1,
        "model": json.loads(about.read_bytes()),
        "machine": run.about["machine"],
        "prompts": len(chosen),
        "acceptance_at_depth_5": [{name: row[name] for name in FIELDS} for row in run.results if row["depth"]],
        "experts_touched": experts_touched(model, heads[0], chosen[:8]),
        "checks": mtpsim.check(heads, chosen, model=model)["checks"],
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
