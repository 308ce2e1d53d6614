"""How far off `score` is on a closely related model's text, which may pass its test.

    python -m experiments.scoring.score_related FOLDER > experiments/scoring/results/score_related.json

Each of two models' greedy answers are scored as the other's, with the settings that fit them. So are that other's own
answers with those settings.
"""

import json
from pathlib import Path
from typing import Any

import typer

import mtpsim
from mtpsim import Model, Needs
from mtpsim.engine.answer import Request
from mtpsim.machine import describe_machine
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import gather_prompts
from mtpsim.replay.recorder import record
from mtpsim.results.schema import known
from mtpsim.settings import DEFAULT_DRAFT_MODEL, Settings

PROMPTS = 24
TOKENS = 64
DEPTH = 5


def answers(author: Model, **sampling: Any) -> list[dict[str, list[int]]]:
    """To the built-in prompts that have no passage. The two models have one template and one tokenizer."""
    prompts = [prompt.text for prompt in gather_prompts(None, 60) if len(prompt.text) < 330][:PROMPTS]
    settings = Settings(max_new_tokens=TOKENS, **sampling)
    requests = [[Request(encode_text(author, prompt), 0, settings)] for prompt in prompts]
    traces = sorted((trace for (trace,) in record(author, requests, Needs())), key=lambda trace: trace.prompt)
    return [{"prompt_token_ids": trace.prompt, "token_ids": trace.tokens} for trace in traces]


def passed_off(author: Model, target: Model, drafter: str, folder: Path) -> dict[str, Any]:
    def scored(rows: Any, name: str, **sampling: Any) -> dict[str, Any]:
        options: dict[str, Any] = {"depths": DEPTH, "timing": False, "unfit": "keep", "out": folder / name}
        run = mtpsim.score(rows, drafter, model=target, **sampling, **options)
        (check,) = known(run.scoring).text
        return {
            "claimed": sampling,
            "unfit": check.unfit,
            "cause": check.cause,
            "fitted": {name: getattr(check, f"fitted_{name}") for name in ("temperature", "top_p", "top_k")},
            **{name: run.results[-1][name] for name in ("acceptance_length", "acceptance_length_ci95")},
        }

    related = answers(author, temperature=0)
    as_greedy = scored(related, "as-greedy", temperature=0)
    fitted = as_greedy["fitted"]
    return {
        "target": target.name,
        "author": author.name,
        "drafter": drafter,
        "answers": len(related),
        "as_greedy": as_greedy,
        "as_sampled": scored(related, "as-sampled", **fitted),
        "own_sampled": scored(answers(target, **fitted), "own-sampled", **fitted),
    }


def main(folder: Path) -> None:
    larger = Model()
    smaller = Model(DEFAULT_DRAFT_MODEL)
    cases = [
        passed_off(smaller, larger, "mtp", folder / "larger"),
        passed_off(larger, smaller, "lookup", folder / "smaller"),  # no head is shipped for it
    ]
    results = {"format": 1, "machine": describe_machine(larger.device), "cases": cases}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
