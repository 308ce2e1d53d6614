"""The one exception that bad input raises, and the one way to tell the user something in passing."""

import inspect
import logging
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")

_log = logging.getLogger("mtpsim")


def printable(message: str) -> str:
    """One line, with control characters spelt out. A message may quote a user's file, and goes to a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(message.split()))


def notice(message: str) -> None:
    _log.warning(printable(message))


class MtpsimError(Exception):
    """A problem that the user can fix. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def checks_keywords(function: Callable[Keywords, Result]) -> Callable[Keywords, Result]:
    """For a public function: an unknown keyword raises an MtpsimError that gives the nearest known one."""
    name = function.__qualname__.removesuffix(".__init__")
    known = [keyword for keyword in inspect.signature(function).parameters if keyword != "self"]

    @wraps(function)
    def checked(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
        if unknown := sorted(keywords.keys() - known):
            nearest = get_close_matches(unknown[0], known, n=1)
            remedy = f"give {nearest[0]}" if nearest else f"choose from {', '.join(known)}"
            raise MtpsimError(f"{name} takes no {unknown[0]}; {remedy}")
        return function(*arguments, **keywords)

    return checked


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """torch and safetensors report it as errors of other types."""
    words = ("allocate memory", "out of memory", "not enough memory")
    return isinstance(error, MemoryError) or any(word in str(error).lower() for word in words)
