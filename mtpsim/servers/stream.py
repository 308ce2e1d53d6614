"""An answer as it streams in, with the fields that vLLM 0.36, SGLang 1.0.1 and llama-server give."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Struct

from mtpsim.servers.client import Fields, PassingError

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Counts(NamedTuple):
    """As an engine gives them. None is what it does not give."""

    steps: int | None  # verifying passes. Those that had no draft may be left out.
    accepted: int | None  # these may include drafts that the end of the answer cut off
    proposed: int | None
    histogram: Sequence[int] | None = None  # of steps, by their accepted drafts

    def rounds(self, tokens: int) -> int:
        """For so many tokens after the first. A step with no draft is a round too."""
        return min(tokens, max(self.steps or 0, 0 if self.accepted is None else tokens - self.accepted))

    def whole_histogram(self, rounds: int) -> list[int] | None:
        if not self.histogram:
            return None
        return [max(0, rounds - sum(self.histogram[1:])), *self.histogram[1:]]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    function: Function | None = None


class Message(Struct):
    reasoning: str | None = None
    reasoning_content: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] | None = None

    @property
    def text(self) -> str:
        parts = [self.reasoning or self.reasoning_content, self.content]
        for call in self.tool_calls or ():
            if call.function:
                parts += [call.function.name, call.function.arguments]
        return "".join(filter(None, parts))


class Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None


class VllmCounts(Struct):
    num_spec_steps: Count
    num_accepted_draft_tokens: Count
    num_draft_tokens: Count
    acceptance_histogram: list[Count] | None = None

    @property
    def counts(self) -> Counts:
        return Counts(
            self.num_spec_steps, self.num_accepted_draft_tokens, self.num_draft_tokens, self.acceptance_histogram
        )


class VllmMetrics(Struct):
    speculative_decoding: VllmCounts | None = None


class SglangFinish(Struct):
    type: str


class SglangMeta(Struct):
    """Its releases have had three names for the drafts, and two for the histogram."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    finish_reason: SglangFinish | None = None
    spec_verify_ct: Count | None = None
    spec_num_proposed_drafts: Count | None = None
    spec_proposed_drafts: Count | None = None
    spec_draft_token_num: Count | None = None
    spec_correct_drafts_histogram: list[Count] | None = None
    spec_accept_histogram: list[Count] | None = None

    @property
    def counts(self) -> Counts | None:
        if not self.spec_verify_ct:
            return None
        proposed = self.spec_num_proposed_drafts or self.spec_proposed_drafts or self.spec_draft_token_num
        histogram = self.spec_correct_drafts_histogram or self.spec_accept_histogram
        accepted = sum(drafts * steps for drafts, steps in enumerate(histogram)) if histogram else None
        return Counts(self.spec_verify_ct, accepted, proposed, histogram)


class SglangExtension(Struct):
    spec_tokens_details: SglangMeta | None = None


class LlamaTimings(Struct):
    """The totals so far. They include all of the round that the latest token belongs to."""

    predicted_n: Count | None = None
    draft_n: Count = 0
    draft_n_accepted: Count = 0


class Choice(Struct):
    text: str | None = None
    delta: Message | None = None
    message: Message | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    meta_info: SglangMeta | None = None


class Chunk(Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    system_fingerprint: str | None = None
    prompt_token_ids: list[int] | None = None
    metrics: VllmMetrics | None = None
    sglext: SglangExtension | None = None
    timings: LlamaTimings | None = None
    text: str | None = None  # this and the next are from SGLang's own API
    meta_info: SglangMeta | None = None


@dataclass(slots=True)
class Step:
    """What one pass of the target emitted, unless the stream has run several together."""

    text: str
    tokens: int
    drafts: int | None = None
    token_ids: Sequence[int] = ()


@dataclass
class Answer:
    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    seconds: float = 0.0
    first_token_seconds: float | None = None
    longest_pause: float = 0.0  # in seconds, before a chunk
    prompt_tokens: int | None = None
    counts: Counts | None = None
    steps: list[Step] = field(default_factory=list)  # empty if the stream does not count its tokens as it goes
    pieces: int = 0  # chunks that had text
    fingerprint: str | None = None
    prompt_token_ids: Sequence[int] = ()

    def shows(self, rounds: int) -> bool:
        """Whether its steps are the prefill and then each of so many rounds."""
        lengths = [step.tokens for step in self.steps]
        return len(lengths) == 1 + rounds and lengths[0] == 1 and sum(lengths) == self.tokens


def read_answer(objects: Iterable[Fields], is_cumulative: bool = False) -> Answer:
    """The clock runs from before the first object is asked for. If `is_cumulative`, each has all the text so far."""
    reader = _Reader(is_cumulative)
    for fields in objects:
        reader.add(msgspec.convert(fields, Chunk, strict=False))
    return reader.finish()


class _Reader:
    def __init__(self, is_cumulative: bool) -> None:
        self._is_cumulative = is_cumulative
        self._started = time.perf_counter()
        self._last_heard = self._started
        self._answer = Answer()
        self._pieces: list[str] = []
        self._characters = 0
        self._timings = LlamaTimings()

    def add(self, chunk: Chunk) -> None:
        answer = self._answer
        now = time.perf_counter()
        answer.longest_pause = max(answer.longest_pause, now - self._last_heard)
        self._last_heard = now

        choice = chunk.choices[0] if chunk.choices else Choice()
        message = choice.delta or choice.message
        piece = chunk.text or choice.text or (message.text if message else "")
        if self._is_cumulative:
            piece = piece[self._characters :]
        if piece:
            self._pieces.append(piece)
            self._characters += len(piece)

        meta = chunk.meta_info or choice.meta_info
        usage = chunk.usage or chunk.meta_info
        if chunk.timings:
            self._add_llama_token(chunk.timings)
        elif usage and not self._timings.predicted_n and (usage.completion_tokens or 0) > answer.tokens:
            answer.steps.append(Step("", (usage.completion_tokens or 0) - answer.tokens, None, choice.token_ids or ()))
        if usage and usage.completion_tokens is not None:
            answer.tokens = usage.completion_tokens
            answer.prompt_tokens = usage.prompt_tokens or answer.prompt_tokens
        if answer.steps:
            answer.steps[-1].text += piece
        has_begun = piece or (chunk.choices and answer.steps)  # a token may have no text to show
        if has_begun and answer.first_token_seconds is None and not choice.message:
            answer.first_token_seconds = now - self._started

        if meta and meta.finish_reason:
            answer.finish_reason = meta.finish_reason.type
        answer.finish_reason = choice.finish_reason or answer.finish_reason
        answer.fingerprint = chunk.system_fingerprint or answer.fingerprint
        answer.prompt_token_ids = chunk.prompt_token_ids or choice.prompt_token_ids or answer.prompt_token_ids
        vllm = chunk.metrics and chunk.metrics.speculative_decoding
        if given := vllm or meta or (chunk.sglext and chunk.sglext.spec_tokens_details):
            answer.counts = given.counts or answer.counts

    def _add_llama_token(self, now: LlamaTimings) -> None:
        """It sends a chunk for each token. A new round shows as new drafts, or as a token beyond those accepted."""
        steps = self._answer.steps
        tokens = (now.predicted_n or 0) - (self._timings.predicted_n or 0)
        drafts = now.draft_n - self._timings.draft_n
        self._timings = now
        if drafts or (now.predicted_n or 0) - now.draft_n_accepted > len(steps):
            steps.append(Step("", tokens, drafts))
        elif steps:
            steps[-1].tokens += tokens
        if now.draft_n:
            self._answer.counts = Counts(len(steps) - 1, now.draft_n_accepted, now.draft_n)

    def finish(self) -> Answer:
        answer = self._answer
        answer.seconds = time.perf_counter() - self._started
        if answer.finish_reason in (None, "abort", "error"):
            raise PassingError("the reply was cut off")
        if self._pieces and not answer.tokens:
            raise PassingError("the reply ended without a count of its tokens")
        answer.pieces = len(self._pieces)
        answer.text = well_formed("".join(self._pieces))
        return answer


def well_formed(text: str) -> str:
    """JSON can carry half of a surrogate pair, and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
