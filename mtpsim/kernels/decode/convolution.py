"""A causal convolution over the rows of each sequence in a pass, whose kernel differs from row to row."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from mtpsim.kernels.decode.kv_cache import BEFORE, places_in
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.runtime.program import Program, Rows, rows_of, task
from mtpsim.kernels.runtime.scalars import floats_at


@task
def _convolve(arguments: Any, workspace: int, rows: int, row: int) -> None:
    source, by_row, base, taps, groups, width, places, result = carray(arguments, 8)
    x = rows_of(source, workspace, rows)
    by_group = rows_of(by_row, workspace, rows)[row]
    out = rows_of(result, workspace, rows)[row]
    before = rows_of(places, workspace, rows)[row].view(np.int64)[BEFORE]
    group_size = width // groups
    out[:width] = 0
    for tap in range(min(taps, before + 1)):
        weights = floats_at(base + 4 * tap * width)
        for group in range(groups):
            added = by_group[tap * groups + group]
            for i in range(group * group_size, (group + 1) * group_size):
                out[i] += (weights[i] + added) * x[row - tap, i]


class Convolution(NamedTuple):
    base: np.ndarray  # [taps, width]
    projection: Matrix  # from a row to what its kernel adds to the base, by tap and by group of channels

    def apply(self, program: Program, x: Rows, deciding: Rows) -> Rows:
        """Convolve `x`, with the kernels that the rows `deciding` give."""
        taps, width = self.base.shape
        by_row = self.projection.times(program, deciding, "kernels")
        out = program.rows("convolved", width)
        program.add(_convolve, x, by_row, self.base, taps, self.projection.n // taps, width, places_in(program), out)
        return out
