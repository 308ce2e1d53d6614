"""What each engine of peers.py takes and gives back, and the one way in which all of them are timed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from mtpsim import Model

Prompts = Sequence[list[int]]


class Weights(NamedTuple):
    """A model or a head in one of a rival's formats. It is converted when it is first run."""

    name: str  # which changes with its values
    files: Path
    kind: str
    target: Path | None = None  # the files of a head's model

    @classmethod
    def of(cls, model: Model, kind: str) -> "Weights":
        return cls(model.digests.whole, model.checkpoint.whole_folder, kind)


class Stream(NamedTuple):
    """One answer as it came."""

    text: str
    arrivals: list[tuple[float, int]]  # the seconds since its batch was sent, and how many tokens it had by then
    rounds: int  # the target's passes after the prompt's


class Answer(NamedTuple):
    """Of one batch. Its prompts are sent together, and decoding is timed from when each has its first token."""

    texts: list[str]
    tokens: int
    rounds: int
    timed: int  # the tokens that came after that
    seconds: float  # that they took
    prompt_seconds: float

    @classmethod
    def of(cls, streams: Sequence[Stream]) -> "Answer":
        start = max(stream.arrivals[0][0] for stream in streams)
        end = max(stream.arrivals[-1][0] for stream in streams)
        tokens = sum(stream.arrivals[-1][1] for stream in streams)
        early = sum(max(count for at, count in stream.arrivals if at <= start) for stream in streams)
        rounds = sum(stream.rounds for stream in streams)
        return cls([stream.text for stream in streams], tokens, rounds, tokens - early, end - start, start)


Engine = Callable[[Prompts, int], list[Stream]]  # given a batch of prompts, and the most new tokens
Start = Callable[[], AbstractContextManager[Engine]]
Chooser = Callable[[str, dict[str, Start]], str]  # the name of the fastest of some ways to run a mode


def speed(answers: Sequence[Answer]) -> float:
    return sum(answer.timed for answer in answers) / sum(answer.seconds for answer in answers)
