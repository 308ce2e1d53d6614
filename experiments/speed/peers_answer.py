"""What each engine of peers.py takes and gives back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Answer(NamedTuple):
    text: str
    timed: int  # tokens after those of the prompt's own pass
    seconds: float  # that they took
    prompt_seconds: float


Engine = Callable[[Sequence[str], int], list[Answer]]  # given prompts, and the most new tokens


def speed(answers: Sequence[Answer]) -> float:
    return sum(answer.timed for answer in answers) / sum(answer.seconds for answer in answers)
