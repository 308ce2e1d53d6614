"""Acceptance against the step of the target's own training."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mtpsim.errors import notice
from mtpsim.heads.records import OTHER_WEIGHTS_MARK
from mtpsim.report.canvas import DASHES, Canvas, Chart
from mtpsim.report.figures.breakdowns import SMALL_BINS
from mtpsim.report.grouping import cell_of
from mtpsim.report.lengths import LEAST_IN_A_BIN, Length
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Result, Series, by_series
from mtpsim.report.words import describe_temperatures, listed, one_line, sentences
from mtpsim.results.run import Run
from mtpsim.results.schema import ResultRow, Row
from mtpsim.results.spreadsheet import with_interval_ends
from mtpsim.results.steps import ONLINE, Point, trainings_among

Curve = dict[int, Result]  # by step


def along_training(canvas: Canvas, overlay: Overlay, runs: Sequence[Run], length: Length) -> Chart | None:
    """`overlay` chooses the drafters and the depth, and `runs` has every step."""
    trainings = trainings_among(runs)
    curves = [
        curve
        for group, (name, points) in enumerate(trainings.items())
        for curve in _curves(overlay, points, group, name if len(trainings) > 1 else "")
    ]
    if not curves:
        return None
    _warn_of_left_out(runs, trainings.values())
    latest = [curve[max(curve)] for curve in curves]
    drawn = [result for curve in curves for result in curve.values()]
    length = length.among(result.row for result in drawn)
    temperatures = list(dict.fromkeys(result.temperature for result in latest))
    has_entropy = any(point.entropy for points in trainings.values() for point in points)
    count = len(temperatures) + has_entropy
    panels = canvas.axes(count, height=1 if canvas.size.titled else 0.7 * count)

    rows: list[Row] = []
    for curve, last in zip(curves, latest, strict=True):
        estimates = ((None, None) if _is_too_small(result) else length.of(result.row) for result in curve.values())
        values, intervals = zip(*estimates, strict=True)
        axes = panels[temperatures.index(last.temperature)]
        canvas.line(axes, last.series, list(curve), values, intervals, list(by_series(latest)))
        points = list(trainings.values())[last.series.group]
        for step, result in curve.items():
            figures = length.csv_columns(result.row) | _entropy_at(points, step, last.temperature)
            rows.append(result.key | {"step": step} | with_interval_ends(figures))
    highest = max(axes.get_ylim()[1] for axes in panels[: len(temperatures)])
    for axes, temperature in zip(panels, temperatures, strict=False):
        axes.set(title=describe_temperatures([temperature]).capitalize(), ylim=(1, highest))
        if axes is panels[0] or not canvas.size.titled:
            axes.set_ylabel(length.label)
    key = canvas.key(result.series for result in latest)
    if has_entropy:
        lines = _draw_entropy(canvas, panels[-1], list(trainings.values()))
        labels = {result.series.group: one_line(result.series.label) for result in latest}
        key |= {f"entropy ({label})": lines[group] for group, label in labels.items() if label and group in lines}
    for axes in panels:
        axes.set(xlabel="Training step", xmargin=0.1)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))

    explanation = "Each point is of the target's answers at that step. Whiskers are 95% intervals over the prompts."
    if any(result.row.drafter.endswith(ONLINE) for result in latest):
        explanation += " An online head goes on training beside the target, and a frozen one does not."
    if any(map(_is_too_small, drawn)):
        explanation += f" {SMALL_BINS}"
    if has_entropy:
        explanation += " The entropy is of the whole distribution at that temperature, before top-k and top-p."
    caption = sentences(explanation, length.meaning)
    return canvas.chart(panels[0], "training", "Acceptance along training", caption, drawn, rows, key)


def _is_too_small(result: Result) -> bool:
    return result.row.rounds is not None and result.row.rounds < LEAST_IN_A_BIN


def _warn_of_left_out(runs: Sequence[Run], trainings: Iterable[Sequence[Point]]) -> None:
    placed = {point.run.folder for points in trainings for point in points}
    if folders := [str(run.folder) for run in runs if run.folder not in placed]:
        notice(
            f"The training figure leaves out {listed(folders)}. A line's runs need a step in their paths, and the same "
            "prompts, settings and precision. Keep its step-0 in one folder with the others."
        )


def _curves(overlay: Overlay, points: Sequence[Point], group: int, label: str) -> Iterator[Curve]:
    """One for each method of a training that the overlay shows, if it has two steps or more.

    An online head comes straight after its frozen one.
    """
    own = [result for result in overlay.drafting if any(result.run is point.run for point in points)]
    shown = {_method(result.row): result for result in own if result.own_depth or result.depth == overlay.depth}
    if label and len(labels := {result.series.label for result in own}) == 1:  # it may be the author's own
        label = labels.pop()
    names = [result.row.drafter for result in shown.values()]
    heads = [name.removesuffix(ONLINE) for name in names]
    looks: dict[Series, int] = {}
    for method in sorted(shown, key=lambda method: heads.index(shown[method].row.drafter.removesuffix(ONLINE))):
        result = shown[method]
        series = result.series._replace(group=group, label=label, look=0)
        if series.drafter + ONLINE in names:  # the author's own name for it comes later, and so prevails
            series = series._replace(renamed=((series.drafter, f"{series.drafter} frozen"), *series.renamed))
        earlier = Counter(other.drafter for other in looks)[series.drafter]
        series = series._replace(look=looks.setdefault(series, group + earlier))
        curve = {
            point.step: replace(result, series=series, run=point.run, row=row)
            for point in points
            for row in point.run.rows
            if _method(row) == method
        }
        if len(curve) > 1:
            yield curve


def _method(row: ResultRow) -> tuple[object, ...]:
    """A frozen head's name gains a mark once the weights have moved."""
    return row.drafter.replace(OTHER_WEIGHTS_MARK, ""), *cell_of(row)[1:]


def _entropy_at(points: Sequence[Point], step: int, temperature: float | None) -> Row:
    entropies = (entropy for point in points if point.step == step for entropy in point.entropy)
    found = next((entropy for entropy in entropies if entropy.temperature == temperature), None)
    return {"entropy": found and found.nats, "entropy_ci95": found and found.nats_ci95}


def _draw_entropy(canvas: Canvas, axes: Axes, trainings: Sequence[Sequence[Point]]) -> dict[int, Line2D]:
    """At the highest temperature that has one. Returns the line of each training that has any, by its place."""
    lines = {}
    highest = max(entropy.temperature for points in trainings for point in points for entropy in point.entropy)
    for group, points in enumerate(trainings):
        known = {point.step: entropy for point in points for entropy in point.entropy if entropy.temperature == highest}
        nats = [entropy.nats for entropy in known.values()]
        if nats:
            (lines[group],) = axes.plot(list(known), nats, color=canvas.ink, ls=DASHES[group % len(DASHES)], marker=".")
        for step, entropy in known.items():
            if entropy.nats_ci95:
                low, high = entropy.nats_ci95
                axes.vlines(step, low, high, color=canvas.ink, lw=0.7 * canvas.unit)
    axes.set(title=describe_temperatures([highest]).capitalize(), ylabel="Target's entropy (nats)")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return lines
