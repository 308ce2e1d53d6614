"""`train`: from a model's name to a head's folder."""

import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import owning, require_space, require_writable
from mtpsim.heads.options import Options
from mtpsim.prompts.encoding import encode_prompts
from mtpsim.prompts.public_sets import public_set
from mtpsim.prompts.sources import Prompts, gather_prompts
from mtpsim.settings import DEFAULT_MODEL, Settings, template_options, whole_number
from mtpsim.targets.model import Model, as_model
from mtpsim.training.budget import Budget
from mtpsim.training.corpus import Corpus
from mtpsim.training.documents import Documents, read_documents
from mtpsim.training.folder import TrainingFolder, epochs_in
from mtpsim.training.loop import Trainer
from mtpsim.training.mix import OwnPrompt, weights_of
from mtpsim.training.scripts import Scripts
from mtpsim.training.spec import Drafters, HeadSpec, head_specs


def train(
    drafter: Drafters | None,
    out: str | os.PathLike[str],
    *,
    model: str | Model = DEFAULT_MODEL,
    from_head: str | os.PathLike[str] | None = None,
    prompts: Prompts | None = None,
    prompt_field: str | None = None,
    text: Documents | None = None,
    tokens: int | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    cache: str | None = None,
    inputs: str | None = None,
    blocks: int | None = None,
    attention_top_k: int | None = None,
    reuse_indices: bool | None = None,
    loss: str | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    corpus_seed: int | None = None,
    mix: str | None = None,
    system: str | None = None,
    template_kwargs: str | Mapping[str, Any] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Train a head on the model's own text, save it in `out`, and return its record.

    `drafter` is an architecture's name, file.py:Class or a subclass of Head. `from_head`, a head's folder or a shipped
    head's name, is the head to start from, and is left as it is. With no `drafter`, the kind is that head's, or else
    mtp. The same call goes on after a kill, and returns at once if the head is finished.

    Several heads train on one stream of text, and their records come back under "heads", by kind.
    """
    started, path = time.monotonic(), Path(out).expanduser()
    budget = Budget.of(tokens, epochs_in(path) if epochs is None else epochs, minutes)
    seed = whole_number("--seed", seed, 0, 2**63 - 1)
    corpus_seed = seed if corpus_seed is None else whole_number("--corpus-seed", corpus_seed, 0, 2**63 - 1)
    options = Options(
        cache=cache,
        inputs=inputs,
        blocks=blocks,
        attention_top_k=attention_top_k,
        reuse_indices=reuse_indices,
        loss=loss,
        steps=steps,
        learning_rate=learning_rate,
    )
    target = as_model(model)
    settings = Settings(max_new_tokens=1, system=system, template_kwargs=template_options(template_kwargs))
    if name := public_set(prompts):
        raise MtpsimError(
            f"{name} is for measuring, and training on it would inflate the figures; give other --prompts"
        )
    own_prompts = [] if prompts is None else gather_prompts(prompts, field=prompt_field)
    weights = weights_of(mix, text is not None, [prompt.category for prompt in own_prompts])
    blocks_of_text = [] if text is None else read_documents(text, out=path)
    has_user_text = bool(own_prompts or blocks_of_text or settings.system)
    require_writable(path)
    if has_user_text:
        require_writable(path.resolve().parent, "your text is kept beside --out, so give a folder inside that one")
    specs = head_specs(drafter, from_head, options, budget, target)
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
                trainer.run(progress)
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
                "epochs_by_default": epochs is None,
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
