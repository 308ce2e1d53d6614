"""The choice of a published head's checkpoint convention. What users see calls it a reading of the head's files.

Wrong layer ids or a wrong order of norms raise no error; they only lower acceptance. So every head is tried on a short
text, with the other rotary settings that trainers use. Where its files are ambiguous or it does hardly better than
chance, so are the other conventions.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import msgspec

from mtpsim.cache import recall, remember
from mtpsim.drafters.head import HeadDrafter, labels_for
from mtpsim.drafters.trained_head import Settled, TrainedHead
from mtpsim.drafters.trial import NEAR_CHANCE, Trial, trial_of
from mtpsim.engine.answer import Request
from mtpsim.engine.drafter import BaseDrafter, Needs
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.heads.dflash.model import DFlashHead
from mtpsim.heads.formats.base import Convention, Loader
from mtpsim.heads.formats.detection import loader_of
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.heads.loaded import LoadedHead
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import MANY_TRIAL_PROMPTS, TRIAL_PROMPTS
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import Trace
from mtpsim.settings import Settings
from mtpsim.targets.layerwise.model import LayerwiseModel
from mtpsim.targets.model import Model

TRIAL_FORMAT = 3
TRIAL_TOKENS = 64
ROTARY = {"rope_theta", "rope_scaling"}
WANTED = {
    "block_size": "a number from 2 to 64",
    "rope_theta": "a number such as 10000",
    "rope_scaling": "none or target",
    "window": "a number, or 0 for none",
}


def published_head(name: str, target: Model, options: Mapping[str, Any]) -> TrainedHead:
    """By its folder, or its name on huggingface.co."""
    source = Published.named(name, target, options)
    return TrainedHead(*labels_for(source.loader.kind, name), source)


def published_source(drafter: BaseDrafter, hybrids: bool = False) -> "Published | None":
    """Of a drafter that is a published head alone or, with `hybrids`, mixed with lookup."""
    if isinstance(drafter, HeadDrafter) and (hybrids or not drafter.suffix) and isinstance(drafter.head, TrainedHead):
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
        self._expected = loader.stated.changed(loader.trained).changed(Convention(**self._given))
        if self._expected.layers is not None:
            self._checked("layers", list(self._expected.layers))
        self._doubtful = {*loader.doubtful, *loader.trained.fields} - self._given.keys()
        self._others = self._other_conventions()
        self._saved: Sequence[Trace] = ()

    def _other_conventions(self) -> list[Convention]:
        """Those that differ from the expected one in a point that no option has fixed."""
        loader = self.loader
        expected = self._expected
        changes = loader.other_conventions(expected, TRIAL_TOKENS)
        others = [expected.changed(change) for change in changes if not change.fields.keys() & self._given.keys()]
        habits = sorted(loader.trained.fields.keys() - self._given.keys())
        others += [expected.taking([field], loader.stated) for field in habits]
        return [other for other in dict.fromkeys(others) if other != expected]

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
        last = self._target.checkpoint.layer_count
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
        if self.convention != self._expected:
            chosen_by = "trial"
        choice: dict[str, Any] = {"reading": self.convention.fields, "chosen_by": chosen_by}
        if against_config := self.loader.overruled | self.convention.change_from(self.loader.stated).fields:
            choice["against_config"] = against_config
        if isinstance(outline := self.loader.outline(self.convention), DFlashHead):
            choice["deepest"] = outline.deepest
        return {"published": {"format": self.loader.kind, **self._origin, **choice}}

    @cached_property
    def convention(self) -> Convention:
        """The expected one, changed a point at a time for as long as that does clearly better."""
        best = self._expected
        if isinstance(self._target, LayerwiseModel) and not self._saved:  # until `try_on` gives it a text
            return best
        others = self._others
        while better := self._better_than(best, others):
            settled = better.differences(best)
            points = ((other.differences(best), other) for other in others)
            others = [better.taking(fields, other) for fields, other in points if not fields & settled]
            best = better
        habits = self.loader.trained.fields.keys() - self._given.keys() - best.differences(self._expected)
        if habits:
            notice(
                f"{self.loader.name} is read with {Convention().taking(habits, best).as_flags()}, as the code that "
                "trained it does, and not as its config says. --head-option overrides that."
            )
        return best

    @property
    def open_needs(self) -> list[Needs]:
        """Those of the expected convention, and of each that its files leave open."""
        left_open = [other for other in self._others if self._is_open(other, self._expected)]
        return [self.loader.load(convention).needs for convention in (self._expected, *left_open)]

    def try_on(self, saved: Sequence[Trace]) -> None:
        """For a target that cannot write a text: choose anew, on saved answers whose records have the `open_needs`."""
        kept = self.open_needs
        self._others = [other for other in self._others if self.loader.load(other).needs in kept]
        self._saved = saved
        del self.convention, self.loaded

    def _is_open(self, other: Convention, current: Convention) -> bool:
        """Whether its files leave the choice between them open."""
        return bool(other.differences(current) & self._doubtful)

    def _better_than(self, current: Convention, others: Sequence[Convention]) -> Convention | None:
        (trial,) = self._trials([current], TRIAL_PROMPTS)
        if trial.fault:  # a broken head's trials say nothing of how to read it
            return None
        if trial.length >= NEAR_CHANCE:
            return self._winner(current, self._suspects(current, trial, others), MANY_TRIAL_PROMPTS)
        winner = self._winner(current, others, TRIAL_PROMPTS)
        if not winner:
            notice(
                f"{self.loader.name} has an acceptance length of only {trial.length:.2f} on a short text, and no other "
                f"reading does clearly better. It may be for another model than {self._target.name}."
            )
        return winner

    def _suspects(self, current: Convention, trial: Trial, others: Sequence[Convention]) -> list[Convention]:
        """Those worth a longer trial: what its files leave open, and rotary settings that do well on the short text.

        A wrong rotation costs too little to bring a head near chance, and several trainers ignore the config's.
        """
        left_open = [other for other in others if self._is_open(other, current)]
        rotary = [other for other in others if other.differences(current) & ROTARY and other not in left_open]
        screened = zip(rotary, self._trials(rotary, TRIAL_PROMPTS), strict=True)
        return left_open + [other for other, result in screened if result.shows_promise_over(trial)]

    def _winner(self, current: Convention, others: Sequence[Convention], prompts: Sequence[str]) -> Convention | None:
        """The best of those that beat the current one. A notice names it."""
        if not others:
            return None
        trial, *results = self._trials([current, *others], prompts)
        tried = zip(others, results, strict=True)
        lengths = {
            other: result.length for other, result in tried if result.beats(trial, self._is_open(other, current))
        }
        if not lengths:
            return None
        best = max(lengths, key=lengths.__getitem__)
        notice(
            f"{self.loader.name} is read with {best.flags_against(current)}, which gives an acceptance length of "
            f"{lengths[best]:.2f} on a short text, against {trial.length:.2f} with {current.flags_against(best)}. "
            "--head-option overrides that."
        )
        return best

    def under(self, convention: Convention) -> TrainedHead:
        name = self.loader.kind
        return TrainedHead(name, name, Settled(self.loader.load(convention), {}))

    def all_trials(self) -> dict[Convention, Trial]:
        """Of the convention in use, and then of each that differs from the expected one in one point."""
        trial = self._trials([self._expected], TRIAL_PROMPTS)[0]
        if trial.fault:
            return {self.convention: trial}
        conventions = list(dict.fromkeys([self.convention, self._expected, *self._others]))
        return dict(zip(conventions, self._trials(conventions, MANY_TRIAL_PROMPTS), strict=True))

    def _trials(self, conventions: Sequence[Convention], prompts: Sequence[str]) -> list[Trial]:
        """On prompts that are in no evaluation set, unless it has been given saved answers."""
        if self._saved or not conventions:
            return [trial_of(self.under(convention), self._saved) for convention in conventions]
        target = self._target
        fields = [convention.fields for convention in conventions]
        key = [TRIAL_FORMAT, self._origin["digest"], target.identity["digest"], prompts, TRIAL_TOKENS, fields]
        entry = target.checkpoint.cache_folder / "digests" / f"trials-{digest(key)}"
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
