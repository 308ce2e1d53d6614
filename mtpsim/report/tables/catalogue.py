"""The tables of a report and of the terminal, in their order."""

from dataclasses import replace

from mtpsim.report.categories import MOST_CATEGORIES
from mtpsim.report.findings import where_all
from mtpsim.report.lengths import ALL_TEXT, LENGTHS
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.tables import breakdowns, comparisons, results
from mtpsim.report.tables.damage import damage_tables


def summary_tables(overlay: Overlay, margin: float) -> list[Table]:
    tables = [
        results.results_table(overlay),
        *damage_tables(overlay),
        comparisons.precisions_table(overlay),
        results.load_table(overlay),
        results.best_depths_table(overlay),
        results.break_even_table(overlay),
        comparisons.differences_table(overlay),
        comparisons.prompts_needed_table(overlay, margin),
        *(breakdowns.categories_table(overlay, length) for length in LENGTHS.values()),
        breakdowns.positions_table(overlay),
        *breakdowns.along_the_text(overlay),
        comparisons.against_the_server(overlay),
    ]
    return [table for table in tables if table.rows]


def console_tables(overlay: Overlay) -> list[Table]:
    """The terminal shows no captions, so a table of one depth and temperature has them in its title."""
    categories = breakdowns.categories_table(overlay, ALL_TEXT, MOST_CATEGORIES)
    of_one_depth = [*([categories] if len(categories.rows) > 1 else []), *breakdowns.along_the_text(overlay)]
    tables = [
        results.results_table(overlay),
        *damage_tables(overlay),
        results.load_table(overlay),
        *(replace(table, title=f"{table.title} ({where_all(overlay.focused)})") for table in of_one_depth),
        comparisons.against_the_server(overlay),
    ]
    return [table for table in tables if table.rows]
