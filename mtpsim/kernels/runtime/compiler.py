"""Compiling kernels with numba, and keeping their machine code in the cache folder."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult

from mtpsim.cache import cache_folder, read_entry, write_entry
from mtpsim.errors import MtpsimError
from mtpsim.files import digest
from mtpsim.kernels.runtime.cpu import LANES

# Kernels inline each other across files, so an edit to any of them outdates all.
_SOURCES = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
_COMPILED = cache_folder() / "kernels" / digest([LANES, _SOURCES, sys.version, numba.__version__])


class _CheckedCache(NullCache):  # type: ignore[misc]
    """In place of numba's own, which would run damaged machine code, and fails when the disk is full."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__name__
        self._source = digest(Path(function.__code__.co_filename).read_text("utf-8"))

    def _path(self, signature: Any, codegen: Any) -> Path:
        return _COMPILED / f"{self._name}-{digest([self._source, repr(signature), codegen.magic_tuple()])}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        data = read_entry(self._path(signature, context.codegen()))
        return data and CompileResult._rebuild(context, *pickle.loads(data))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            with suppress(MtpsimError):
                write_entry(self._path(signature, result.codegen), [serialize.dumps(result._reduce())])


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`. Only Python can call a kernel that is `parallel`."""

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        compiled._cache = _CheckedCache(function)

        def on_torchs_threads(*arguments: Any) -> Any:
            _use_threads(torch.get_num_threads())
            return compiled(*arguments)

        return on_torchs_threads if options.get("parallel") else compiled

    return decorate


@lru_cache(maxsize=1)
def _use_threads(count: int) -> None:
    """Starting numba's pool resets the count of the OpenMP runtime that it shares with torch, so that is put back."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)


def callback(function: Callable[..., None], signature: Any) -> Any:
    """`numba.cfunc`: machine code that another kernel calls by its address."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = _CheckedCache(function)
    compiled.compile()
    return compiled
