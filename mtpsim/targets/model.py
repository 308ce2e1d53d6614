"""A model, with the choice of its runner. Nothing is downloaded or loaded until it is needed."""

import gc
import os
from functools import cached_property
from time import perf_counter
from typing import Any

import torch

from mtpsim.errors import MtpsimError, checks_keywords, first_line, notice
from mtpsim.files import digest
from mtpsim.settings import DEFAULT_MODEL, DEVICE_MAPS, DTYPES, QUANTISED_DTYPES, RUNNERS, one_of
from mtpsim.targets.base import Precision, Runner
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.digests import Digests
from mtpsim.targets.folder import FolderCheckpoint
from mtpsim.targets.generation import Generation
from mtpsim.targets.loaded import Loaded, LoadedCheckpoint
from mtpsim.targets.output_layer import OutputLayer
from mtpsim.targets.rotary import Rotation
from mtpsim.targets.support import has_bfloat16, require_memory
from mtpsim.targets.tokenizer import Tokenizer

# The bits of a weight, with its share of a scale, in each precision in which the tuned runner rounds its inputs.
ROUNDED_BITS: dict[Precision, float] = {"bfloat16": 16, "int8": 8.5, "int4": 4.5}
IN_BLOCKS: dict[int | None, Precision] = {8: "int8", 4: "int4"}  # by the bits of a GGUF file's blocks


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


def _runner_for(runner: str, dtype: str, is_spread: bool) -> str:
    """The runner that was asked for, or the only one that has the dtype or takes a device map."""
    if dtype in QUANTISED_DTYPES:
        if runner == "transformers" or is_spread:
            flag = "--device-map" if is_spread else "--runner transformers"
            raise MtpsimError(f"--dtype {dtype} runs only on the tuned runner, on the CPU; leave out it or {flag}")
        return "tuned"
    if is_spread or dtype == "float16":
        if runner == "tuned":
            flag = "--device-map" if is_spread else "--dtype float16"
            raise MtpsimError(f"the tuned runner takes no {flag}; leave out that or --runner tuned")
        return "transformers"
    return runner


def _checked_name(name: object, tokenizer: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise MtpsimError(
            f"a model cannot be of type {type(name).__name__}; give a name, a folder, or mtpsim.Model(model, tokenizer)"
        )
    if tokenizer is not None:
        raise MtpsimError(f"{name} is read with its own tokenizer; give a tokenizer only with a loaded model")
    return str(name)


def names_a_file(name: str) -> bool:
    """Whether a model is to be read as GGUF. Ollama keeps such files without their ending."""
    path = os.path.expanduser(name)
    return os.path.isfile(path) or (name.lower().endswith(".gguf") and not os.path.isdir(path))


def _notice_dequantising(checkpoint: Checkpoint) -> None:
    if checkpoint.file_type not in (None, "F32", "F16", "BF16"):
        notice(
            f"{checkpoint.name} is in {checkpoint.file_type}, so it is dequantised exactly and runs at the speed of "
            "float32. --dtype int8 is faster, and rounds its weights again, to 8 bits."
        )


class Model:
    """A causal language model, by its name on huggingface.co, its folder or its GGUF file.

    It may also be a transformers model that is already loaded, with its `tokenizer`. Neither is ever changed, and each
    call of mtpsim takes the weights as they are then.

    `runner` is "auto" (the tuned runner where it fits), "tuned" or "transformers".
    `device` is a torch device, or "auto" for CUDA where there is one.
    `dtype` is "float32", "bfloat16", "float16", or on the tuned runner "int8" or "int4". "auto" is float32 on a CPU,
    and elsewhere the checkpoint's own. In it, a file in Q8_0 or Q4_0 runs as it is stored.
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
        runner = _runner_for(runner, self._dtype, bool(device_map))
        if device == "auto":
            device = "cuda" if runner != "tuned" and torch.cuda.is_available() else "cpu"
        self._loaded = Loaded(name, tokenizer) if isinstance(name, torch.nn.Module) else None
        self.name = self._loaded.name if self._loaded else _checked_name(name, tokenizer)
        self.device = _usable(device)
        self.runner_choice = runner
        self.hidden_layers: set[int] = set()  # the layers whose incoming hidden states every new cache keeps
        self._rounding = next((precision for precision in ROUNDED_BITS if precision == self._dtype), None)

    def in_precision(self, precision: Precision) -> "Model":
        """The same checkpoint on the tuned runner, as a model with an identity and a runner of its own."""
        rounded = Model(self.name, runner="tuned")
        rounded._rounding = precision
        rounded.checkpoint = self.checkpoint
        rounded.tokenizer = self.tokenizer
        rounded.generation = self.generation
        return rounded

    def beside(self, name: str) -> "Model":
        """A draft model for it: on its device, and rounded as it is, unless that model comes in blocks of its own."""
        stored = Model(name, device=str(self.device))
        if self.precision not in ROUNDED_BITS:
            return stored
        rounded = Model(name, runner="tuned", dtype=self._rounding or IN_BLOCKS[self.checkpoint.block_bits])
        return stored if rounded.tuned_obstacle or rounded.checkpoint.block_bits else rounded

    @cached_property
    def checkpoint(self) -> Checkpoint:
        checkpoint = self.open_checkpoint()
        require_memory(self.name, self._weight_bytes(checkpoint), self.home)
        return checkpoint

    def open_checkpoint(self) -> Checkpoint:
        """Whether or not it fits in memory."""
        if self._loaded is not None:
            gc.collect()  # so that the runners of earlier weights, which reference cycles hold, do not pile up
            with blaming(self.name, "weights"):
                return LoadedCheckpoint(self._loaded)
        if not names_a_file(self.name):
            return FolderCheckpoint(self.name)
        from mtpsim.targets.gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(self.name)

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

    @cached_property
    def precision(self) -> Precision:
        """That of the tuned runner. It is "exact" for any other."""
        asked = self._precision_for(self.checkpoint)
        return asked if asked == "exact" or self.is_tuned else "exact"

    def _precision_for(self, checkpoint: Checkpoint) -> Precision:
        """In int8, blocks of 8 bits or of 4 stay as they are stored."""
        return self._rounding or ("int8" if self._dtype == "auto" and checkpoint.block_bits else "exact")

    @property
    def dtype(self) -> torch.dtype:
        """Of what it and its heads compute in torch. The tuned runner's states and logits are always float32."""
        return self._dtype_for(self.checkpoint) if self.precision == "exact" else torch.float32

    @property
    def dtype_name(self) -> str:
        """As results name its precision, such as "int8", "Q4_0" or "Q4_K_M in float32"."""
        checkpoint = self.checkpoint
        computed = self.precision if self.precision in ROUNDED_BITS else str(self.dtype).removeprefix("torch.")
        if checkpoint.file_type is None:
            return computed
        is_as_stored = computed == "int8" and checkpoint.block_bits
        return checkpoint.file_type if is_as_stored else f"{checkpoint.file_type} in {computed}"

    def _dtype_for(self, checkpoint: Checkpoint) -> torch.dtype:
        """On the transformers runner."""
        if self._dtype not in ("auto", *QUANTISED_DTYPES):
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
        # Each of these precisions rounds a product's inputs about as much as bfloat16 does.
        rounded_as = torch.bfloat16 if self.precision in ROUNDED_BITS else self.dtype
        return OutputLayer(self.name, self.runner, self.tokenizer.size, rounded_as)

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
        dtype = self.dtype_name  # first, so that a dtype that cannot be run is refused before the weights are read
        parts = {
            "weights": self.digests.whole,
            "template": self.tokenizer.template_identity,
            "end_tokens": sorted(generation.end_tokens),
            "tokenizer": self.tokenizer.digest,
            "generation": generation.record,
            "config": checkpoint.stated,
        }
        if dtype != "float32":
            parts["dtype"] = dtype
        if self.precision != "exact":
            parts["precision"] = self.precision
        named = {"name": self.name, "revision": checkpoint.revision, **parts, "not_applied": generation.left_out}
        if original := checkpoint.original_weights:
            named["original_weights"] = original
        return {**named, "fingerprint": self.digests.sampled, "digest": digest(parts)}

    @property
    def weight_bytes(self) -> int:
        return self._weight_bytes(self.checkpoint)

    def _weight_bytes(self, checkpoint: Checkpoint) -> int:
        """In memory, by the config alone. Unless it rounds them, the tuned runner keeps the stored dtype."""
        if not self._is_tuned_by_config(checkpoint):
            return checkpoint.parameters * self._dtype_for(checkpoint).itemsize
        precision = self._precision_for(checkpoint)
        stored_bits = 8 * (checkpoint.config.dtype or torch.float32).itemsize
        bits = checkpoint.parameters * ROUNDED_BITS.get(precision, stored_bits)
        if precision == "int8":
            bits -= sum((8 - own) * count for own, count in checkpoint.weights_in_blocks.items())
        return round(bits / 8)

    def cache_bytes(self, positions: int) -> int:
        """Of one sequence's keys and values."""
        return positions * self._bytes_a_position

    @cached_property
    def _bytes_a_position(self) -> int:
        checkpoint = self.checkpoint
        is_halved = self._precision_for(checkpoint) != "exact" and self._is_tuned_by_config(checkpoint)
        return (2 if is_halved else self._dtype_for(checkpoint).itemsize) * checkpoint.values_kept()

    def _is_tuned_by_config(self, checkpoint: Checkpoint) -> bool:
        return self._wants_tuned and not _tuned_obstacle(checkpoint, self.device)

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
        if reason and self._dtype in QUANTISED_DTYPES:
            raise MtpsimError(
                f"--dtype {self._dtype} needs the tuned runner, which cannot run {self.name}: {reason}; leave it out"
            )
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

                if self._dtype == "auto" and self._rounding is None and self.precision == "exact":
                    _notice_dequantising(self.checkpoint)
                return TunedRunner(self.checkpoint, self.hidden_layers, self.precision)
            from mtpsim.targets.hf.runner import TransformersRunner

            return TransformersRunner(self.checkpoint, self.device, self.hidden_layers, self.dtype, self._device_map)


def as_model(model: str | Model) -> Model:
    """Every entry point takes its models through this, so that it runs their present weights."""
    if not isinstance(model, Model):
        return Model(model)
    model.refresh()
    return model
