"""All that the summary needs of an output, so that outputs need not stay in memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from mtpsim.files import digest
from mtpsim.results.grading import is_right
from mtpsim.results.intervals import Sums, by_prompt
from mtpsim.results.records import Output, Work


@dataclass(frozen=True, slots=True)
class Tally:
    prompt: str  # a digest of its cluster, which is usually its conversation's first prompt
    conversation: str  # a digest too
    category: str | None
    replayed: bool
    loops: bool
    prompt_tokens: int
    copied_tokens: int
    new_text_rounds: int
    new_text_tokens: int  # that those rounds emitted
    lengths: list[int]  # how many rounds emitted 1, 2, ... depth + 1 tokens
    proposed: int
    rejected: int
    work: Counter[Work]
    draft_seconds: float
    verify_seconds: float
    shared_steps: tuple[float, ...]  # in a live batch, the seconds of each step that it took part in
    first_token_seconds: float | None
    contention: float | None
    fault: str | None
    answer: int  # a hash of its tokens
    remembered_tokens: int | None
    verify: str
    forgiven: int
    log_likelihood: float | None
    is_right: bool | None
    is_cut_off: bool

    @classmethod
    def of(cls, output: Output) -> "Tally":
        accepted = Counter(round_.accepted for round_ in output.rounds)
        on_new_text = output.new_text_rounds
        is_live_batch = output.batch > 1 and not output.replayed
        return cls(
            prompt=digest(output.cluster),
            conversation=digest(output.conversation),
            category=output.category,
            replayed=output.replayed,
            loops=output.loops,
            prompt_tokens=output.prompt_tokens,
            copied_tokens=output.copied_tokens,
            new_text_rounds=len(on_new_text),
            new_text_tokens=sum(len(round_.tokens) for round_ in on_new_text),
            rejected=sum(round_.rejected is not None for round_ in output.rounds),
            lengths=[accepted[count] for count in range(output.depth + 1)],
            proposed=sum(round_.proposed for round_ in output.rounds),
            work=Counter(round_.work for round_ in output.rounds if output.replayed),
            draft_seconds=sum(round_.draft_seconds for round_ in output.rounds),
            verify_seconds=sum(round_.verify_seconds for round_ in output.rounds),
            shared_steps=tuple(round_.seconds for round_ in output.rounds) if is_live_batch else (),
            first_token_seconds=output.first_token_seconds,
            contention=output.contention,
            fault=output.fault,
            answer=hash(tuple(output.token_ids)),
            remembered_tokens=output.remembered_tokens,
            verify=output.verify,
            forgiven=len(output.forgiven),
            log_likelihood=output.log_likelihood,
            is_right=is_right(output),
            is_cut_off=output.stop != "end",
        )

    @property
    def rounds(self) -> int:
        return sum(self.lengths)

    @property
    def tokens(self) -> int:
        """The target's own token of each round included."""
        return sum(length * count for length, count in enumerate(self.lengths, start=1))

    @property
    def new_tokens(self) -> int:
        """With the first, which the prefill gave."""
        return self.tokens + 1

    @property
    def seconds(self) -> float:
        return self.draft_seconds + self.verify_seconds


def length_sums(tallies: Iterable[Tally]) -> Sums:
    """Those behind an acceptance length."""
    return by_prompt((tally.prompt, tally.tokens, tally.rounds) for tally in tallies)
