"""The folder that `train` writes: whose work it holds, and the finished heads."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import contents, read_versioned, replacing, require_ours, write_bytes, write_json
from mtpsim.heads.products import precision
from mtpsim.heads.store import FORMAT as HEAD_FORMAT
from mtpsim.heads.store import RECORD, StoredHead, save_head
from mtpsim.machine import describe_machine
from mtpsim.report.training_curve import curve_files
from mtpsim.targets.model import Model
from mtpsim.training.checkpoint import CHECKPOINT, FORMAT, TEXT, Progress, text_beside
from mtpsim.training.learner import Learner

REQUEST = "training.json"
MOVABLE = ("tokens", "minutes")  # of a request, while it is unfinished

Records = dict[str, dict[str, Any]]  # by the kind of head


def epochs_in(path: Path) -> int | None:
    """Those that a training there began with. They stay when --tokens or --minutes would now give another default."""
    if (path / REQUEST).exists():
        requests = list(read_versioned(path / REQUEST, FORMAT).get("requests", {}).values())
    else:
        found = [*path.glob(RECORD), *path.glob(f"*/{RECORD}")]
        records = [read_versioned(record, HEAD_FORMAT) for record in found[:1]]
        requests = [record["request"] for record in records if (record.get("data") or {}).get("epochs_by_default")]
    return requests[0].get("epochs") if requests else None


class TrainingFolder:
    """One head stands in the folder itself, and several in a folder each."""

    def __init__(self, path: Path, requests: Records) -> None:
        self.path = path
        self._requests = requests
        self._places = {kind: path if len(requests) == 1 else path / kind for kind in requests}

    def finished(self) -> Records | None:
        """The records, if it already holds these very heads. It refuses to hold anything but this work."""
        if not contents(self.path):
            return None
        require_ours(self.path, RECORD, REQUEST, *(f"{inner.name}/{RECORD}" for inner in contents(self.path)))
        if (self.path / REQUEST).exists():
            begun = read_versioned(self.path / REQUEST, FORMAT)
            if begun["format"] < FORMAT:
                raise MtpsimError(
                    f"mtpsim 0.1 began the training in {self.path}; finish it so, or choose another --out"
                )
            if _fixed(begun.get("requests", {})) == _fixed(self._requests):
                return None
        elif all((place / RECORD).exists() for place in self._places.values()):
            records = self.records()
            if {kind: record.get("request") for kind, record in records.items()} == self._requests:
                notice(f"{self.path} already holds this training.")
                return records
        raise MtpsimError(
            f"{self.path} holds a head with another kind, model, data or budget; choose another --out, "
            "and to go on from a finished head give it as --from"
        )

    def records(self) -> Records:
        return {kind: StoredHead(place).record for kind, place in self._places.items()}

    def begin(self) -> None:
        write_json(self.path / REQUEST, {"format": FORMAT, "requests": self._requests})

    def finish(self, learners: Sequence[Learner], progress: Progress, target: Model, data: dict[str, Any]) -> None:
        if data["has_user_text"]:
            self._move_text_out(text_beside(self.path, progress.pool.checksum))
        for learner in learners:
            kind = learner.spec.kind
            place = self._places[learner.spec.kind]
            about = {
                "target": target.identity,
                "request": self._requests[kind],
                **_about(learner, progress, target, data),
            }
            place.mkdir(exist_ok=True)
            for name, content in curve_files(kind, about).items():
                write_bytes(place / name, content)
            save_head(place, learner.average.head(), about, learner.spec.architecture)
        for name in (REQUEST, CHECKPOINT):
            (self.path / name).unlink(missing_ok=True)

    def _move_text_out(self, place: Path) -> None:
        """People share a head's folder. The place is named after the text, so if it exists, a kill came after this."""
        if not place.exists():
            with replacing(place) as partial:
                shutil.copyfile(self.path / TEXT, partial)
        (self.path / TEXT).unlink(missing_ok=True)
        notice(f"The corpus holds your own text, so its tokens are kept outside the head's folder, in {place}.")


def _fixed(requests: Records) -> Records:
    return {kind: {**request, **dict.fromkeys(MOVABLE)} for kind, request in requests.items()}


def _about(learner: Learner, progress: Progress, target: Model, data: dict[str, Any]) -> dict[str, Any]:
    own = progress.heads[learner.spec.kind]
    pool = progress.pool
    lineage = None
    if (parent := learner.spec.parent) and own.before:
        lineage = {name: parent.record.get(name) for name in ("sha256", "data", "training", "continued_from")}
        if "published" in parent.record:
            lineage["published"] = parent.record["published"]
        lineage |= {"held_out_acceptance_length": own.before.acceptance_length, "held_out_by_kind": own.before.by_kind}
    return {
        "continued_from": lineage,
        "data": {
            **data,
            "text": pool.checksum,
            "conversations": pool.conversations,
            "tokens": pool.tokens,
            "next_index": pool.next_index,
            "held_out_prompts": len(progress.held_out),
            "held_out_tokens": sum(len(prompt.tokens) for prompt in progress.held_out),
        },
        "recipe": {**asdict(own.recipe), "pool_tokens": pool.size, "products": precision(target.device)},
        "training": {
            "steps": progress.steps,
            "tokens": progress.tokens,
            "seconds": round(own.seconds),
            "seconds_writing": round(progress.seconds_writing),
            "curve": msgspec.to_builtins(own.curve),
        },
        "parameters": sum(weight.numel() for weight in learner.head.parameters()),
        "held_out_acceptance_length": own.curve[-1].acceptance_length,
        "held_out_by_kind": own.curve[-1].by_kind,
        "machine": describe_machine(target.device),
    }
