"""Outputs that go round in a loop. They are easy to draft, so they inflate acceptance."""

from collections.abc import Sequence

import numpy as np

LEAST_REPEATED = 16  # tokens


def loops(tokens: Sequence[int], pieces: Sequence[str], cut_off: bool) -> bool:
    """Whether some stretch stands three times in a row, or twice at the end of an output that a limit cut off."""
    text = np.array(_without_list_numbers(tokens, pieces))
    for period in range(1, len(text) // 2 + 1):
        breaks = np.flatnonzero(text[period:] != text[:-period])
        runs = np.diff(breaks, prepend=-1, append=len(text) - period) - 1  # of tokens that equal those a period back
        if runs.max() >= max(LEAST_REPEATED, 2 * period) or (cut_off and runs[-1] >= max(LEAST_REPEATED, period)):
            return True
    return False


def _without_list_numbers(tokens: Sequence[int], pieces: Sequence[str]) -> list[int]:
    """A list that says one thing under every number is a loop too."""
    kept: list[int] = []
    number: list[int] = []
    opens_line = True
    for token, piece in zip(tokens, pieces, strict=True):
        if opens_line and piece.strip().isdigit():
            number.append(token)
            continue
        kept += [token] if piece.startswith((".", ")")) else [*number, token]
        number = []
        opens_line = piece.rstrip(" ").endswith("\n") or (opens_line and not piece.strip())
    return kept
