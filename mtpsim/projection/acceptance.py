"""Acceptance length at any depth, from what was measured at some."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from mtpsim.errors import MtpsimError
from mtpsim.policy import MAX_DEPTH
from mtpsim.published import published
from mtpsim.report import words
from mtpsim.report.drafter_notes import drafter_notes, drafter_record
from mtpsim.results.alpha import alpha_for, expected_length
from mtpsim.results.run import Run
from mtpsim.results.schema import DrafterRecord, ResultRow, known
from mtpsim.settings import as_real, names_in


@dataclass(frozen=True)
class Acceptance:
    source: str
    lengths: dict[int, float]  # by depth, where there is data
    most_drafts: int = MAX_DEPTH  # that the drafter can give in a round
    drafter_notes: Sequence[str] = ()  # as its run's captions have them

    def with_full_depth(self, depths: Sequence[int]) -> list[int]:
        """These, and the drafter's deepest if any is beyond it."""
        return sorted({*depths, min(max(depths), self.most_drafts)})

    def extrapolated(self, depth: int) -> bool:
        return not min(self.lengths) <= min(depth, self.most_drafts) <= max(self.lengths)

    def length(self, depth: int) -> float:
        depth = min(depth, self.most_drafts)
        if depth in self.lengths:
            return self.lengths[depth]
        deepest = max(self.lengths)
        if depth < deepest:
            below = max((at for at in self.lengths if at < depth), default=0)
            above = min(at for at in self.lengths if at > depth)
            low = self.lengths.get(below, 1.0)
            high = self.lengths[above]
            # Between two depths, follow the curve of a drafter that is equally good at every position.
            rate = alpha_for(high, above)
            start, middle, end = (expected_length(rate, at) for at in (below, depth, above))
            return low + (high - low) * ((middle - start) / (end - start) if end > start else 0)
        lengths = [0.0, 1.0, *map(self.length, range(1, deepest + 1))]
        gains = [max(0.0, deeper - shallower) for shallower, deeper in pairwise(lengths)][-4:]
        rate = min(1.0, sum(gains[1:]) / sum(gains[:-1])) if sum(gains[:-1]) else 0.0
        return lengths[-1] + min(1.0, gains[-1]) * (expected_length(rate, depth - deepest) - 1)


def from_length(length: float, depth: int) -> Acceptance:
    if not 1 <= as_real(length) <= depth + 1:
        raise MtpsimError(
            f"--acceptance-length is {length!r}, and depth {depth} allows 1 to {depth + 1}; "
            "correct it, or give its depth with --at-depth"
        )
    return Acceptance(f"the given length, {length:g} at depth {depth}", {depth: float(length)})


def _by_depth(shares: Sequence[float]) -> dict[int, float]:
    return {depth: 1 + total for depth, total in enumerate(accumulate(shares), start=1)}


def from_positions(shares: str | Iterable[float]) -> Acceptance:
    try:
        values = [float(share) for share in (names_in(shares.strip("[] ")) if isinstance(shares, str) else shares)]
    except (TypeError, ValueError):
        values = [math.nan]
    if not 0 < len(values) <= MAX_DEPTH or not all(0 <= b <= a for a, b in pairwise([1.0, *values])):
        raise MtpsimError(
            f"--position-acceptance is {shares!r}; give up to {MAX_DEPTH} shares of all rounds that never rise, "
            "such as 0.8,0.6,0.4"
        )
    return Acceptance(f"the given shares by position, {', '.join(f'{share:g}' for share in values)}", _by_depth(values))


def from_curve(name: str) -> Acceptance:
    figures = published()
    curves = figures.curves_by_depth
    short = {full.split()[0].lower(): full for full in curves}
    full = short.get(name.lower())
    if full is None:
        raise MtpsimError(f"unknown --curve {name!r}; choose from {', '.join(short)}")
    return Acceptance(f"the published curve of {full}, from {figures.source}", dict(enumerate(curves[full], start=1)))


def rows_for(run: Run, drafter: str | None, temperature: float | None) -> list[ResultRow]:
    """One drafter's rows at one temperature: by default mtp or the first, at the lowest.

    Fixed chains have the same rounds at any batch size, so each depth is taken once, from its smallest.
    """
    rows = [row for row in run.rows if row.depth != 0 and row.acceptance_length is not None]
    if not rows:
        raise MtpsimError(f"the run in {run.folder} has no acceptance length; give another, or --acceptance-length")
    rows = [row for row in rows if not row.lossy_rule]
    if not rows:
        raise MtpsimError(f"the run in {run.folder} has only a lossy rule's acceptance; give one of a lossless rule")
    rows = [row for row in rows if row.policy.is_fixed_chain]
    if not rows:
        raise MtpsimError(f"the run in {run.folder} has no chains of a fixed depth, which servers draft; give another")

    names = list(dict.fromkeys(row.drafter for row in rows))
    drafter = drafter or ("mtp" if "mtp" in names else names[0])
    if drafter not in names:
        raise MtpsimError(f"the run in {run.folder} has no drafter {drafter}; choose from {', '.join(names)}")
    rows = [row for row in rows if row.drafter == drafter]

    present = sorted({row.temperature for row in rows}, key=lambda value: value or 0)
    if temperature is None:
        temperature = present[0]
    if temperature not in present:
        raise MtpsimError(f"the run in {run.folder} has no --temperature {temperature}; choose from {present}")
    rows = [row for row in rows if row.temperature == temperature]

    if fault := next((row.fault for row in rows if row.fault), None):
        raise MtpsimError(
            words.one_line(f"{drafter} in {run.folder} is broken: {fault}; mend it and run it again, or give another")
        )
    by_depth: dict[int | None, ResultRow] = {}
    for row in sorted(rows, key=lambda row: row.batch or 1):
        by_depth.setdefault(row.depth, row)
    return list(by_depth.values())


def _most_drafts(drafter: DrafterRecord) -> int:
    """A block drafter has only so many rows, and Medusa so many heads."""
    design = (drafter.head or {}).get("design", {})
    if design.get("kind") == "medusa":
        return int(design["blocks"])
    if "first_draft" in design:
        return int(design["block_size"] - design["first_draft"])
    return int((drafter.published or {}).get("deepest", MAX_DEPTH))


def from_rows(run: Run, rows: list[ResultRow], assumed_depth: int | None) -> Acceptance:
    """A depth that was not run takes its length from the positions of the next deeper one."""
    lengths: dict[int, float] = {}
    for row in sorted(rows, key=lambda row: -(row.depth or 0)):
        depth = row.depth or assumed_depth
        length = known(row.acceptance_length)
        if not depth or length > depth + 1:
            raise MtpsimError(f"the depth of the run in {run.folder} is unknown or too small; give it with --at-depth")
        lengths |= _by_depth(row.position_acceptance or []) | {depth: length}
    settings = words.settings_of(run, [row.depth or assumed_depth for row in rows], [rows[0].temperature])
    name = rows[0].drafter
    label = words.drafter_name(name)
    source = f"a run of {label} ({', '.join(settings)})"
    if any(row.lossy_rule for row in run.rows):
        source += ", under the lossless rule"
    if run.scoring and run.scoring.keeps_unfit and any(check.unfit for check in run.scoring.text):
        source += ", on text that its model did not write with those settings, so it is not a server's"
    if fault := next((row.fault for row in rows if row.fault), None):
        source += f". That drafter is broken: {words.one_line(fault)}"
    return Acceptance(source, lengths, _most_drafts(drafter_record(run, name)), list(drafter_notes(run, name, label)))
