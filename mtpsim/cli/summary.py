"""What `compare` and `sweep` print."""

import json
import shlex
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mtpsim.results.run import Run


def print_summary(run: "Run", as_json: bool) -> None:
    if as_json:
        print(json.dumps(run.summary))
        return
    from mtpsim.report.captions import describe
    from mtpsim.report.findings import findings
    from mtpsim.report.markup import print_table
    from mtpsim.report.overlay import Overlay
    from mtpsim.report.tables.catalogue import console_tables

    overlay = Overlay([run])
    print("", *describe(overlay.results, timed=True), "", sep="\n")
    results, *others = console_tables(overlay)
    print_table(results)
    for table in others:
        print(f"\n{table.title}")
        print_table(table)
    if sentences := findings(overlay, brief=True):
        print("", *sentences, sep="\n")
    folder = run.folder.absolute() if str(run.folder).startswith("-") else run.folder  # or it is taken for a flag
    print(f"\nCharts and records: {run.folder}\nFor a writeup: mtpsim report {shlex.quote(str(folder))}")
