"""Where a drafter loses: its drafts and rounds, counted by what the target was writing."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import pairwise

from mtpsim.files import digest
from mtpsim.results.intervals import Sums, by_prompt
from mtpsim.results.records import Output

CONFIDENCE_EDGES = (0.0, 0.3, 0.5, 0.7, 0.9, 0.99, 1.0)
CONFIDENCE_BANDS = [f"{100 * low:g}-{100 * high:g}%" for low, high in pairwise(CONFIDENCE_EDGES)]
KINDS = ("word start", "rest of a word", "number", "punctuation", "white space", "part of a character")
NOVELTIES = ("repeats the context", "new")

Parts = list[tuple[str, int, int]]  # a prompt, and its share of a ratio's numerator and denominator


def kind_of(piece: str, before: str) -> str:
    """A character that spans several tokens stands at its last, and the others are empty."""
    if not piece or not before:
        return "part of a character"
    if piece.isspace():
        return "white space"
    if piece.strip().isdigit():
        return "number"
    if not any(character.isalnum() for character in piece):
        return "punctuation"
    return "rest of a word" if piece[0].isalnum() and before[-1:].isalpha() else "word start"


class Diagnosis:
    """For one drafter, depth and temperature. A draft is tested if all before it in its round were accepted."""

    def __init__(self) -> None:
        self._parts: dict[str, Parts] = defaultdict(list)
        self._rounds: dict[tuple[int, bool], Parts] = defaultdict(list)  # by context, and whether in new text
        self.misses = 0
        self.outside_vocabulary: int | None = None  # of those

    def add(self, output: Output) -> None:
        tops: Counter[str] = Counter()
        bottoms: Counter[str] = Counter()
        at = 1
        misses = set(output.misses)
        self.misses += len(misses)
        if output.misses_outside_vocabulary is not None:
            self.outside_vocabulary = (self.outside_vocabulary or 0) + output.misses_outside_vocabulary
        for latest in output.rounds:
            missed = at + latest.accepted in misses
            for step in range(latest.accepted + missed):
                for group in _groups(output, at + step):
                    tops[group] += step < latest.accepted
                    bottoms[group] += 1
            at += len(latest.tokens)
        prompt = digest(output.cluster)
        for key, bottom in bottoms.items():
            self._parts[key].append((prompt, tops[key], bottom))
        self._add_rounds(prompt, output)

    def _add_rounds(self, prompt: str, output: Output) -> None:
        lengths: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for latest, start, is_new in zip(output.rounds, output.round_starts, output.starts_in_new_text, strict=True):
            context = 2 ** ((output.prompt_tokens + start).bit_length() - 1)
            lengths[context, is_new].append(len(latest.tokens))
        for key, own in lengths.items():
            self._rounds[key].append((prompt, sum(own), len(own)))

    def drafts(self, group: str) -> Sums:
        """Accepted and tested drafts, where the target's token was in this confidence band, kind or novelty."""
        return by_prompt(self._parts.get(group, []))

    def by_context(self, only_new_text: bool = False) -> dict[int, Sums]:
        """Tokens and rounds, by the power of two at or below the length of the text before the round."""
        parts: dict[int, Parts] = defaultdict(list)
        for (context, is_new), own in sorted(self._rounds.items()):
            if is_new or not only_new_text:
                parts[context] += own
        return {context: by_prompt(own) for context, own in parts.items()}


def _groups(output: Output, at: int) -> tuple[str, str, str]:
    band = CONFIDENCE_BANDS[bisect_right(CONFIDENCE_EDGES[1:-1], output.confidence[at])]
    piece = output.pieces[at]
    before = output.pieces[at - 1]
    stretch = "".join(output.pieces[max(0, at - 2) : at + 1]).strip()
    repeats = stretch in output.prompt or stretch in "".join(output.pieces[: max(0, at - 1)])
    return band, kind_of(piece, before), NOVELTIES[not repeats]
