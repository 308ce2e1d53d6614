"""The figure of acceptance against training, and what its slope says of 4.5, from what training_curve.py measured."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.findings.lines import doubling_axis, line_with_intervals
from mtpsim.files import write_bytes
from mtpsim.report.canvas import LOOKS, Canvas, Chart
from mtpsim.results.intervals import ends_of, resampled
from mtpsim.results.schema import Row
from mtpsim.results.spreadsheet import as_csv

MEASURED = Path(__file__).parent / "results/training_curve/measured.json"
SHIPPED = Path(__file__).parents[1] / "acceptance/results/new_text.json"  # the last stage, on the same answers
HEADS = ("mtp", "eagle")
CLAIMED = 4.5
# A panel's prompts: a set, and one of its categories or all.
KINDS = {
    "Spec-Bench, all": ("spec-bench", None),
    "math problems": ("spec-bench", "math_reasoning"),
    "summaries": ("spec-bench", "summarization"),
    "questions on passages": ("spec-bench", "rag"),
    "short questions": ("spec-bench", "qa"),
    "HumanEval": ("humaneval", None),
}


class Curve:
    """One head on one kind of prompt. Every stage is resampled with the same prompts, so differences are paired."""

    def __init__(self, measured: dict[str, Any], head: str, kind: str) -> None:
        (name, category) = KINDS[kind]
        stages = measured["stages"]
        wanted = [category in (None, each) for each in measured["categories"][name]]
        counts = np.array([stage["counts"][head][name] for stage in stages])[:, wanted]
        self.is_new_text = counts.shape[2] > 2  # if so, its tokens and rounds follow those over all text
        counts = counts[:, :, -2:]  # [stages, prompts, 2]
        self.about: Row = {"head": head, "prompts_of": kind, "prompts": sum(wanted)}
        self.tokens = [stage["corpus_tokens"] for stage in stages]
        self.lengths = counts[:, :, 0].sum(1) / counts[:, :, 1].sum(1)
        self._resampled = np.array([np.divide(*resampled(stage.tolist())) for stage in counts])

    def _with_ends(self, name: str, value: float, resamples: np.ndarray) -> Row:
        low, high = ends_of(resamples, self.about["prompts"])
        return {name: round(value, 3), "low": round(low, 3), "high": round(high, 3)}

    def rows(self) -> Iterator[Row]:
        for tokens, length, resamples in zip(self.tokens, self.lengths.tolist(), self._resampled, strict=True):
            yield self.about | {"corpus_tokens": tokens} | self._with_ends("acceptance_length", length, resamples)

    def extrapolation(self, new_text_length: float) -> Row:
        """From the last stage's length on new text, as if every further doubling added what those so far did.

        A curve that does not rise gets no figure. The line goes through every stage: over a short span, one change of
        recipe would set its slope.
        """
        doublings = np.log2(self.tokens)
        gain, gains = (np.polyfit(doublings, each, 1)[0] for each in (self.lengths, self._resampled))
        further = max(0.0, (CLAIMED - new_text_length) / gain) if gain > 0 else None
        return {
            **self.about,
            **self._with_ends("gain_a_doubling", float(gain), gains),
            "acceptance_length_new_text": round(new_text_length, 3),
            "doublings_to_claimed": None if further is None else round(further, 1),
        }


def shipped(curve: Curve) -> Row:
    name, category = KINDS[curve.about["prompts_of"]]
    row = json.loads(SHIPPED.read_bytes())[name]["drafters"][curve.about["head"]]
    return dict(row["by_category"][category] if category else row)


def chart(canvas: Canvas, measured: dict[str, Any], curves: list[Curve]) -> Chart:
    figure = Figure(figsize=(8, 5.4), dpi=canvas.size.dpi, layout="constrained")
    key = dict[str, Any]()
    panels = dict(zip(KINDS, figure.subplots(2, math.ceil(len(KINDS) / 2), sharex=True).flat, strict=False))
    for curve in curves:
        axes = panels[curve.about["prompts_of"]]
        look = LOOKS[curve.about["head"]]
        rows = list(curve.rows())
        aside = [tokens * (0.97 if curve.about["head"] == HEADS[0] else 1.03) for tokens in curve.tokens]
        key[curve.about["head"]] = line_with_intervals(axes, aside, rows, look.colour, look.marker)
        first, last = (round(math.log2(curve.tokens[end] / 1e6)) for end in (0, -1))
        ticks = [round(1e6 * 2**power) for power in range(first, last + 1)]
        doubling_axis(axes, ticks, "Corpus, million tokens", unit=1e6)
        axes.set_title(
            f"{curve.about['prompts_of']} ({curve.about['prompts']})\n{shipped(curve)['copied_share']:.0%} copied"
        )
        canvas.grid(axes, "y")
    for axes in panels.values():
        axes.label_outer()
        axes.tick_params(labelleft=True)
    text = "on new text" if curves[0].is_new_text else "over all text"
    settings = (
        f"{measured['model'].split('/')[-1]}, greedy, depth {measured['depth']}, {text}. "
        "Prompts, counted in brackets, are from Spec-Bench (Xia et al., 2024) and HumanEval (Chen et al., 2021). "
        "Bars are 95% intervals over prompts"
    )
    rows = [row for curve in curves for row in curve.rows()]
    return canvas.finish(axes, "curve", "Acceptance against training", "", [settings], rows, key)


def draw(source: Path = MEASURED, folder: Path = MEASURED.parent) -> None:
    measured = json.loads(source.read_bytes())
    canvas = Canvas("screen", [])
    curves = [Curve(measured, head, kind) for kind in KINDS for head in HEADS]
    with canvas.in_style():
        drawn = chart(canvas, measured, curves)
        write_bytes(folder / "curve.png", drawn.render("png"))
    write_bytes(folder / "curve.csv", as_csv(drawn.rows))
    if len(measured["stages"]) > 1:
        rows = [curve.extrapolation(shipped(curve)["acceptance_length_new_text"]) for curve in curves]
        write_bytes(folder / "extrapolation.csv", as_csv(rows))
