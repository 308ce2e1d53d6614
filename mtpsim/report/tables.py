"""The tables, as rows of text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter

from mtpsim.report.batches import batch_curves
from mtpsim.report.diagnosis import CONFIDENCE_BANDS, KINDS, NOVELTIES, Diagnosis
from mtpsim.report.findings import differences_of
from mtpsim.report.lengths import LENGTHS, NEW_TEXT, Length
from mtpsim.report.overlay import Overlay, Result, describe, fastest_by_series, speed_word, within_noise_of
from mtpsim.report.scoring import LEAST_ROUNDS, breakdowns_of, large_stretches
from mtpsim.report.served import diagnoses_of, reading_name
from mtpsim.report.words import (
    category_name,
    describe_copied_categories,
    describe_speedups,
    figure,
    one_line,
    prefill_matters,
    sentences,
    span,
)
from mtpsim.results.intervals import pooled
from mtpsim.results.schema import Breakdown, CategoryRow, ResultRow, Stretch

COMMONEST = 10

Column = Callable[[Result], str]
StretchesOf = Callable[[Breakdown], list[Stretch]]
NumberOf = Callable[[ResultRow], float | None]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    names: int = 1  # the columns on the left that hold text; the rest hold numbers
    keys: int = 1  # those that say which row it is, if they are more


def caption(explanation: str, results: Sequence[Result], timed: bool = False, every_load: bool = False) -> str:
    return " ".join([explanation, *(f"{line}." for line in describe(results, timed, every_load))])


def _number(number_of: NumberOf, template: str = "{:.2f}") -> Column:
    return lambda result: figure(number_of(result.row), template)


def _interval(interval_of: Callable[[ResultRow], list[float] | None]) -> Column:
    """Plain decoding has none."""
    return lambda result: span(interval_of(result.row) if result.depth != 0 else None)


def table_of(name: str, title: str, note: str, results: Sequence[Result], columns: dict[str, Column]) -> Table:
    columns = {
        heading: column for heading, column in columns.items() if any(column(result) != "-" for result in results)
    }
    rows = [[column(result) for column in columns.values()] for result in results]
    return Table(
        name, title, note, list(columns), rows, keys=len(columns.keys() & {"drafter", "temp", "batch", "depth"})
    )


def _depth(result: Result) -> str:
    return "-" if result.depth is None else str(result.named_depth)


def naming_columns(results: Sequence[Result], always_depth: bool = True) -> dict[str, Column]:
    columns: dict[str, Column] = {"drafter": lambda result: result.series.name}
    if len({result.temperature for result in results}) > 1:
        columns["temp"] = _number(lambda row: row.temperature, "{:g}")
    if any(result.named_batch for result in results):
        columns["batch"] = _number(lambda row: row.batch, "{}")
    if always_depth or len({result.depth for result in results} - {0}) > 1:
        columns["depth"] = _depth
    return columns


def _total_speed(result: Result) -> float | None:
    """Another engine's `tokens_per_second` is that of all its requests together."""
    return result.row.tokens_per_second if result.run.imported else result.row.total_tokens_per_second


def _request_speed(result: Result) -> float | None:
    if result.run.served:
        return result.run.load[0].request_tokens_per_second
    return None if result.run.imported else result.row.tokens_per_second


def _speeds(results: Sequence[Result]) -> dict[str, Column]:
    all_estimated = speed_word(results) == "estimated"

    def marked(speed_of: Callable[[Result], float | None], template: str) -> Column:
        """Where estimates stand beside measurements, each estimate is marked."""
        return lambda result: figure(
            speed_of(result), f"{template} est." if result.row.speedup_estimated and not all_estimated else template
        )

    prefix = "est. " if all_estimated else ""
    noisy = " (noisy)" if any(result.row.speedup_noisy for result in results) else ""
    columns = {}
    if any(result.named_batch for result in results):
        columns[f"{prefix}total tokens/s"] = marked(_total_speed, "{:.1f}")
        columns[f"{prefix}request tokens/s"] = marked(_request_speed, "{:.1f}")
    else:
        columns[f"{prefix}tokens/s"] = marked(lambda result: result.row.tokens_per_second, "{:.1f}")
    columns[f"{prefix}speedup{noisy}"] = marked(lambda result: result.row.speedup, "{:.2f}x")
    columns["speedup 95%"] = _interval(lambda row: row.speedup_ci95)
    if any(prefill_matters(result.row) for result in results):
        columns[f"{prefix}request speedup"] = marked(lambda result: result.row.request_speedup, "{:.2f}x")
        columns["request 95%"] = _interval(lambda row: row.request_speedup_ci95)
    return columns


def results_table(overlay: Overlay) -> Table:
    results = overlay.results
    columns = naming_columns(results, always_depth=False) | {
        "accept. length": _number(lambda row: row.acceptance_length),
        "95% interval": _interval(lambda row: row.acceptance_length_ci95),
        "copied": _number(lambda row: row.copied_share, "{:.0%}"),
        "on new text": _number(lambda row: row.acceptance_length_new_text),
        "new text 95%": _interval(lambda row: row.acceptance_length_new_text_ci95),
        "without loops": _number(lambda row: row.acceptance_length_without_loops),
        "accept. rate": _number(lambda row: row.acceptance_rate, "{:.1%}"),
        "alpha": _number(lambda row: row.alpha),
        **_speeds(results),
    }
    if not any(result.row.looping_outputs for result in results):
        del columns["without loops"]
    if "depth" not in columns:
        columns["first token"] = _number(lambda row: row.first_token_seconds, "{:.2f} s")
    note = (
        "Acceptance length is the tokens that a round emits, the target's own included. The rate is the share of all "
        "drafts that were accepted, and alpha that of the tested ones, which no miss came before. "
        "Intervals are over prompts."
    )
    if any(result.row.acceptance_length_new_text for result in results):
        note += " The length on new text leaves out the rounds that start in the midst of copying."
    note = sentences(note, describe_speedups(result.run for result in results if result.row.speedup))
    if any(result.named_batch for result in results):
        note += " Each speedup is over plain decoding at the same batch size."
    return table_of("results", "Results", caption(note, results, timed=True), results, columns)


def _best_depths(overlay: Overlay) -> Table:
    drafting = [result for result in overlay.results if result.is_drafting]
    ties = {result: within_noise_of(result, group) for result, group in fastest_by_series(drafting) if len(group) > 1}
    best = list(ties)
    columns = naming_columns(best) | {"accept. length": _number(lambda row: row.acceptance_length), **_speeds(best)}
    columns["within noise"] = lambda result: ", ".join(_depth(other) for other in ties[result]) or "none"
    note = caption(
        "For each drafter, the depth with the greatest speedup, and those within noise of it.",
        drafting,
        timed=True,
    )
    return table_of("best_depths", "Best depths", note, best, columns)


def _break_evens(overlay: Overlay) -> Table:
    curves = batch_curves(overlay.results)
    rows = [
        [
            curve.series.name,
            curve.break_even.verdict,
            f"{curve.break_even.temperature:g}",
            ", ".join(map(str, curve.break_even.pays_at)) or "none",
            ", ".join(map(str, curve.break_even.does_not_pay_at)) or "none",
        ]
        for curve in curves
    ]
    note = caption(
        "The batch size at which drafting stops paying. It pays where the 95% interval of some depth's speedup lies "
        "above 1, and does not where those of all depths lie below.",
        [result for curve in curves for result in curve.tried],
        timed=True,
    )
    headings = ["drafter", "break-even", "temp", "pays at", "does not pay at"]
    return Table("break_even", "Break-even", note, headings, rows, names=2, keys=3)


def _differences(overlay: Overlay) -> Table:
    pairs = sorted(differences_of(overlay.drafting), key=lambda pair: (pair[1].temperature, pair[1].depth))
    rows = [
        [
            result.series.name,
            result.series._replace(drafter=lead.against).method,
            f"{lead.temperature:g}",
            _depth(result),
            figure(lead.difference),
            span(lead.difference_ci95),
            "yes" if lead.within_noise else "no",
        ]
        for result, lead in pairs
    ]
    note = caption("The lead in acceptance length. Intervals are paired over prompts.", overlay.drafting)
    headings = ["drafter", "against", "temp", "depth", "lead", "95% interval", "within noise"]
    return Table("differences", "Differences between drafters", note, headings, rows, names=2, keys=4)


def _categories(overlay: Overlay, length: Length) -> Table:
    results = [result for result in overlay.focused if length.is_known(result.row)]
    cells = [{row.category: row for row in result.row.by_category} for result in results]

    def cell(row: CategoryRow | None) -> str:
        if row is None:
            return figure(None)
        value, ends = length.of(row)
        return figure(value) + (f" ({span(ends)})" if ends else "")

    rows = []
    for category in dict.fromkeys(category for group in cells for category in group):
        counts = "/".join(dict.fromkeys(str(group[category].prompts) for group in cells if category in group))
        rows.append([category_name(category), counts, *(cell(group.get(category)) for group in cells)])
    note = sentences(
        f"{length.label} by category, with a 95% interval where there are several prompts.",
        length.meaning,
        describe_copied_categories(row for group in cells for row in group.values()),
    )
    headings = ["category", "prompts", *(result.series.name for result in results)]
    if length == NEW_TEXT:
        return Table("categories_new_text", "By category, on new text", caption(note, results), headings, rows)
    return Table("categories", "By category", caption(note, results), headings, rows)


def _positions(overlay: Overlay) -> Table:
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


def load_table(overlay: Overlay) -> Table:
    results = [result for result in overlay.results if result.run.served]
    rows = [
        [
            result.series.name,
            _depth(result),
            str(row.concurrency),
            figure(row.acceptance_length),
            figure(row.tokens_per_second, "{:,.1f}"),
            figure(row.request_tokens_per_second, "{:,.1f}"),
            figure(row.first_token_seconds, "{:.2f} s"),
            figure(row.speedup, "{:.2f}x"),
            span(row.speedup_ci95),
        ]
        for result in results
        for row in result.run.load
    ]
    headings = ["drafter", "depth", "at once", "accept. length", "total tokens/s", "request tokens/s", "first token"]
    note = caption(
        "The total includes prompt passes, and a request's speed counts from its first token.", results, every_load=True
    )
    return Table("concurrency", "By concurrency", note, [*headings, "speedup", "speedup 95%"], rows, keys=3)


def along_the_text(overlay: Overlay) -> list[Table]:
    """Of scored runs: acceptance by position in the answer, and by the length of the context."""
    breakdowns = breakdowns_of(overlay.focused)
    results = list(breakdowns)
    naming = naming_columns(results, always_depth=False)
    rest = f"Stretches of under {LEAST_ROUNDS} rounds are left out. Intervals are over prompts."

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


def against_the_server(overlay: Overlay) -> Table:
    """Of scored runs of `measure`: each reading of a head that matters, beside the server."""
    rows = []
    for diagnosis in diagnoses_of(overlay.runs):
        served = [diagnosis.acceptance_length, *(diagnosis.position_acceptance or [])]
        for reading in diagnosis.readings:
            ours = [reading.acceptance_length, *reading.position_acceptance]
            intervals = [reading.difference_ci95, *(reading.position_difference_ci95 or [])]
            for position, (own, theirs, ends) in enumerate(zip_longest(ours, served, intervals)):
                names = ["", "", f"position {position}"]
                if not position:
                    names = [one_line(diagnosis.drafter), one_line(reading_name(reading)), "accept. length"]
                difference = None if theirs is None else own - theirs
                reproduced = "" if position else figure(reading.reproduced_share, "{:.0%}")
                rows.append(
                    [*names, figure(own), figure(theirs), figure(difference, "{:+.2f}"), span(ends), reproduced]
                )
    headings = ["drafter", "read", "figure", "here", "served", "difference", "difference 95%", "reproduced"]
    note = (
        "The head on the server's own answers, at the server's depth. A position's figure is the share of rounds that "
        "got past it. Reproduced is the share of the server's rounds or counts that the head repeats, of those in "
        "which either accepted a draft. Intervals are over prompts."
    )
    return Table("server", "Beside the server", note, headings, rows, names=3, keys=3)


def summary_tables(overlay: Overlay) -> list[Table]:
    tables = [
        *(make(overlay) for make in (results_table, load_table, _best_depths, _break_evens, _differences)),
        *(_categories(overlay, length) for length in LENGTHS.values()),
        _positions(overlay),
        *along_the_text(overlay),
        against_the_server(overlay),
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

    misses = [
        [
            result.series.name,
            one_line(_quoted(drafted)),
            one_line(_quoted(wanted)),
            str(count),
            f"{count / diagnosis.misses.total():.1%}",
        ]
        for result, diagnosis in diagnoses.items()
        for (drafted, wanted), count in diagnosis.misses.most_common(COMMONEST)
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
