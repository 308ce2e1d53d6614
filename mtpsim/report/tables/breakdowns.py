"""Acceptance at one depth, broken down by category, by position and by what the target was writing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from mtpsim.report.categories import categories_of, large_categories
from mtpsim.report.diagnosis import CONFIDENCE_BANDS, KINDS, NOVELTIES, Diagnosis
from mtpsim.report.lengths import LEAST_IN_A_BIN, NEW_TEXT, Length
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.scoring import breakdowns_of, large_stretches
from mtpsim.report.series import Result
from mtpsim.report.tables.columns import (
    caption,
    naming_columns,
)
from mtpsim.report.words import (
    category_name,
    describe_copied_categories,
    figure,
    ranged,
    sentences,
    span,
)
from mtpsim.results.intervals import pooled
from mtpsim.results.schema import Breakdown, Stretch

StretchesOf = Callable[[Breakdown], list[Stretch]]


def categories_table(overlay: Overlay, length: Length, most: int | None = None) -> Table:
    results = [replace(result, drawn=length) for result in overlay.focused if length.is_known(result.row)]
    cells = [{row.category: row for row in large_categories(result)} for result in results]
    shown, left_out = categories_of(results, most)
    rows = []
    for category in shown:
        counts = "/".join(dict.fromkeys(str(group[category].prompts) for group in cells if category in group))
        lengths = (ranged(*length.of(group[category])) if category in group else "-" for group in cells)
        rows.append([category_name(category), counts, *lengths])
    note = sentences(
        f"{length.label} by category, with 95% intervals.",
        left_out,
        length.meaning,
        describe_copied_categories(row for group in cells for row in group.values()),
    )
    headings = ["category", "prompts", *(result.series.name for result in results)]
    name = "categories_new_text" if length == NEW_TEXT else "categories"
    return Table(name, f"{length.label} by category", caption(note, results), headings, rows)


def positions_table(overlay: Overlay) -> Table:
    deepest = max((len(result.row.position_acceptance or []) for result in overlay.focused), default=0)

    def cells(shares: Sequence[float | None]) -> list[str]:
        return [figure(share, "{:.1%}") for share in [*shares, *[None] * (deepest - len(shares))]]

    rows = []
    for result in overlay.focused:
        if result.row.position_acceptance:
            rows.append([result.series.name, "cumulative", *cells(result.row.position_acceptance)])
            rows.append([result.series.name, "conditional", *cells(result.row.conditional_acceptance or [])])
    note = "The share that accepted each draft position: of all rounds (cumulative), and of those that reached it."
    headings = ["drafter", "share", *(str(position + 1) for position in range(deepest))]
    return Table("positions", "By draft position", caption(note, overlay.focused), headings, rows, names=2)


def along_the_text(overlay: Overlay) -> list[Table]:
    """Of scored runs: acceptance by position in the answer, and by the length of the context."""
    breakdowns = breakdowns_of(overlay.focused)
    results = list(breakdowns)
    naming = naming_columns(results, always_depth=False)
    rest = f"Stretches of under {LEAST_IN_A_BIN} rounds are left out. Intervals are over prompts."

    def table(name: str, title: str, heading: str, like: str, stretches_of: StretchesOf) -> Table:
        rows = [
            [
                *(column(result) for column in naming.values()),
                f"{stretch.start:,}-{stretch.end - 1:,}",
                f"{stretch.answers:,}",
                figure(stretch.acceptance_length),
                span(stretch.acceptance_length_ci95),
                figure(stretch.change if is_after_another else None, "{:+.2f}"),
                span(stretch.change_ci95 if is_after_another else None),
            ]
            for result, breakdown in breakdowns.items()
            for is_after_another, stretch in enumerate(large_stretches(stretches_of(breakdown)))
        ]
        headings = [*naming, heading, "answers", "accept. length", "95% interval", f"change, same {like}", "change 95%"]
        note = f"The change is from the stretch before, within the same {like}. {rest}"
        return Table(name, title, caption(note, results), headings, rows, keys=len(naming) + 1)

    tables = [
        table("answer_position", "By position in the answer", "answer tokens", "answers", attrgetter("by_position")),
        table("context_length", "By context length", "context tokens", "task", attrgetter("by_context")),
    ]
    return [table for table in tables if table.rows]


def diagnosis_tables(diagnoses: Mapping[Result, Diagnosis]) -> list[Table]:
    results = list(diagnoses)

    def shares(name: str, title: str, note: str, heading: str, groups: Sequence[str]) -> Table:
        sums = {group: [diagnosis.drafts(group) for diagnosis in diagnoses.values()] for group in groups}
        rows = [
            [
                group,
                *(
                    figure(pooled(counts), f"{{:.0%}} of {sum(n for _, n in counts.values()):,}")
                    for counts in by_drafter
                ),
            ]
            for group, by_drafter in sums.items()
            if any(by_drafter)
        ]
        note = caption(f"The share of tested drafts that were accepted, by {note}", results)
        return Table(name, title, note, [heading, *(result.series.name for result in results)], rows)

    tables = [
        shares(
            "confidence",
            "By the target's confidence",
            "the target's largest probability.",
            "confidence",
            CONFIDENCE_BANDS,
        ),
        shares(
            "token_kinds",
            "By kind of token",
            "the token that the target wrote. It repeats the context if it came before with the same two in front.",
            "token",
            (*KINDS, *NOVELTIES),
        ),
    ]
    return [table for table in tables if table.rows]
