"""Rows as CSV in which no text can run as a formula, or steer a terminal."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # all but tabs and line ends


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = CONTROL.sub(lambda match: repr(match[0])[1:-1], value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula else text


def with_interval_ends(row: Mapping[str, Any]) -> dict[str, Any]:
    """Each interval's ends follow the other columns, as two numbers."""
    intervals = {name: ends or (None, None) for name, ends in row.items() if name.endswith(("_ci95", "_range"))}
    flat = dict(row)
    for name, (low, high) in intervals.items():
        flat[f"{name}_low"] = low
        flat[f"{name}_high"] = high
    return flat


def with_damage_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """A summary's row, with the fields of its `damage` as its own."""
    return {name: value for name, value in row.items() if name != "damage"} | dict(row.get("damage", {}))


def as_csv(rows: Sequence[dict[str, Any]]) -> bytes:
    table = io.StringIO()
    rows = list(map(with_interval_ends, rows))
    writer = csv.DictWriter(table, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return table.getvalue().encode(errors="replace")
