"""The heads that a head was continued from."""

from typing import Any


def lineage_of(record: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A head's record, and what it keeps of each head before it, the latest first."""
    return [record, *lineage_of(record.get("continued_from"))] if record else []
