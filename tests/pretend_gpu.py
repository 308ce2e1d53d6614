"""A pretend CUDA device: the CPU does the arithmetic, and what CUDA would refuse is refused.

A tensor is on the device if its storage is marked, so its views are there too. This shows that tensors are where they
have to be, and that the code for CUDA computes the right thing. It shows nothing of real kernels, memory or timing.
"""

import sys
import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from mtpsim.heads.products import precision
from mtpsim.targets.hf import modules

DEVICE = torch.device("cuda", 0)
MEMORY = 80 * 10**9
# transformers chooses by these how to run experts. They are made up.
PROPERTIES = SimpleNamespace(total_memory=MEMORY, memory_clock_rate=2_000_000, memory_bus_width=4096, major=9, minor=0)
ANSWERS_OF_TORCH_CUDA = {
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_name": "pretend GPU",
    "get_device_properties": PROPERTIES,
    "is_bf16_supported": True,
    "mem_get_info": (MEMORY, MEMORY),
}
ATTRIBUTES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
# These return no new memory, and their tensors may be on any devices.
UNCHECKED = {
    *("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "untyped_storage", "__len__", "__hash__"),
    *("item", "tolist", "__int__", "__float__", "__bool__", "__index__"),
    *("view", "transpose", "unsqueeze", "squeeze", "expand", "view_as", "expand_as", "copy_"),
    *("__set__", "_parse_to", "_has_compatible_shallow_copy_type"),
}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "linear"}


class RefusedByCuda(RuntimeError):
    pass


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_pretend_gpu")


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def marked(result):
    for tensor in tensors_in([result]):
        if not tensor.is_meta:
            tensor.untyped_storage().is_on_pretend_gpu = True
    return result


def moved(tensor, to_device, dtype=None, copy=False):
    result = tensor.to(dtype or tensor.dtype, copy=copy or to_device != is_on_device(tensor))
    return marked(result) if to_device else result


def type_of(device):
    return "cuda" if isinstance(device, int) else torch.device(device).type


class PretendGpu(TorchFunctionMode):
    """It sees every call of torch in its thread. Inside its own methods, torch is as usual."""

    def __init__(self):
        super().__init__()
        self.refusals = []  # kept with their stacks, since the code under test may catch the error

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = kwargs or {}
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in UNCHECKED:
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._index(function, *args)
        if name == "device" and args and isinstance(args[0], int):
            return DEVICE
        if name in ("cpu", "cuda"):
            return moved(args[0], name == "cuda")
        if name in ("to", "type_as"):
            return self._convert(function, args, kwargs)
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs)
        if name == "tensor" and not isinstance(args[0], Tensor):  # a list is read number by number
            return function(*args, **kwargs)
        return self._compute(function, args, kwargs)

    def _refuse(self, reason):
        self.refusals.append(f"{reason}\n{''.join(traceback.format_stack(limit=12))}")
        raise RefusedByCuda(reason)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if name in ATTRIBUTES and is_on_device(tensor):
            return ATTRIBUTES[name]
        if name == "grad" and is_on_device(tensor):
            return marked(getter(tensor))
        return getter(tensor)

    def _index(self, function, tensor, index, *assigned):
        parts = index if isinstance(index, tuple) else [index]
        gathering = [part for part in parts if isinstance(part, (list, np.ndarray, Tensor)) and np.ndim(part)]
        if gathering:
            is_there = is_on_device(tensor)
            if not is_there and any(map(is_on_device, tensors_in(gathering))):
                self._refuse("a tensor on the host has an index on the device")
            if any(value.dim() and is_on_device(value) != is_there for value in tensors_in(assigned)):
                self._refuse("an assignment by index mixes devices")
        result = function(tensor, index, *assigned)
        return marked(result) if is_on_device(tensor) else result

    def _convert(self, function, args, kwargs):
        tensor, *wishes = args
        place = "meta" if tensor.is_meta else "cuda" if is_on_device(tensor) else "cpu"
        dtype = None
        for wish in (*wishes, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(wish, Tensor):
                place = "cuda" if is_on_device(wish) else wish.device.type
                dtype = wish.dtype
            elif isinstance(wish, torch.dtype):
                dtype = wish
            elif wish is not None and not isinstance(wish, bool):
                place = type_of(wish)
        if place == "meta":
            return function(*args, **kwargs)
        if tensor.is_meta:
            self._refuse("a meta tensor has no data to move")
        return moved(tensor, place == "cuda", dtype, kwargs.get("copy", False))

    def _create(self, function, args, kwargs):
        to_device = type_of(kwargs["device"]) == "cuda"
        if to_device and kwargs.get("generator") is not None:
            self._refuse("the generator is on the host")
        result = function(*args, **(kwargs | {"device": "cpu"} if to_device else kwargs))
        if function.__name__ in ("as_tensor", "asarray"):  # the result may share its source's memory
            return moved(result, to_device)
        return marked(result) if to_device else result

    def _compute(self, function, args, kwargs):
        tensors = tensors_in((*args, *kwargs.values()))
        on_host = [tensor for tensor in tensors if not is_on_device(tensor)]
        if len(on_host) == len(tensors):
            return function(*args, **kwargs)
        name = function.__name__
        if name in ("numpy", "__array__"):
            self._refuse("numpy cannot read a tensor on the device")
        if on_host and (name == "stack" or any(tensor.dim() for tensor in on_host)):  # a lone number may join in
            self._refuse(f"{name} mixes devices")
        if kwargs.get("generator") is not None:
            self._refuse("the generator is on the host")
        if name in PRODUCTS and not tensors[0].is_floating_point():
            self._refuse("CUDA has no product of integer matrices")
        if name == "backward":
            return self._backward(function, args, kwargs)
        result = function(*args, **kwargs)
        if on_host and result is on_host[0]:
            self._refuse(f"{name} writes from the device into a number on the host")
        return marked(result)

    def _backward(self, function, args, kwargs):
        """torch's own derivatives run unseen. Those written in Python get their gradients on the device."""
        apply = BackwardCFunction.apply

        def apply_on_device(context, *gradients):
            marked(gradients)
            with self:
                return apply(context, *gradients)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BackwardCFunction, "apply", apply_on_device)
            return function(*args, **kwargs)


def is_asked_by_mtpsim():
    """Libraries are told of no GPU: they would call its driver, and remember the answer in later tests."""
    return sys._getframe(1).f_globals["__name__"].startswith("mtpsim.")


def placing_after(load):
    """transformers places weights from other threads, so here they are loaded first and then placed."""

    def load_and_place(*source, device_map=None, **options):
        module, report = load(*source, **options)
        if isinstance(device_map, dict):
            dispatch_model(module, device_map)
        elif device_map is not None:
            module.to("cuda")
        return module, report

    return load_and_place


@contextmanager
def pretend_gpu():
    """It fails at its end if anything was refused, even if that error was caught."""
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in ANSWERS_OF_TORCH_CUDA.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "is_available", is_asked_by_mtpsim)
        patch.setattr(torch.accelerator, "synchronize", lambda _: None)
        patch.setattr(modules, "_from_pretrained", placing_after(modules._from_pretrained))
        try:
            with PretendGpu() as device:
                yield device
        finally:
            precision.cache_clear()
    if device.refusals:
        pytest.fail(f"CUDA would refuse this: {device.refusals[0]}", pytrace=False)
