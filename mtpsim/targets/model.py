"""A model, with the choice of its runner. Nothing is downloaded or loaded until it is needed."""

import gc
import os
from functools import cached_property
from time import perf_counter
from typing import Any

import torch

from mtpsim.errors import MtpsimError, checks_keywords, first_line, notice
from mtpsim.files import digest
from mtpsim.settings import DEFAULT_MODEL, DEVICE_MAPS, DTYPES, RUNNERS, one_of
from mtpsim.targets.base import Precision, Runner
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.digests import Digests
from mtpsim.targets.generation import Generation
from mtpsim.targets.loaded import Loaded, LoadedCheckpoint
from mtpsim.targets.output_layer import OutputLayer
from mtpsim.targets.rotary import Rotation
from mtpsim.targets.support import has_bfloat16, require_memory
from mtpsim.targets.tokenizer import Tokenizer


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # torch raises several kinds, AssertionError among them
        raise MtpsimError(f"cannot use --device {name}: {first_line(error)}; use --device cpu") from error
    return device


def _kernels_obstacle(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it runs on the CPU only"
    try:
        from mtpsim.kernels.runtime.cpu import INSTRUCTION_SET
    except (ImportError, OSError) as error:
        return f"numba does not load ({first_line(error)})"
    return None if INSTRUCTION_SET else "numba compiles for none of AVX2, AVX-512 and NEON here"


def _tuned_obstacle(checkpoint: Checkpoint, device: torch.device) -> str | None:
    if reason := _kernels_obstacle(device):
        return reason
    from mtpsim.targets.cpu.runner import config_obstacle

    return config_obstacle(checkpoint)


def _checked_name(name: object, tokenizer: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise MtpsimError(
            f"a model cannot be of type {type(name).__name__}; give a name, a folder, or mtpsim.Model(model, tokenizer)"
        )
    if tokenizer is not None:
        raise MtpsimError(f"{name} is read with its own tokenizer; give a tokenizer only with a loaded model")
    return str(name)


class Model:
    """A causal language model, by its name on huggingface.co or its folder.

    It may also be a transformers model that is already loaded, with its `tokenizer`. Neither is ever changed, and each
    call of mtpsim takes the weights as they are then.

    `runner` is "auto" (the tuned runner where it fits), "tuned" or "transformers".
    `device` is a torch device, or "auto" for CUDA where there is one.
    `dtype` is "float32", "bfloat16" or "float16". "auto" is float32 on a CPU, and elsewhere the checkpoint's own.
    `device_map`, such as "auto", has accelerate spread the layers over the devices.
    """

    @checks_keywords
    def __init__(
        self,
        name: str | os.PathLike[str] | torch.nn.Module = DEFAULT_MODEL,
        tokenizer: Any = None,
        *,
        device: str = "auto",
        runner: str = "auto",
        dtype: str = "auto",
        device_map: str | dict[str, Any] | None = None,
    ) -> None:
        if runner not in RUNNERS:
            raise MtpsimError(f"unknown --runner {runner!r}; choose from {', '.join(RUNNERS)}")
        if isinstance(device_map, str):
            device_map = one_of("--device-map", device_map, DEVICE_MAPS)
        self._dtype = one_of("--dtype", dtype, DTYPES)
        self._device_map = device_map
        if runner == "tuned" and (device_map or self._dtype not in ("auto", "float32")):
            raise MtpsimError("the tuned runner computes in float32 on one CPU; leave out --dtype and --device-map")
        if device_map or self._dtype not in ("auto", "float32"):
            runner = "transformers"
        if device == "auto":
            device = "cuda" if runner != "tuned" and torch.cuda.is_available() else "cpu"
        self._loaded = Loaded(name, tokenizer) if isinstance(name, torch.nn.Module) else None
        self.name = self._loaded.name if self._loaded else _checked_name(name, tokenizer)
        self.device = _usable(device)
        self.runner_choice = runner
        self.hidden_layers: set[int] = set()  # the layers whose incoming hidden states every new cache keeps
        self.precision: Precision = "exact"

    def in_precision(self, precision: Precision) -> "Model":
        """The same checkpoint on the tuned runner, as a model with an identity and a runner of its own."""
        rounded = Model(self.name, runner="tuned")
        rounded.precision = precision
        rounded.checkpoint = self.checkpoint
        rounded.tokenizer = self.tokenizer
        rounded.generation = self.generation
        return rounded

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = self.open_checkpoint()
        require_memory(self.name, self._weight_bytes(checkpoint), self.home)
        return checkpoint

    def open_checkpoint(self) -> Checkpoint:
        """Whether or not it fits in memory."""
        if self._loaded is None:
            return Checkpoint(self.name)
        gc.collect()  # so that the runners of earlier weights, which reference cycles hold, do not pile up
        with blaming(self.name, "weights"):
            return LoadedCheckpoint(self._loaded)

    @property
    def is_in_memory(self) -> bool:
        return self._loaded is not None

    def refresh(self) -> None:
        """If a loaded model or its tokenizer has changed, forget all that was made from it."""
        if not isinstance(before := vars(self).get("checkpoint"), LoadedCheckpoint):
            return
        now = self.open_checkpoint()
        assert isinstance(now, LoadedCheckpoint)
        if now.state == before.state:
            return
        for name, member in vars(Model).items():
            if isinstance(member, cached_property) and name != "is_tuned":  # whose notice is given once
                vars(self).pop(name, None)
        self.checkpoint = now

    @property
    def home(self) -> torch.device | None:
        """The device that holds its weights, if one does."""
        return None if self._device_map else self.device

    @property
    def dtype(self) -> torch.dtype:
        """That it computes in."""
        return self._dtype_for(self.checkpoint)

    def _dtype_for(self, checkpoint: Checkpoint) -> torch.dtype:
        if self._dtype != "auto":
            return getattr(torch, self._dtype)  # type: ignore[no-any-return]
        stored = checkpoint.config.dtype or checkpoint.whole_config.dtype
        if self.device.type == "cpu" or stored not in (torch.bfloat16, torch.float16):
            return torch.float32
        return stored if stored == torch.float16 or has_bfloat16(self.device) else torch.float32

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint)

    @cached_property
    def generation(self) -> Generation:
        return Generation(self.checkpoint, self.tokenizer)

    @cached_property
    def runner(self) -> Runner:
        return self.load_runner()

    @cached_property
    def output_layer(self) -> OutputLayer:
        return OutputLayer(self.name, self.runner, self.tokenizer.size, self.dtype)

    @cached_property
    def rotations(self) -> list[Rotation]:
        return self.runner.rotations()

    @cached_property
    def digests(self) -> Digests:
        return self.checkpoint.digests

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides what the model writes. `digest` sums it up, and everything that is kept is keyed on that."""
        checkpoint = self.checkpoint
        generation = self.generation
        parts = {
            "weights": self.digests.whole,
            "template": self.tokenizer.template_identity,
            "end_tokens": sorted(generation.end_tokens),
            "tokenizer": self.tokenizer.digest,
            "generation": generation.record,
            "config": checkpoint.stated,
        }
        if self.dtype != torch.float32:
            parts["dtype"] = str(self.dtype).removeprefix("torch.")
        if self.precision != "exact":
            parts["precision"] = self.precision
        named = {"name": self.name, "revision": checkpoint.revision, **parts, "not_applied": generation.left_out}
        return {**named, "fingerprint": self.digests.sampled, "digest": digest(parts)}

    @property
    def weight_bytes(self) -> int:
        return self._weight_bytes(self.checkpoint)

    def _weight_bytes(self, checkpoint: Checkpoint) -> int:
        """In memory, by the config alone. The tuned runner keeps the stored dtype, and transformers gets `dtype`."""
        stays_narrow = self._wants_tuned and not _tuned_obstacle(checkpoint, self.device)
        return (
            checkpoint.parameters
            * ((checkpoint.config.dtype or torch.float32) if stays_narrow else self._dtype_for(checkpoint)).itemsize
        )

    def cache_bytes(self, positions: int) -> int:
        """Of one sequence's keys and values."""
        value_bytes = self.dtype.itemsize if self.precision == "exact" else 2
        return value_bytes * positions * self._values_a_position

    @cached_property
    def _values_a_position(self) -> int:
        return self.checkpoint.values_kept()

    @property
    def _wants_tuned(self) -> bool:
        return self.runner_choice == "tuned" or (self.runner_choice == "auto" and self.device.type == "cpu")

    @cached_property
    def has_kernels(self) -> bool:
        """Whether its drafters can use the CPU kernels, whichever runner it has itself."""
        return not _kernels_obstacle(self.device)

    @cached_property
    def tuned_obstacle(self) -> str | None:
        if reason := _tuned_obstacle(self.checkpoint, self.device):
            return reason
        from mtpsim.targets.cpu.runner import weights_obstacle

        return weights_obstacle(self.checkpoint)

    @cached_property
    def is_tuned(self) -> bool:
        if not self._wants_tuned:
            return False
        reason = self.tuned_obstacle
        if reason and self.runner_choice == "tuned":
            raise MtpsimError(f"the tuned runner cannot run {self.name}: {reason}; use --runner transformers")
        if reason:
            notice(f"The tuned runner cannot run {self.name}: {reason}. Using torch, where drafting gains less speed.")
        return reason is None

    @property
    def runner_name(self) -> str:
        return "tuned" if self.is_tuned else "transformers"

    def clock(self) -> float:
        """Seconds, read once the device has done all that it was given."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return perf_counter()

    def load_runner(self) -> Runner:
        with blaming(self.name, "weights"):
            if self.is_tuned:
                from mtpsim.targets.cpu.runner import TunedRunner

                return TunedRunner(self.checkpoint, self.hidden_layers, self.precision)
            from mtpsim.targets.hf.runner import TransformersRunner

            return TransformersRunner(self.checkpoint, self.device, self.hidden_layers, self.dtype, self._device_map)


def as_model(model: str | Model, device: str = "auto") -> Model:
    """Every entry point takes its models through this, so that it runs their present weights."""
    if not isinstance(model, Model):
        return Model(model, device=device)
    model.refresh()
    return model
