"""The batch size at which drafting stops paying, as far as the sizes that were run can tell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL
from mtpsim.results.schema import BreakEven, ResultRow, known


def break_evens(rows: Iterable[ResultRow]) -> Iterator[BreakEven]:
    """One for each drafter, temperature and rule that was timed at several batch sizes."""
    groups: dict[tuple[str, float, str | None], list[ResultRow]] = defaultdict(list)
    for row in rows:
        if row.depth and row.speedup is not None:
            groups[row.drafter, known(row.temperature), row.lossy_rule].append(row)
    for group in groups.values():
        if len({row.batch for row in group}) > 1:
            yield _break_even(group)


def _break_even(rows: Sequence[ResultRow]) -> BreakEven:
    """A batch size pays if any of its depths clearly does, and does not if all of them clearly do not."""
    batches = sorted({known(row.batch) for row in rows})
    pays_at = [batch for batch in batches if any(_pays(row) for row in rows if row.batch == batch)]
    does_not_pay_at = [batch for batch in batches if all(_does_not_pay(row) for row in rows if row.batch == batch)]
    above = max(pays_at, default=None)
    at_most = min((batch for batch in does_not_pay_at if batch > (above or 0)), default=None)
    return BreakEven(
        drafter=rows[0].drafter,
        temperature=known(rows[0].temperature),
        lossy_rule=rows[0].lossy_rule,
        batches=batches,
        pays_at=pays_at,
        does_not_pay_at=does_not_pay_at,
        above=above,
        at_most=at_most,
        verdict=_verdict(above, at_most),
        speedup_estimated=bool(rows[0].speedup_estimated),
    )


def _pays(row: ResultRow) -> bool:
    ends = _trusted_interval(row)
    return ends is not None and ends[0] > 1 and row.proposed != 0


def _does_not_pay(row: ResultRow) -> bool:
    """A policy that drafted nothing gained nothing, though its interval lies on both sides of 1."""
    ends = _trusted_interval(row)
    return ends is not None and (ends[1] <= 1 or row.proposed == 0)


def _trusted_interval(row: ResultRow) -> list[float] | None:
    return row.speedup_ci95 if known(row.prompts) >= LEAST_PROMPTS_TO_TELL else None


def _verdict(above: int | None, at_most: int | None) -> str:
    if above and at_most:
        return f"between {above} and {at_most}"
    if above:
        return f"above {above}"
    if at_most == 1:
        return "below 1"
    if at_most:
        return f"at or below {at_most}"
    return "cannot be told"
