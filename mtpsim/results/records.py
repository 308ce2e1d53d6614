"""Rounds and outputs. Every figure is computed from these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress
from typing import Any, NamedTuple

from mtpsim.policy import DraftPolicy
from mtpsim.results.copying import Copying, copying_in

MOST_CONTENTION = 0.15  # of our threads' cores. If other processes take more, timings count as noisy.
# A round of n tokens takes at least a plain step, so no speedup passes the acceptance length. By more than this
# factor it is no longer the usual scatter.
IMPOSSIBLE_SPEEDUP = 1.1
FULL_LOAD = 0.75  # of a server's concurrency. Some requests are always in their prefill, or on their way.


class Combination(NamedTuple):
    """What a row of the summary stands for."""

    drafter: str
    policy: DraftPolicy
    temperature: float
    batch: int = 1
    lossy_rule: str | None = None  # its label, such as "relaxed delta=0.5"

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "drafter": self.drafter,
            "depth": self.policy.depth,
            "temperature": self.temperature,
            **self.policy.fields,
            "batch": self.batch,
            **({"lossy_rule": self.lossy_rule} if self.lossy_rule else {}),
        }


class Work(NamedTuple):
    """What a round's time depends on. In a batch, that is the work of all its sequences."""

    steps: int  # of the drafter
    verified: int
    emitted: int
    further_sequences: int = 0  # summed over the drafter's steps: those in each beside the first

    @classmethod
    def together(cls, works: Sequence["Work"]) -> "Work":
        steps = [work.steps for work in works]
        verified = sum(work.verified for work in works)
        emitted = sum(work.emitted for work in works)
        return cls(max(steps), verified, emitted, sum(steps) - max(steps))


@dataclass(frozen=True)
class Round:
    # Less any that an end token cut off. Past the first rejected one, a replay or a tree may know none.
    drafts: list[int]
    tokens: list[int]  # emitted: the accepted drafts, then the target's own (the bonus token)
    proposed: int
    draft_seconds: float
    verify_seconds: float
    draft_steps: int | None = None
    verified: int | None = None  # the drafts in the target's pass, before an end token cut any off
    fault: str | None = None  # what was wrong with the drafter in this round, as in "its logits are not finite"
    batch_work: Work | None = None  # in a batch: that of the whole step, whose seconds this round has
    forgiven: tuple[int, ...] = ()  # where in `tokens` a lossy rule kept a draft that the lossless rule refused

    @property
    def work(self) -> Work:
        return self.batch_work or self.own_work

    @property
    def own_work(self) -> Work:
        return Work(self.draft_steps or 0, self.verified or 0, len(self.tokens))

    @property
    def accepted(self) -> int:
        return len(self.tokens) - 1

    @property
    def rejected(self) -> int | None:
        """The draft that the target's own token replaced, if there was one."""
        return self.drafts[self.accepted] if self.accepted < len(self.drafts) else None

    @property
    def discarded(self) -> list[int]:
        """The drafts after the rejected one, as far as they are known."""
        return self.drafts[self.accepted + 1 :]

    @property
    def seconds(self) -> float:
        return self.draft_seconds + self.verify_seconds


@dataclass(frozen=True)
class Decoded:
    token_ids: list[int]  # the new tokens. The first comes from the prefill (the prompt pass), the rest from rounds.
    confidence: list[float]  # at each of them, the target's largest probability at temperature 1
    rounds: list[Round]
    stop: str  # "end", "limit" or "window"
    first_token_seconds: float | None  # the time to the first token, which a replay does not have
    # Of the new tokens under the target at temperature 1, in nats. A replay does not have that either.
    log_likelihood: float | None = field(default=None, kw_only=True)

    @property
    def acceptance_length(self) -> float | None:
        return ratio(len(self.token_ids) - 1, len(self.rounds))

    @property
    def fault(self) -> str | None:
        return next((round_.fault for round_ in self.rounds if round_.fault), None)

    @property
    def round_starts(self) -> list[int]:
        """Where in `token_ids` each round's first token stands."""
        return list(accumulate((len(round_.tokens) for round_ in self.rounds), initial=1))[:-1]

    @property
    def forgiven(self) -> list[int]:
        """Where in `token_ids` a lossy rule kept a draft that the lossless rule refused."""
        rounds = zip(self.round_starts, self.rounds, strict=True)
        return [start + at for start, round_ in rounds for at in round_.forgiven]

    @property
    def misses(self) -> list[int]:
        """Where in `token_ids` the target's token replaced a draft.

        An accepted end token stands as the target's own, so counting the missed ones would show only misses.
        """
        ends = accumulate(len(round_.tokens) for round_ in self.rounds)
        missed = (at for at, round_ in zip(ends, self.rounds, strict=True) if round_.rejected is not None)
        return [at for at in missed if not (self.stop == "end" and at == len(self.token_ids) - 1)]

    @property
    def seconds(self) -> float:
        return sum(round_.seconds for round_ in self.rounds)

    @property
    def tokens_per_second(self) -> float | None:
        return ratio(len(self.token_ids) - 1, self.seconds)


@dataclass(frozen=True)
class Output(Decoded):
    """One method's answer to one prompt."""

    drafter: str
    depth: int
    temperature: float
    replayed: bool  # if so, its rounds' seconds are estimates
    prompt_index: int
    category: str | None
    prompt: str
    prompt_tokens: int
    text: str
    loops: bool
    pieces: list[str]  # the text of each token, so that a report needs no tokenizer
    rejected: list[str | None]  # the text of each round's rejected draft
    # The text of each round's discarded drafts. Runs of releases 0.1 and 0.2 have none.
    discarded: list[list[str]] = field(default_factory=list, kw_only=True)
    turn: int = 0
    opening: str | None = None  # in a later turn, the conversation's first prompt
    tree: int = 0
    adaptive: bool = False
    verify: str = "token"
    rendered_prompt: str | None = None  # the exact text that the target read
    contention: float | None = None  # while it was decoded live
    misses_outside_vocabulary: int | None = None  # of a head: those where it could not have drafted the target's token
    stop_strings: tuple[str, ...] = ()  # the prompt's own
    batch: int = 1  # the sequences that shared each of its steps
    lossy_rule: str | None = None  # under one, the text is not the target's own
    right_answer: str | None = None  # as the prompt's row gives it
    remembered_tokens: int | None = None  # of earlier answers, if its drafter has a memory
    stretch: int | None = None  # of the run, likewise

    @property
    def policy(self) -> DraftPolicy:
        return DraftPolicy(self.depth, self.tree, self.adaptive)

    @property
    def mode(self) -> str:
        return self.policy.mode

    @property
    def copying(self) -> Copying:
        return copying_in(self.rendered_prompt or self.prompt, tuple(self.pieces))

    @property
    def copied_tokens(self) -> int:
        """Of those that rounds emitted."""
        return int(self.copying.copied[1:].sum())

    @property
    def copied_share(self) -> float | None:
        return ratio(self.copied_tokens, len(self.token_ids) - 1)

    @property
    def starts_in_new_text(self) -> list[bool]:
        """For each round. It goes by the text before the round alone, so a round's luck cannot choose its class."""
        under_way = self.copying.under_way
        return [not under_way[start] for start in self.round_starts]

    @property
    def new_text_rounds(self) -> list[Round]:
        return list(compress(self.rounds, self.starts_in_new_text))

    @property
    def acceptance_length_new_text(self) -> float | None:
        rounds = self.new_text_rounds
        return ratio(sum(len(round_.tokens) for round_ in rounds), len(rounds))

    @property
    def conversation(self) -> str:
        return self.opening or self.prompt

    @property
    def cluster(self) -> str:
        """Outputs that share this are not independent of each other, so an interval resamples them together."""
        return self.conversation if self.stretch is None else f"stretch {self.stretch}"

    @property
    def combination(self) -> Combination:
        return Combination(self.drafter, self.policy, self.temperature, self.batch, self.lossy_rule)


def falls_short(reached: int | None, concurrency: int) -> bool:
    """Whether a server is known to have decoded clearly fewer requests at once than it was sent."""
    return reached is not None and reached < FULL_LOAD * concurrency


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
