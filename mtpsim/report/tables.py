"""The tables, as rows of text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtpsim.report.diagnosis import CONFIDENCE_BANDS, KINDS, NOVELTIES, Diagnosis
from mtpsim.report.findings import differences_of
from mtpsim.report.overlay import Overlay, Result, describe, fastest_by_series, speed_word
from mtpsim.report.words import category_name, figure, one_line, span
from mtpsim.results.intervals import pooled

COMMONEST = 10

Column = Callable[[Result], str]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    names: int = 1  # the columns on the left that hold text; the rest hold numbers


def caption(explanation: str, results: Sequence[Result], timed: bool = False) -> str:
    return " ".join([explanation, *(f"{line}." for line in describe(results, timed))])


def _shown(name: str, template: str = "{:.2f}") -> Column:
    return lambda one: figure(one[name], template)


def _table(name: str, title: str, note: str, results: Sequence[Result], columns: dict[str, Column]) -> Table:
    columns = {heading: column for heading, column in columns.items() if any(column(one) != "-" for one in results)}
    return Table(name, title, note, list(columns), [[column(one) for column in columns.values()] for one in results])


def _depth(one: Result) -> str:
    return "-" if one["depth"] is None else str(one.named_depth)


def _naming(results: Sequence[Result], always_depth: bool = True) -> dict[str, Column]:
    columns: dict[str, Column] = {"drafter": lambda one: one.series.name}
    if len({one["temperature"] for one in results}) > 1:
        columns["temp"] = _shown("temperature", "{:g}")
    if always_depth or len({one["depth"] for one in results} - {0}) > 1:
        columns["depth"] = _depth
    return columns


def _speeds(results: Sequence[Result]) -> dict[str, Column]:
    word = speed_word(results)

    def marked(name: str, template: str) -> Column:
        return lambda one: figure(one[name], template + " est." * (one["speedup_estimated"] and word != "estimated"))

    prefix = "est. " * (word == "estimated")
    return {
        f"{prefix}tokens/s": marked("tokens_per_second", "{:.1f}"),
        f"{prefix}speedup": marked("speedup", "{:.2f}x"),
    }


def results_table(overlay: Overlay) -> Table:
    results = overlay.results
    columns = _naming(results, always_depth=False) | {
        "accept. length": _shown("acceptance_length"),
        "95% interval": lambda one: span(one["acceptance_length_ci95"] if one["depth"] else None),
        "without loops": _shown("acceptance_length_without_loops"),
        "accept. rate": _shown("acceptance_rate", "{:.1%}"),
        **_speeds(results),
    }
    if "depth" not in columns:
        columns["first token"] = _shown("first_token_seconds", "{:.2f} s")
    note = "Acceptance length is tokens per pass of the target, its own token included. Intervals are over prompts."
    return _table("results", "Results", caption(note, results, timed=True), results, columns)


def _best_depths(overlay: Overlay) -> Table:
    best = [one for one, own in fastest_by_series(overlay.drafting) if len(own) > 1]
    columns = _naming(best) | {"accept. length": _shown("acceptance_length"), **_speeds(best)}
    note = caption("For each drafter, the depth with the greatest speedup.", overlay.drafting, timed=True)
    return _table("best_depths", "Best depths", note, best, columns)


def _differences(overlay: Overlay) -> Table:
    pairs = sorted(differences_of(overlay.drafting), key=lambda pair: (pair[1]["temperature"], pair[1]["depth"]))
    rows = [
        [
            *(
                one.series.name,
                one.series._replace(drafter=row["against"]).method,
                f"{row['temperature']:g}",
                _depth(one),
            ),
            *(figure(row["difference"]), span(row["difference_ci95"]), "yes" if row["within_noise"] else "no"),
        ]
        for one, row in pairs
    ]
    note = caption("The lead in acceptance length. Intervals are paired over prompts.", overlay.drafting)
    headings = ["drafter", "against", "temp", "depth", "lead", "95% interval", "within noise"]
    return Table("differences", "Differences between drafters", note, headings, rows, names=2)


def _categories(overlay: Overlay) -> Table:
    results = overlay.focused
    cells = [{row["category"]: row for row in one["by_category"]} for one in results]

    def cell(row: dict[str, Any] | None) -> str:
        length, ends = (row["acceptance_length"], row["acceptance_length_ci95"]) if row else (None, None)
        return figure(length) + (f" ({span(ends)})" if ends else "")

    rows = []
    for category in dict.fromkeys(category for own in cells for category in own):
        counts = "/".join(dict.fromkeys(str(own[category]["prompts"]) for own in cells if category in own))
        rows.append([category_name(category), counts, *(cell(own.get(category)) for own in cells)])
    note = caption("Acceptance length by category, with a 95% interval where there are several prompts.", results)
    return Table(
        "categories", "By category", note, ["category", "prompts", *(one.series.name for one in results)], rows
    )


def _positions(overlay: Overlay) -> Table:
    deepest = max((len(one["position_acceptance"] or []) for one in overlay.focused), default=0)
    rows = [
        [one.series.name, way, *(figure(share, "{:.1%}") for share in [*one[name], *[None] * deepest][:deepest])]
        for one in overlay.focused
        if one["position_acceptance"]
        for way, name in (("cumulative", "position_acceptance"), ("conditional", "conditional_acceptance"))
    ]
    note = "The share that accepted each draft position: of all rounds (cumulative), and of those that reached it."
    headings = ["drafter", "share", *(str(position + 1) for position in range(deepest))]
    return Table("positions", "By draft position", caption(note, overlay.focused), headings, rows, names=2)


def summary_tables(overlay: Overlay) -> list[Table]:
    tables = [make(overlay) for make in (results_table, _best_depths, _differences, _categories, _positions)]
    return [table for table in tables if table.rows]


def diagnosis_tables(diagnoses: Mapping[Result, Diagnosis]) -> list[Table]:
    results = list(diagnoses)

    def shares(name: str, title: str, note: str, heading: str, groups: Sequence[str]) -> Table:
        sums = {group: [own.drafts(group) for own in diagnoses.values()] for group in groups}
        rows = [
            [group, *(figure(pooled(one), f"{{:.0%}} of {sum(n for _, n in one.values()):,}") for one in own)]
            for group, own in sums.items()
            if any(own)
        ]
        note = caption(f"The share of tested drafts that were accepted, by {note}", results)
        return Table(name, title, note, [heading, *(one.series.name for one in results)], rows)

    misses = [
        [
            one.series.name,
            one_line(_quoted(drafted)),
            one_line(_quoted(wanted)),
            str(count),
            f"{count / own.misses.total():.1%}",
        ]
        for one, own in diagnoses.items()
        for (drafted, wanted), count in own.misses.most_common(COMMONEST)
    ]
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
        Table(
            "misses",
            "The commonest misses",
            caption("The rejected drafts that came most often, with their share of that drafter's misses.", results),
            ["drafter", "drafted", "the target wrote", "times", "share"],
            misses,
            names=3,
        ),
    ]
    return [table for table in tables if table.rows]


def _quoted(piece: str) -> str:
    """With its white space made visible."""
    shown = repr(piece)
    return shown.replace("  ", "\\x20\\x20") if "  " in shown else shown
