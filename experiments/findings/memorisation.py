"""How much of what a stage of training gave a head is only memory of that stage's text.

    python -m experiments.findings.memorisation DIR/11m/mtp DIR/16m/mtp DIR/17m/mtp \\
        > experiments/findings/results/memorisation.json

The folders are three stages in a row of shipped_heads.sh. The first two heads are scored on each fifth of the second's
text, and on the third's text, which neither has seen. The figure is the share of first drafts that are the target's
likeliest token, at every position after the system message.
"""

import json
from pathlib import Path
from typing import Any

import torch
import typer

import mtpsim
from mtpsim.engine.drafter import Needs
from mtpsim.heads.base import Head
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.store import StoredHead
from mtpsim.heads.vocabulary import TrainingVocabulary
from mtpsim.training.batch import Batch
from mtpsim.training.checkpoint import trained_text
from mtpsim.training.conversation import READ, Text
from mtpsim.training.corpus import Corpus

PARTS = 5
CONVERSATIONS = 150  # of each part


@torch.no_grad()
def first_drafts_right(heads: dict[str, Head], model: mtpsim.Model, texts: list[list[int]]) -> dict[str, Any]:
    head = heads["after"]
    needs = Needs(head.design.inputs, head.design.reads)
    opening = next(at for at, tokens in enumerate(zip(*texts, strict=False)) if len(set(tokens)) > 1)
    corpus = Corpus(model, needs=[needs])
    right = dict.fromkeys(heads, 0)
    drafts = 0
    for tokens in texts[:: max(1, len(texts) // CONVERSATIONS)]:
        text = Text(0, "read again", tokens, bytes([READ] * len(tokens)))
        batch = Batch.of([corpus.conversation(text).narrowed(needs)], head, model)
        corpus.drop_states(text)
        vocabulary = TrainingVocabulary(model, [*head.vocabulary.tolist(), *tokens])
        starts = torch.arange(opening, len(tokens) - 1, device=model.device)
        wanted = vocabulary.scores(batch.text.states[starts + 1]).argmax(1)
        for name, each in heads.items():
            right[name] += int((vocabulary.scores(Rounds(each, batch.text, starts).step()).argmax(1) == wanted).sum())
        drafts += len(starts)
    return {"drafts": drafts} | {name: round(count / drafts, 4) for name, count in right.items()}


def main(before: Path, after: Path, later: Path) -> None:
    model = mtpsim.Model()
    stored = {"before": StoredHead(before), "after": StoredHead(after)}
    heads = {name: head.module().to(model.device) for name, head in stored.items()}
    seen = list(trained_text(after))
    parts = [seen[part * len(seen) // PARTS : (part + 1) * len(seen) // PARTS] for part in range(PARTS)]
    results = {
        "format": 1,
        "sha256": {name: head.record["sha256"] for name, head in stored.items()},
        "trained_on": [first_drafts_right(heads, model, texts) for texts in parts],
        "unseen": first_drafts_right(heads, model, list(trained_text(later))),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
