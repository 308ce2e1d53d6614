"""From saved answers to their run folder."""

import json
import shlex
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from safetensors.numpy import load, save

from mtpsim.drafters.conventions import published_source
from mtpsim.drafters.memory import PromptKeys
from mtpsim.drafters.suffix import remembering
from mtpsim.errors import MtpsimError
from mtpsim.files import digest, owning, read_versioned, write_bytes
from mtpsim.machine import describe_machine
from mtpsim.progress import progress_bar
from mtpsim.prompts.passed_over import Passed
from mtpsim.replay.trace import Trace
from mtpsim.report.scoring import describe_unfit
from mtpsim.results.folder import PROGRESS, RunFolder, folder_for
from mtpsim.results.metrics import summarise
from mtpsim.results.run import ABOUT, FORMAT, Run, load_run
from mtpsim.results.schema import PassedRows, Scoring
from mtpsim.results.scoring import Breakdowns, ScoredAnswer, write_scored_answers
from mtpsim.running.history import History
from mtpsim.running.plan import Plan
from mtpsim.running.replayed import COSTS, cost_timers, priced, replay_chunk, save_timings, saved_timings
from mtpsim.running.writing import Folder, saving_on_interrupt
from mtpsim.scoring.answers import SavedAnswers
from mtpsim.scoring.diagnosis import diagnoses, searched_needs
from mtpsim.scoring.fit import Fit, fit_of
from mtpsim.scoring.store import Scored, ScoredStore
from mtpsim.scoring.verdict import Verdict, judge
from mtpsim.targets.layerwise.model import LayerwiseModel
from mtpsim.timing.cost_timer import CostTimer

SAMPLE = 24  # answers that are tested before any other is run
# Up to the first share of unfit answers are left out unasked. The sample ends a run only well beyond that.
MOST_UNFIT = 0.05
MOST_UNFIT_IN_SAMPLE = 0.2
TRIAL_TOKENS = 1000  # of answers, on which a published head's conventions are compared
BATCHED_TOKENS = 2**14  # of the texts that are replayed side by side


class ScoredRun:
    """`plan` has the methods at every temperature, and no prompts. Each answer takes those at its own."""

    def __init__(
        self, plan: Plan, answers: SavedAnswers, served: Run | None, unfit: str, is_timed: bool, progress: bool
    ) -> None:
        self._plan = plan
        self._answers = answers
        self._served = served
        self._unfit = unfit
        self._is_timed = is_timed
        self._progress = progress
        # A target that runs by layers can write no text to try a published head's conventions on.
        sources = (published_source(drafter, hybrids=True) for drafter in plan.drafters)
        self._untried = list(filter(None, sources)) if isinstance(plan.target, LayerwiseModel) else []
        needs = [drafter.needs for drafter in plan.drafters]
        needs += [open_needs for source in self._untried for open_needs in source.open_needs]
        if served and isinstance(plan.target, LayerwiseModel):  # later they would cost another reading of its weights
            needs += searched_needs(plan.drafters, max(answers.text_lengths))
        self._store = ScoredStore(plan.target, needs, answers, progress)

    def write(
        self, asked: dict[str, Any], source: str | None, passed_over: Iterable[Passed], out: Folder | None
    ) -> Run:
        """Answers that the folder already holds are not run again. A log that fails its sample leaves no folder."""
        if out is None or not (folder_for(out) / ABOUT).exists():
            self._test_sample()
        if self._untried:
            self._try_conventions()
        path = folder_for(out)
        folder = RunFolder(path)
        with owning(path):
            folder.claim(self._request(asked), describe_machine(self._plan.target.device), source)
            if folder.finished:
                return load_run(path)
            with saving_on_interrupt(path):
                self._score(folder)
            self._store.evict()
            fits = {index: _saved_fit(path, index) for index in range(len(self._answers))}
            verdict = judge(self._answers, fits)
            self._require_fit(verdict, MOST_UNFIT, f" and --out {shlex.quote(str(path))}")
            return self._finish(folder, verdict, fits, passed_over)

    def _request(self, asked: dict[str, Any]) -> dict[str, Any]:
        return {
            "mode": "replay",
            **asked,
            **self._plan.request(),
            "prompts": {"count": len(self._answers), "digest": self._answers.digest},
            "scored": {"keeps_unfit": self._unfit == "keep", "timed": self._is_timed},
            # Two servers may give the same answers in other rounds.
            **({"served": digest(self._served.results)} if self._served else {}),
        }

    @property
    def _sample(self) -> list[int]:
        return sorted({at * len(self._answers) // SAMPLE for at in range(SAMPLE)})

    def _try_conventions(self) -> None:
        traces: list[Trace] = []
        for scored in self._store.scored(self._sample):
            traces.append(scored.trace)
            if sum(len(trace.tokens) for trace in traces) >= TRIAL_TOKENS:
                break
        for source in self._untried:
            source.try_on(traces)

    def _test_sample(self) -> None:
        """Its records are kept, so it costs the run nothing."""
        count = len(self._answers)
        indices = self._sample
        sample = self._store.scored(indices)
        fits = {}
        with progress_bar("Testing the text", len(indices), "answers", self._progress) as bar:
            for scored in sample:
                fits[scored.number] = fit_of(scored.margins, scored.answer.settings)
                bar.update()
        self._require_fit(judge(self._answers, fits), MOST_UNFIT if len(fits) == count else MOST_UNFIT_IN_SAMPLE)

    def _require_fit(self, verdict: Verdict, most: float, to_go_on: str = "") -> None:
        tested = sum(check.answers for check in verdict.checks)
        some_fit = len(verdict.unfit) < tested
        is_tolerated = len(verdict.unfit) <= most * tested or (self._unfit == "skip" and some_fit)
        if is_tolerated or self._unfit == "keep":
            return
        whole = f"the {tested:,} answers" + ("" if tested == len(self._answers) else " that were tried")
        said = describe_unfit(verdict.checks[0], self._plan.target.name, whole)
        if others := len(verdict.unfit) - verdict.checks[0].unfit:
            said += f" ({others:,} more fail under other settings)"
        skip = f"; or give --unfit skip{to_go_on} to leave them out" if 2 * len(verdict.unfit) <= tested else ""
        raise MtpsimError(f"{said}; {verdict.remedy}{skip}")

    def _score(self, folder: RunFolder) -> None:
        count = len(self._answers)
        left = [index for index in range(count) if not folder.has_prompt(index)]
        (folder.path / PROGRESS).mkdir(exist_ok=True)
        self._recall_answers()
        is_batched = any(method.batch > 1 for method in self._plan.methods)
        if is_batched:
            left.sort(key=lambda index: self._answers[index].settings.temperature)
        chunks = _chunks(self._store.scored(left), BATCHED_TOKENS if is_batched else 0)
        done = 0
        with progress_bar("Scoring", count, "answers", self._progress, count - len(left)) as bar:
            for chunk in chunks:
                temperature = chunk[0].trace.settings.temperature
                plan = self._plan.of([each for each in self._plan.methods if each.settings.temperature == temperature])
                replayed = replay_chunk(plan, [[scored.trace] for scored in chunk], [scored.number for scored in chunk])
                for (index, answer, _, margins), decoded in zip(chunk, replayed, strict=True):
                    outputs = plan.with_prompt(answer.prompt, answer.encoded, index).outputs(0, decoded)
                    _save_fit(folder.path, index, fit_of(margins, answer.settings))
                    folder.save_prompt(outputs)
                    done += 1
                    for timer in self._timers:
                        timer.time_up_to(done / len(left))
                    bar.update()
        if self._is_timed and not (folder.path / COSTS).exists():
            save_timings(folder.path / COSTS, [timer.finish() for timer in self._timers])

    def _recall_answers(self) -> None:
        """As on a server, a drafter's memory takes every answer in the log's order, at whatever temperature."""
        if drafter := remembering(self._plan.drafters):
            conversations = [digest(answer.prompt.opening or answer.prompt.text) for answer in self._answers]
            keys = PromptKeys(self._plan.target)
            history = History(drafter, [answer.as_past(keys) for answer in self._answers], conversations)
            history.give_notice()
            self._plan.histories = dict.fromkeys(self._answers.temperatures, history)

    @cached_property
    def _timers(self) -> list[CostTimer]:
        if not self._is_timed:
            return []
        answers = self._answers
        text: list[int] = []
        context = mean_context(answers)
        for answer in answers:
            text += answer.text
            if len(text) > 4 * context:
                break
        return cost_timers(self._plan, text, context, answers.prompt_lengths)

    def _finish(self, folder: RunFolder, verdict: Verdict, fits: dict[int, Fit], passed_over: Iterable[Passed]) -> Run:
        from mtpsim.report.quick import draw_quick_charts

        keeps_unfit = self._unfit == "keep"
        kept = [index for index in fits if keeps_unfit or index not in verdict.unfit]
        numbers = {index: number for number, index in enumerate(kept)}
        write_scored_answers(
            folder.path, (self._line(index, fits[index], verdict, numbers.get(index)) for index in fits)
        )
        timings = saved_timings(folder.path / COSTS) if self._is_timed else []
        breakdowns = Breakdowns()
        outputs = folder.gather(kept, partial(priced, timings)) if timings else folder.gather(kept)
        summary = summarise(map(breakdowns.counting, outputs), self._plan.settings, timings)
        served = (
            diagnoses(self._plan.drafters, self._served, self._answers, kept, self._progress) if self._served else []
        )
        scoring = Scoring(
            answers=len(kept),
            keeps_unfit=keeps_unfit,
            text=verdict.checks,
            breakdowns=breakdowns.all(),
            served=served,
            passed_over=[PassedRows(count=rows.number, cause=rows.cause, first=rows.first) for rows in passed_over],
        )
        run = folder.with_summary(msgspec.structs.replace(summary, scoring=scoring))
        draw_quick_charts(run)
        folder.finish(run)
        return run

    def _line(self, index: int, fit: Fit, verdict: Verdict, prompt_index: int | None) -> ScoredAnswer:
        answer = self._answers[index]
        tokens, changed, _ = fit.counts.tolist()
        return ScoredAnswer(
            source=answer.exchange.where,
            prompt_index=prompt_index,
            temperature=answer.settings.temperature,
            top_p=answer.settings.top_p,
            top_k=answer.settings.top_k,
            has_token_ids=answer.has_ids,
            tokens=round(tokens),
            changed_tokens=round(changed),
            fits=index not in verdict.unfit,
        )


def mean_context(answers: SavedAnswers) -> float:
    """That of the run's mean token."""
    pairs = zip(answers.prompt_lengths, answers.answer_lengths, strict=True)
    return fmean([prompt + answer / 2 for prompt, answer in pairs], answers.answer_lengths)


def _chunks(answers: Iterable[Scored], most_tokens: int) -> Iterator[list[Scored]]:
    """Each is of one temperature, and ends once it has more than so many tokens."""
    for _, same in groupby(answers, lambda scored: scored.trace.settings.temperature):
        chunk: list[Scored] = []
        for scored in same:
            chunk.append(scored)
            if sum(len(member.trace.text) for member in chunk) > most_tokens:
                yield chunk
                chunk = []
        if chunk:
            yield chunk


def _fit_file(folder: Path, index: int) -> Path:
    return folder / PROGRESS / f"{index}-fit.json"


def _save_fit(folder: Path, index: int, fit: Fit) -> None:
    """Its thousands of numbers would be slow to write and to read as text."""
    arrays = b64encode(save(vars(fit))).decode()
    write_bytes(_fit_file(folder, index), json.dumps({"format": FORMAT, "fit": arrays}).encode())


def _saved_fit(folder: Path, index: int) -> Fit:
    return Fit(**load(b64decode(read_versioned(_fit_file(folder, index), FORMAT)["fit"])))
