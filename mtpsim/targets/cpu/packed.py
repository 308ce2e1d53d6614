"""A model's packed matrices, kept in the cache folder so that later launches only map them."""

import os
import shutil
from contextlib import suppress

import numpy as np
import torch

from mtpsim.cache import cache_folder, evict, files_of, is_entry, is_sound, write_entry
from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rounded import Part, RoundedMatrix
from mtpsim.kernels.runtime.cpu import LANES
from mtpsim.targets.base import Precision
from mtpsim.targets.checkpoint import Checkpoint

FORMAT = 3  # the panels of each matrix, in the order that they were asked for. It also stands for their rounding.
LEAST_WEIGHTS = 2**26  # a smaller model packs at once
MOST_BYTES = 2**32  # a larger one would crowd the disk
MOST_BYTES_IN_ALL = 2**33  # of every model and precision


class Packer:
    """It packs anew whatever the kept file does not hold. A model has a file for each precision."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self._unread = np.empty(0, np.uint8)
        self._matrices = list[Matrix]()
        self._is_kept = True
        self._path = None
        if not checkpoint.is_lasting or precision in ("int8 weights", "int8 products"):
            return
        version = FORMAT, LANES, checkpoint.digests.whole, checkpoint.dtypes, checkpoint.stated
        storage = list(checkpoint.weights_in_blocks.values())  # the same values pack otherwise from other blocks
        place = str(checkpoint.folder.resolve())
        self._model = digest(place if precision == "exact" else [place, precision])
        self._path = cache_folder() / "weights" / f"{self._model}-{digest([version, storage])}.bin"
        with suppress(OSError, ValueError):
            if is_sound((mapped := np.asarray(np.memmap(self._path, np.uint8, "c"))).data):
                self._unread = mapped
                os.utime(self._path)  # so that it is evicted last

    def exact(self, *parts: torch.Tensor) -> Matrix:
        found = Matrix.already_packed(self._unread, *parts)
        return self._note(found or Matrix.exact(*parts), is_kept=bool(found))

    def rounded(self, bits: int, *parts: Part) -> Matrix:
        found = RoundedMatrix.found_in(self._unread, bits, *parts)
        return self._note(found or RoundedMatrix.of(bits, *parts), is_kept=bool(found))

    def _note(self, matrix: Matrix, is_kept: bool) -> Matrix:
        self._is_kept &= is_kept
        self._unread = self._unread[matrix.panels.nbytes :]
        self._matrices.append(matrix)
        return matrix

    def keep(self) -> None:
        """In place of any earlier file for this model and precision. If that fails, the next launch packs again."""
        size = sum(matrix.panels.nbytes for matrix in self._matrices)
        weights = sum(matrix.n * matrix.k for matrix in self._matrices)
        if self._path is None or self._is_kept or weights < LEAST_WEIGHTS or size > MOST_BYTES:
            return
        folder = self._path.parent
        with suppress(OSError, MtpsimError):
            folder.mkdir(parents=True, exist_ok=True)
            for earlier in files_of("weights"):
                if earlier.name.startswith(self._model) and is_entry(earlier):
                    earlier.unlink()
            evict("weights", MOST_BYTES_IN_ALL - size)
            if shutil.disk_usage(folder).free > 10 * size:
                write_entry(self._path, (matrix.panels.data for matrix in self._matrices))
