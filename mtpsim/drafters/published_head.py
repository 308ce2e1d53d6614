"""A published head, ready to draft, and the choice of how to read it.

Wrong layer ids or a wrong order of norms raise no error; they only lower acceptance. So every head is tried on a short
text, and where its files are ambiguous or it does hardly better than chance, so are the other readings.
"""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mtpsim.cache import cache_folder, recall, remember
from mtpsim.drafters.trial import NEAR_CHANCE, Trial, trial_of
from mtpsim.engine.answer import Request
from mtpsim.engine.drafter import Needs
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest
from mtpsim.heads.published.base import Reading, Speculator
from mtpsim.heads.published.drafting import SpeculatorStepper, replayed, vocabulary_of
from mtpsim.heads.published.files import HeadFiles
from mtpsim.heads.published.formats import open_speculator
from mtpsim.heads.steppers import OneByOne, Stepper
from mtpsim.heads.vocabulary import DraftVocabulary
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.trial import MANY_TRIAL_PROMPTS, TRIAL_PROMPTS
from mtpsim.replay.head_chains import Weigh
from mtpsim.replay.store import TraceStore
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import Propose
from mtpsim.settings import HYBRID, Settings
from mtpsim.targets.model import Model

TRIAL_FORMAT = 2
TRIAL_TOKENS = 64


def as_flags(reading: Reading, between: str = " ") -> str:
    return between.join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in reading.items())


class PublishedHead:
    window, gate = sys.maxsize, "head"

    def __init__(self, speculator: Speculator, source: dict[str, Any], options: Mapping[str, Any]) -> None:
        """`source` says where its weights come from, and holds their digest."""
        self._speculator, self._source, self._target = speculator, source, speculator.target
        self.name = self.long_name = speculator.kind
        self.deepest, self.drafts_trees = speculator.deepest, speculator.drafts_trees
        self.options: Collection[str] = list(speculator.reading)
        self._given = {key: self._checked(key, options[key]) for key in self.options if key in options}
        self._stated = speculator.reading = speculator.reading | self._given
        others = (change for change in speculator.other_readings() if not change.keys() & self._given.keys())
        self._changes = list(
            {as_flags(change): change for change in others if self._stated | change != self._stated}.values()
        )
        self._checked("layers", self._stated.get("layers"))
        self._is_trying = False

    @classmethod
    def named(cls, name: str, target: Model, options: Mapping[str, Any]) -> "PublishedHead":
        files = HeadFiles(name)
        speculator = open_speculator(files, target)
        head = cls(speculator, {"source": name, "revision": files.revision, "digest": files.digest}, options)
        short = files.folder.resolve().name if Path(name).expanduser().is_dir() else name.partition("/")[2]
        head.name, head.long_name = (f"{speculator.kind}:{text.replace(HYBRID, '-lookup')}" for text in (short, name))
        return head

    @classmethod
    def native(cls, target: Model, options: Mapping[str, Any]) -> "PublishedHead":
        from mtpsim.heads.published.native import Native

        source = {
            "source": target.name,
            "revision": target.checkpoint.revision,
            "digest": target.checkpoint.digests.whole,
        }
        return cls(Native(target), source, options)

    def _checked(self, key: str, value: Any) -> Any:
        stated = self._speculator.reading.get(key)
        if isinstance(stated, bool) and not isinstance(value, bool):
            raise MtpsimError(f"--head-option {key} is {value!r}; give true or false")
        if not isinstance(stated, list):
            return value
        if isinstance(value, str) and all(part.strip().isdecimal() for part in value.split(",")):
            value = [int(part) for part in value.split(",")]
        layers = self._target.checkpoint.config.num_hidden_layers
        if (
            not isinstance(value, list)
            or len(value) != len(stated)
            or any(type(id_) is not int or not 0 <= id_ <= layers for id_ in value)
        ):
            raise MtpsimError(
                f"{self._speculator.name} is to read the layers {value}, and it takes {len(stated)} of those from 0 to "
                f"{layers} in {self._target.name}; give the --model that it was trained for, "
                "or --head-option layers=A,B,..."
            )
        return value

    @cached_property
    def _loaded(self) -> Speculator:
        self._speculator.load()
        return self._speculator

    @property
    def speculator(self) -> Speculator:
        """With its weights loaded and its reading chosen."""
        if not self._is_trying:
            self._loaded.reading = self._choice["reading"]
        return self._loaded

    @property
    def needs(self) -> Needs:
        return self.speculator.needs(self.speculator.reading)

    @property
    def identity(self) -> dict[str, Any]:
        return {"published": {"format": self._speculator.kind, **self._source, **self._choice}}

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        return vocabulary_of(self._loaded)

    @property
    def stepper(self) -> Stepper:
        return OneByOne(lambda context: SpeculatorStepper(self.speculator, context))

    def replay(self, trace: Trace, deepest: int, weigh: Weigh) -> Propose | None:
        return replayed(self.speculator, trace, deepest, weigh) if self._speculator.runs_many_rounds else None

    def readings(self) -> list[tuple[Reading, Trial]]:
        used = self._choice["reading"]
        if (trial := self._trials([self._stated], TRIAL_PROMPTS)[0]).fault:
            return [(used, trial)]
        others = (self._stated | change for change in ({}, *self._changes))
        readings = [used, *(reading for reading in others if reading != used)]
        return list(zip(readings, self._trials(readings, MANY_TRIAL_PROMPTS), strict=True))

    @cached_property
    def _choice(self) -> dict[str, Any]:
        stated, name = self._stated, self._speculator.name
        length, _, fault = self._trials([stated], TRIAL_PROMPTS)[0]
        doubtful = [change for change in self._changes if change.keys() & set(self._speculator.doubtful)]
        changes = self._changes if length < NEAR_CHANCE else doubtful
        if changes and not fault:  # a broken head's trials say nothing of how to read it
            prompts = TRIAL_PROMPTS if length < NEAR_CHANCE else MANY_TRIAL_PROMPTS
            trial, *others = self._trials([stated | change for change in ({}, *changes)], prompts)
            tried = zip(changes, others, strict=True)
            if winners := [(change, other.length) for change, other in tried if other.beats(trial, change in doubtful)]:
                change, best = max(winners, key=lambda winner: winner[1])
                notice(
                    f"{name} is read with {as_flags(change)}, which gives an acceptance length of {best:.2f} on a "
                    f"short text, against {trial.length:.2f} with {as_flags({key: stated[key] for key in change})}. "
                    "--head-option overrides that."
                )
                return {"reading": stated | change, "chosen_by": "trial"}
        if length < NEAR_CHANCE and not fault:
            notice(
                f"{name} has an acceptance length of only {length:.2f} on a short text, "
                "and no other reading does clearly "
                f"better. It may be for another model than {self._target.name}."
            )
        return {"reading": stated, "chosen_by": "options" if self._given else "its files"}

    def _trials(self, readings: Sequence[Reading], prompts: Sequence[str]) -> list[Trial]:
        """On prompts that are in no evaluation set."""
        target, speculator = self._target, self._loaded
        key = [TRIAL_FORMAT, self._source["digest"], target.identity["digest"], prompts, TRIAL_TOKENS, readings]
        if known := recall(entry := cache_folder() / "digests" / f"trials-{digest(key)}"):
            return [Trial(*each) for each in known]
        settings, room = Settings(max_new_tokens=TRIAL_TOKENS), max(1, target.checkpoint.window // 2)
        requests = [Request(encode_text(target, prompt)[-room:], 0, settings) for prompt in prompts]
        kept, self._is_trying, trials = set(target.hidden_layers), True, []
        try:
            traces = list(TraceStore(target, map(speculator.needs, readings)).traces(requests))
            for speculator.reading in readings:
                trials.append(trial_of(self, traces))
        finally:
            self._is_trying = False
            target.hidden_layers.intersection_update(kept)
        remember(entry, trials)
        return trials
