"""`mtpsim train`"""

import json
import shlex
import signal
from pathlib import Path
from typing import Annotated, Any

import mtpsim
from mtpsim.api.requests import TrainRequest
from mtpsim.cli.options import MODELS, OUTPUT, flag, flags_of
from mtpsim.registry import HEADS
from mtpsim.settings import CORPUS_MIX
from mtpsim.training.budget import DEFAULT_EPOCHS, DEFAULT_TOKENS

BUDGET = "Budget"
CORPUS = "Corpus"


def _design(text: str, usual: str) -> Any:
    return flag("Design", text, default=usual)


@flags_of(
    TrainRequest,
    out=Annotated[Path, flag(OUTPUT, "The head's folder. The same command goes on in it after a kill.")],
    drafter=Annotated[
        str | None,
        flag(
            MODELS,
            f"{', '.join(HEADS)}, or your own file.py:Class. Several, between commas, share one text.",
            default="mtp, or the kind of --from",
        ),
    ],
    from_head=Annotated[
        str | None,
        flag(
            MODELS,
            "Continue these heads: folders, mtp, eagle or a published EAGLE-3 head. They are left as they are.",
            "--from",
        ),
    ],
    prompts=Annotated[str | None, flag(CORPUS, "A file or folder of your own prompts, to add to the corpus.")],
    text=Annotated[
        list[str] | None, flag(CORPUS, "Files or folders of your own documents, to be read and asked about.")
    ],
    mix=Annotated[
        str | None,
        flag(
            CORPUS,
            "Other weights for the corpus's kinds of conversation, as in math=80,code=0. "
            "`prompts` weighs your --prompts, and `prompts:code` one of their categories.",
            default=",".join(f"{kind}={weight}" for kind, weight in CORPUS_MIX.items()),
        ),
    ],
    tokens=Annotated[
        int | None,
        flag(
            BUDGET,
            "The corpus's size. It can be changed while the training is unfinished.",
            default=str(DEFAULT_TOKENS),
        ),
    ],
    epochs=Annotated[int | None, flag(BUDGET, "Passes over the corpus.", default=str(DEFAULT_EPOCHS))],
    minutes=Annotated[
        float | None,
        flag(BUDGET, "Time for the corpus and training together. Without --tokens, it sets the corpus's size."),
    ],
    seed=Annotated[int, flag(CORPUS, "Seeds the corpus and the head.")],
    corpus_seed=Annotated[int | None, flag(CORPUS, "Seeds the corpus alone.", default="--seed")],
    cache=Annotated[
        str | None,
        _design(
            "What it attends to: the target's chosen KV heads or last layer, or its own frozen or growing cache.",
            "chosen; growing for eagle",
        ),
    ],
    inputs=Annotated[
        str | None, _design("The target's last state alone, or two chosen layers too.", "last; chosen for eagle")
    ],
    blocks=Annotated[int | None, _design("A block for each of this many steps.", "1; 5 for medusa")],
    attention_top_k=Annotated[int | None, _design("Attend to only this many positions.", "0, for all")],
    reuse_indices=Annotated[
        bool | None, _design("Choose those positions once a round, not at each step.", "at each step")
    ],
    loss=Annotated[
        str | None, _design("regression, kl, l1 or acceptance.", "regression; kl for medusa; l1 for dspark")
    ],
    steps=Annotated[int | None, _design("Draft steps to unroll in training.", "3")],
    learning_rate=Annotated[float | None, _design("The optimiser's top rate.", "0.0005 to 0.002")],
)
def train(request: TrainRequest, as_json: bool) -> None:
    """Train a draft head on text that the model writes itself."""
    from mtpsim.machine import keep_freed_memory

    keep_freed_memory()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a job scheduler's stop saves the work, as Ctrl-C does
    record = mtpsim.train(**vars(request))
    if as_json:
        print(json.dumps(record))
        return
    from mtpsim.report.words import figure

    out = Path(request.out)
    heads = {out / kind: own for kind, own in record["heads"].items()} if "heads" in record else {out: record}
    for folder, own in heads.items():
        parent = own.get("continued_from")
        before = f", from {figure(parent['held_out_acceptance_length'])}" if parent else ""
        print(
            f"{own['design']['kind']} head in {folder}: {own['training']['tokens']:,} tokens trained, "
            f"held-out acceptance length {figure(own['held_out_acceptance_length'])}{before} (greedy, depth 5)"
        )
    drafters = ",".join(shlex.quote(str(folder.absolute())) for folder in heads)
    model = request.model if isinstance(request.model, str) else request.model.name
    print(f"Measure it: mtpsim compare --model {shlex.quote(model)} --drafters {drafters},lookup")
