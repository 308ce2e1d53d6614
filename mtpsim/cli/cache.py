"""`mtpsim cache`"""

import json
from typing import Annotated

from typer import Option

import mtpsim
from mtpsim.cache import KINDS
from mtpsim.cli import options


def cache(
    clear: Annotated[str | None, Option(help=f"Delete these kinds: all, or any of {', '.join(KINDS)}.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show what the cache folder holds, by kind, or clear it."""
    answer = mtpsim.manage_cache(() if clear is None else clear)
    if as_json:
        print(json.dumps(answer))
        return
    from mtpsim.report.markup import Table, print_table

    kinds = answer["kinds"]
    rows = [[row["kind"], row["holds"], f"{row['files']:,}", f"{row['bytes'] / 1e6:,.1f}"] for row in kinds]
    print_table(Table("", "", "", ["kind", "holds", "files", "MB"], rows, names=2))
    print(f"\n{sum(row['bytes'] for row in kinds) / 1e6:,.1f} MB in {answer['folder']}")
    print(f"Records are capped at {answer['records_limit_bytes'] / 1e9:g} GB; MTPSIM_RECORDS_GB changes that.")
    cleared = sum(row["cleared_bytes"] for row in kinds)
    print(f"Cleared {cleared / 1e6:,.1f} MB." if clear else "To delete: mtpsim cache --clear records, or --clear all")
