"""Every figure by its name, and the material that they are drawn from."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mtpsim.errors import MtpsimError, notice
from mtpsim.report.canvas import Canvas, Chart
from mtpsim.report.diagnosis import Diagnosis
from mtpsim.report.figures import breakdowns, depth
from mtpsim.report.figures.damage import gain_against_damage
from mtpsim.report.figures.load import speedup_against_batch, throughput
from mtpsim.report.figures.memory import memory
from mtpsim.report.figures.rounds import rounds_picture
from mtpsim.report.figures.training import along_training
from mtpsim.report.lengths import ALL_TEXT, LENGTHS, NEW_TEXT, Length
from mtpsim.report.overlay import Overlay
from mtpsim.report.page import Viewer
from mtpsim.report.series import Result
from mtpsim.results.records import Output
from mtpsim.results.run import OUTPUTS, ROUNDS, Run, damaged
from mtpsim.results.steps import load_runs
from mtpsim.settings import names_in, one_of, whole_number

Source = Run | str | os.PathLike[str]
MOST_ROUNDS = 40


class Outputs(NamedTuple):
    diagnoses: dict[Result, Diagnosis]
    examples: dict[Result, Output]  # the answers to the chosen prompt
    viewer: Viewer


class Material:
    def __init__(
        self,
        runs: Source | Iterable[Source],
        *,
        labels: str | Sequence[str] | None,
        depth: int | None,
        temperature: float | None,
        batch: int | None,
        drafters: str | Sequence[str] | None,
        names: Mapping[str, str] | None,
        length: str | None,
        published: bool,
        theory: bool,
        prompt: int,
        rounds: int,
    ) -> None:
        sources = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
        if not sources:
            raise MtpsimError("there are no runs; give at least one run folder")
        by_source = [load_runs(source) for source in sources]
        loaded = [steps[-1] for steps in by_source]  # a training's last step stands for it
        self.every_step = [run for steps in by_source for run in steps]
        given = sources[0].folder if isinstance(sources[0], Run) else Path(sources[0]).expanduser()
        self.home = given if given.is_dir() else given.parent  # where the report of one source goes
        present = {row.drafter for run in loaded for row in run.rows}
        drafters = None if drafters is None else names_in(drafters, is_whole=lambda name: name in present)
        labels = None if labels is None else names_in(labels)
        self.overlay = Overlay(loaded, labels, depth, temperature, drafters, names, batch)
        self.drafters = [result.row.drafter for result in self.overlay.results]
        prompts = max(result.row.prompts or 1 for result in self.overlay.results)
        self._prompt = whole_number("--prompt", prompt, 1, prompts)
        self.rounds = whole_number("--rounds", rounds, 1, MOST_ROUNDS)
        self.published = published
        self.theory = theory
        self.length = ALL_TEXT if length is None else LENGTHS[one_of("--length", length, list(LENGTHS))]
        if self.length.among(result.row for result in self.overlay.results) != self.length:
            raise MtpsimError(
                f"the length on new text needs each round's text, which {loaded[0].folder} does not keep; "
                "leave out --length"
            )
        # Copying must not pass for prediction where ours stands beside a published figure.
        self.length_by_depth = NEW_TEXT if published and length is None else self.length

    @cached_property
    def outputs(self) -> Outputs:
        """From one pass over each run's large files."""
        overlay = self.overlay
        found = Outputs({result: Diagnosis() for result in overlay.focused if result.run.has_outputs}, {}, Viewer())
        for run in overlay.runs:
            if run.imported:
                continue
            if not run.has_outputs:
                notice(f"{run.folder} has no {OUTPUTS} or {ROUNDS}, so the report leaves out what needs them.")
                continue
            results = {result.row.combination: result for result in overlay.at_batch if result.run is run}
            for output in run.read_outputs():
                result = results.get(output.combination)
                if result is None:
                    continue
                try:
                    found.viewer.add(result, output)
                    if result in found.diagnoses:
                        found.diagnoses[result].add(output)
                        if output.prompt_index == self._prompt - 1:
                            found.examples[result] = output
                except (TypeError, ValueError, IndexError, AttributeError) as error:
                    raise damaged(run.folder, error) from error
        examples = [(result, found.examples[result]) for result in overlay.focused if result in found.examples]
        return found._replace(examples={result: one for result, one in examples if one.prompt == examples[0][1].prompt})


class Figure(NamedTuple):
    draw: Callable[[Canvas, Material], Chart | None]
    needs: str


def _of_overlay(draw: Callable[[Canvas, Overlay], Chart | None], needs: str) -> Figure:
    return Figure(lambda canvas, material: draw(canvas, material.overlay), needs)


def _of_length(draw: Callable[[Canvas, Overlay, Length], Chart | None], needs: str) -> Figure:
    return Figure(lambda canvas, material: draw(canvas, material.overlay, material.length), needs)


TIMED = "a drafter with plain decoding beside it"
ROUND_FILES = f"a drafter, {OUTPUTS} and {ROUNDS}"
FIGURES = {
    "training": Figure(
        lambda canvas, given: along_training(canvas, given.overlay, given.every_step, given.length),
        "the folder of an AcceptanceCallback, or runs of several checkpoints such as checkpoint-100",
    ),
    "headline": _of_length(depth.headline, TIMED),
    "damage": _of_overlay(gain_against_damage, "a lossy rule, with the lossless one beside it"),
    "rounds": Figure(lambda canvas, given: rounds_picture(canvas, given.outputs.examples, given.rounds), ROUND_FILES),
    "acceptance_length": Figure(
        lambda canvas, given: depth.acceptance_length(
            canvas, given.overlay, given.length_by_depth, given.published, given.theory
        ),
        "",
    ),
    "speedup": _of_overlay(depth.speedup, TIMED),
    "batch": _of_overlay(speedup_against_batch, "a drafter at several batch sizes"),
    "throughput": _of_overlay(throughput, "a server measured at several concurrencies"),
    "position_acceptance": _of_overlay(breakdowns.position_acceptance, "rates by position"),
    "round_lengths": _of_overlay(breakdowns.round_lengths, "counts of rounds by length"),
    "categories": _of_length(breakdowns.categories, "a category of several prompts"),
    "temperature": _of_length(breakdowns.temperature, "several temperatures"),
    "context_length": Figure(
        lambda canvas, given: breakdowns.context_length(canvas, given.outputs.diagnoses, given.length),
        ROUND_FILES,
    ),
    "answer_position": _of_overlay(breakdowns.answer_position, "a run of `score`"),
    "memory": _of_overlay(memory, "a run with the drafter suffix"),
    "drafting_cost": _of_length(depth.drafting_cost, TIMED),
    "confidence": Figure(lambda canvas, given: breakdowns.confidence(canvas, given.outputs.diagnoses), ROUND_FILES),
}


def draw_figure(name: str, canvas: Canvas, material: Material) -> Chart:
    """One that was asked for by name."""
    if not (chart := FIGURES[name].draw(canvas, material)):
        raise MtpsimError(f"the figure {name} needs {FIGURES[name].needs}; give such a run, or choose another figure")
    return chart
