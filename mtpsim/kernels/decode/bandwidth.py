"""Reading memory and doing nothing with it: the floor under a step that has to read every weight."""

from typing import Any

import numpy as np
from numba import carray

from mtpsim.kernels.runtime.program import Program, task
from mtpsim.kernels.runtime.scalars import floats_at, integers_at

CHUNK_BYTES = 2**18


@task
def _read_chunk(arguments: Any, workspace: int, rows: int, index: int) -> None:
    """A core reads four streams faster than one."""
    chunk = carray(integers_at(arguments[0] + 24 * index), 3)
    words = carray(floats_at(chunk[0]), chunk[1] // 4).view(np.int32)
    part = len(words) // 4
    total = np.int32(0)
    a = words[:part]
    b = words[part:]
    c = words[2 * part :]
    d = words[3 * part :]
    for i in range(part):
        total = np.int32(total ^ a[i] ^ b[i] ^ c[i] ^ d[i])
    for word in words[4 * part :]:
        total = np.int32(total ^ word)
    chunk[2] = total


class Reader:
    def __init__(self, arrays: list[np.ndarray]) -> None:
        self._arrays = arrays
        self._program = Program()
        self._chunks = np.array(  # each one's address, bytes and result
            [
                (x.ctypes.data + at, min(CHUNK_BYTES, x.nbytes - at), 0)
                for x in arrays
                for at in range(0, x.nbytes, CHUNK_BYTES)
            ]
        )
        self._program.add(_read_chunk, self._chunks, tasks=len(self._chunks))

    def __call__(self) -> np.ndarray:
        """The exclusive or of each chunk's words."""
        self._program.run({self._program.rows("unused", 1): np.zeros((1, 1))})
        return self._chunks[:, 2]
