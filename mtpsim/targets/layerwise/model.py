"""The model that runs a layer at a time, and whether another needs to."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

import psutil
import torch
from torch import Tensor

from mtpsim.cache import ELSEWHERE, cache_folder
from mtpsim.errors import MtpsimError
from mtpsim.files import digest, require_space, require_writable
from mtpsim.settings import QUANTISED_DTYPES
from mtpsim.targets.base import KVHead
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.digests import Digests
from mtpsim.targets.layerwise.tensors import files_digest, require_layerwise_format
from mtpsim.targets.model import Model
from mtpsim.targets.support import total_memory

if TYPE_CHECKING:
    from mtpsim.targets.layerwise.runner import LayerwiseRunner

FORMAT = 1  # of the texts' states between layers
BESIDE_WEIGHTS = 1e9  # what a whole model's passes, records and drafters take
CACHES = 2  # a cache is copied as it grows, and a text's is made before the last one is freed
HIDDEN_LAYERS = 3  # as EAGLE-3 reads
COPIES_OF_A_RECORD = 4  # in the cache, taken from it, as bytes, and in the trace of the answer before
PASSED_AT_ONCE = 768  # tokens of a text, by a whole model
WHILE_LOADING = 2  # the pages of a whole model's files are resident beside its weights, until the system needs them


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def fits_in_memory(model: Model, max_bytes: int | None, longest: int = 0) -> bool:
    """Whether the whole model does with a text of `longest` tokens: in this machine, and within any `max_bytes`.

    It goes by the config alone.
    """
    if model.is_in_memory:
        if max_bytes is not None:
            raise MtpsimError(f"max_memory is for a model that is read from its files, and {model.name} is in memory")
        return True
    unchecked = copy(model)
    unchecked.checkpoint = checkpoint = model.open_checkpoint()
    text = CACHES * unchecked.cache_bytes(longest) + longest * _working_bytes(checkpoint)
    beside = BESIDE_WEIGHTS + resident_memory() + text
    is_within_cap = max_bytes is None or beside + WHILE_LOADING * unchecked.weight_bytes <= max_bytes
    return is_within_cap and beside + unchecked.weight_bytes <= total_memory(model.home)


def _working_bytes(checkpoint: Checkpoint) -> int:
    """For each token of a text: its record with a head's inputs, and one layer's attention scores in a pass."""
    record = checkpoint.values_kept(kv_heads=1, hidden=HIDDEN_LAYERS)
    return int(4 * (COPIES_OF_A_RECORD * record + PASSED_AT_ONCE * checkpoint.config.num_attention_heads))


class LayerwiseModel(Model):
    """The same checkpoint, device and dtype. Its runner embeds tokens and scores states, and `passes` does the rest."""

    runner: "LayerwiseRunner"

    def __init__(self, model: Model, max_bytes: int | None = None) -> None:
        if model._dtype in QUANTISED_DTYPES or model.open_checkpoint().file_type:
            raise MtpsimError(
                f"{model.name} does not fit in memory, and neither GGUF nor --dtype int8 or int4 runs a layer at a "
                "time; give a model in safetensors, without that --dtype"
            )
        super().__init__(model.name, device=str(model.device), runner="transformers", dtype=model._dtype)
        self.max_bytes = max_bytes

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = self.open_checkpoint()
        require_layerwise_format(checkpoint)
        return checkpoint

    @cached_property
    def digests(self) -> Digests:
        with blaming(self.name, "weights"):
            of_files = files_digest(self.checkpoint)
        return Digests(whole=of_files, sampled=of_files)

    @property
    def runner_name(self) -> str:
        return "layerwise"

    def load_runner(self) -> "LayerwiseRunner":
        from mtpsim.targets.layerwise.runner import LayerwiseRunner

        with blaming(self.name, "weights"):
            return LayerwiseRunner(self.checkpoint, self.device, self.dtype)

    def passes(
        self,
        texts: Sequence[Sequence[int]],
        kv_heads: Sequence[KVHead] = (),
        hidden_layers: Sequence[int] = (),
        progress: bool = False,
    ) -> Iterator[dict[str, Tensor]]:
        """Each text's final states and these parts of its cache, on the host and named as in a record.

        A call reads the checkpoint once, however many texts it has. After a kill, each text goes on from the last layer
        that it passed. Load the drafters first, so that they count towards the memory that is needed.
        """
        from mtpsim.targets.layerwise.memory import keep_some_freed_memory, needed_bytes, require_room, waiting_bytes
        from mtpsim.targets.layerwise.passes import Passes
        from mtpsim.targets.layerwise.spill import TextStates
        from mtpsim.targets.layerwise.stack import CHUNK, Parts

        parts = Parts(sorted(set(kv_heads)), sorted(set(hidden_layers)))
        lengths = [len(texts[index]) for index in range(len(texts))]
        needed = needed_bytes(self.runner, max(lengths, default=1), parts) + resident_memory()
        machine = min(total_memory(self.device), total_memory(torch.device("cpu")))
        require_room(self.name, needed, machine, is_cap=False)
        if self.max_bytes is not None:
            require_room(self.name, needed, self.max_bytes, is_cap=True)

        folder = cache_folder() / "layers" / digest([FORMAT, CHUNK, self.identity["digest"], vars(parts)])
        require_writable(folder, ELSEWHERE)
        folder.mkdir(parents=True, exist_ok=True)
        already = sum(path.stat().st_size for path in folder.iterdir())
        require_space(folder, sum(lengths) * waiting_bytes(self.runner, parts) - already, ELSEWHERE)
        keep_some_freed_memory()
        return iter(Passes(self.runner, texts, parts, TextStates(folder), progress))
