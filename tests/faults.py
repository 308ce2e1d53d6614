"""Plant a fault in a function's own source, for the length of a test."""

import inspect
import textwrap
from functools import cached_property


def plant(monkeypatch, function, right, wrong):
    function = function.func if isinstance(function, cached_property) else getattr(function, "fget", function)
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1, f"{function.__qualname__} no longer has {right!r} once"
    undecorated = source[source.index("def ") :].replace(right, wrong)
    exec("from __future__ import annotations\n" + undecorated, dict(function.__globals__), made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
