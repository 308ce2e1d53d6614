"""From the names, folders and objects that a user gives to drafters. All is checked here, before any weights load."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mtpsim import registry
from mtpsim.drafters.conventions import native_head, published_head
from mtpsim.drafters.draft_model import named_draft_model
from mtpsim.drafters.head import DraftingHead, HeadDrafter, labels_for
from mtpsim.drafters.hybrid import HybridDrafter
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.drafters.user import DrafterOptions, UserDrafter, make_drafter, parse_options
from mtpsim.engine.drafter import BaseDrafter, Drafter, Setup, hidden_index
from mtpsim.errors import MtpsimError, notice
from mtpsim.heads.architectures import TRUST_OPTION
from mtpsim.heads.formats.detection import KNOWN, format_of
from mtpsim.heads.formats.files import HeadFiles, is_published
from mtpsim.heads.store import OTHER_WEIGHTS, RECORD, SHIPPED, StoredHead
from mtpsim.settings import (
    DEFAULT_DRAFTERS,
    DEFAULT_MODEL,
    DRAFT_MODELS,
    HYBRID,
    NATIVE,
    PLAIN,
    SHIPPED_HEADS,
    names_in,
)
from mtpsim.targets.model import Model, as_model
from mtpsim.user_code import names_a_class

Choice = str | os.PathLike[str] | Model | Drafter | BaseDrafter
Recognised = str | os.PathLike[str] | Model | BaseDrafter


def is_head(name: str | os.PathLike[str]) -> bool:
    return name in SHIPPED_HEADS or bool(name and os.path.isdir(os.path.expanduser(name)))


def names_published_head(name: str | os.PathLike[str]) -> bool:
    return name not in SHIPPED_HEADS and is_published(str(name)) and not (Path(name).expanduser() / RECORD).exists()


def stored_head(name: str | os.PathLike[str], trust_code: bool = False) -> StoredHead:
    """A shipped head by its name, or the one in a folder."""
    return StoredHead(SHIPPED / name if name in SHIPPED_HEADS else Path(name).expanduser(), trust_code)


class Choices:
    """The drafters that are named, in a list or between commas, or else the default ones. A wrong name fails here."""

    def __init__(self, choices: Sequence[Choice] | None, options: DrafterOptions | None) -> None:
        self._options = parse_options(options)
        self._taken = {TRUST_OPTION}
        self._known: list[Recognised] | None = None
        if choices is None:
            return
        named = names_in(choices, _names_a_path) if isinstance(choices, str) else choices
        self._known = [_recognise(choice, self._options, self._taken) for choice in named if choice != PLAIN]
        if all(isinstance(choice, BaseDrafter) or choice in registry.DRAFTERS for choice in self._known):
            _require_taken(self._options, self._taken)

    def allow_other_weights(self) -> None:
        """For a target that is in training, whether or not any of the drafters is a head."""
        self._options[OTHER_WEIGHTS] = True
        self._taken.add(OTHER_WEIGHTS)

    def drafters_for(self, target: Model, draft_model: str | Model | None) -> list[BaseDrafter]:
        setup = Setup(target, draft_model, self._options)
        drafters = _default_drafters(setup) if self._known is None else [_build(each, setup) for each in self._known]
        _require_taken(self._options, self._taken.union(*(drafter.options for drafter in drafters)))

        sources = defaultdict[str, set[str]](set)  # a head and its hybrid have one source, and keep like names
        for drafter in drafters:
            sources[drafter.name.removesuffix(HYBRID)].add(drafter.long_name.removesuffix(HYBRID))
        for drafter in drafters:
            if len(sources[drafter.name.removesuffix(HYBRID)]) > 1:
                drafter.name = drafter.long_name
            layers = (hidden_index(target, layer) for layer in drafter.needs.hidden_layers)
            target.hidden_layers.update(layer for layer in layers if layer is not None)
        for name, count in Counter(drafter.name for drafter in drafters).items():
            if count > 1:
                raise MtpsimError(f"two drafters are both called {name}; give each once")
        return drafters


def choose_drafters(
    choices: Sequence[Choice] | None,
    model: str | Model,
    draft_model: str | Model | None = None,
    options: DrafterOptions | None = None,
) -> tuple[Model, list[BaseDrafter]]:
    """The target and its drafters."""
    known = Choices(choices, options)
    target = as_model(model)
    return target, known.drafters_for(target, draft_model)


def _names_a_path(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name.removesuffix(HYBRID)))


def _require_taken(options: dict[str, Any], taken: set[str]) -> None:
    if unused := sorted(options.keys() - taken):
        raise MtpsimError(f"no drafter takes the option {unused[0]}; these drafters take {', '.join(sorted(taken))}")


def _recognise(choice: Choice, options: dict[str, Any], taken: set[str]) -> Recognised:
    """A user's drafter is made at once. Any other is only known to exist, until there is a target."""
    if not isinstance(choice, str | os.PathLike):
        return choice if isinstance(choice, BaseDrafter | Model) else UserDrafter(choice)
    if names_a_class(choice):
        drafter, keys = make_drafter(str(choice), options)
        taken |= keys
        return drafter
    head = str(choice).removesuffix(HYBRID)
    if choice in registry.DRAFTERS:
        taken.update(registry.load(registry.DRAFTERS, str(choice)).options)
    is_built_in = choice in registry.DRAFTERS or head in (NATIVE, *DRAFT_MODELS)
    if is_built_in or is_head(choice) or is_head(head) or is_published(head):
        return choice
    if head in registry.HEADS:
        raise MtpsimError(f"no {head} head is shipped; make one with `mtpsim train --drafter {head} --out {head}`")
    names = ", ".join([*SHIPPED_HEADS, NATIVE, *registry.DRAFTERS, f"mtp{HYBRID}", PLAIN])
    raise MtpsimError(
        f"unknown drafter {str(choice)!r}; give one of {names}, the folder or hub name of a head or a model, "
        "or module:Class"
    )


def _default_drafters(setup: Setup) -> list[BaseDrafter]:
    """The built-in drafters that suit the target, with a notice for each of the others."""
    drafters = []
    setup.target.identity  # noqa: B018 - a fault of the target's is no reason to leave a drafter out
    for name in (*DEFAULT_DRAFTERS, *([NATIVE] if setup.target.checkpoint.has_mtp_layer else [])):
        try:
            drafters.append(_build(name, setup))
        except MtpsimError as error:
            is_default = setup.target.name == DEFAULT_MODEL and not setup.target.is_in_memory
            is_expected = is_default or (name == "draft" and setup.draft_model is not None)
            if is_expected and name != "draft-int8":  # it depends on the machine, and draft has met any other fault
                raise
            notice(f"Leaving out {name}: {error}")
    return drafters


def _build(choice: Recognised, setup: Setup) -> BaseDrafter:
    if isinstance(choice, BaseDrafter):
        return choice
    if isinstance(choice, Model):
        return HeadDrafter(named_draft_model(choice, setup.target))
    if choice in registry.DRAFTERS:
        drafter: BaseDrafter = registry.load(registry.DRAFTERS, str(choice)).build(setup)
        return drafter
    name = choice if is_head(choice) else str(choice).removesuffix(HYBRID)
    return (HeadDrafter if name == choice else HybridDrafter)(_head(name, setup))


def _head(name: str | os.PathLike[str], setup: Setup) -> DraftingHead:
    if name in DRAFT_MODELS:
        model: DraftingHead = registry.load(registry.DRAFTERS, str(name)).build(setup).head
        return model
    if name == NATIVE:
        return native_head(setup.target, setup.options)
    if names_published_head(name):
        return _head_or_model(str(name), setup)
    stored = stored_head(name, setup.options.get(TRUST_OPTION) is True)
    label = str(name) if name in SHIPPED_HEADS else labels_for(stored.design.kind, str(name))[0]
    return TrainedHead.stored(label, stored, setup.target, setup.options)


def _head_or_model(name: str, setup: Setup) -> DraftingHead:
    if format_of(HeadFiles(name)) is not None:
        return published_head(name, setup.target, setup.options)
    try:
        model = Model(name, device=str(setup.target.device))
        model.tokenizer  # noqa: B018 - a head of an unknown format has none
    except MtpsimError as error:
        raise MtpsimError(f"{name} is no head of a known format ({KNOWN}), nor a whole model: {error}") from error
    return named_draft_model(model, setup.target)
