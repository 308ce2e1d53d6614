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
    from mtpsim.report.tables.breakdowns import along_the_text
    from mtpsim.report.tables.damage import damage_tables
    from mtpsim.report.tables.results import against_the_server, load_table, results_table
    from mtpsim.report.words import describe_depths, describe_temperatures

    overlay = Overlay([run])
    print("", *describe(overlay.results, timed=True), "", sep="\n")
    print_table(results_table(overlay))
    for table in damage_tables(overlay):
        print(f"\n{table.title}")
        print_table(table)
    if run.served:
        print()
        print_table(load_table(overlay))
    for table in along_the_text(overlay):
        print(f"\n{table.title} ({describe_depths([overlay.depth])}, {describe_temperatures([overlay.temperature])})")
        print_table(table)
    if (table := against_the_server(overlay)).rows:
        print(f"\n{table.title}")
        print_table(table)
    if sentences := findings(overlay, brief=True):
        print("", *sentences, sep="\n")
    folder = run.folder.absolute() if str(run.folder).startswith("-") else run.folder  # or it is taken for a flag
    print(f"\nCharts and records: {run.folder}\nFor a writeup: mtpsim report {shlex.quote(str(folder))}")
