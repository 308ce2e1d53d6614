"""Fit a gate of the hybrid drafter, for a head or for the draft model, and count how often the lookup is right.

    python -m experiments.heads.hybrid_gate mtpsim/data/gates/head.json
    python -m experiments.heads.hybrid_gate mtpsim/data/gates/draft_model.json --drafter draft-int8

The text is a corpus that the drafter has not trained on, written first if need be. No evaluation prompt is used.
Its answers are sampled, and a draft is right if it is the target's likeliest token there. Every eighth conversation is
held out of the fit, and the printed figures come from those.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional

import mtpsim
from mtpsim.drafters.choice import choose_drafters
from mtpsim.drafters.draft_model import StoredModel
from mtpsim.drafters.evidence import CANDIDATES, FEATURES, evidence
from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.lookup import LONGEST_MATCH, longest_match
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.files import digest, write_bytes
from mtpsim.heads.base import Head
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.vocabulary import DraftVocabulary, as_string
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.progress import progress_bar
from mtpsim.targets.base import Feed
from mtpsim.targets.logits import on_host
from mtpsim.training.batch import Batch
from mtpsim.training.conversation import ANSWERED, Conversation
from mtpsim.training.corpus import Corpus
from mtpsim.training.documents import read_documents
from mtpsim.training.mix import weights_of
from mtpsim.training.scripts import Scripts

HIDDEN = 32
STEPS = 4000
BATCH = 256
RATE = 0.02
HELD_OUT_EVERY = 8  # conversations
ABSENT = -1e4  # the log probability of a candidate that a short text lacks


class Step(NamedTuple):
    """One draft. Its choices are the candidates, then the head's best other token, then all the rest."""

    rows: np.ndarray
    log_probs: np.ndarray
    right_choice: int
    match: int
    lookup_right: bool


def step_of(text: list[int], string: str, logits: np.ndarray, known: np.ndarray, wanted: int) -> Step:
    """The draft that follows `string`, which is the start of `text`. `known` names the logits."""
    places, rows = evidence(string, logits, known)
    probs = torch.from_numpy(logits).softmax(0).numpy()
    lacking = CANDIDATES - len(places)
    candidates = probs[places]
    probs[places] = 0
    other = probs.argmax()
    tokens = [*known[places], *[-1] * lacking, known[other], wanted]
    shares = np.log(np.r_[candidates, probs[other], max(probs.sum() - probs[other], 0)] + 1e-30)
    log_probs = np.insert(shares, len(places), [ABSENT] * lacking).astype(np.float32)
    match, source = longest_match(string)
    return Step(np.pad(rows, ((0, lacking), (0, 0))), log_probs, tokens.index(wanted), match, text[source] == wanted)


@torch.no_grad()
def head_steps(head: Head, common: DraftVocabulary, model: mtpsim.Model, talk: Conversation) -> Iterator[Step]:
    """A round from every position, for as long as the head or one of the first three candidates could be right."""
    batch = Batch.of([talk], head, model)
    text = talk.tokens.tolist()
    vocabulary = common.copy()
    sizes = vocabulary.sizes_along(text)
    string = as_string(text)
    answered = batch.roles == ANSWERED
    known = vocabulary.tokens
    greedy = [0, *known[on_host(vocabulary.logits(batch.text.states)).argmax(1)]]
    rounds = Rounds(head, batch.text, (answered[1:-1] & answered[2:]).nonzero()[:, 0])
    while rounds.depth < DEFAULT_DEPTH and len(rounds.starts):
        going_on = []
        for start, logits in zip(rounds.starts.tolist(), on_host(vocabulary.logits(rounds.step())), strict=True):
            at = start + rounds.depth + 1
            size = sizes[start + 2]
            yield (step := step_of(text, string[:at], logits[:size], known[:size], greedy[at]))
            in_reach = step.right_choice < 3 or step.right_choice == step.log_probs[:-1].argmax()
            going_on.append(in_reach and text[at] == greedy[at] and bool(answered[at + 1]))
        rounds.keep(torch.tensor(going_on, device=model.device))


def model_steps(drafter: StoredModel, common: DraftVocabulary, talk: Conversation) -> Iterator[Step]:
    """A draft model's step at a position is the same in every round. `common` has the target's rows."""
    text = talk.tokens.tolist()
    own = drafter.vocabulary.copy()
    targets = common.copy()
    sizes = own.sizes_along(text)
    string = as_string(text)
    targets.add(text)
    greedy = targets.tokens[on_host(targets.logits(talk.states.float())).argmax(1)]
    logits = on_host(
        own.logits(drafter.draft_states([Feed(text, drafter.model.runner.new_cache(len(text)), len(text))]))
    )
    for at in (talk.roles == ANSWERED).nonzero()[:, 0].tolist():
        yield step_of(text, string[:at], logits[at - 1, : sizes[at]], own.tokens[: sizes[at]], greedy[at - 1])


def weighed(gate: nn.Module, rows: Tensor, log_probs: Tensor) -> Tensor:
    return log_probs + functional.pad(gate(rows)[:, :, 0], (0, 2))


@torch.enable_grad()
def fit(rows: Tensor, log_probs: Tensor, right: Tensor) -> nn.Sequential:
    """By greatest likelihood. The features are standardised while it learns, and the first layer takes that over."""
    torch.manual_seed(0)
    spread, mean = torch.std_mean(rows[log_probs[:, :CANDIDATES] > ABSENT], 0)
    gate = nn.Sequential(first := nn.Linear(len(FEATURES), HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
    optimiser = torch.optim.AdamW(gate.parameters())
    for step in range(STEPS):
        some = torch.randint(len(rows), (BATCH,))
        optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
        optimiser.zero_grad()
        functional.cross_entropy(weighed(gate, (rows[some] - mean) / spread, log_probs[some]), right[some]).backward()
        optimiser.step()
    gate.requires_grad_(False)
    first.weight.div_(spread)
    first.bias.sub_(first.weight @ mean)
    return gate


def as_json(gate: nn.Sequential) -> str:
    def lines(parts: dict[str, Tensor]) -> str:
        return ",\n".join(f'    "{name}": {part.double().round(decimals=4).tolist()}' for name, part in parts.items())

    weights, biases, output, offset = gate.parameters()
    inputs = lines(dict(zip(FEATURES, weights.T, strict=True)))
    later = lines({"biases": biases, "output": output[0], "offset": offset[0]})
    return f'{{\n  "inputs": {{\n{inputs}\n  }},\n  "later": {{\n{later}\n  }}\n}}\n'


def main(
    out: Path,
    drafter: str = "mtp",
    tokens: int = 100_000,
    corpus_seed: int = 1,
    mix: str | None = None,
    text: Path | None = None,
) -> None:
    """--mix and --text are as in `mtpsim train`."""
    model, (built,) = choose_drafters([drafter], mtpsim.Model())
    assert isinstance(built, HeadDrafter)
    common = DraftVocabulary(model, built.head.vocabulary.tokens.tolist())
    if isinstance(built.head, TrainedHead):
        steps_of = partial(head_steps, built.head.source.loaded.make_module().to(model.device), common, model)
    else:
        assert isinstance(built.head, StoredModel)
        steps_of = partial(model_steps, built.head, common)
    blocks = read_documents(text) if text else []
    corpus = Corpus(model, Scripts(model, corpus_seed, weights_of(mix, bool(blocks)), blocks=blocks), [built.needs])
    steps: list[tuple[Step, bool]] = []
    with progress_bar("Drafting", tokens, "tokens", True) as bar:
        for index, talk in enumerate(corpus.first(tokens)):
            steps += [(step, index % HELD_OUT_EVERY == 0) for step in steps_of(talk.narrowed(built.needs))]
            bar.update(len(talk.tokens))
    columns = (torch.tensor(np.array(column)) for column in zip(*((*step, kept) for step, kept in steps), strict=True))
    rows, log_probs, right, match, lookup_right, held_out = columns
    gate = fit(rows[~held_out], log_probs[~held_out], right[~held_out])
    write_bytes(out, as_json(gate).encode())

    def share(hits: Tensor) -> float:
        return round(hits.float().mean().item(), 3)

    report = {
        "drafter": {"name": built.name, "digest": digest(built.identity)},
        "drafts": {"fitted": int((~held_out).sum()), "held_out": int(held_out.sum())},
        "drafter_right": share((log_probs[:, :-1].argmax(1) == right)[held_out]),
        "hybrid_right": share((weighed(gate, rows, log_probs)[:, :-1].argmax(1) == right)[held_out]),
        "lookup_right": {size: share(lookup_right[held_out & (match == size)]) for size in range(1, LONGEST_MATCH + 1)},
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    typer.run(main)
