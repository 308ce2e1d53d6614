"""The tables of a report, in their order."""

from mtpsim.report.lengths import LENGTHS
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.tables.breakdowns import along_the_text, categories_table, positions_table
from mtpsim.report.tables.results import (
    against_the_server,
    best_depths_table,
    break_even_table,
    differences_table,
    load_table,
    results_table,
)


def summary_tables(overlay: Overlay) -> list[Table]:
    tables = [
        *(
            make(overlay)
            for make in (results_table, load_table, best_depths_table, break_even_table, differences_table)
        ),
        *(categories_table(overlay, length) for length in LENGTHS.values()),
        positions_table(overlay),
        *along_the_text(overlay),
        against_the_server(overlay),
    ]
    return [table for table in tables if table.rows]
