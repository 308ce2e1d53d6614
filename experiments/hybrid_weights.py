"""Fit the hybrid drafter's weights, by greatest likelihood on the held-out answers of the training corpus.

    python experiments/hybrid_weights.py

It writes the corpus first if the cache lacks it. No evaluation prompt is used.
"""

import json
import math
from collections import defaultdict

import numpy as np
import torch
import typer

import mtpsim
from mtpsim.drafters.lookup import as_string, longest_match
from mtpsim.heads.store import SHIPPED, StoredHead
from mtpsim.heads.unroll import Unrolling
from mtpsim.training.batch import Batch
from mtpsim.training.budget import WIDEST_BATCH
from mtpsim.training.corpus import Corpus
from mtpsim.training.held_out import JUDGED_DEPTH
from mtpsim.training.scripts import ANSWERED


@torch.no_grad()
def main(tokens: int = 200_000, corpus_seed: int = 0) -> None:
    model, head = mtpsim.Model(), StoredHead(SHIPPED / "mtp").module()
    corpus = Corpus(model, corpus_seed, [], head.design)
    corpus.grow(tokens, math.inf, WIDEST_BATCH, progress=True)
    seen: dict[int, list[tuple[bool, float]]] = defaultdict(list)  # was the lookup right; the head's chance
    for talk in (talk for talk in corpus.read(tokens) if talk.held_out):
        batch, text = Batch.of([talk], head, model.runner), talk.tokens.tolist()
        vocabulary, answered = torch.cat([head.vocabulary, batch.tokens]).unique(), batch.roles == ANSWERED
        output, matches = (
            model.runner.output_rows(vocabulary.tolist()),
            [longest_match(as_string(text[:at])) for at in range(len(text))],
        )
        rounds = Unrolling(head, batch.text, (answered[1:-1] & answered[2:]).nonzero()[:, 0])
        while rounds.depth < JUDGED_DEPTH and len(rounds.starts):
            probs, drafted = (rounds.step() @ output.T).softmax(1), rounds.starts + rounds.depth + 1
            chances = probs[torch.arange(len(drafted)), torch.searchsorted(vocabulary, batch.tokens[drafted])]
            copied = [bool(matches[at][0]) and text[matches[at][1]] == text[at] for at in drafted.tolist()]
            for at, right, chance in zip(drafted.tolist(), copied, chances.tolist(), strict=True):
                seen[matches[at][0]].append((right, chance))
            either_right = torch.tensor(copied) | (vocabulary[probs.argmax(1)] == batch.tokens[drafted])
            rounds.keep(either_right & answered[drafted + 1])

    grid, fitted = np.linspace(0.01, 0.99, 99)[:, None], {}
    for size in sorted(seen.keys() - {0}):
        hits, head_chances = np.array(seen[size]).T
        best = np.log(grid * hits + (1 - grid) * head_chances + 1e-12).sum(1).argmax()
        fitted[size] = {"drafts": len(hits), "lookup_right": round(hits.mean(), 3), "weight": round(grid[best, 0], 2)}
    print(json.dumps(fitted, indent=2))


if __name__ == "__main__":
    typer.run(main)
