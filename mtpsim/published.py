"""Published acceptance lengths of large models."""

from pathlib import Path

import msgspec

FILE = Path(__file__).parent / "data" / "published_acceptance.json"


class PublishedLength(msgspec.Struct, frozen=True):
    model: str
    depth: int
    acceptance_length: float
    source: str
    prompts: str = "prompts that are not named"


class Published(msgspec.Struct, frozen=True):
    source: str  # of the curves
    curves_by_depth: dict[str, list[float]]  # for each model, its acceptance length from depth 1 on
    reported: list[PublishedLength]  # by GLM's makers
    claim: PublishedLength  # the figure that is often quoted for GLM


def published() -> Published:
    return msgspec.json.decode(FILE.read_bytes(), type=Published)
