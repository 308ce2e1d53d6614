"""A few real rounds, one under another, for each drafter on the same prompt."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from matplotlib.patches import Patch

from mtpsim.report.canvas import FAINT, INK, Canvas, Chart
from mtpsim.report.series import Result
from mtpsim.report.words import one_line
from mtpsim.results.records import Output

ACCEPTED = "accepted draft"
FORGIVEN = "forgiven by the lossy rule"
REJECTED = "rejected draft"
UNTESTED = "draft thrown away"
OWN = "the target's own"
BOXES: dict[str, dict[str, Any]] = {
    ACCEPTED: {"facecolor": "#c4e2f5", "edgecolor": "#c4e2f5"},
    FORGIVEN: {"facecolor": "#f3d4e6", "edgecolor": "#882255"},
    REJECTED: {"facecolor": "#ffe0b3", "edgecolor": "#d55e00", "linestyle": (0, (2, 1))},
    UNTESTED: {"facecolor": "#e4e4e4", "edgecolor": "#e4e4e4"},
    OWN: {"facecolor": "white", "edgecolor": INK},
}
CELL = 0.602  # a monospaced letter, in ems
GAP = 0.85  # between boxes, in ems
LONGEST = 12  # letters


class Token(NamedTuple):
    kind: str
    text: str | None  # None for discarded drafts whose text the run does not have
    drafts: int = 1  # that it stands for

    @property
    def shown(self) -> str:
        if self.text is None:
            return f"{self.drafts} more"
        if re.fullmatch(r"(<token \d+>)?", self.text):  # part of a character
            return "\u2026"
        return one_line(self.text.replace("\n", "\u21b5"), LONGEST) or "\u2423"

    @property
    def ems(self) -> float:
        return GAP + sum(1 if unicodedata.east_asian_width(letter) in "WF" else CELL for letter in self.shown)


def tokens_by_round(output: Output) -> Iterator[list[Token]]:
    at = 1
    texts = output.discarded or [[] for _ in output.rounds]
    for round_, rejected, discarded in zip(output.rounds, output.rejected, texts, strict=True):
        *accepted, bonus = output.pieces[at : at + len(round_.tokens)]
        at += len(round_.tokens)
        lost = [] if rejected is None else [Token(REJECTED, rejected)]
        lost += [Token(UNTESTED, text) for text in discarded]
        if not output.tree and (unknown := round_.proposed - round_.accepted - len(lost)) > 0:
            lost.append(Token(UNTESTED, None, unknown))
        kept = [
            Token(FORGIVEN if place in round_.forgiven else ACCEPTED, piece) for place, piece in enumerate(accepted)
        ]
        yield [*kept, *lost, Token(OWN, bonus)]


def rounds_picture(canvas: Canvas, outputs: Mapping[Result, Output], count: int) -> Chart | None:
    shown = {result: list(tokens_by_round(output))[:count] for result, output in outputs.items() if output.rounds}
    if not shown:
        return None
    every = [tokens for rounds in shown.values() for tokens in rounds]
    columns = 2 if canvas.size.titled and len(shown) > 2 else 1
    blocks = -(-len(shown) // columns)
    tall = max(map(len, shown.values())) + 1.3
    (axes,) = canvas.axes(height=(blocks * tall + 3) / (16 if canvas.size.titled else 13))
    rows = []
    widest = max(sum(token.ems for token in tokens) for tokens in every) + 3
    points = min(0.85 * canvas.size.points, canvas.width_of(axes) / columns / widest)
    for block, (result, rounds) in enumerate(shown.items()):
        left = block // blocks / columns
        top = block % blocks * tall
        place: dict[str, Any] = {"textcoords": "offset points", "va": "center", "annotation_clip": False}
        axes.annotate(one_line(result.series.name, 40), (left, top), (0, 0), fontweight="bold", size="small", **place)
        for number, tokens in enumerate(rounds, start=1):
            where = (left, top + number)
            ems = 2.2
            emitted = sum(token.kind in (ACCEPTED, FORGIVEN, OWN) for token in tokens)
            axes.annotate(f"+{emitted}", where, (0, 0), size=points, **place)
            for token in tokens:
                box = {"boxstyle": "square,pad=0.22", "lw": 0.6 * canvas.unit, **BOXES[token.kind]}
                look: dict[str, Any] = {"size": points, "family": "monospace", "color": INK, "bbox": box}
                if token.text is None:
                    look |= {"color": FAINT, "style": "italic"}
                axes.annotate(token.shown, where, (ems * points, 0), **place, **look).set_in_layout(False)
                rows += [{**result.key, "round": number, "kind": token.kind, "token": token.text}] * token.drafts
                ems += token.ems
    axes.set(xlim=(0, 1), ylim=(blocks * tall - 0.7, -0.6))
    axes.set_axis_off()
    first = outputs[next(iter(shown))]
    kinds = {row["kind"] for row in rows}
    explanation = (
        f"Each line is one pass of the target, with the number of tokens that it emitted. The prompt is number "
        f"{first.prompt_index + 1}, \u201c{one_line(first.prompt, 120)}\u201d, and the answer opens with "
        f"\u201c{one_line(first.pieces[0])}\u201d, from the prefill."
    )
    if any(token.text is None for tokens in every for token in tokens):
        explanation += " Where the run does not have the text of discarded drafts, their number is given."
    key = {kind: Patch(**look, lw=0.6 * canvas.unit) for kind, look in BOXES.items() if kind in kinds}
    return canvas.chart(axes, "rounds", "The first rounds of an answer", explanation, list(shown), rows, key)
