"""A model's packed matrices, kept in the cache folder so that later launches only map them."""

import shutil
from contextlib import suppress

import numpy as np
import torch

from mtpsim.cache import cache_folder, files_of, is_entry, is_sound, write_entry
from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.runtime.cpu import LANES
from mtpsim.targets.checkpoint import Checkpoint

FORMAT = 2  # the panels of each matrix, in the order that they were asked for
LEAST_BYTES = 2**27  # a smaller model packs at once
MOST_BYTES = 2**32  # a larger one would crowd the disk


class Packer:
    """Stands in for `Matrix.exact`. It packs anew whatever the kept file does not hold."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        version = FORMAT, LANES, checkpoint.digests.whole, checkpoint.dtypes, checkpoint.stated
        self._model = digest(str(checkpoint.folder.resolve()))
        self._path = cache_folder() / "weights" / f"{self._model}-{digest(version)}.bin"
        self._unread = np.empty(0, np.uint8)
        self._matrices = list[Matrix]()
        self._is_kept = True
        with suppress(OSError, ValueError):
            if is_sound((mapped := np.asarray(np.memmap(self._path, np.uint8, "c"))).data):
                self._unread = mapped

    def __call__(self, *parts: torch.Tensor) -> Matrix:
        matrix = Matrix.already_packed(self._unread, *parts)
        if matrix is None:
            matrix = Matrix.exact(*parts)
            self._is_kept = False
        self._unread = self._unread[matrix.panels.nbytes :]
        self._matrices.append(matrix)
        return matrix

    def keep(self) -> None:
        """In place of any earlier file for this model. If that fails, the next launch packs again."""
        size = sum(matrix.panels.nbytes for matrix in self._matrices)
        folder = self._path.parent
        if self._is_kept or not LEAST_BYTES <= size <= MOST_BYTES:
            return
        with suppress(OSError, MtpsimError):
            folder.mkdir(parents=True, exist_ok=True)
            for earlier in files_of("weights"):
                if earlier.name.startswith(self._model) and is_entry(earlier):
                    earlier.unlink()
            if shutil.disk_usage(folder).free > 10 * size:
                write_entry(self._path, (matrix.panels.data for matrix in self._matrices))
