"""Rounds and outputs. Every figure is computed from these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Round:
    drafts: list[int]  # proposed, less any that an end token cut off
    tokens: list[int]  # emitted: the accepted drafts, then one of the target's own
    draft_seconds: float
    verify_seconds: float

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1

    @property
    def seconds(self) -> float:
        return self.draft_seconds + self.verify_seconds


@dataclass(frozen=True)
class Decoded:
    token_ids: list[int]  # the new tokens. The first comes from the prompt pass, the rest from rounds.
    rounds: list[Round]
    stop: str  # "end", "limit" or "window"
    first_token_seconds: float

    @property
    def acceptance_length(self) -> float | None:
        return ratio(len(self.token_ids) - 1, len(self.rounds))

    @property
    def tokens_per_second(self) -> float | None:
        return ratio(len(self.token_ids) - 1, sum(one.seconds for one in self.rounds))


@dataclass(frozen=True)
class Output(Decoded):
    """One method's answer to one prompt."""

    drafter: str
    prompt_index: int
    category: str | None
    prompt: str
    text: str


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
