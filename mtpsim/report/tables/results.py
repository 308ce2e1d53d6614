"""The tables of whole runs: their rows, best depths, break-evens and differences."""

from itertools import zip_longest

from mtpsim.report.batches import batch_curves
from mtpsim.report.findings import differences_of
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.ranking import fastest_by_series, within_noise_of
from mtpsim.report.served import diagnoses_of, reading_name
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
    one_line,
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
    if not any(result.row.looping_outputs for result in results):
        del columns["without loops"]
    if "depth" not in columns:
        columns["first token"] = number_column(lambda row: row.first_token_seconds, "{:.2f} s")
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


def differences_table(overlay: Overlay) -> Table:
    pairs = sorted(differences_of(overlay.drafting), key=lambda pair: (pair[1].temperature, pair[1].depth))
    rows = [
        [
            result.series.name,
            result.series._replace(drafter=lead.against).method,
            f"{lead.temperature:g}",
            depth_cell(result),
            figure(lead.difference),
            span(lead.difference_ci95),
            "yes" if lead.within_noise else "no",
        ]
        for result, lead in pairs
    ]
    note = caption("The lead in acceptance length. Intervals are paired over prompts.", overlay.drafting)
    headings = ["drafter", "against", "temp", "depth", "lead", "95% interval", "within noise"]
    return Table("differences", "Differences between drafters", note, headings, rows, names=2, keys=4)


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
        "The total includes prompt passes, and a request's speed counts from its first token.", results, every_load=True
    )
    return Table("concurrency", "By concurrency", note, [*headings, "speedup", "speedup 95%"], rows, keys=3)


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
