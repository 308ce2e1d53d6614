"""A transformers model that holds no weights, and takes those of one part when they are needed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from mtpsim.errors import MtpsimError
from mtpsim.targets.layerwise.tensors import StoredTensors, allocate


@dataclass
class Source:
    """The stored tensors from which transformers makes a weight, or a few."""

    name: str  # of the first weight that it makes
    converter: Any  # None if one stored tensor is the weight
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the converter's patterns

    @property
    def names(self) -> list[str]:
        if self.converter is None:
            return [self.name]
        patterns = self.converter.target_patterns
        return [self.name.replace(patterns[0], pattern) for pattern in patterns]

    @property
    def only_stacks(self) -> bool:
        """Whether each expert's part is its own stored matrices, one under another."""
        return self.converter is not None and all(
            (type(step), getattr(step, "dim", None)) in ((MergeModulelist, 0), (Concatenate, 1))
            for step in self.converter.operations
        )


def empty_model(build: Callable[..., Any], config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Its weights are on the meta device. Buffers that no checkpoint stores, such as rotary frequencies, are real."""
    with torch.device("meta"):
        module = build(deepcopy(config), dtype=dtype, experts_implementation="eager")
    computed = list(module.named_non_persistent_buffers())
    for name, buffer in computed:
        _place(module, name, torch.empty_like(buffer, device="cpu"))
    module.initialize_weights()
    for name, _ in computed:
        _place(module, name, module.get_buffer(name).to(device))
    return module.eval().requires_grad_(False)


def _place(module: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


class Weights:
    """Of an `empty_model`. `stored_as` gives the key in the checkpoint for each name that transformers would see."""

    def __init__(self, module: Any, tensors: StoredTensors, stored_as: Mapping[str, str], device: torch.device) -> None:
        self.module = module
        self.tensors = tensors
        self.device = device
        self.empty: dict[str, Tensor] = module.state_dict()
        for pattern, dtype in module._get_dtype_plan(module.dtype).items():  # the parts that stay in float32
            self.empty |= {name: empty.to(dtype) for name, empty in self.empty.items() if pattern in name}
        self.unused: list[str] = []  # stored tensors that have no place in it
        self.sources = self._find_sources(stored_as)
        for tied, other in module.all_tied_weights_keys.items():
            for name, twin in ((tied, other), (other, tied)):
                if name not in self.sources and twin in self.sources:
                    self.sources[name] = Source(name, None, self.sources[twin].keys)

    def _find_sources(self, stored_as: Mapping[str, str]) -> dict[str, Source]:
        """As transformers' loader does."""
        conversions = get_model_conversion_mapping(self.module)
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        sources: dict[str, Source] = {}
        for seen in sorted(stored_as, key=dot_natural_key):
            name, pattern = rename_source_key(seen, renamings, converters, self.module.base_model_prefix, self.empty)
            if name not in self.empty and seen in self.empty:
                name = seen
                pattern = None
            if name in self.empty:
                source = sources.setdefault(name, Source(name, by_pattern[pattern] if pattern else None))
                source.keys[pattern or ""].append(stored_as[seen])
            else:
                self.unused.append(seen)
        return {name: source for source in sources.values() for name in source.names}

    def require_stored(self, names: Iterable[str]) -> None:
        """So that no fault of the files waits for its layer's turn."""
        model = self.tensors.name
        for name in names:
            if name not in self.sources:
                raise MtpsimError(f"{model} lacks the weight {name}; give a whole causal model")
            source = self.sources[name]
            keys = [key for some_keys in source.keys.values() for key in some_keys]
            for key in keys:
                self.tensors.require_readable(key)
            stored = sum(torch.Size(self.tensors.shape(key)).numel() for key in keys)
            wanted = sum(self.empty[made].numel() for made in source.names)
            is_misshapen = source.converter is None and self.tensors.shape(keys[0]) != self.empty[name].shape
            if is_misshapen or (source.only_stacks and stored != wanted):
                raise MtpsimError(
                    f"what {model} stores for {name} does not have the shape {list(self.empty[name].shape)} that its "
                    "config gives; correct config.json"
                )

    def within(self, part: nn.Module) -> list[str]:
        """The names of a part's weights."""
        path = next(path for path, module in self.module.named_modules() if module is part)
        return [name for name in self.empty if name.startswith(f"{path}.")]

    def key_of(self, name: str) -> str:
        """For a table, which is read by rows and so must be stored as it is used."""
        source = self.sources[name]
        key, *_ = next(iter(source.keys.values()))
        if source.converter is not None or self.tensors.is_scaled(key):
            raise MtpsimError(
                f"{self.tensors.name} stores {name} in a form that cannot be read by rows; "
                "give a checkpoint that has it as one table of 16 or 32 bits"
            )
        return key

    def bytes_of(self, names: Iterable[str]) -> int:
        return sum(self.empty[name].nbytes for name in names)

    def load(self, names: Iterable[str]) -> None:
        for source in {self.sources[name].name: self.sources[name] for name in names}.values():
            for name, tensor in self._converted(source, None).items():
                _place(self.module, name, tensor)

    def load_expert(self, names: Iterable[str], expert: int) -> None:
        """These weights, which hold all experts along their first dimension, become those of one."""
        for name in names:
            source = self.sources[name]
            held = self.module.get_parameter(name)
            if held.is_meta:
                held = allocate((1, *held.shape[1:]), self.empty[name].dtype, self.device)
                _place(self.module, name, held)
            if source.only_stacks:  # transformers' converter would copy it twice more
                keys = [source.keys[pattern][expert] for pattern in source.converter.source_patterns]
                parts = held[0].split([self.tensors.shape(key)[0] for key in keys])
                for key, part in zip(keys, parts, strict=True):
                    self.tensors.read_into(part, key)
            else:
                held.copy_(self._converted(source, expert)[name])

    def unload(self, names: Iterable[str]) -> None:
        for name in names:
            _place(self.module, name, self.empty[name])

    def _converted(self, source: Source, expert: int | None) -> dict[str, Tensor]:
        dtype = self.empty[source.name].dtype
        converter = deepcopy(source.converter)
        for pattern, keys in source.keys.items():
            is_one_for_each = expert is not None and "*" in pattern
            for key in [keys[expert]] if expert is not None and is_one_for_each else keys:
                tensor = self.tensors.values(key, dtype, self.device, None if is_one_for_each else expert)
                if converter is None:
                    return {source.name: tensor}
                converter.add_tensor(source.name, key, pattern, tensor)
        made = converter.convert(source.name, model=self.module, config=self.module.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
