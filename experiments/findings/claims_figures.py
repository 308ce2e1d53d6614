"""The figures of docs/findings.md, from what claims.py measured. Each has its numbers in a CSV file beside it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from experiments.findings.claims_variants import EPOCHS, FRACTIONS, GLM_DEPTH, TOKENS, TOP_KS
from experiments.findings.lines import doubling_axis, line_with_intervals
from mtpsim.files import write_bytes
from mtpsim.report.canvas import LOOKS, Canvas, Chart
from mtpsim.report.words import describe_copying
from mtpsim.results.intervals import Sums, by_prompt, interval, paired_interval, pooled
from mtpsim.results.records import ratio
from mtpsim.results.schema import Lengths, Row
from mtpsim.results.spreadsheet import as_csv

MEASURED = Path(__file__).parent / "results/claims/measured.json"
LONG_PROMPT = 512  # tokens
LITTLE_COPIED = 0.1  # of an answer's tokens
BLUE = LOOKS["mtp"].colour
ORANGE = LOOKS["eagle"].colour
# From z.ai/blog/glm-5.2: GLM-5.1 as the target, 7 draft steps. Each row adds to the one before.
GLM_RECIPE = {
    "baseline": ("greedy_drafts", "glm-baseline", 4.56),
    "+ shared KV and indices": ("greedy_drafts", "glm-shared", 5.10),
    "+ rejection sampling": ("sampled_drafts", "glm-shared", 5.29),
    "+ end-to-end loss": ("sampled_drafts", "glm-end-to-end", 5.47),
}
# A figure's title, and its heads by their labels. Each is compared with the first.
COMPARISONS = {
    "seeds": ("One design, three seeds", {"seed 0": "mtp", "seed 1": "seed-1", "seed 2": "seed-2"}),
    "cache": (
        "What the head attends to",
        {"target's cache, chosen heads": "mtp", "target's cache, last layer": "last-layer"}
        | {"own, frozen": "own-frozen", "own, growing": "eagle-1"},
    ),
    "steps": (
        "One block for every step",
        {"one block, 3 steps trained": "mtp", "a block for each of 3 steps": "three-blocks"}
        | {"one block, 1 step trained": "one-step"},
    ),
    "eagle": (
        "MTP against EAGLE",
        {"mtp": "mtp", "EAGLE-1 style": "eagle-1", "EAGLE-3 style": "eagle-3", "EAGLE-3 style, KL": "eagle-3-kl"}
        | {"lookup": "lookup"},
    ),
    "losses": ("The loss", {"regression + cross-entropy": "mtp", "KL": "kl", "acceptance": "acceptance"}),
}
Head = tuple[str, str]  # how it was measured, and its name


class Figures:
    def __init__(self, measured: dict[str, Any]) -> None:
        self._measured = measured
        self.canvas = Canvas("screen", [])
        self._by_round = len(measured["counts"]["greedy"]["lookup"][0]) > 3  # the counts have those of new text

    def _sums(self, head: Head, least: int, loops: bool = True) -> Sums:
        rows = zip(self._measured["counts"][head[0]][head[1]], self._measured["prompt_tokens"], strict=True)
        return by_prompt(
            (str(index), tokens, rounds)
            for index, ((tokens, rounds, looping, *_), length) in enumerate(rows)
            if length >= least and (loops or not looping)
        )

    def _copied(self, way: str) -> list[tuple[int | None, int]]:
        """For each answer: its copied tokens if they are known, and all its tokens."""
        text, counted = ("greedy", "greedy") if way == "greedy" else ("sampled", "sampled_drafts")
        tokens = [row[0] for row in self._measured["counts"][counted]["lookup"]]
        return list(zip(self._measured["copied_tokens"][text], tokens, strict=True))

    def _copied_share(self, way: str, least: int) -> float | None:
        answers = zip(self._copied(way), self._measured["prompt_tokens"], strict=True)
        known = [(copied, tokens) for (copied, tokens), length in answers if length >= least and copied is not None]
        return ratio(sum(copied for copied, _ in known), sum(tokens for _, tokens in known))

    def _new_text_sums(self, head: Head, least: int) -> Sums:
        """Counts that do not tell new text apart cannot be split, so the answers that copy little stand in for it."""
        counts = self._measured["counts"][head[0]][head[1]]
        parts = []
        for index, (row, (copied, tokens)) in enumerate(zip(counts, self._copied(head[0]), strict=True)):
            if self._measured["prompt_tokens"][index] < least:
                continue
            if self._by_round:
                parts.append((str(index), row[3], row[4]))
            elif copied is not None and copied <= LITTLE_COPIED * tokens:
                parts.append((str(index), row[0], row[1]))
        return by_prompt(parts)

    def _on_new_text(self, head: Head, against: Head, least: int) -> Row:
        ours = self._new_text_sums(head, least)
        other = self._new_text_sums(against, least)
        low, high = interval(ours) or (None, None)
        difference_low, difference_high = paired_interval(ours, other) or (None, None)
        return {
            "new_prompts": len(ours),
            "new_length": pooled(ours),
            "new_low": low,
            "new_high": high,
            "new_difference": (pooled(ours) or 0) - (pooled(other) or 0),
            "new_difference_low": difference_low,
            "new_difference_high": difference_high,
        }

    def row(self, label: object, head: Head, against: Head, least: int = 0) -> Row:
        ours = self._sums(head, least)
        other = self._sums(against, least)
        length = pooled(ours) or 0
        base = pooled(other) or 0
        figures = {"acceptance_length": length, "without_loops": pooled(self._sums(head, least, loops=False))}
        figures |= dict(zip(("low", "high"), interval(ours) or (), strict=True)) | {"difference": length - base}
        figures |= dict(zip(("difference_low", "difference_high"), paired_interval(ours, other) or (), strict=True))
        figures["copied_share"] = self._copied_share(head[0], least)
        figures |= self._on_new_text(head, against, least)
        rounded = {name: value and round(value, 3) for name, value in figures.items()}
        return {"label": label, "head": head[1], "against": against[1], "prompts": len(ours), **rounded}

    def finish(self, axes: Axes, name: str, title: str, rows: list[Row], key: dict[str, Any], how: str) -> Chart:
        model = self._measured["model"].split("/")[-1]
        source = self._measured["prompt_source"]
        settings = f"{model}, {rows[0]['prompts']} prompts of {source}, {how}. Bars are 95% intervals over prompts"
        notes = [
            note
            for note in (settings, describe_copying(Lengths(copied_share=row["copied_share"]) for row in rows))
            if note
        ]
        return self.canvas.finish(axes, name, title, "", notes, rows, key)

    def comparison(self, name: str, title: str, heads: dict[str, Head], how: str) -> Chart:
        first = next(iter(heads.values()))
        rows = [self.row(label, head, first) for label, head in heads.items()]
        lengths, differences = self.canvas.axes(2, shared=False)
        _dots(lengths, rows, "acceptance_length", "low", "high")
        _dots(differences, rows, "difference", "difference_low", "difference_high")
        lengths.set(xlabel="Acceptance length", yticklabels=[self.canvas.wrapped(label, 0.2) for label in heads])
        differences.set(xlabel="Paired difference from the first", yticklabels=[])
        differences.axvline(0, **self.canvas.guide())
        chart = self.finish(lengths, name, title, rows, {}, how)
        chart.figure.set_figheight(1.75 + 0.42 * len(rows))
        return chart

    def sparse(self) -> Chart:
        (axes,) = self.canvas.axes()
        full = ("greedy", "full")
        key = dict[str, Any]()
        rows = [self.row("full", full, full, LONG_PROMPT)]
        key["full attention"] = axes.axhline(rows[0]["acceptance_length"], **self.canvas.guide())
        for way, label, look in (
            ("anew", "chosen at each step", (ORANGE, "s", 0.96)),
            ("once", "chosen once a round", (BLUE, "o", 1.04)),
        ):
            against = {k: full if way == "anew" else ("greedy", f"anew-{k}") for k in TOP_KS}
            by_top_k = [self.row(k, ("greedy", f"{way}-{k}"), against[k], LONG_PROMPT) for k in TOP_KS]
            key[label] = line_with_intervals(axes, [k * look[2] for k in TOP_KS], by_top_k, *look[:2])
            rows += by_top_k
        doubling_axis(axes, TOP_KS, "Positions attended to (k)")
        how = f"those of {LONG_PROMPT} tokens or more, greedy, depth 5"
        return self.finish(axes, "sparse", "Sparse attention on long prompts", rows, key, how)

    def recipe(self) -> Chart:
        heads = [(way, name) for way, name, _ in GLM_RECIPE.values()]
        rows = [
            {**self.row(label, head, before), "glm": GLM_RECIPE[label][2]}
            for label, head, before in zip(GLM_RECIPE, heads, heads[:1] + heads, strict=False)
        ]
        ours, theirs = self.canvas.axes(2, shared=False)
        _dots(ours, rows, "new_length", "new_low", "new_high")
        _dots(theirs, rows, "glm", "glm", "glm")
        ours.set(
            title="Here",
            xlabel="Acceptance length",
            yticklabels=[self.canvas.wrapped(label, 0.2) for label in GLM_RECIPE],
        )
        theirs.set(title="GLM-5.1 (z.ai/blog/glm-5.2)", xlabel="Acceptance length", yticklabels=[])
        text = "on new text" if self._by_round else f"on the {rows[0]['new_prompts']} answers that copy a tenth or less"
        how = f"temperature 1, depth {GLM_DEPTH}, {text}"
        return self.finish(ours, "recipe", "GLM's recipe, step by step", rows, {}, how)

    def scale(self) -> Chart:
        sizes = [*(TOKENS // fraction for fraction in FRACTIONS), TOKENS]
        (axes,) = self.canvas.axes()
        heads = [("greedy", "mtp" if size == TOKENS else f"tokens-{size}") for size in sizes]
        rows = [self.row(*parts) for parts in zip(sizes, heads, heads[:1] + heads, strict=False)]
        line_with_intervals(axes, sizes, rows, BLUE, "o")
        doubling_axis(axes, sizes, f"Tokens in the corpus, each seen {EPOCHS} times")
        return self.finish(axes, "scale", "Acceptance against training", rows, {}, "greedy, depth 5")

    def charts(self) -> Iterator[Chart]:
        for name, (title, heads) in COMPARISONS.items():
            yield self.comparison(
                name, title, {label: ("greedy", head) for label, head in heads.items()}, "greedy, depth 5"
            )
        sampled = {label: ("sampled_drafts", head) for label, head in COMPARISONS["losses"][1].items()}
        yield self.comparison("losses_sampled", "The loss, when sampling", sampled, f"temperature 1, depth {GLM_DEPTH}")
        yield from (self.sparse(), self.recipe(), self.scale())


def _dots(axes: Axes, rows: Sequence[Row], middle: str, low: str, high: str) -> None:
    for place, row in enumerate(rows):
        axes.plot([row[low], row[high]], [place, place], color=BLUE)
        axes.plot(row[middle], place, "o", color=BLUE)
        axes.annotate(
            f"{row[middle]:z.2f}", (row[middle], place), (0, 5), textcoords="offset points", ha="center", size="small"
        )
    axes.set(yticks=range(len(rows)), ylim=(len(rows) - 0.5, -0.7))
    axes.margins(x=0.15)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))


def draw(measured: Path = MEASURED, folder: Path = MEASURED.parent) -> None:
    figures = Figures(json.loads(measured.read_bytes()))
    with figures.canvas.in_style():
        for chart in figures.charts():
            write_bytes(folder / f"{chart.name}.png", chart.render("png"))
            write_bytes(folder / f"{chart.name}.csv", as_csv(chart.rows))
