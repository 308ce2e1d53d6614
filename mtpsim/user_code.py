"""A user's own class, named as package.module:Class or file.py:Class, and its options."""

import importlib
import itertools
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from mtpsim.errors import MtpsimError, first_line

_numbers = itertools.count()


def names_a_class(choice: object) -> bool:
    return isinstance(choice, str) and bool(re.fullmatch(r"([\w.]+|.+\.py):\w+", choice)) and not os.path.isdir(choice)


def split_option(entry: str, flag: str, example: str) -> tuple[str, str]:
    """From KEY=VALUE."""
    key, equals, value = entry.partition("=")
    key = key.strip().replace("-", "_")
    if not equals or not key.isidentifier():
        raise MtpsimError(f"{flag} is {entry!r}; give KEY=VALUE, such as {example}")
    return key, value


def option_value(text: str) -> Any:
    """One that reads as JSON is taken as that, and any other as text."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def load_class(choice: str) -> Any:
    """Modules in the current folder are found, as with `python -m`."""
    module, _, name = choice.rpartition(":")
    try:
        if module.endswith(".py"):
            return getattr(_run_file(Path(module).expanduser().absolute()), name)
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise MtpsimError(
            f"cannot load {choice}: {type(error).__name__}: {first_line(error)}; give a class that imports"
        ) from error


def _run_file(path: Path) -> ModuleType:
    """Afresh, with the modules beside it, so that two versions of a file never stand in for each other."""
    module = ModuleType(f"{path.stem}_{next(_numbers)}")
    before = set(sys.modules)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.path.append(sys.path.pop(sys.path.index(str(path.parent))))  # it stays, for imports inside functions
        for name in sys.modules.keys() - before - {module.__name__}:
            top = path.parent / name.partition(".")[0]
            file = getattr(sys.modules[name], "__file__", None)
            if file and (Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top)):
                del sys.modules[name]
    return module
