"""The choice of a published head's checkpoint convention. What users see calls it a reading of the head's files.

Wrong layer ids or a wrong order of norms raise no error; they only lower acceptance. So every head is tried on a short
text, and where its files are ambiguous or it does hardly better than chance, so are the other conventions.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import msgspec

from mtpsim.cache import cache_folder, recall, remember
from mtpsim.drafters.head import HeadDrafter, labels_for
from mtpsim.drafters.trained_head import Settled, TrainedHead
from mtpsim.drafters.trial import NEAR_CHANCE, Trial, trial_of
from mtpsim.engine.answer import Request
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.heads.formats.base import Convention, Loader
from mtpsim.heads.formats.detection import loader_of
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.heads.loaded import LoadedHead
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import MANY_TRIAL_PROMPTS, TRIAL_PROMPTS
from mtpsim.replay.store import TraceStore
from mtpsim.settings import Settings
from mtpsim.targets.layerwise.model import LayerwiseModel
from mtpsim.targets.model import Model

TRIAL_FORMAT = 2
TRIAL_TOKENS = 64
WANTED = {"rope_theta": "a number such as 10000", "rope_scaling": "none or target", "window": "a number, or 0 for none"}


def published_head(name: str, target: Model, options: Mapping[str, Any]) -> TrainedHead:
    """By its folder, or its name on huggingface.co."""
    source = Published.named(name, target, options)
    return TrainedHead(*labels_for(source.loader.kind, name), source)


def published_source(drafter: BaseDrafter) -> "Published | None":
    """Of a drafter that is a published head alone."""
    if isinstance(drafter, HeadDrafter) and not drafter.suffix and isinstance(drafter.head, TrainedHead):
        source = drafter.head.source
        return source if isinstance(source, Published) else None
    return None


def native_head(target: Model, options: Mapping[str, Any]) -> TrainedHead:
    from mtpsim.heads.formats.native import NativeLoader  # transformers' models are slow to import

    checkpoint = target.checkpoint
    origin = {"source": target.name, "revision": checkpoint.revision, "digest": target.digests.whole}
    return TrainedHead(NativeLoader.kind, NativeLoader.kind, Published(NativeLoader(target), origin, options))


class Published:
    """A published head as the source of a TrainedHead."""

    def __init__(self, loader: Loader, origin: dict[str, Any], options: Mapping[str, Any]) -> None:
        """`origin` says where its weights come from, and holds their digest."""
        self.loader = loader
        self.options = loader.options
        self._origin = origin
        self._target = loader.target
        self._given = {key: self._checked(key, options[key]) for key in self.options if key in options}
        self._stated = loader.stated.changed(Convention(**self._given))
        if self._stated.layers is not None:
            self._checked("layers", list(self._stated.layers))
        self._changes = [
            change
            for change in dict.fromkeys(loader.other_conventions(self._stated, TRIAL_TOKENS))
            if not change.fields.keys() & self._given.keys() and self._stated.changed(change) != self._stated
        ]

    @classmethod
    def named(cls, name: str, target: Model, options: Mapping[str, Any]) -> Self:
        files = HeadFiles(name)
        loader = loader_of(files, target)
        return cls(loader, {"source": name, "revision": files.revision, "digest": files.digest}, options)

    def _checked(self, key: str, value: Any) -> Any:
        """The value of a --head-option."""
        if key != "layers":
            with suppress(msgspec.ValidationError):
                if (checked := getattr(msgspec.convert({key: value}, Convention), key)) is not None:
                    return checked
            raise MtpsimError(f"--head-option {key} is {value!r}; give {WANTED.get(key, 'true or false')}")
        if isinstance(value, str) and all(part.strip().isdecimal() for part in value.split(",")):
            value = [int(part) for part in value.split(",")]
        count = len(self.loader.stated.layers or ())
        last = self._target.checkpoint.config.num_hidden_layers
        is_list = isinstance(value, list) and len(value) == count
        if not is_list or any(type(layer) is not int or not 0 <= layer <= last for layer in value):
            raise MtpsimError(
                f"{self.loader.name} is to read the layers {value}, and it takes {count} of those from 0 to "
                f"{last} in {self._target.name}; give the --model that it was trained for, "
                "or --head-option layers=A,B,..."
            )
        return tuple(value)

    @cached_property
    def loaded(self) -> LoadedHead:
        head = self.loader.load(self.convention)
        if isinstance(self._target, LayerwiseModel):
            head.torch_stepper, head.replay_vocabulary  # noqa: B018 - they count when the target checks its memory
        return head

    @property
    def identity(self) -> dict[str, Any]:
        chosen_by = "options" if self._given else "its files"
        if self.convention != self._stated:
            chosen_by = "trial"
        choice = {"reading": self.convention.fields, "chosen_by": chosen_by}
        return {"published": {"format": self.loader.kind, **self._origin, **choice}}

    @cached_property
    def convention(self) -> Convention:
        """The stated one, unless another does clearly better."""
        stated = self._stated
        name = self.loader.name
        if isinstance(self._target, LayerwiseModel):  # it cannot write a text to try them on
            if open_fields := [field for field in self.loader.doubtful if field not in self._given]:
                usual = Convention(**{field: getattr(stated, field) for field in open_fields})
                notice(
                    f"{name} is read with {usual.as_flags()}, which its files leave open. No other reading is tried "
                    "on a model that runs a layer at a time; --head-option gives one."
                )
            return stated
        length, _, fault = self._trials([stated], TRIAL_PROMPTS)[0]
        if fault:  # a broken head's trials say nothing of how to read it
            return stated
        is_near_chance = length < NEAR_CHANCE
        doubtful = [change for change in self._changes if change.fields.keys() & set(self.loader.doubtful)]
        if changes := self._changes if is_near_chance else doubtful:
            prompts = TRIAL_PROMPTS if is_near_chance else MANY_TRIAL_PROMPTS
            trial, *others = self._trials([stated, *map(stated.changed, changes)], prompts)
            tried = zip(changes, others, strict=True)
            if lengths := {change: other.length for change, other in tried if other.beats(trial, change in doubtful)}:
                change = max(lengths, key=lengths.__getitem__)
                better = stated.changed(change)
                undone = stated.change_from(better).as_flags() or "its config's"
                notice(
                    f"{name} is read with {change.as_flags()}, which gives an acceptance length of "
                    f"{lengths[change]:.2f} on a short text, against {trial.length:.2f} with "
                    f"{undone}. --head-option overrides that."
                )
                return better
        if is_near_chance:
            notice(
                f"{name} has an acceptance length of only {length:.2f} on a short text, and no other reading does "
                f"clearly better. It may be for another model than {self._target.name}."
            )
        return stated

    def under(self, convention: Convention) -> TrainedHead:
        name = self.loader.kind
        return TrainedHead(name, name, Settled(self.loader.load(convention), {}))

    def all_trials(self) -> dict[Convention, Trial]:
        """Of the convention in use, and then of each that differs from the stated one in one point."""
        trial = self._trials([self._stated], TRIAL_PROMPTS)[0]
        if trial.fault:
            return {self.convention: trial}
        conventions = list(dict.fromkeys([self.convention, self._stated, *map(self._stated.changed, self._changes)]))
        return dict(zip(conventions, self._trials(conventions, MANY_TRIAL_PROMPTS), strict=True))

    def _trials(self, conventions: Sequence[Convention], prompts: Sequence[str]) -> list[Trial]:
        """On prompts that are in no evaluation set."""
        target = self._target
        fields = [convention.fields for convention in conventions]
        key = [TRIAL_FORMAT, self._origin["digest"], target.identity["digest"], prompts, TRIAL_TOKENS, fields]
        entry = cache_folder() / "digests" / f"trials-{digest(key)}"
        if known := recall(entry):
            return [Trial(*trial) for trial in known]

        settings = Settings(max_new_tokens=TRIAL_TOKENS)
        room = max(1, target.checkpoint.window // 2)
        requests = [Request(encode_text(target, prompt)[-room:], 0, settings) for prompt in prompts]
        heads = list(map(self.under, conventions))
        kept_layers = set(target.hidden_layers)
        try:
            traces = list(TraceStore(target, [head.needs for head in heads]).traces(requests))
            trials = [trial_of(head, traces) for head in heads]
        finally:
            target.hidden_layers.intersection_update(kept_layers)
        remember(entry, trials)
        return trials
