"""Where an answer repeats its prompt or itself. Such text is easy to draft, and says little about prediction.

Only text is needed, so stored runs and servers' answers are read alike. docs/metrics.md has the definition.
"""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

import numpy as np

LEAST_CHARACTERS = 20  # about four English words. A wide character, as in Chinese, counts as two.
LEAST_TOKENS = 16  # for a loop of white space, which has no characters that count

SPACING = r"\n|[^\S\n]+|\\[nrt]?"  # also as JSON escapes it, in a tool's call or result
LINE_NUMBER = r"(?:^|\\n)[ \t]*\d+"  # of a listing or a numbered list
# Line numbers may be the very thing that is copied, so a text is read both with them and without.
IGNORED = (re.compile(SPACING), re.compile(f"{LINE_NUMBER}|{SPACING}", re.MULTILINE))
ROUGH_TOKEN = re.compile(r"\s*(?:[A-Za-z]+|\S)|\s+")
HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


class Copying(NamedTuple):
    """Two flags for each token of an answer."""

    copied: np.ndarray  # it lies in a stretch that stands earlier in the text
    under_way: np.ndarray  # the text before it ends in such a stretch. Neither it nor what follows has a say.


@lru_cache(8)  # most methods give the same answer
def copying_in(prompt: str, pieces: tuple[str, ...]) -> Copying:
    """`prompt` is all that the target read, and `pieces` has the text of each token of its answer."""
    numbers = {piece: number for number, piece in enumerate(pieces)}
    tokens = np.array([numbers[piece] for piece in pieces], np.uint64)
    found = [_by_token(_repeats(_hashes(tokens, LEAST_TOKENS)), LEAST_TOKENS, np.arange(len(pieces) + 1))]
    boundaries = np.cumsum([0, *map(len, pieces)])
    for ignored in IGNORED:
        symbols, widths = _symbols("".join(pieces), ignored)
        stretches = _hashes(symbols, LEAST_CHARACTERS)
        is_old = _repeats(stretches) | _are_among(stretches, _stretches_of(prompt, ignored))
        symbols_before = np.concatenate([[0], np.cumsum(widths)])
        found.append(_by_token(is_old, LEAST_CHARACTERS, symbols_before[boundaries]))
    return Copying(*np.any(found, axis=0))


def copied_share_of_text(prompt: str, answer: str) -> float:
    """For an answer whose tokens are not known, such as a server's. Words and single marks stand in for them."""
    pieces = tuple(ROUGH_TOKEN.findall(answer))
    return float(copying_in(prompt, pieces).copied.mean()) if pieces else 0.0


def _symbols(text: str, ignored: re.Pattern[str]) -> tuple[np.ndarray, np.ndarray]:
    """The code points that count, a wide one twice over; and for each character of the text, how many it gave."""
    blanked = ignored.sub(lambda match: " " * len(match[0]), text)
    codes = np.frombuffer(blanked.encode("utf-32-le", "surrogatepass"), np.uint32)
    wide = [ord(character) for character in set(blanked) if unicodedata.east_asian_width(character) in ("W", "F")]
    widths = (codes != ord(" ")).astype(int) + np.isin(codes, wide)
    return np.repeat(codes, widths).astype(np.uint64), widths


def _hashes(symbols: np.ndarray, length: int) -> np.ndarray:
    """One for each stretch of this length, in order."""
    hashes = np.zeros(max(0, len(symbols) - length + 1), np.uint64)
    for offset in range(length):
        hashes = hashes * HASH_BASE + symbols[offset : offset + len(hashes)]
    return hashes


@lru_cache(2 * len(IGNORED))  # a prompt's answers come together
def _stretches_of(prompt: str, ignored: re.Pattern[str]) -> np.ndarray:
    symbols, _ = _symbols(prompt, ignored)
    return np.sort(_hashes(symbols, LEAST_CHARACTERS))


def _are_among(hashes: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return np.asarray(np.searchsorted(ascending, hashes, "right") > np.searchsorted(ascending, hashes, "left"))


def _repeats(hashes: np.ndarray) -> np.ndarray:
    """Whether each has come before."""
    repeats = np.ones(len(hashes), bool)
    repeats[np.unique(hashes, return_index=True)[1]] = False
    return repeats


def _by_token(is_old: np.ndarray, length: int, boundaries: np.ndarray) -> Copying:
    """`is_old` has a flag for each stretch of `length` symbols. Token i has those from boundary i to the next."""
    total = boundaries[-1]
    covered = np.zeros(total, bool)
    for offset in range(length):
        covered[offset : offset + len(is_old)] |= is_old
    ends_old_stretch = np.zeros(total + 1, bool)
    ends_old_stretch[length:] = is_old

    # A token with no symbols, such as an indent, goes by the symbols on both sides of it.
    is_blank = np.diff(boundaries) == 0
    first = np.maximum(boundaries[:-1] - is_blank, 0)
    last = np.minimum(boundaries[1:] + is_blank, total)
    covered_before = np.concatenate([[0], np.cumsum(covered)])
    copied = (last > first) & (covered_before[last] - covered_before[first] == last - first)
    return Copying(copied, ends_old_stretch[boundaries[:-1]])
