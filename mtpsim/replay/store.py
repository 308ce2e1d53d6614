"""Recorded answers in the cache folder: a file for each, named after everything that decides its content."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load, save

from mtpsim.cache import ELSEWHERE, evict, read_entry, write_entry
from mtpsim.engine.answer import Request, capacity_for
from mtpsim.engine.drafter import Needs, hidden_index
from mtpsim.engine.scheduler import memory_budget
from mtpsim.files import digest, read_versioned, require_space, require_writable
from mtpsim.heads import store as heads
from mtpsim.replay.recorder import record
from mtpsim.replay.trace import Trace
from mtpsim.settings import SHIPPED_HEADS, records_limit
from mtpsim.targets.model import Model
from mtpsim.targets.support import total_memory

FORMAT = 5
CHUNK_BYTES = 2**28  # of records in memory at once, on a CPU
CHUNK_SHARE = 1 / 8  # of a GPU's free memory, and of the host's, where records are read and written


def shipped_needs(target: Model) -> list[Needs]:
    """Those of the shipped heads that fit the target."""
    shipped = (read_versioned(heads.SHIPPED / name / heads.RECORD, heads.FORMAT) for name in SHIPPED_HEADS)
    designs = [head["design"] for head in shipped if heads.is_trained_for(head, target)]
    return [Needs(design["inputs"], design["reads"]) for design in designs]


class Records:
    """The files of one target's records, and the parts of its cache that a new one keeps."""

    def __init__(self, target: Model, needs: Sequence[Needs]) -> None:
        layers = {hidden_index(target, layer) for part in needs for layer in part.hidden_layers}
        kv_heads = {(layer, head) for part in needs for layer, head in part.kv_heads}
        self.kept = Needs(sorted(layer for layer in layers if layer is not None), sorted(kv_heads))
        self._limit = records_limit()
        self._target = target
        target.hidden_layers.update(self.kept.hidden_layers)
        model = FORMAT, target.identity["digest"], target.runner_name, target.device.type
        self._folder = target.checkpoint.cache_folder / "records" / digest(model)

    def path_for(self, key: object) -> Path:
        return self._folder / digest(key)

    def bytes_for(self, positions: int) -> int:
        kept = self.kept
        return 4 * positions * self._target.checkpoint.values_kept(len(kept.kv_heads), len(kept.hidden_layers))

    def require_space(self, size: int) -> None:
        require_writable(self._folder, ELSEWHERE)
        require_space(self._folder, size, f"lower --max-new-tokens, or {ELSEWHERE}")

    def evict(self, in_use: Sequence[Path] = ()) -> None:
        evict("records", self._limit, in_use, self._target.checkpoint.cache_folder)

    def write(self, path: Path, tensors: dict[str, torch.Tensor]) -> None:
        write_entry(path, [save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})])

    def read(self, path: Path) -> dict[str, torch.Tensor] | None:
        """None if it is missing or damaged."""
        if (data := read_entry(path)) is None:
            return None
        with suppress(OSError):
            os.utime(path)  # eviction goes by this
        return load(data)


class TraceStore:
    """It keeps what the drafters need, and what the shipped heads do, which are the likeliest to be added."""

    def __init__(self, target: Model, needs: Iterable[Needs]) -> None:
        self._target = target
        self._records = Records(target, [*needs, *shipped_needs(target)])
        self.generated = 0

    def traces(self, requests: Sequence[Request]) -> Iterator[Trace]:
        for chunk in self.chunks([[request] for request in requests]):
            yield from (trace for (trace,) in chunk)

    def chunks(
        self, by_prompt: Sequence[Sequence[Request]], on_prompt: Callable[[], object] = lambda: None
    ) -> Iterator[list[list[Trace]]]:
        """The answers in order, some prompts at a time. Those that are missing or damaged are recorded."""
        first = 0
        paths = [[self._path(request) for request in requests] for requests in by_prompt]
        most_bytes = self._chunk_bytes()
        while first < len(by_prompt):
            end = first + 1
            size = self._bytes(by_prompt[first])
            while end < len(by_prompt) and (size := size + self._bytes(by_prompt[end])) <= most_bytes:
                end += 1
            traces = self._load_or_record(by_prompt[first:end], on_prompt)
            # A run that outgrows the cap would otherwise evict each record just before it comes to read it.
            self._records.evict(in_use=[path for later in paths[end:] for path in later])
            yield traces
            for trace in (trace for answers in traces for trace in answers if trace.grown):
                self.save(trace)
            first = end
        self._records.evict()

    def _chunk_bytes(self) -> float:
        """A chunk is recorded as one batch, so a small one would leave a GPU idle."""
        on_device = memory_budget(self._target, on_cpu=CHUNK_BYTES, gpu_share=CHUNK_SHARE)
        return min(on_device, CHUNK_SHARE * total_memory(torch.device("cpu")))

    def _load_or_record(
        self, by_prompt: Sequence[Sequence[Request]], on_prompt: Callable[[], object]
    ) -> list[list[Trace]]:
        found: dict[Path, Trace | None] = {}
        missing = []
        for requests in by_prompt:
            fresh = {path: request for request in requests if (path := self._path(request)) not in found}
            found |= {path: self._load(request) for path, request in fresh.items()}
            if lacking := [request for path, request in fresh.items() if found[path] is None]:
                missing.append(lacking)
            else:
                on_prompt()
        if missing:
            self._records.require_space(sum(map(self._bytes, missing)))
            for traces in record(self._target, missing, self._records.kept):
                for trace in traces:
                    found[self._path(trace.request)] = trace
                    self.generated = self.generated + 1
                    self.save(trace)
                on_prompt()
        return [list(filter(None, (found[self._path(request)] for request in requests))) for requests in by_prompt]

    def _path(self, request: Request) -> Path:
        settings = request.settings
        sampling = [settings.temperature, settings.top_p, settings.top_k, settings.seed, request.repeat]
        return self._records.path_for(
            [request.prompt, settings.max_new_tokens, sampling if settings.temperature else None, request.stop]
        )

    def _bytes(self, requests: Sequence[Request]) -> int:
        positions = sum(
            capacity_for(self._target, request.prompt, request.settings.max_new_tokens) for request in requests
        )
        return self._records.bytes_for(positions)

    def save(self, trace: Trace) -> None:
        about = json.dumps({"tokens": trace.tokens, "confidence": trace.confidence, "stop": trace.stop}).encode()
        tensors = trace.tensors | {"about": torch.tensor(list(about), dtype=torch.uint8)}
        self._records.write(self._path(trace.request), tensors)

    def _load(self, request: Request) -> Trace | None:
        if (tensors := self._records.read(self._path(request))) is None:
            return None
        return Trace(self._target, request, **json.loads(tensors.pop("about").numpy().tobytes()), tensors=tensors)
