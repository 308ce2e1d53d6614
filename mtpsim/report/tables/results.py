"""The tables of whole runs: their rows, best depths, break-evens and loads."""

from collections.abc import Sequence

from mtpsim.report.batches import batch_curves
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.ranking import fastest_by_series, within_noise_of
from mtpsim.report.series import Result
from mtpsim.report.tables.columns import (
    caption,
    depth_cell,
    interval_column,
    naming_columns,
    number_column,
    speed_columns,
    table_of,
)
from mtpsim.report.words import (
    describe_speedups,
    figure,
    sentences,
    span,
)


def results_table(overlay: Overlay) -> Table:
    results = overlay.results
    columns = naming_columns(results, always_depth=False) | {
        "accept. length": number_column(lambda row: row.acceptance_length),
        "95% interval": interval_column(lambda row: row.acceptance_length_ci95),
        "copied": number_column(lambda row: row.copied_share, "{:.0%}"),
        "on new text": number_column(lambda row: row.acceptance_length_new_text),
        "new text 95%": interval_column(lambda row: row.acceptance_length_new_text_ci95),
        "without loops": number_column(lambda row: row.acceptance_length_without_loops),
        "accept. rate": number_column(lambda row: row.acceptance_rate, "{:.1%}"),
        "alpha": number_column(lambda row: row.alpha),
        **speed_columns(results),
    }
    if _repeats(results, "acceptance_length_new_text", "acceptance_length"):
        del columns["on new text"], columns["new text 95%"]
    if _repeats(results, "acceptance_length_without_loops", "acceptance_length", "acceptance_length_new_text"):
        del columns["without loops"]
    if _repeats(results, "alpha", "acceptance_rate"):
        del columns["alpha"]
    if "depth" not in columns:
        columns["first token"] = number_column(lambda row: row.first_token_seconds, "{:.2f} s")
    note = (
        "Acceptance length is the tokens that a round emits, the bonus token included. The rate is the share of all "
        "drafts that were accepted. Intervals are over prompts."
    )
    if "alpha" in columns:
        note += " Alpha is the share accepted of the tested drafts, which no miss came before."
    if "on new text" in columns:
        note += " The length on new text leaves out the rounds that start in the midst of copying."
    note = sentences(note, describe_speedups(result.run for result in results if result.row.speedup))
    if any(result.named_batch for result in results):
        note += " Each speedup is over plain decoding at the same batch size."
    return table_of("results", "Results", caption(note, results, timed=True), results, columns)


def _repeats(results: Sequence[Result], field: str, *shown: str) -> bool:
    """Whether a column would only say again, to the digits printed, what one of those `shown` says."""

    def cells(name: str) -> list[str]:
        return [figure(getattr(result.row, name)) for result in results if getattr(result.row, field) is not None]

    return cells(field) in map(cells, shown)


def best_depths_table(overlay: Overlay) -> Table:
    drafting = [result for result in overlay.results if result.is_drafting]
    ties = {result: within_noise_of(result, group) for result, group in fastest_by_series(drafting) if len(group) > 1}
    best = list(ties)
    columns = naming_columns(best) | {
        "accept. length": number_column(lambda row: row.acceptance_length),
        **speed_columns(best),
    }
    columns["within noise"] = lambda result: ", ".join(depth_cell(other) for other in ties[result]) or "none"
    note = caption(
        "For each drafter, the depth with the greatest speedup, and those within noise of it.",
        drafting,
        timed=True,
    )
    return table_of("best_depths", "Best depths", note, best, columns)


def break_even_table(overlay: Overlay) -> Table:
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


def load_table(overlay: Overlay) -> Table:
    results = [result for result in overlay.results if result.run.served]
    rows = [
        [
            result.series.name,
            depth_cell(result),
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
        "The total includes prefills, and a request's speed counts from its first token.", results, every_load=True
    )
    return Table("concurrency", "By concurrency", note, [*headings, "speedup", "speedup 95%"], rows, keys=3)
