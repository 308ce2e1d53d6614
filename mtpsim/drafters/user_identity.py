"""What identifies a user's drafter: its code as it is in memory, what that code refers to, and its attributes."""

import dis
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from mtpsim.files import digest
from mtpsim.targets.model import Model

INSTALLED = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    str(Path(__file__).parent.parent),
)
DEEPEST = 12


def describe_drafter(drafter: object) -> dict[str, Any]:
    """Attributes that a method other than __init__ assigns are the state of a sequence, and are left out."""
    members = [
        (name, member)
        for base in type(drafter).__mro__[:-1]
        for name, member in vars(base).items()
        if _is_content(name, member)
    ]
    methods = [member.__code__ for name, member in members if isinstance(member, FunctionType) and name != "__init__"]
    state = {step.argval for code in methods for step in _instructions(code) if step.opname == "STORE_ATTR"}
    attributes = {name: value for name, value in _attributes(drafter).items() if name not in state}
    return {
        "code": digest([[name, _described(member, {id(drafter)})] for name, member in members]),
        "attributes": {name: digest(_described(value, {id(drafter)})) for name, value in attributes.items()},
    }


def _is_content(name: str, member: object) -> bool:
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc"))


def _attributes(value: object) -> dict[str, Any]:
    slots = (
        name for base in type(value).__mro__ for name in getattr(base, "__slots__", ()) if not name.startswith("__")
    )
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_installed(value: Any) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    file = getattr(module, "__file__", None)
    return file.startswith(INSTALLED) if file else module is not None and module.__name__ != "__main__"


def _described(value: Any, seen: set[int], depth: int = 0) -> Any:
    """Something that JSON can hold, and that changes if `value` does."""
    if isinstance(value, str | os.PathLike) and os.path.isfile(value):  # such as weights that it will load
        return [str(value), xxhash.xxh3_128_hexdigest(Path(value).read_bytes())]
    if value is None or isinstance(value, str | bytes | int | float | complex | range | os.PathLike | np.generic):
        return repr(value)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return [value.shape, xxhash.xxh3_128_hexdigest(value.tobytes())]
    if isinstance(value, Model):
        return value.identity["digest"]
    if id(value) in seen or depth > DEEPEST:
        return None
    inner = partial(_described, seen=seen | {id(value)}, depth=depth + 1)
    if isinstance(value, Mapping):
        return [[inner(key), inner(item)] for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, inner(value.co_consts)]
    if isinstance(value, MethodType | staticmethod | classmethod | property | partial):
        return [inner(getattr(value, name, None)) for name in ("__func__", "fget", "func", "args", "keywords")]
    if isinstance(value, FunctionType | ModuleType | type) and _is_installed(value):
        return value.__name__
    if isinstance(value, FunctionType):
        names = {step.argval for step in _instructions(value.__code__) if step.opname == "LOAD_GLOBAL"}
        used = {name: value.__globals__[name] for name in sorted(names & value.__globals__.keys())}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return list(map(inner, [value.__code__, value.__defaults__, value.__kwdefaults__, used, cells]))
    if isinstance(value, ModuleType | type):
        members = {name: member for name, member in vars(value).items() if _is_content(name, member)}
        return [inner(members), inner(getattr(value, "__bases__", ()))]
    if isinstance(value, torch.nn.Module):
        return [[inner(type(part)) for part in value.modules()], inner(value.state_dict())]
    is_opaque = _is_installed(type(value)) and not _is_plain_data(value)
    return [inner(type(value)), None if is_opaque else inner(_attributes(value))]


def _is_plain_data(value: object) -> bool:
    """A library's other objects, such as loggers and locks, hold things that differ from process to process."""
    return type(value).__name__ in ("Needs", "Namespace", "SimpleNamespace")
