"""The one exception that bad input raises, and the one way to tell the user something in passing."""

import logging

notice = logging.getLogger("mtpsim").warning


class MtpsimError(Exception):
    """A problem that the user can fix. The message is one line: the cause, then the remedy."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__
