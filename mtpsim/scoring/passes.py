"""The target's pass over a saved answer, and the search for the tokens that it wrote the answer in.

Each other spelling is tried in a short pass, and kept if it lies closer to the target's choices.
"""

import torch
from torch import Tensor

from mtpsim.engine.drafter import Needs
from mtpsim.replay.trace import kept_tensors
from mtpsim.scoring.answers import SavedAnswer
from mtpsim.scoring.margins import Margins, margins_along
from mtpsim.scoring.spelling import RESPELT_TOKENS, other_openings, other_spelling
from mtpsim.targets.layerwise.model import PASSED_AT_ONCE
from mtpsim.targets.model import Model

LOOKED_AHEAD = 64  # tokens at a time, once something has changed
MOST_TRIES = 8  # in one look at the text, and one more for each stretch of the next length
TOKENS_A_TRY = 100
SPARE_POSITIONS = 64  # since another spelling may be longer


class Passes:
    """A pass starts where its text parts from the last one, so a conversation's turns cost no more than its whole."""

    def __init__(self, target: Model, kept: Needs, longest: int) -> None:
        self._target = target
        self._kept = kept
        self._capacity = min(longest + SPARE_POSITIONS, target.checkpoint.window)
        self._cache = target.runner.new_cache(self._capacity)
        self._text: list[int] = []
        self._states = torch.empty(0, device=target.device)

    def over(self, answer: SavedAnswer) -> tuple[dict[str, Tensor], Margins]:
        """The tensors of a record, at every token of the text; and its margins, which hold the tokens."""
        prompt_length = len(answer.encoded.tokens)
        text = answer.text
        margins = self._margins(text, prompt_length, prompt_length)
        if not answer.has_ids and (opened := self._with_own_opening(text, prompt_length, margins)) != text:
            text = opened
            margins = self._margins(text, prompt_length, prompt_length)
        if not answer.has_ids and (respelt := self._respelt(text, prompt_length, margins)) != text:
            text = respelt
            margins = self._margins(text, prompt_length, prompt_length)
        if (mended := self._with_whole_last_token(text, margins, answer.possible_stops)) != text:
            text = mended
            margins = self._margins(text, prompt_length, prompt_length)
        self._run(text)
        parts = kept_tensors(self._cache, self._kept.kv_heads, self._kept.hidden_layers)
        return {"states": self._states, **parts}, margins

    def _with_own_opening(self, text: list[int], prompt_length: int, margins: Margins) -> list[int]:
        if not margins.gaps[0]:
            return text
        prompt = text[:prompt_length]
        rest = text[prompt_length + RESPELT_TOKENS :]
        least_gap = float(margins.gaps[:-1][:RESPELT_TOKENS].sum())
        for opening in other_openings(self._target, text, prompt_length, self._run(text)):
            if (gap := self._margins(prompt + opening, prompt_length, prompt_length).total_gap) < least_gap:
                least_gap = gap
                text = prompt + opening + rest
        return text

    def _with_whole_last_token(self, text: list[int], margins: Margins, stops: tuple[str, ...]) -> list[int]:
        """A server cuts the text where a stop string starts, which may be inside a token such as ".\\n"."""
        spell = self._target.tokenizer.spell
        best = margins.best[:-1].tolist()[-RESPELT_TOKENS:] if stops else []
        for at, token in enumerate(best, start=len(text) - len(best)):
            kept = "".join(spell(text[at:]))
            (piece,) = spell([token])
            lost = piece[len(kept) :] if piece.startswith(kept) else ""
            if lost and any(stop.startswith(lost) or lost.startswith(stop) for stop in stops):
                return [*text[:at], token]
        return text

    def _run(self, text: list[int]) -> Tensor:
        parted = (at for at, (old, new) in enumerate(zip(self._text, text, strict=False)) if old != new)
        shared = next(parted, min(len(self._text), len(text)))
        if shared:
            self._cache.truncate(shared)
        else:
            self._cache = self._target.runner.new_cache(self._capacity)
        states = [self._states[:shared]] if shared else []
        for first in range(shared, len(text), PASSED_AT_ONCE):
            part = text[first : first + PASSED_AT_ONCE]
            states.append(self._target.runner.forward(part, self._cache, scored=0).states)
        self._text = text
        self._states = torch.cat(states)
        return self._states

    def _margins(self, text: list[int], prompt_length: int, first: int) -> Margins:
        return margins_along(self._target, text, prompt_length, self._run(text), first)

    def _respelt(self, text: list[int], prompt_length: int, margins: Margins) -> list[int]:
        """A model imitates the spelling that it reads, so after each change the text is looked at anew."""
        first = prompt_length
        end = len(text)
        while True:
            is_last = end == len(text)
            last_tried = end if is_last else end - RESPELT_TOKENS
            text, changed = self._try_spellings(text, prompt_length, range(first, last_tried), margins)
            first = last_tried if changed is None else changed + 1
            if first >= len(text) or (is_last and changed is None):
                return text
            end = min(first + LOOKED_AHEAD, len(text))
            margins = self._margins(text[:end], prompt_length, first)

    def _try_spellings(
        self, text: list[int], prompt_length: int, positions: range, margins: Margins
    ) -> tuple[list[int], int | None]:
        """The better text, and where it first differs. `margins` start where the `positions` do.

        It goes from the end backwards, so that each try costs a pass over a few tokens only.
        """
        gaps = dict(enumerate(margins.gaps[:-1].tolist(), start=positions.start))
        best = dict(enumerate(margins.best.tolist(), start=positions.start))

        def spelling(at: int, end: int) -> list[int] | None:
            return other_spelling(self._target, text[at:end], best[at])

        doubtful = [at for at in positions if gaps[at] and spelling(at, at + RESPELT_TOKENS)]
        doubtful = sorted(doubtful, key=lambda at: -gaps[at])[: MOST_TRIES + len(positions) // TOKENS_A_TRY]
        changed = None
        for at in sorted(doubtful, reverse=True):
            end = min(at + RESPELT_TOKENS, changed or len(text))
            other = spelling(at, end)
            if not other or len(text) + len(other) - (end - at) > self._capacity:
                continue
            tried = self._margins(text[:at] + other, prompt_length, at)
            if tried.total_gap < sum(gaps[position] for position in range(at, end)):
                text = text[:at] + other + text[end:]
                changed = at
        return text, changed
