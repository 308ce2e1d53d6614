"""What is kept of one request, in mtpsim's definitions."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import msgspec

from mtpsim.results.copying import ROUGH_TOKEN, copied_share_of_text, copying_in
from mtpsim.results.loops import loops
from mtpsim.servers.client import Fields
from mtpsim.servers.server import Exchange, Server
from mtpsim.servers.stream import Answer, Counts


class Reply(msgspec.Struct, kw_only=True):
    """A line of outputs.jsonl."""

    format: int = 1
    concurrency: int = 1
    prompt_index: int = 0
    prompt: str = ""
    opening: str | None = None  # in a later turn, the conversation's first prompt
    category: str | None = None
    request: Fields | None = None  # the fields that carried the prompt, as they were sent
    prompt_tokens: int | None = None
    prompt_token_ids: list[int] | None = None  # this and `token_ids` only if the server gave all of them
    text: str
    token_ids: list[int] | None = None
    stop: str
    loops: bool = False
    copied_share: float | None = None
    new_tokens: int
    seconds: float  # of the attempt that was answered
    first_token_seconds: float | None
    longest_pause: float = 0.0  # in seconds, before or within its stream
    faults: list[str] = []  # why it was sent again
    other_tokens: int = 0  # that the server wrote for other clients meanwhile; only at concurrency 1
    disturbed: bool = False  # it ran while a request was failing, so its times are not used
    rounds: int | None = None
    proposed: int | None = None
    round_length_histogram: list[int] | None = None
    steps: list[tuple[int, int]] | None = None  # the tokens and characters of the prefill and of each round
    rounds_new_text: int | None = None
    tokens_new_text: int | None = None

    @property
    def tokens(self) -> int:
        """Those that rounds emitted. The first comes from the prefill."""
        return max(0, self.new_tokens - 1)

    @property
    def conversation(self) -> str:
        """Replies that share this are not independent of each other."""
        return self.opening or self.prompt

    def study_text(self, request: str) -> None:
        """Find its loops and its copying. This is slow, so it waits until the clock has stopped."""
        words = ROUGH_TOKEN.findall(self.text)
        self.loops = loops([hash(word) for word in words], words, self.stop == "limit")
        self.copied_share = copied_share_of_text(request, self.text)
        if self.steps is None:
            return
        pieces = []
        start = 0
        for _, characters in self.steps:
            pieces.append(self.text[start : start + characters])
            start += characters
        is_copying = copying_in(request, tuple(pieces)).under_way
        lengths = [tokens for index, (tokens, _) in enumerate(self.steps) if index and not is_copying[index]]
        self.rounds_new_text = len(lengths)
        self.tokens_new_text = sum(lengths)


def replies_in(path: Path) -> Iterator[Reply]:
    """Up to a line that a kill cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in takewhile(lambda line: line.endswith(b"\n"), file):
            yield msgspec.json.decode(line, type=Reply)


def reply_of(exchange: Exchange, server: Server) -> Reply:
    answer = exchange.answer
    reply = Reply(
        text=answer.text,
        stop="limit" if answer.finish_reason == "length" else "end",
        new_tokens=answer.tokens,
        seconds=answer.seconds,
        first_token_seconds=answer.first_token_seconds,
        longest_pause=answer.longest_pause,
        prompt_tokens=answer.prompt_tokens,
        faults=exchange.faults,
    )
    token_ids = [token for step in answer.steps for token in step.token_ids]
    if len(token_ids) == answer.tokens:
        reply.token_ids = token_ids
    if len(answer.prompt_token_ids) == answer.prompt_tokens:
        reply.prompt_token_ids = list(answer.prompt_token_ids)
    if answer.counts is None and server.uses_counters:
        return reply
    counts = answer.counts or Counts(None, 0, 0)
    reply.rounds = counts.rounds(reply.tokens)
    reply.proposed = None if server.may_pad else _proposed(answer, counts, reply.rounds, server)
    reply.round_length_histogram = counts.whole_histogram(reply.rounds)
    if answer.shows(reply.rounds):
        reply.steps = [(step.tokens, len(step.text)) for step in answer.steps]
        accepted = Counter(step.tokens - 1 for step in answer.steps[1:])
        reply.round_length_histogram = [accepted[drafts] for drafts in range(max(accepted, default=0) + 1)]
    return reply


def _proposed(answer: Answer, counts: Counts, rounds: int, server: Server) -> int | None:
    """Without the drafts that the token limit had no room for, or that came after the answer's end."""
    limit = server.settings.max_new_tokens
    depth = server.depth
    is_near_limit = server.engine.drafts_past_limit and (depth is None or answer.tokens + depth >= limit)
    ends_on_draft = (counts.accepted or 0) > answer.tokens - 1 - rounds
    if not counts.proposed or not (is_near_limit or ends_on_draft):
        return counts.proposed
    if not answer.shows(rounds):
        return None

    always_full = depth and not server.identity.tree and counts.proposed == depth * rounds
    proposed = []
    written = 1
    for step in answer.steps[1:]:
        drafts = depth if always_full else step.drafts
        if drafts is None:
            return None
        proposed.append(min(drafts, limit - written - 1))
        written += step.tokens
    if ends_on_draft and answer.finish_reason != "length":  # that draft counts as the target's own token
        proposed[-1] = answer.steps[-1].tokens - 1
    return sum(proposed)
