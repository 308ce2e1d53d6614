"""What is to be trained: an architecture or a head to continue, with its options and recipe.

Everything is checked here, before any long work begins.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.drafters.choice import names_published_head, stored_head
from mtpsim.drafters.conventions import Published
from mtpsim.engine.drafter import Needs, hidden_index
from mtpsim.errors import MtpsimError
from mtpsim.heads.architectures import Architecture, architecture_named
from mtpsim.heads.base import Design, Head, HeadConfig
from mtpsim.heads.formats.eagle3 import imported
from mtpsim.heads.options import FOR_ANY_HEAD, IN_THE_WEIGHTS, Options
from mtpsim.heads.records import lineage_of
from mtpsim.heads.store import RECORD, StoredHead
from mtpsim.settings import SHIPPED_HEADS, names_in
from mtpsim.targets.model import Model
from mtpsim.training.budget import Budget
from mtpsim.training.layers import usual_needs
from mtpsim.training.recipe import LONG_CONTINUATION, LONG_TOKENS, Recipe

Folder = str | os.PathLike[str]
Drafters = str | type[Head] | Sequence[str | type[Head]]


@dataclass(frozen=True)
class HeadSpec:
    architecture: Architecture
    parent: StoredHead | None
    options: Options
    recipe: Recipe

    @classmethod
    def of(cls, architecture: Architecture, parent: StoredHead | None, options: Options, budget: Budget) -> "HeadSpec":
        for name in options.given:
            flag = f"--{name.replace('_', '-')}"
            if name not in (*FOR_ANY_HEAD, *architecture.head_class.flags):
                raise MtpsimError(f"a {architecture.kind} head has no use for {flag}; leave it out")
            if parent and name in IN_THE_WEIGHTS:
                raise MtpsimError(f"--from keeps the head's weights, which {flag} would change; leave out one of them")
        options = architecture.head_class.settle_options(architecture.kind, options, parent.design if parent else None)
        recipe = Recipe() if budget.minutes else Recipe().for_training_on(budget.tokens * budget.epochs)
        earlier = lineage_of(parent.record if parent else None)
        trained = sum((record.get("training") or {}).get("tokens", 0) for record in earlier)
        long = min(LONG_TOKENS, LONG_CONTINUATION * trained)
        if any("published" in record for record in earlier):
            recipe = recipe.for_a_published_head()
        elif parent and (budget.minutes or budget.tokens * budget.epochs < long):
            recipe = recipe.for_fine_tuning()
        elif parent:
            recipe = recipe.for_continuing()
        elif not budget.minutes:
            recipe = recipe.for_a_new_head(budget.tokens * budget.epochs)
        blocks = parent.design.blocks if parent else options.blocks or 1
        return cls(architecture, parent, options, recipe.under(options, blocks))

    @property
    def kind(self) -> str:
        return self.architecture.kind

    def design(self, target: Model) -> Design:
        size = min(self.recipe.draft_vocabulary, target.tokenizer.size)
        if self.parent:
            if self.architecture.head_class.keeps_vocabulary:
                size = self.parent.design.vocabulary_size
            changes = {name: value for name, value in self.options.given.items() if hasattr(self.parent.design, name)}
            design: Design = msgspec.structs.replace(self.parent.design, **changes, vocabulary_size=size)
            return design
        usual = usual_needs(target)
        layers = self.architecture.head_class.hidden_layers
        inputs = [index for layer in layers if (index := hidden_index(target, layer)) is not None]
        if len(inputs) < len(layers):
            raise MtpsimError("the last hidden states are step.target_states; leave them out of hidden_layers")
        offered = Design(
            kind=self.kind,
            width=target.output_layer.rows([0]).shape[1],
            vocabulary_size=size,
            head_size=target.checkpoint.kv_shape[1],
            reads=tuple(usual.kv_heads),
            inputs=tuple(inputs or usual.hidden_layers),
        )
        return self.architecture.head_class.design_for(HeadConfig(offered, self.options, target))

    def needs(self, target: Model) -> Needs:
        """What it is given of each conversation. A cache of its own starts out imitating the KV heads that copy."""
        design = self.design(target)
        return Needs(design.inputs, design.reads or usual_needs(target).kv_heads)

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """The records of the head that it continues, and of those before."""
        return lineage_of(self.parent.record if self.parent else None)


def head_specs(
    drafters: Drafters | None, from_heads: Folder | None, options: Options, budget: Budget, model: Model
) -> list[HeadSpec]:
    """Several are named between commas. A folder of heads that trained together stands for all of them."""
    named = [] if drafters is None else [drafters] if isinstance(drafters, type) else _several(drafters)
    architectures = [architecture_named(name) for name in named]
    parents = [] if from_heads is None else [head for name in _several(from_heads) for head in _heads_in(name, model)]
    parent_kinds = [parent.architecture.kind for parent in parents]
    for kinds in ([architecture.kind for architecture in architectures], parent_kinds):
        if len(set(kinds)) < len(kinds):
            raise MtpsimError("two of the heads are of one kind; train them with a command each")
    if not parents:
        architectures = architectures or [architecture_named("mtp")]
        return [HeadSpec.of(architecture, None, options, budget) for architecture in architectures]

    held = {(parent.architecture.kind, parent.architecture.source): parent for parent in parents}
    others = [kind for kind, _, source, _ in architectures if (kind, source) not in held]
    if others:
        raise MtpsimError(
            f"--from names a head of kind {' and '.join(parent_kinds)}, which cannot become {others[0]}; "
            "leave out --drafter"
        )
    continued = [held[kind, source] for kind, _, source, _ in architectures] or parents
    return [HeadSpec.of(parent.architecture, parent, options, budget) for parent in continued]


def _several(names: Any) -> list[Any]:
    return [names] if isinstance(names, os.PathLike) else names_in(names, os.path.exists)


def imported_head(name: str, model: Model) -> Path:
    """A published head as a folder of our own."""
    source = Published.named(name, model, {})
    return imported(source.loader, source.convention, source.identity)


def _heads_in(name: Folder, model: Model) -> list[StoredHead]:
    if names_published_head(name):
        return [StoredHead(imported_head(str(name), model))]
    folder = Path(name).expanduser()
    inner = [] if name in SHIPPED_HEADS or (folder / RECORD).exists() else sorted(folder.glob(f"*/{RECORD}"))
    return [stored_head(record.parent) for record in inner] or [stored_head(name)]
