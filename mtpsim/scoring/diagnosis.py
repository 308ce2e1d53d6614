"""Why a head serves badly: which reading of it reproduces a server's rounds, and whether another does better.

Every reading that differs from the head's config in one point is replayed along a sample of the server's answers.
The search goes on from the closest one and from the best one. Those that matter are then replayed along all the
answers. docs/score.md has the thresholds.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from tempfile import TemporaryFile
from typing import NamedTuple

from mtpsim.drafters.conventions import Published, published_source
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.drafters.trial import SURE, Trial, first_draft_ranks
from mtpsim.engine.drafter import BaseDrafter, Needs
from mtpsim.errors import MtpsimError, notice
from mtpsim.heads.formats.base import Convention, Keys, Loader
from mtpsim.progress import progress_bar
from mtpsim.prompts.encoding import encode_prompt
from mtpsim.replay.head_chains import chains_along
from mtpsim.replay.trace import NotFiniteError, Trace
from mtpsim.replay.walk import Propose, Proposed
from mtpsim.results.intervals import LEAST_PROMPTS_TO_TELL, paired_interval
from mtpsim.results.run import Run
from mtpsim.results.schema import ResultRow, ServedDiagnosis, ServedReading, ServedVerdict, known
from mtpsim.scoring.answers import SavedAnswer, SavedAnswers
from mtpsim.scoring.served import TOLERANCE, Comparison, is_whole
from mtpsim.scoring.store import ScoredStore
from mtpsim.targets.layerwise.model import LayerwiseModel

SAMPLE_TOKENS = 4096
LEAST_SAMPLE_ANSWERS = 16
# A reading reproduces the server if it has at least this share of so many chances. Rounding costs the rest.
LEAST_REPRODUCED = 0.8
LEAST_CHANCES = 10


class Reading(NamedTuple):
    convention: Convention
    own_template: bool = False  # the answers follow the model's own chat template, and not the server's
    samples_drafts: bool = False

    def changes_from(self, other: "Reading") -> set[tuple[str, object]]:
        fields = self.convention.differences(other.convention)
        changes: set[tuple[str, object]] = {(field, getattr(self.convention, field)) for field in fields}
        return changes if self.own_template == other.own_template else changes | {("template", self.own_template)}


class Replayed(NamedTuple):
    comparison: Comparison
    ranks: dict[str, int]  # as in a Trial

    def beats(self, other: "Replayed") -> bool:
        """By its length, or by its ranks as in a trial, and so that chance cannot have made it so."""
        ours = self.comparison
        theirs = other.comparison
        if len(ours.sums) < LEAST_PROMPTS_TO_TELL:
            return False
        least_gain, _ = known(paired_interval(ours.sums, theirs.sums))
        is_longer = least_gain > 0 and ours.length - theirs.length > TOLERANCE * ours.length
        return is_longer or Trial(ours.length, self.ranks).outranks(Trial(theirs.length, other.ranks))


def searched_needs(drafters: Iterable[BaseDrafter], longest: int) -> list[Needs]:
    """What a record must keep for the search, on texts of up to `longest` tokens."""
    loaders = (source.loader for source in filter(None, map(published_source, drafters)))
    return [loader.load(convention).needs for loader in loaders for convention in _near_stated(loader, longest)]


def _near_stated(loader: Loader, longest: int) -> list[Convention]:
    """The config's convention, and those that differ from it in one point."""
    stated = loader.stated
    return [stated, *map(stated.changed, loader.other_conventions(stated, longest))]


def diagnoses(
    drafters: Iterable[BaseDrafter], served: Run, answers: SavedAnswers, kept: list[int], progress: bool
) -> list[ServedDiagnosis]:
    """For each drafter that is a head as a server loads it. `kept` are the indices of the answers that count."""
    (row,) = served.rows
    sources = {drafter.name: source for drafter in drafters if (source := published_source(drafter))}
    indices = [index for index in kept if is_whole(known(answers[index].served), answers.answer_lengths[index])]
    is_cut = any(known(answer.served).new_tokens > answer.settings.max_new_tokens for answer in answers)
    obstacles = {
        "it ran without a drafter, or gave no counts": not row.rounds or row.depth == 0,
        "no drafter is a head as a server loads it; give the server's, or the folder of `mtpsim export`": not sources,
        "its depth is not known; give `mtpsim measure` --depth": row.depth is None,
        "it drafts trees, whose shape is its own; measure it with chains": row.tree,
        "its counts are of whole answers; leave out --max-new-tokens": is_cut,
        "it counted other tokens than its answers have here; give the --model that it served": not indices,
    }
    if obstacle := next((obstacle for obstacle, holds in obstacles.items() if holds), None):
        notice(f"Nothing is set beside the server of {served.name}, since {obstacle}.")
        return []
    return [Diagnoser(source, row, answers, progress).diagnose(name, indices) for name, source in sources.items()]


class Diagnoser:
    def __init__(self, source: Published, row: ResultRow, answers: SavedAnswers, progress: bool) -> None:
        """`row` is the server's. It has a depth, and drafts chains."""
        self._source = source
        self._loader = source.loader
        self._target = source.loader.target
        self._row = row
        self._answers = answers
        self._progress = progress
        self._configured = Reading(source.loader.stated)

    def diagnose(self, name: str, indices: list[int]) -> ServedDiagnosis:
        sample = self._sample(indices)
        tried: dict[Reading, Replayed] = {}
        self._try(self._readings(sample), sample, tried)
        on_sample = {reading: replayed.comparison for reading, replayed in tried.items()}
        on_sample |= self._closer_by_a_second_point(sample, tried)
        on_all = dict(on_sample) if sample == indices else {}

        def compared(*readings: Reading) -> dict[Reading, Comparison]:
            """On all the answers."""
            if missing := [reading for reading in dict.fromkeys(readings) if reading not in on_all]:
                on_all.update((reading, each.comparison) for reading, each in self._replay(missing, indices).items())
            return {reading: on_all[reading] for reading in readings}

        configured = self._configured
        ours = compared(configured)[configured]
        possible = _possible(on_sample)
        fitting = [configured]  # then there is no reason to suspect another
        if configured not in possible or ours.differs:
            others = _possible(compared(*possible))
            fitting = [reading for reading in others if ours.differs or on_all[reading].lead_over(ours) >= SURE]
        is_known_by_rounds = fitting and ours.evidence == "rounds"
        if self._row.temperature and fitting != [configured] and not is_known_by_rounds:
            sampling = configured._replace(samples_drafts=True)  # only lengths can show that
            if not compared(sampling)[sampling].differs:
                configured = sampling
                ours = on_all[sampling]
                fitting = [sampling]

        served = fitting[0] if len(fitting) == 1 else self._configured
        better = self._search_better(served._replace(samples_drafts=False), sample, tried)
        may_have_better = not set(better).isdisjoint(possible)
        verdict = _verdict(ours, len(set(fitting) - {configured}), bool(better), may_have_better)
        has_mend = verdict in ("misread", "faulty config") and len(better) == 1
        may_be_offset = has_mend and verdict == "misread"
        return ServedDiagnosis(
            drafter=name,
            depth=known(self._row.depth),
            verdict=verdict,
            evidence=ours.evidence,
            answers=len(indices),
            rounds=ours.served_rounds,
            acceptance_length=ours.served_length,
            position_acceptance=ours.served_positions,
            other_templates=sum(self._has_other_template(self._answers[index]) for index in indices),
            readings=[
                self._shown(reading, comparison, reading in fitting, reading in better)
                for reading, comparison in compared(configured, *fitting, *better).items()
            ],
            tried=[self._change(reading) for reading in tried if reading != self._configured],
            mend=self._mend(served.convention, better[0].convention) if has_mend else {},
            mend_if_stated=self._offset_mend(served.convention, better[0].convention) if may_be_offset else {},
        )

    def _sample(self, indices: list[int]) -> list[int]:
        """Evenly spread."""
        tokens = sum(self._answers.answer_lengths[index] for index in indices)
        count = min(len(indices), max(LEAST_SAMPLE_ANSWERS, len(indices) * SAMPLE_TOKENS // tokens))
        return [indices[at * len(indices) // count] for at in range(count)]

    def _conventions(self, sample: list[int]) -> list[Convention]:
        lengths = self._answers.text_lengths
        return _near_stated(self._loader, max(lengths[index] for index in sample))

    def _readings(self, sample: list[int]) -> list[Reading]:
        readings = [Reading(convention) for convention in (*self._conventions(sample), self._source.convention)]
        if isinstance(self._target, LayerwiseModel):  # other prompts would cost another reading of all its weights
            return readings
        if any(self._in_own_template(self._answers[index]).key != self._answers.keys[index] for index in sample):
            readings.append(Reading(self._loader.stated, own_template=True))
        return readings

    def _near(self, reading: Reading, sample: list[int]) -> list[Reading]:
        """With one point as the config has it, or as one of the first readings that were tried does."""
        stated = self._loader.stated
        current = reading.convention
        near = [current.taking([field], stated) for field in sorted(current.differences(stated))]
        for other in (*self._conventions(sample), self._source.convention):
            near += [current.taking([field], other) for field in sorted(other.differences(stated))]
        return [Reading(convention) for convention in near]

    def _try(self, readings: list[Reading], sample: list[int], tried: dict[Reading, Replayed]) -> None:
        """Add those that `tried` lacks."""
        if missing := [reading for reading in dict.fromkeys(readings) if reading not in tried]:
            tried.update(self._replay(missing, sample, is_ranked=True))

    def _closer_by_a_second_point(self, sample: list[int], tried: dict[Reading, Replayed]) -> dict[Reading, Comparison]:
        """The readings that are clearly closer to the server than the closest so far, if that is not the config's."""
        candidates = (reading for reading in tried if not reading.own_template)
        closest = min(candidates, key=lambda reading: sum(tried[reading].comparison.misses))
        so_far = tried[closest].comparison
        if not any(so_far.misses) or so_far.lead_over(tried[self._configured].comparison) < SURE:
            return {}
        near = self._near(closest, sample)
        self._try(near, sample, tried)
        comparisons = {reading: tried[reading].comparison for reading in near}
        return {reading: each for reading, each in comparisons.items() if each.lead_over(so_far) >= SURE}

    def _search_better(self, served: Reading, sample: list[int], tried: dict[Reading, Replayed]) -> list[Reading]:
        """It starts at the server's reading, since the config may be wrong where the server is right."""
        self._try(self._near(served, sample), sample, tried)
        if ahead := [reading for reading in self._better(tried, served) if not reading.own_template]:
            longest = max(ahead, key=lambda reading: tried[reading].comparison.length)
            self._try(self._near(longest, sample), sample, tried)
        return self._better(tried, served)

    def _in_own_template(self, answer: SavedAnswer) -> SavedAnswer:
        """Unchanged unless the server gave its prompt's tokens, and the model's template can take the request."""
        reply = answer.exchange.reply
        if reply.prompt_ids and not reply.is_completion:
            with suppress(MtpsimError):
                encoded, _ = encode_prompt(answer.prompt, self._target, answer.settings)
                if len(encoded.tokens) + len(answer.tokens) <= self._target.checkpoint.window:
                    return replace(answer, encoded=encoded)
        return answer

    def _has_other_template(self, answer: SavedAnswer) -> bool:
        is_as_long = answer.exchange.reply.prompt_tokens in (None, len(answer.encoded.tokens))
        return not is_as_long or self._in_own_template(answer).key != answer.key

    def _replay(
        self, readings: Sequence[Reading], indices: list[int], is_ranked: bool = False
    ) -> dict[Reading, Replayed]:
        replayed = defaultdict[Reading, Replayed](lambda: Replayed(Comparison(self._row), {}))
        label = "Trying other readings" if is_ranked else "Comparing with the server"
        with progress_bar(label, len(readings) * len(indices), "replays", self._progress) as bar:
            for own_template, group in groupby(readings, lambda reading: reading.own_template):
                heads = {reading: self._source.under(reading.convention) for reading in group}
                chosen = (self._answers[index] for index in indices)
                with TemporaryFile() as file:
                    answers = SavedAnswers(map(self._in_own_template, chosen) if own_template else chosen, file)
                    store = ScoredStore(self._target, [head.needs for head in heads.values()], answers)
                    for number, answer, trace, _ in store.scored(range(len(answers))):
                        for reading, head in heads.items():
                            comparison, ranks = replayed[reading]
                            drafted = _drafting(trace, reading.samples_drafts)
                            comparison.add(known(answer.served), drafted, self._chains(head, drafted))
                            if is_ranked:
                                for position, rank in first_draft_ranks(head, drafted).items():
                                    ranks[f"{number} {position - len(trace.prompt)}"] = rank
                            bar.update()
                    store.evict()
        return dict(replayed)

    def _chains(self, head: TrainedHead, trace: Trace) -> Propose:
        try:
            return chains_along(trace, head.source.loaded, known(self._row.depth))
        except NotFiniteError:
            return lambda length, depth: Proposed([], 0, 0)

    def _better(self, tried: dict[Reading, Replayed], served: Reading) -> list[Reading]:
        """Those that do clearly better than the server's reading, and no clearly worse than each other.

        One that makes all the changes of another, and more, has to do clearly better than that one too.
        """
        ahead = {reading: reading.changes_from(served) for reading in tried if tried[reading].beats(tried[served])}
        lean = [
            reading
            for reading in ahead
            if all(tried[reading].beats(tried[other]) for other in ahead if ahead[other] < ahead[reading])
        ]
        best = [reading for reading in lean if not any(tried[other].beats(tried[reading]) for other in lean)]
        return [self._configured] if self._configured in best else best

    def _change(self, reading: Reading) -> Keys:
        change = reading.convention.change_from(self._loader.stated).fields
        return change | {"template": "model"} if reading.own_template else change

    def _shown(self, reading: Reading, comparison: Comparison, fits: bool, is_better: bool) -> ServedReading:
        return ServedReading(
            change=self._change(reading),
            samples_drafts=reading.samples_drafts,
            fits=fits,
            is_better=is_better,
            acceptance_length=comparison.length,
            difference=comparison.length - comparison.served_length,
            difference_ci95=comparison.difference_interval,
            position_acceptance=comparison.positions,
            position_difference_ci95=comparison.position_intervals,
            reproduced_share=None if reading.samples_drafts else comparison.reproduced_share,
        )

    def _mend(self, served: Convention, right: Convention) -> Keys:
        wrong = self._loader.config_keys(served)
        return {key: value for key, value in self._loader.config_keys(right).items() if wrong[key] != value}

    def _offset_mend(self, served: Convention, right: Convention) -> Keys:
        """For a server whose config has the right ids already, and that numbers the layers otherwise."""
        shifts = {theirs - ours for ours, theirs in zip(right.layers or (), served.layers or (), strict=True)}
        if shifts not in ({1}, {-1}):
            return {}
        layers = tuple(layer - min(shifts) for layer in known(right.layers))
        if min(layers) < 0 or max(layers) > self._target.checkpoint.layer_count:
            return {}
        return self._mend(right, right.changed(Convention(layers=layers)))


def _drafting(trace: Trace, samples_drafts: bool) -> Trace:
    request = replace(trace.request, settings=replace(trace.settings, greedy_drafts=not samples_drafts))
    return Trace(trace.target, request, trace.tokens, trace.confidence, trace.stop, trace.tensors)


def _reproduces(comparison: Comparison) -> bool:
    if comparison.evidence == "totals":
        return True
    return comparison.chances >= LEAST_CHANCES and known(comparison.reproduced_share) >= LEAST_REPRODUCED


def _possible(comparisons: dict[Reading, Comparison]) -> list[Reading]:
    """The readings that the server may have: they reproduce it, and no other does so clearly better."""
    close = {
        reading: comparison
        for reading, comparison in comparisons.items()
        if not reading.own_template and not comparison.differs and _reproduces(comparison)
    }
    return [reading for reading in close if all(other.lead_over(close[reading]) < SURE for other in close.values())]


def _verdict(configured: Comparison, others_fitting: int, has_better: bool, may_have_better: bool) -> ServedVerdict:
    """If the server may already read the head in the better way, a change to its config could do harm."""
    if others_fitting:
        return "misread" if others_fitting == 1 else "several fit"
    if configured.differs:
        return "none fits"
    if has_better:
        return "too little data" if may_have_better else "faulty config"
    return "agrees" if configured.agrees else "too little data"
