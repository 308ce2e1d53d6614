"""What a scored run adds to a report: the test of its text, and acceptance along the text."""

from collections.abc import Iterable

from mtpsim.report.lengths import LEAST_IN_A_BIN
from mtpsim.report.series import Result
from mtpsim.report.words import counted, describe_cuts, describe_temperatures, model_name, one_line
from mtpsim.results.run import Run
from mtpsim.results.schema import Breakdown, Stretch, TextCheck

MOST_CHECKS = 4  # that are described


def breakdowns_of(results: Iterable[Result]) -> dict[Result, Breakdown]:
    return {
        result: breakdown
        for result in results
        if (scoring := result.run.scoring)
        for breakdown in scoring.breakdowns
        if breakdown.combination == result.row.combination
    }


def large_stretches(stretches: Iterable[Stretch]) -> list[Stretch]:
    return [stretch for stretch in stretches if stretch.rounds >= LEAST_IN_A_BIN]


def _claimed(check: TextCheck) -> str:
    if not check.temperature:
        return "greedily"
    return ", ".join([f"at {describe_temperatures([check.temperature])}", *describe_cuts(check.top_p, check.top_k)])


def describe_unfit(check: TextCheck, model: str, whole: str) -> str:
    """`whole` is what they are a part of, such as "the 24 answers"."""
    which = f"{check.unfit:,} of {whole} {_claimed(check)} (first: {check.first_unfit})"
    return f"{model} did not write {which}: {check.cause}"


def _describe_fit(check: TextCheck) -> str:
    count = check.answers - check.unfit
    named = f" of {check.model}" if check.model else ""
    said = f"The text of {counted(count, 'answer')}{named} passes as written {_claimed(check)}: "
    said += f"{check.changed_share:.1%} of its tokens are not the target's first choice"
    if not check.temperature:
        return f"{said}."
    best = describe_temperatures([check.fitted_temperature]).replace("greedy", "greedy decoding")
    top_k = check.top_k if check.fitted_top_k is None else check.fitted_top_k
    if (check.fitted_top_p, top_k) != (check.top_p, check.top_k):
        best += f" with {' and '.join(describe_cuts(check.fitted_top_p, top_k)) or 'no cut'}"
    return f"{said}, where {check.expected_changed_share:.1%} are expected, and {best} fits best."


def describe_text(run: Run) -> list[str]:
    """Empty unless the run was scored."""
    scoring = run.scoring
    if scoring is None:
        return []
    whole = f"the {counted(sum(check.answers for check in scoring.text), 'answer')}"
    fate = (
        "They are scored all the same, so the figures are not a server's."
        if scoring.keeps_unfit
        else "They are left out."
    )
    failed = [f"{describe_unfit(check, model_name(run), whole)}. {fate}" for check in scoring.text if check.unfit]
    passed = [_describe_fit(check) for check in scoring.text if check.unfit < check.answers]
    said = [*failed[:MOST_CHECKS], *passed[:MOST_CHECKS]]
    if len(said) < len(failed) + len(passed):
        said.append("summary.json has the test of the answers under further settings.")
    if passed_over := sum(rows.count for rows in scoring.passed_over):
        said.append(f"The figures leave out {counted(passed_over, 'row')} of the log; summary.json has the causes.")
    if len({row.temperature for row in run.rows}) > 1:
        said.append("Each temperature has its own requests, so their figures differ by task too.")
    return list(map(one_line, said))
