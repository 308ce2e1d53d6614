"""A measured server's summary: acceptance at its lowest concurrency, and speed at each."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, zip_longest
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import asdict, replace

from mtpsim.files import digest
from mtpsim.policy import DraftPolicy
from mtpsim.results.alpha import alpha_from_positions
from mtpsim.results.intervals import Sums, by_prompt, ends_of, interval, pooled, resampled
from mtpsim.results.records import ratio
from mtpsim.results.schema import CategoryRow, Lengths, LoadRow, ResultRow, ServedSummary, ShallowerDepth
from mtpsim.servers.load import Level
from mtpsim.servers.replies import Reply
from mtpsim.settings import HYBRID

# A busy server now and then runs two rounds together in its stream. A figure that needs single rounds is taken over
# the other requests, if they hold this share of the tokens.
LEAST_KNOWN = 0.9
LEAST_EQUAL_LOAD = 0.9  # of the requests that the other server decoded at once
# A server with a queue keeps a request waiting for at least this long, and for this share of the request's time.
LEAST_QUEUE_SECONDS = 0.02
LEAST_QUEUE_SHARE = 0.1
MOST_LENGTH_EFFECT = 0.05  # on a speedup, where it cannot be taken out
MAY_LACK = (
    "depth",
    "acceptance_length_ci95",
    "acceptance_length_new_text",
    "acceptance_rate",
    "position_acceptance",
    "first_token_seconds",
)


def without_text(replies: Iterable[Reply]) -> list[Reply]:
    """Digests stand in for the texts, so that many replies take little memory."""
    kept = []
    for reply in replies:
        reply.prompt = digest(reply.conversation)
        reply.text = digest(reply.text)
        reply.opening = None
        reply.request = None
        reply.steps = None
        reply.token_ids = None
        reply.prompt_token_ids = None
        kept.append(reply)
    return kept


class Measured(NamedTuple):
    level: Level
    replies: list[Reply]

    @property
    def has_own_counts(self) -> bool:
        return all(reply.rounds is not None for reply in self.replies)

    @property
    def tokens(self) -> int:
        return _tokens(self.replies)

    @property
    def rounds(self) -> int | None:
        if self.has_own_counts:
            return sum(reply.rounds or 0 for reply in self.replies)
        return self.level.counts.rounds(self.tokens) if self.level.counts else None

    @property
    def histogram(self) -> list[int] | None:
        if all(reply.round_length_histogram or reply.rounds == reply.tokens for reply in self.replies):
            each = (reply.round_length_histogram or [reply.tokens] for reply in self.replies)
            return [sum(counts) for counts in zip_longest(*each, fillvalue=0)]
        return self.level.counts and self.level.counts.whole_histogram(self.rounds or 0)

    @property
    def timed(self) -> list[Reply]:
        return [] if self.level.untimed else [reply for reply in self.replies if not reply.disturbed]

    @property
    def waits(self) -> list[float]:
        """For each one's first token."""
        return [reply.first_token_seconds for reply in self.timed if reply.first_token_seconds is not None]

    @property
    def may_have_queued(self) -> bool:
        if not self.waits:
            return True
        request_seconds = fmean(reply.seconds for reply in self.timed)
        return fmean(self.waits) > max(LEAST_QUEUE_SECONDS, LEAST_QUEUE_SHARE * request_seconds)

    @property
    def request_tokens_per_second(self) -> float | None:
        """From each one's first token on."""
        streamed = [reply for reply in self.timed if reply.first_token_seconds is not None]
        return ratio(_tokens(streamed), sum(reply.seconds - (reply.first_token_seconds or 0) for reply in streamed))


def _tokens(replies: Iterable[Reply]) -> int:
    return sum(reply.tokens for reply in replies)


def _prompts(replies: Iterable[Reply]) -> int:
    return len({reply.prompt_index for reply in replies})


def _sums(replies: Iterable[Reply]) -> Sums:
    return by_prompt((reply.prompt, reply.tokens, reply.rounds or 0) for reply in replies)


def _if_most(known: list[Reply], replies: Sequence[Reply]) -> list[Reply]:
    return known if _tokens(known) >= LEAST_KNOWN * _tokens(replies) else []


def _copied_share(replies: Sequence[Reply]) -> float | None:
    return ratio(sum((reply.copied_share or 0) * reply.tokens for reply in replies), _tokens(replies))


def _lengths(replies: Sequence[Reply]) -> Lengths:
    sums = _sums(replies)
    rated = _if_most([reply for reply in replies if reply.proposed is not None], replies)
    accepted = sum(reply.tokens - (reply.rounds or 0) for reply in rated)
    classed = _if_most([reply for reply in replies if reply.rounds_new_text is not None], replies)
    new_text = by_prompt((reply.prompt, reply.tokens_new_text or 0, reply.rounds_new_text or 0) for reply in classed)
    return Lengths(
        prompts=_prompts(replies),
        rounds=sum(reply.rounds or 0 for reply in replies),
        tokens=_tokens(replies),
        acceptance_length=pooled(sums),
        acceptance_length_ci95=interval(sums),
        acceptance_rate=ratio(accepted, sum(reply.proposed or 0 for reply in rated)),
        looping_outputs=_prompts(reply for reply in replies if reply.loops),
        acceptance_length_without_loops=pooled(_sums(reply for reply in replies if not reply.loops)),
        copied_share=_copied_share(replies),
        rounds_new_text=sum(rounds for _, rounds in new_text.values()) if classed else None,
        acceptance_length_new_text=pooled(new_text),
        acceptance_length_new_text_ci95=interval(new_text),
    )


def load_row(ours: Measured, baseline: Measured | None, is_greedy: bool) -> LoadRow:
    level = ours.level
    waits = ours.waits
    speedup, uncompared = _speedup(ours, baseline) if baseline else (None, None)
    return LoadRow(
        concurrency=level.concurrency,
        concurrency_reached=level.concurrency_reached,
        requests=len(ours.replies),
        seconds=level.seconds,
        untimed=level.untimed,
        acceptance_length=ratio(ours.tokens, ours.rounds),
        tokens_per_second=level.tokens_per_second,
        request_tokens_per_second=ours.request_tokens_per_second,
        first_token_seconds=fmean(waits) if waits else None,
        median_first_token_seconds=median(waits) if waits else None,
        baseline_concurrency_reached=baseline.level.concurrency_reached if baseline else None,
        baseline_untimed=baseline.level.untimed if baseline else None,
        baseline_tokens_per_second=baseline.level.tokens_per_second if baseline else None,
        baseline_request_tokens_per_second=baseline.request_tokens_per_second if baseline else None,
        uncompared=uncompared,
        speedup=speedup,
        speedup_ci95=_speedup_interval(speedup, ours.timed, baseline.timed) if baseline and speedup else None,
        same_as_plain=_same_answers(ours.replies, baseline.replies) if baseline and is_greedy else None,
    )


def _speedup(ours: Measured, baseline: Measured) -> tuple[float | None, str | None]:
    """For the same load and as many tokens. If both servers were timed and there is none, also the reason."""
    speedup = ratio(ours.level.tokens_per_second, baseline.level.tokens_per_second)
    if speedup is None or not (ours.timed and baseline.timed):
        return speedup, None
    here = ours.level.concurrency_reached or ours.level.concurrency
    there = baseline.level.concurrency_reached or baseline.level.concurrency
    with_fewer = ours if here < there else baseline
    if min(here, there) < LEAST_EQUAL_LOAD * max(here, there) and with_fewer.may_have_queued:
        return None, f"the server decoded {here} requests at once and the baseline {there}"

    effect = _length_effect(ours, baseline)
    if effect is not None and ours.level.concurrency == 1:
        return speedup / effect, None
    # Under load a request also waits for other answers to end, so its wait is not a fixed cost.
    if effect is None or abs(effect - 1) > MOST_LENGTH_EFFECT:
        return None, "the baseline's answers differ too much in length"
    return speedup, None


def _length_effect(ours: Measured, baseline: Measured) -> float | None:
    """The factor on the baseline's speed if its answers were as long as ours, with each prefill spread over them."""
    our_length = fmean(reply.new_tokens for reply in ours.timed)
    its_length = fmean(reply.new_tokens for reply in baseline.timed)
    if our_length == its_length or not baseline.waits:
        return 1.0
    if not (pace := baseline.request_tokens_per_second):
        return None
    wait = fmean(baseline.waits)
    our_seconds, its_seconds = (wait + (length - 1) / pace for length in (our_length, its_length))
    return ratio(our_length * its_seconds, its_length * our_seconds) or None


def _same_answers(ours: Sequence[Reply], baseline: Sequence[Reply]) -> int:
    plain = {(reply.prompt_index, reply.text) for reply in baseline}
    return _prompts(ours) - _prompts(reply for reply in ours if (reply.prompt_index, reply.text) not in plain)


def _speedup_interval(speedup: float, ours: Sequence[Reply], baseline: Sequence[Reply]) -> list[float] | None:
    """At a fixed concurrency, throughput is in proportion to the requests' tokens over their summed times."""
    columns = defaultdict[str, list[float]](lambda: [0.0] * 4)
    for offset, replies in ((0, ours), (2, baseline)):
        for reply in replies:
            columns[reply.prompt][offset] += reply.new_tokens
            columns[reply.prompt][offset + 1] += reply.seconds
    rows = [columns[prompt] for prompt in sorted(columns) if all(columns[prompt])]
    if len(rows) < 2:
        return None
    drawn = resampled(rows)
    whole = [sum(column) for column in zip(*rows, strict=True)]
    relative = (drawn[0] / drawn[1]) / (drawn[2] / drawn[3]) / ((whole[0] / whole[1]) / (whole[2] / whole[3]))
    return ends_of(speedup * relative, len(rows))


def _acceptance(first: Measured, drafter: str) -> ResultRow:
    replies = first.replies
    where = f"at concurrency {first.level.concurrency}"
    if not first.has_own_counts:
        return ResultRow(
            drafter=drafter,
            method=f"the server's counters {where}, where they cannot be told apart by prompt",
            prompts=_prompts(replies),
            rounds=first.rounds,
            tokens=first.tokens,
            acceptance_length=ratio(first.tokens, first.rounds),
            copied_share=_copied_share(replies),
        )
    groups = defaultdict[str | None, list[Reply]](list)
    for reply in replies:
        groups[reply.category].append(reply)
    categories = [CategoryRow(category=name, **asdict(_lengths(group))) for name, group in groups.items()]
    proposed = [reply.proposed for reply in replies]
    return ResultRow(
        **asdict(_lengths(replies)),
        drafter=drafter,
        method=f"each request's counts {where}",
        proposed=None if None in proposed else sum(filter(None, proposed)),
        by_category=[] if list(groups) == [None] else categories,
    )


def _with_positions(row: ResultRow, histogram: list[int] | None) -> ResultRow:
    depth = row.depth
    if not (histogram and depth and sum(histogram)) or any(histogram[depth + 1 :]):
        return row
    histogram = [*histogram, *[0] * depth][: depth + 1]
    shares = [sum(histogram[at:]) / sum(histogram) for at in range(1, depth + 1)]
    return replace(
        row,
        position_acceptance=shares,
        conditional_acceptance=[ratio(passed, reached) for reached, passed in pairwise([1.0, *shares])],
        round_length_histogram=histogram if sum(histogram) == row.rounds else None,
        alpha=alpha_from_positions(shares, row.acceptance_rate),
    )


def summarise(
    first: Measured, load: list[LoadRow], drafter: str, depth: int | None, tree: int, temperature: float
) -> ServedSummary:
    """`first` is the lowest concurrency."""
    speeds = load[0]
    row = replace(
        _acceptance(first, drafter),
        depth=depth,
        temperature=temperature,
        mode=DraftPolicy(tree=tree).mode,
        tree=tree,
        hybrid=drafter.endswith(HYBRID),
        accepted=None if first.rounds is None else first.tokens - first.rounds,
        tokens_per_second=speeds.tokens_per_second,
        speedup=speeds.speedup,
        speedup_ci95=speeds.speedup_ci95,
        request_speedup=speeds.speedup,  # a server's speed is that of whole requests
        request_speedup_ci95=speeds.speedup_ci95,
        first_token_seconds=speeds.first_token_seconds,
        same_as_plain=speeds.same_as_plain,
    )
    row = _with_positions(row, first.histogram)

    shares = [] if tree else row.position_acceptance or []
    shallower = list(accumulate(shares, initial=1.0))[1:-1]
    return ServedSummary(
        results=[row],
        differences=[],
        load=load,
        shallower_depths=[ShallowerDepth(at, length) for at, length in enumerate(shallower, 1)],
        not_given=[name for name in MAY_LACK if getattr(row, name) is None],
    )
