"""Published acceptance curves of large models."""

import json
from pathlib import Path


def published_curves() -> tuple[str, dict[str, list[float]]]:
    """Their source, and for each model its acceptance length from depth 1 on."""
    about = json.loads((Path(__file__).parent / "data" / "published_acceptance.json").read_bytes())
    return about["source"], about["curves_by_depth"]
