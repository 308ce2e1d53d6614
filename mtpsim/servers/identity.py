"""What tells one server from another. A run records it, and holds its baseline and its own later parts to it."""

from collections.abc import Iterable
from pathlib import PurePath

import msgspec

from mtpsim.errors import MtpsimError


class Identity(msgspec.Struct, kw_only=True):
    """None is what the server does not say."""

    engine: str
    version: str | None = None
    model: str  # the name that requests give
    weights: str | None = None  # the last part of their path
    parameters: int | None = None
    precision: str | None = None
    quantization: str | None = None
    parallelism: str | None = None
    fingerprint: str | None = None  # vLLM's hash of its configuration
    drafting: bool | None = None
    drafter: str | None = None
    draft_weights: str | None = None
    depth: int | None = None
    tree: int | None = None
    remembers: bool | None = None  # its drafter draws on earlier requests
    most_running: int | None = None  # requests that it decodes at once
    next_tokens: list[str] | None = None  # its greedy choice after each of a few fixed texts


class ChangedError(MtpsimError):
    """The server is no longer what it was."""


OF_THE_TARGET = ("engine", "version", "weights", "parameters", "precision", "quantization", "parallelism")
# Of `next_tokens`. Rounding turns a near tie now and then, but another model makes other choices throughout.
MOST_OTHER_TOKENS = 4


def weights_name(path: str | None) -> str | None:
    """The same weights may lie in another folder on another machine."""
    if not path:
        return None
    parts = PurePath(path.replace("\\", "/")).parts
    in_hub_cache = (part.rpartition("--")[2] for part in parts if part.startswith("models--"))
    return next(in_hub_cache, parts[-1] if parts else path)


def _difference(first: Identity, second: Identity, names: Iterable[str]) -> tuple[str, object, object] | None:
    for name in names:
        values = getattr(first, name), getattr(second, name)
        if None not in values and str(values[0]).casefold() != str(values[1]).casefold():
            return name.replace("_", " "), *values
    return None


def _other_choice(first: Identity, second: Identity) -> tuple[str, object, object] | None:
    """A name can be given to any weights. A first token comes from the prefill, so no drafter changes it."""
    pairs = list(zip(first.next_tokens or (), second.next_tokens or (), strict=False))
    differing = [(one, other) for one, other in pairs if one != other]
    if len(differing) <= MOST_OTHER_TOKENS:
        return None
    one, other = differing[0]
    return f"weights, by its next token after {len(differing)} of {len(pairs)} texts", repr(one), repr(other)


def require_unchanged(then: Identity, now: Identity, address: str) -> None:
    stated = (name for name in Identity.__struct_fields__ if name != "next_tokens")
    names = sorted(stated, key=lambda name: name == "fingerprint")  # it explains the least
    if difference := _difference(then, now, names) or _other_choice(then, now):
        name, old, new = difference
        raise ChangedError(
            f"{address} has changed since the run began ({name}: {old} then, {new} now); "
            "start it as it was, or choose another --out"
        )


def require_same_target(ours: Identity, baseline: Identity, name: str) -> None:
    """Otherwise a speedup would not be the drafter's."""
    are_weights_known = ours.weights and baseline.weights
    names = OF_THE_TARGET if are_weights_known else (*OF_THE_TARGET, "model")
    if difference := _difference(ours, baseline, names) or _other_choice(ours, baseline):
        what, here, there = difference
        raise MtpsimError(
            f"the baseline {name} differs in its {what}: {there}, where the server has {here}; "
            "give a baseline that differs only in having no drafter"
        )
