"""The tables that set one thing against another, prompt by prompt, and the prompts that this takes."""

from itertools import zip_longest

from mtpsim.report.claims import claims_of
from mtpsim.report.markup import Table
from mtpsim.report.overlay import Overlay
from mtpsim.report.ranking import differences_of
from mtpsim.report.series import by_group
from mtpsim.report.served import diagnoses_of, reading_name
from mtpsim.report.tables.columns import caption, depth_cell, naming_columns
from mtpsim.report.words import figure, one_line, ranged, span
from mtpsim.results.changes import Change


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


def precisions_table(overlay: Overlay) -> Table:
    pairs = overlay.precision_pairs
    naming = naming_columns([pair.after for pair in pairs]) | {"drafter": lambda result: result.drafter}

    def cell(change: Change | None) -> str:
        return ranged(change.value, change.interval, "{:+.2f}") if change else "-"

    rows = [
        [
            pair.name,
            *(column(pair.after) for column in naming.values()),
            cell(pair.length),
            cell(pair.speedup),
            figure(pair.same_answers, f"{{}} of {pair.after.row.prompts}"),
        ]
        for pair in pairs
    ]
    note = (
        "The change from one precision of the target to another, with its 95% interval, paired over prompts. "
        "Each speedup is over plain decoding in its own precision, and only those from one machine are compared."
    )
    results = [result for pair in pairs for result in (pair.before, pair.after)]
    headings = ["precision", *naming, "accept. length", "speedup", "same answers"]
    note = caption(note, results, timed=any(pair.speedup for pair in pairs))
    return Table("precisions", "Between precisions", note, headings, rows, names=2, keys=1 + len(naming))


def prompts_needed_table(overlay: Overlay, margin: float) -> Table:
    claims = [claim for group in by_group(overlay.focused) for claim in claims_of(group, margin)]
    rows = [
        [
            claim.result.series.name,
            f"lead over {claim.rival}" if claim.rival else "length",
            ranged(claim.value, claim.interval),
            f"{claim.result.row.prompts:,}",
            f"{claim.prompts_needed:,}",
        ]
        for claim in claims
    ]
    note = caption(
        f"The prompts needed for a 95% interval of plus or minus {margin:g} in acceptance length, if they vary as "
        "those of the run do. From a few dozen prompts, the number is only a rough guide.",
        [claim.result for claim in claims],
    )
    headings = ["drafter", "figure", "in this run", "prompts", "prompts needed"]
    return Table("prompts_needed", "Prompts needed", note, headings, rows, names=2)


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
