"""A copy of a head that goes on training beside the policy."""

import math
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.engine.drafter import Needs
from mtpsim.errors import MtpsimError, first_line
from mtpsim.files import read_versioned, write_bytes
from mtpsim.heads.options import Options
from mtpsim.heads.store import FORMAT, RECORD, StoredHead, save_head
from mtpsim.results.steps import ONLINE, read_record, write_record
from mtpsim.targets.model import Model
from mtpsim.training.budget import LEAST_TOKENS, Budget
from mtpsim.training.conversation import GIVEN, Conversation, count_tokens
from mtpsim.training.learner import Learner
from mtpsim.training.spec import HeadSpec

WARM_UP_STEPS = 5
AVERAGED_STEPS = 30  # the mean of the weights forgets older ones, since the policy has moved on


class _Continued(HeadSpec):
    def needs(self, target: Model) -> Needs:
        """The writer keeps at least one layer and one KV head. Any will do, since no starting weights are fitted."""
        design = self.design(target)
        return Needs(design.inputs or [0], design.reads or target.checkpoint.last_kv_heads[:1])


class Progress(msgspec.Struct):
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0
    policy: str = ""  # the digest of its weights when this was saved


class OnlineHead:
    """It keeps only tensors, on the host. A Learner is tied to the policy's weights, so each use makes its own."""

    def __init__(self, name: str, parent: StoredHead, options: Options, seed: int, policy: Model) -> None:
        self.name = name + ONLINE
        self._parent = parent
        self._seed = seed
        short = Budget(LEAST_TOKENS, epochs=1, minutes=1)  # for the recipe of a fine-tuning
        spec = _Continued.of(parent.architecture, parent, options, short)
        self._spec = replace(spec, recipe=replace(spec.recipe, draft_vocabulary=parent.design.vocabulary_size))
        self.needs = self._spec.needs(policy)
        self._progress = Progress()
        self._counts = torch.zeros(policy.tokenizer.size, dtype=torch.long)
        self._tensors = {f"head/{key}": tensor for key, tensor in parent.module().state_dict().items()}

    def _learner(self, policy: Model) -> Learner:
        learner = Learner(self._spec, self._spec.recipe, policy, self._seed)
        learner.restore({name: tensor.clone() for name, tensor in self._tensors.items()})
        return learner

    def train_on(self, conversations: Sequence[Conversation], policy: Model) -> None:
        """One epoch, at a constant rate. If it fails, the head stays as it was."""
        started = time.monotonic()
        tokens = count_tokens(conversations)
        written = torch.cat([talk.tokens[talk.roles != GIVEN] for talk in conversations])
        counts = self._counts + torch.bincount(written, minlength=len(self._counts))[: len(self._counts)]
        learner = self._learner(policy)
        learner.choose_vocabulary(counts)
        batches = min(len(conversations), math.ceil(tokens / learner.recipe.batch_tokens))
        for batch in range(batches):
            number = self._progress.steps + batch
            learner.recipe = replace(learner.recipe, average_from=max(0, number - AVERAGED_STEPS))
            learner.step(conversations[batch::batches], number, done=1, level=min(1, (number + 1) / WARM_UP_STEPS))
        self._tensors = {name: tensor.cpu().contiguous() for name, tensor in learner.tensors().items()}
        self._counts = counts
        self._progress.steps += batches
        self._progress.tokens += tokens
        self._progress.seconds += time.monotonic() - started

    def drafter(self, policy: Model) -> HeadDrafter:
        """Rounded as it is stored, so that what is measured is what is saved."""
        with TemporaryDirectory() as folder:
            self._save_head(Path(folder), policy, policy.name)
            stored = StoredHead(Path(folder), trust_code=True)
        return HeadDrafter(TrainedHead.stored(self.name, stored, policy, {}))

    def save(self, folder: Path, policy: Model, checkpoint: Path) -> None:
        """The head, which names the checkpoint as its target, and beside it all that its training needs to go on."""
        place = folder / self._file_name
        place.mkdir()
        self._save_head(place, policy, str(checkpoint))
        write_bytes(folder / f"{place.name}.safetensors", save(self._tensors | {"counts": self._counts}))
        self._progress.policy = policy.digests.whole
        write_record(folder / f"{place.name}.json", self._progress)

    def is_saved_in(self, folder: Path) -> bool:
        """Whether the folder has a copy of the same parent."""
        place = folder / self._file_name
        if not place.is_dir():
            return False
        saved = read_versioned(place / RECORD, FORMAT)
        return bool(saved["continued_from"]["sha256"] == self._parent.record["sha256"])

    def restore(self, folders: Sequence[Path], policy: Model) -> Path:
        """From the first of the folders that was saved with these very weights, which it returns."""
        for folder in folders:
            record = folder / f"{self._file_name}.json"
            if record.is_file() and (progress := read_record(record, Progress)).policy == policy.digests.whole:
                path = record.with_suffix(".safetensors")
                try:
                    self._tensors = load(path.read_bytes())
                    self._counts = self._tensors.pop("counts")
                except (OSError, KeyError, SafetensorError) as error:
                    raise MtpsimError(f"cannot read {path}: {first_line(error)}; resume from another step") from error
                self._progress = progress
                return folder
        raise MtpsimError(f"{folders[0]} lacks {self.name} for these weights; resume from another checkpoint")

    @property
    def _file_name(self) -> str:
        return plain_name(self.name)

    def _save_head(self, folder: Path, policy: Model, target_name: str) -> None:
        head = self._learner(policy).average.head()
        progress = self._progress
        inherited = ("sha256", "data", "training", "continued_from", "published")
        about: dict[str, Any] = {
            "target": policy.identity | {"name": target_name},
            "continued_from": {key: value for key, value in self._parent.record.items() if key in inherited},
            "data": {"source": "written by the target in its training", "tokens": progress.tokens},
            "recipe": asdict(self._spec.recipe),
            "training": {"steps": progress.steps, "tokens": progress.tokens, "seconds": round(progress.seconds)},
            "parameters": sum(weight.numel() for weight in head.parameters()),
        }
        save_head(folder, head, about, self._spec.architecture)


def plain_name(drafter: str) -> str:
    """In the letters that any file system and any logger takes."""
    return re.sub(r"[^\w.]+", "-", drafter).strip("-")
