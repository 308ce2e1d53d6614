"""Traces of saved answers. Each pass is kept in the cache folder, so more drafters and depths cost no other."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mtpsim.engine.answer import Request
from mtpsim.engine.drafter import Needs
from mtpsim.errors import notice
from mtpsim.policy import MAX_DEPTH
from mtpsim.replay.store import Records, shipped_needs
from mtpsim.replay.trace import Trace, kept_names
from mtpsim.scoring.answers import SavedAnswer, SavedAnswers
from mtpsim.scoring.margins import Margins, gap_limit, margins_along
from mtpsim.scoring.passes import Passes
from mtpsim.scoring.spelling import respelt_at_once
from mtpsim.targets.layerwise.model import LayerwiseModel
from mtpsim.targets.model import Model

FORMAT = 3
MARGINS = "margins."  # before the names of a record's margins
EVICTED_EVERY = 2**28  # bytes that are written
RESPELLINGS = "respellings"  # in a record by layers: how many passes have tried another spelling
MOST_RESPELLINGS = 2


class Scored(NamedTuple):
    number: int  # its index among the answers
    answer: SavedAnswer
    trace: Trace
    margins: Margins  # of the saved tokens. An end token that was put back is a guess, and no evidence.


class ScoredStore:
    def __init__(self, target: Model, needs: Iterable[Needs], answers: SavedAnswers, progress: bool = False) -> None:
        self._target = target
        self._answers = answers
        self._progress = progress
        # To know whether the shipped heads fit would cost a model that runs by layers one more reading of its weights.
        self._records = Records(target, [*needs, *([] if self._by_layers else shipped_needs(target))])
        self._paths = [self._records.path_for(["scored", FORMAT, key]) for key in answers.keys]
        self._has_passed_layers = False

    @property
    def _by_layers(self) -> bool:
        return isinstance(self._target, LayerwiseModel)

    def scored(self, indices: Sequence[int]) -> Iterator[Scored]:
        """One at a time. A model that runs by layers first passes over all the answers, before this returns."""
        if isinstance(self._target, LayerwiseModel) and not self._has_passed_layers:
            self._record_by_layers(self._target)
        return self._read_or_recorded(indices)

    def _read_or_recorded(self, indices: Sequence[int]) -> Iterator[Scored]:
        written = 0
        for done, index in enumerate(indices):
            answer = self._answers[index]
            if (tensors := self._read(index)) is None:
                size = self._records.bytes_for(len(answer.text))
                self._records.require_space(size)
                tensors = self._write(index, *self._passes.over(answer))
                if (written := written + size) > EVICTED_EVERY:
                    written = 0
                    self.evict(in_use=[self._paths[later] for later in indices[done:]])
            yield _scored(self._target, index, answer, tensors)

    def evict(self, in_use: Sequence[Path] = ()) -> None:
        """The records of a run by layers took hours, so it leaves all of its own."""
        self._records.evict(self._paths if self._by_layers else in_use)

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self._target, self._records.kept, max(self._answers.text_lengths))

    def _record_by_layers(self, target: LayerwiseModel) -> None:
        """All the texts at once, since each call reads the whole checkpoint. Then those that need another spelling."""
        firsts = sorted({path: index for index, path in reversed(list(enumerate(self._paths)))}.values())
        kept = self._records.kept
        for reading in range(1 + MOST_RESPELLINGS):
            texts = {index: array("i", text) for index in firsts if (text := self._text_to_pass(index))}
            if not texts:
                break
            if reading:
                notice(f"Answers that the model spells in other tokens take one more pass: {len(texts):,}.")
            self._records.require_space(self._records.bytes_for(sum(map(len, texts.values()))))
            passes = target.passes(list(texts.values()), kept.kv_heads, kept.hidden_layers, self._progress)
            for tensors, index in zip(passes, texts, strict=True):
                first = self._answers.prompt_lengths[index]
                margins = margins_along(target, list(texts[index]), first, tensors["states"], first)
                self._keep_better(index, tensors, margins)
        self._has_passed_layers = True

    def _text_to_pass(self, index: int) -> list[int] | None:
        """None if its record has all that the drafters need, and no other spelling is left to try."""
        answer: SavedAnswer = self._answers[index]
        if (record := self._records.read(self._paths[index])) is None:
            return answer.text
        margins = _margins_in(record)
        text = answer.encoded.tokens + margins.tokens[:-1].tolist()
        if not self._is_whole(record):
            return text
        if answer.has_ids or record[RESPELLINGS] == MOST_RESPELLINGS:
            return None
        respelt = respelt_at_once(self._target, answer, margins, record["states"])
        return None if respelt == text else respelt

    def _keep_better(self, index: int, tensors: dict[str, Tensor], margins: Margins) -> None:
        """This pass, unless it tried a spelling that is no better than the one on record."""
        earlier = self._records.read(self._paths[index])
        if earlier is None:
            self._write(index, tensors | {RESPELLINGS: torch.tensor(0)}, margins)
        elif _margins_in(earlier).tokens.equal(margins.tokens):
            self._write(index, tensors, margins)
        elif margins.total_gap < _margins_in(earlier).total_gap or not self._is_whole(earlier):
            tried = (earlier[RESPELLINGS] + 1).clamp(max=MOST_RESPELLINGS)
            self._write(index, tensors | {RESPELLINGS: tried}, margins)
        else:
            self._records.write(self._paths[index], earlier | {RESPELLINGS: torch.tensor(MOST_RESPELLINGS)})

    def _is_whole(self, record: dict[str, Tensor]) -> bool:
        kept = self._records.kept
        return record.keys() >= kept_names(kept.kv_heads, kept.hidden_layers)

    def _read(self, index: int) -> dict[str, Tensor] | None:
        """None unless the record has all that the drafters need."""
        tensors = self._records.read(self._paths[index])
        return tensors if tensors and self._is_whole(tensors) else None

    def _write(self, index: int, tensors: dict[str, Tensor], margins: Margins) -> dict[str, Tensor]:
        """With the parts that other drafters needed before."""
        earlier = self._records.read(self._paths[index]) or {}
        if earlier and not _margins_in(earlier).tokens.equal(margins.tokens):
            earlier = {}
        tensors = earlier | tensors | {MARGINS + name: column for name, column in margins._asdict().items()}
        self._records.write(self._paths[index], tensors)
        return tensors


def _margins_in(record: dict[str, Tensor]) -> Margins:
    return Margins(*(record[MARGINS + name] for name in Margins._fields))


def _scored(target: Model, index: int, answer: SavedAnswer, record: dict[str, Tensor]) -> Scored:
    """The margins end in a row for an end token, which counts only if the log may have left one out."""
    margins = _margins_in(record)
    settings = answer.settings
    prompt = answer.encoded.tokens
    *tokens, end_token = margins.tokens.tolist()
    saved = len(tokens)
    most_gap = gap_limit(settings.temperature)
    stop = answer.stop or "limit"
    if stop == "limit" and len(prompt) + saved == target.checkpoint.window:
        stop = "window"
    elif answer.stop is None and not answer.has_ids and _ends_in_added_space(target, margins, most_gap):
        stop = "end"
        saved -= 1
        tokens[saved] = int(margins.best[saved])
    elif answer.stop is None and margins.gaps[-1] <= most_gap:
        stop = "end"
        tokens.append(end_token)
    length = len(tokens)
    # The last rounds before a limit draft less. One that is more than a round away has no effect.
    limit = min(max(settings.max_new_tokens, length), length + MAX_DEPTH + 1) if stop == "end" else length
    request = Request(prompt, answer.repeat, replace(settings, max_new_tokens=limit), answer.prompt.stop)
    positions = len(prompt) + length - 1
    tensors = {
        name: tensor[:positions] for name, tensor in record.items() if not name.startswith((MARGINS, RESPELLINGS))
    }
    confidence = [round(prob, 4) for prob in margins.confidence[:length].tolist()]
    trace = Trace(target, request, tokens, confidence, stop, tensors)
    return Scored(index, answer, trace, margins.rows(0, saved))


def _ends_in_added_space(target: Model, margins: Margins, most_gap: float) -> bool:
    """Whether a logger put a newline where the target ended its answer."""
    last = len(margins.tokens) - 2
    could_be_its_own = margins.gaps[last:].sum() <= most_gap  # with the end token after it
    if last < 1 or could_be_its_own or int(margins.best[last]) not in target.generation.end_tokens:
        return False
    return target.tokenizer.spell([int(margins.tokens[last])])[0].isspace()
