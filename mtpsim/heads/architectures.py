"""Finding a head's class: in the registry, or in a user's file, of which the head's folder keeps a copy."""

import hashlib
import inspect
from pathlib import Path
from typing import Any, NamedTuple

from mtpsim import registry
from mtpsim.cache import cache_folder, recall, remember
from mtpsim.errors import MtpsimError
from mtpsim.heads.base import Head
from mtpsim.user_code import load_class, names_a_class

SOURCE = "architecture.py"
TRUST_OPTION = "trust_code"


class Architecture(NamedTuple):
    kind: str
    head_class: type[Head]
    source: bytes | None = None  # of a user's file
    file: str | None = None

    @property
    def record(self) -> dict[str, Any] | None:
        if self.source is None:
            return None
        return {"class": self.head_class.__name__, "file": self.file, "sha256": hashlib.sha256(self.source).hexdigest()}


def architecture_named(name: str | type[Head]) -> Architecture:
    """A name in the registry, file.py:Class, or a class."""
    if isinstance(name, str) and name in registry.HEADS:
        return Architecture(name, registry.load(registry.HEADS, name))
    head_class = load_class(str(name)) if names_a_class(name) else name
    if isinstance(head_class, str):
        raise MtpsimError(
            f"cannot train a drafter {name!r}; choose from {', '.join(registry.HEADS)}, or give file.py:Class"
        )
    if not (isinstance(head_class, type) and issubclass(head_class, Head)) or head_class.step is Head.step:
        raise MtpsimError(f"{name} is no head architecture; give a subclass of mtpsim.Head with a step method")
    file = Path(inspect.getfile(head_class)).resolve()
    source = file.read_bytes()
    remember(_trust_entry(source), True)
    return Architecture(head_class.__name__.lower(), head_class, source, str(file))


def stored_architecture(folder: Path, record: dict[str, Any], trust_code: bool) -> Architecture:
    """The code in a head's folder runs only if this user has given mtpsim the same code, or says to run it."""
    if not (about := record.get("architecture")):
        if (kind := record["design"]["kind"]) not in registry.HEADS:
            raise MtpsimError(f"the head in {folder} is of an unknown kind, {kind}; upgrade mtpsim")
        return architecture_named(kind)
    source = (folder / SOURCE).read_bytes()
    original = Path(about["file"])
    if hashlib.sha256(source).hexdigest() != about["sha256"]:
        raise ValueError(f"{SOURCE} is not the file that it was trained with")
    is_outside = original == original.resolve() and not original.is_relative_to(folder.resolve())
    is_unchanged = is_outside and original.is_file() and original.read_bytes() == source
    if not (trust_code or is_unchanged or recall(_trust_entry(source))):
        raise MtpsimError(
            f"the head in {folder} comes with code; read its {SOURCE}, then give --drafter-option {TRUST_OPTION}=true"
        )
    remember(_trust_entry(source), True)
    head_class = load_class(f"{original if is_unchanged else folder / SOURCE}:{about['class']}")
    return Architecture(record["design"]["kind"], head_class, source, about["file"])


def _trust_entry(source: bytes) -> Path:
    return cache_folder() / "digests" / f"trusted-{hashlib.sha256(source).hexdigest()}"
