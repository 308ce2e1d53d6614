"""`train`: from a model's name to a head's folder."""

import shlex
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mtpsim.api.requests import TrainRequest, takes
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import owning, require_space, require_writable
from mtpsim.heads.options import Options
from mtpsim.prompts.encoding import encode_prompts
from mtpsim.prompts.public_sets import public_set
from mtpsim.prompts.sources import gather_prompts
from mtpsim.settings import Settings, template_options, whole_number
from mtpsim.targets.model import as_model
from mtpsim.training.budget import Budget
from mtpsim.training.corpus import Corpus
from mtpsim.training.documents import read_documents
from mtpsim.training.folder import TrainingFolder, epochs_in
from mtpsim.training.loop import Trainer
from mtpsim.training.mix import OwnPrompt, weights_of
from mtpsim.training.scripts import Scripts
from mtpsim.training.spec import HeadSpec, head_specs

LARGEST_SEED = 2**63 - 1


@takes(TrainRequest)
def train(request: TrainRequest) -> dict[str, Any]:
    """Train a head on the model's own text, save it in `out`, and return its record.

    `drafter` is an architecture's name, file.py:Class or a subclass of Head. `from_head`, a head's folder or a shipped
    head's name, is the head to start from, and is left as it is. With no `drafter`, the kind is that head's, or else
    mtp. The same call goes on after a kill, and returns at once if the head is finished.

    Several heads train on one stream of text, and their records come back under "heads", by kind.
    """
    started = time.monotonic()
    path = Path(request.out).expanduser()
    budget = Budget.of(request.tokens, epochs_in(path) if request.epochs is None else request.epochs, request.minutes)
    seed = whole_number("--seed", request.seed, 0, LARGEST_SEED)
    corpus_seed = seed
    if request.corpus_seed is not None:
        corpus_seed = whole_number("--corpus-seed", request.corpus_seed, 0, LARGEST_SEED)
    options = Options(**{field.name: getattr(request, field.name) for field in fields(Options)})
    target = as_model(request.model)
    template_kwargs = template_options(request.template_kwargs)
    settings = Settings(max_new_tokens=1, system=request.system, template_kwargs=template_kwargs)
    if name := public_set(request.prompts):
        raise MtpsimError(
            f"{name} is for measuring, and training on it would inflate the figures; give other --prompts"
        )
    own_prompts = [] if request.prompts is None else gather_prompts(request.prompts, field=request.prompt_field)
    weights = weights_of(request.mix, request.text is not None, [prompt.category for prompt in own_prompts])
    blocks_of_text = [] if request.text is None else read_documents(request.text, out=path)
    has_user_text = bool(own_prompts or blocks_of_text or settings.system)
    require_writable(path)
    if has_user_text:
        require_writable(path.resolve().parent, "your text is kept beside --out, so give a folder inside that one")
    specs = head_specs(request.drafter, request.from_head, options, budget, target)
    for parent in (spec.parent for spec in specs if spec.parent):
        parent.require_fit(target, other_weights=True)
    encoded = [
        OwnPrompt(tokens, prompt.text, prompt.category)
        for prompt, (_, tokens) in zip(own_prompts, encode_prompts(own_prompts, target, settings), strict=True)
    ]
    scripts = Scripts(target, corpus_seed, weights, encoded, blocks_of_text, settings)
    folder = TrainingFolder(path, {spec.kind: _request(spec, scripts, seed, budget) for spec in specs})

    if (records := folder.finished()) is None:
        corpus = Corpus(target, scripts, [spec.needs(target) for spec in specs], budget.conversations_at_once)
        corpus.check_disk(budget.tokens)
        # Two checkpoints stand side by side for a moment, with some 70 matrices of width x width in float32 a head.
        needed = 600 * len(specs) * target.checkpoint.config.hidden_size**2 + 6 * budget.tokens
        require_space(path, needed, "free some space or choose another --out")
        with owning(path):
            folder.begin()
            trainer = Trainer(specs, target, corpus, budget, seed, path, started)
            try:
                trainer.run(request.progress)
            except KeyboardInterrupt:
                notice(f"The work so far is saved. To go on, run the same command with --out {shlex.quote(str(path))}")
                raise
            data = {
                "source": "written by the target" + (", on documents" if blocks_of_text else ""),
                "corpus": scripts.name,
                "mix": scripts.mix,
                "own_prompts": scripts.schedule.prompts_before(trainer.progress.pool.next_index),
                "document_characters": sum(len(block.text) for block in blocks_of_text),
                "has_user_text": has_user_text,
                "epochs_by_default": request.epochs is None,
                "system_characters": len(settings.system or ""),
                "template_kwargs": settings.template_kwargs,
            }
            folder.finish(trainer.learners, trainer.progress, target, data)
        if data["own_prompts"] != scripts.prompts_to_train_on:
            notice(
                f"The budget covers {data['own_prompts']} of your {len(encoded)} prompts; a larger one takes in more."
            )
        records = folder.records()
    return records[specs[0].kind] if len(specs) == 1 else {"heads": records}


def _request(spec: HeadSpec, scripts: Scripts, seed: int, budget: Budget) -> dict[str, Any]:
    return {
        "drafter": spec.kind,
        "corpus": scripts.name,
        "seed": seed,
        **asdict(budget),
        "options": spec.options.given,
        **({"code": code["sha256"]} if (code := spec.architecture.record) else {}),
        **({"from": spec.parent.record["sha256"]} if spec.parent else {}),
    }
