"""Run folders made from given rounds, with no model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from mtpsim import Output, Round
from mtpsim.results.folder import RunFolder
from mtpsim.results.metrics import summarise
from mtpsim.settings import Settings
from mtpsim.timing.costs import Costs, Timing

COSTS = Costs(9, [1.0] * 17, {"greedy": 0.0, "sampled": 0.0}, {})
TIMING = Timing(COSTS, [COSTS])
PIECES = [" the", "ing", "7", ",", "\n", " cat"]
MACHINE = {"processor": "Abacus", "threads": 2, "vector_instructions": "AVX2", "accelerator": None}


def output(accepted, drafter="mtp", depth=3, index=0, *, pieces=PIECES, rejected=" dog", **fields):
    """An answer whose rounds accept these numbers of drafts. A round costs 1, and 0.1 for each draft."""
    ids, rounds = list(range(1 + len(accepted) + sum(accepted))), []
    for count in accepted:
        at = 1 + sum(len(one.tokens) for one in rounds)
        drafts = (ids[at : at + count] + [999] * depth)[:depth]
        rounds.append(Round(drafts, ids[at : at + count + 1], depth, 0.1 * depth, 1.0, depth, depth))
    spelt = [pieces[token % len(pieces)] for token in ids]
    known = {
        **{"token_ids": ids, "confidence": [0.2 + 0.15 * (token % 6) for token in ids], "rounds": rounds},
        **{"stop": "limit", "first_token_seconds": None, "drafter": drafter, "depth": depth, "temperature": 0.0},
        **{"replayed": True, "prompt_index": index, "category": None, "prompt": f"prompt {index}"},
        **{"prompt_tokens": 10 + 20 * index, "text": "".join(spelt), "loops": False, "pieces": spelt},
        "rejected": [rejected if count < depth else None for count in accepted],
    }
    return Output(**known | fields)


def with_rows(run, rows):
    return replace(run, figures=structs.replace(run.figures, results=rows))


def make_run(path, probs=None, depths=(1, 2, 3), temperatures=(0.0,), prompts=8, model="org/tiny", **fields):
    """Each drafter's drafts are right with its chance, which may be given for each prompt."""
    probs, random, folder = probs or {"mtp": 0.7, "lookup": 0.3}, np.random.default_rng(0), RunFolder(Path(path))
    replayed = fields.setdefault("replayed", True)
    settings = {"max_new_tokens": 40, "top_p": 1.0, "top_k": 0, "seed": 0, "greedy_drafts": False, "raw": False}
    request = {
        **{"mode": "replay" if replayed else "live", "settings": settings, "runner": "tuned", "model": {"name": model}},
        **{"drafters": [{"name": name} for name in probs], "prompts": {"count": prompts}},
    }
    folder.path.mkdir(parents=True)
    folder.claim(request, MACHINE, "questions.jsonl")
    ways = [("plain", 0, 0.0), *((name, depth, chance) for name, chance in probs.items() for depth in depths)]
    for index in range(prompts):
        own = {"category": ("chat", "code")[index % 2], **fields, "prompt": f"{fields.get('prompt', 'prompt')} {index}"}
        folder.save_prompt(
            [
                output(
                    np.minimum(random.geometric(1 - np.resize(chance, prompts)[index], 15) - 1, depth).tolist(),
                    name,
                    depth,
                    index,
                    temperature=at,
                    **own,
                )
                for at in temperatures
                for name, depth, chance in ways
            ]
        )
    run = folder.with_summary(
        summarise(folder.gather(range(prompts)), Settings(max_new_tokens=40), [TIMING] if replayed else [])
    )
    folder.finish(run)
    return run
