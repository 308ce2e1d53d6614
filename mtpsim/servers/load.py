"""Sending prompts at one concurrency, and keeping the replies."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from queue import Queue
from statistics import fmean
from threading import Event, Thread

import msgspec
import psutil

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest, read_versioned, replacing, write_bytes, write_json
from mtpsim.prompts.prompt import Prompt, copies_before
from mtpsim.servers.counters import Counters, gained
from mtpsim.servers.engines import request_for
from mtpsim.servers.identity import ChangedError
from mtpsim.servers.replies import Reply, replies_in, reply_of
from mtpsim.servers.server import CONFIRMING_TOKENS, Server
from mtpsim.servers.stream import Counts
from mtpsim.servers.timeline import Span, Timeline, stalls

FORMAT = 2
WAVES = 3  # prompts are sent again until each connection has had so many, or it would never be under full load
MOST_PASSES = 3
CLEAN_SHARE = 0.98  # of a pass's tokens. With fewer undisturbed, it is made again.
LEAST_CLEAN_SHARE = 0.25  # with fewer, it gives no speed
MOST_OTHER_TRAFFIC = 0.1  # of our own tokens
SHARED = "other requests reached it meanwhile"
TICK_SECONDS = 0.01
LEAST_TICKS = 10  # to judge by
# If our threads wake this late on average, in seconds and as a share of a request's time, replies wait for us and
# the server for its next request. Ending one request and starting the next takes some twenty such wakings.
MOST_LAG_SECONDS = 0.005
MOST_LAG_SHARE = 0.0025
SWITCH_SECONDS = 0.5  # our threads wait for the network so often that Python need never interrupt one for another
SPARE_FILES = 16


class Resent(msgspec.Struct):
    prompt_index: int
    cause: str


class Level(msgspec.Struct, kw_only=True):
    concurrency: int
    seconds: float
    tokens_per_second: float | None
    untimed: str | None = None  # why it gives no speed
    concurrency_reached: int | None = None
    passes: int = 1
    resent: list[Resent] = []
    counts: Counts | None = None  # from the server's counters, if they hold our requests alone


def schedule(prompts: Sequence[Prompt], levels: Sequence[int], server: Server) -> dict[int, list[int]]:
    """The prompts to send at each concurrency, by index. A drafter that remembers never gets one twice."""
    if not server.identity.remembers:
        repeats = {level: 1 if level == 1 else math.ceil(WAVES * level / len(prompts)) for level in levels}
        return {level: [*range(len(prompts))] * repeats[level] for level in levels}

    copies = copies_before(prompt.texts for prompt in prompts)
    distinct = [index for index, before in enumerate(copies) if not before]
    needed = max(levels) if server.can_forget else sum(levels)
    if len(distinct) < needed:
        raise MtpsimError(
            f"the drafter of {server.address} remembers, so no prompt can be sent twice, and this --concurrency "
            f"needs {needed} different ones; give more prompts, and restart the server"
        )
    if len(distinct) < len(prompts):
        notice(f"The server's drafter remembers, so {len(prompts) - len(distinct)} repeated prompts are left out.")
    if server.can_forget or len(levels) == 1:
        return dict.fromkeys(levels, distinct)
    notice("The server's drafter remembers, so each concurrency gets its own share of the prompts.")
    shares: dict[int, list[int]] = {level: [] for level in levels}

    def fullness(level: int) -> tuple[bool, float]:
        """A level with idle connections comes first. The lowest gives the acceptance, so it needs many too."""
        return len(shares[level]) >= level, len(shares[level]) / math.sqrt(level)

    for index in distinct:  # in turn, so that each gets a like mix
        shares[min(levels, key=fullness)].append(index)
    return shares


def require_connections(count: int) -> None:
    """Each takes one of the files that a process may have open."""
    if sys.platform != "win32":
        import resource

        needed = count + psutil.Process().num_fds() + SPARE_FILES
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= allowed < needed:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most))
            except (ValueError, OSError) as error:
                raise MtpsimError(
                    f"concurrency {count} needs {needed} open files, and this process may have {allowed}; "
                    "raise `ulimit -n`, or lower --concurrency"
                ) from error


def _seeds(prompts: Sequence[Prompt], seed: int) -> list[int]:
    """With one seed for all, a server would flip the same coins for every prompt, and luck would not average out."""
    texts = [prompt.texts for prompt in prompts]
    return [int(digest([seed, *pair]), 16) % 2**31 for pair in zip(texts, copies_before(texts), strict=True)]


@dataclass
class Pass:
    """All of a level's requests, sent once."""

    spans: list[Span] = field(default_factory=list)  # in the order of the replies
    pauses: list[tuple[int, float]] = field(default_factory=list)  # each reply's prompt, and its longest pause
    lags: list[float] = field(default_factory=list)  # how late this process woke, at each tick
    resent: list[Resent] = field(default_factory=list)
    counts: Counts | None = None
    other_tokens: int = 0

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self.spans)

    @property
    def clean_share(self) -> float:
        return Timeline(self.spans).undisturbed_tokens / self.tokens if self.tokens else 1.0

    @property
    def stalled(self) -> list[Resent]:
        indices, pauses = zip(*self.pauses, strict=True)
        return [Resent(indices[at], _stall(pauses[at])) for at in stalls(pauses, Timeline(self.spans).seconds)]


def _stall(seconds: float) -> str:
    return f"it stalled for {seconds:.1f} seconds"


class Sender:
    def __init__(self, server: Server, prompts: Sequence[Prompt], on_reply: Callable[[], object]) -> None:
        self._server = server
        self._prompts = prompts
        self._on_reply = on_reply
        self._seeds = _seeds(prompts, server.settings.seed)

    def level(self, concurrency: int, indices: Sequence[int], path: Path) -> Level:
        """Its replies go to `path`. After a kill, one at a time goes on, and any higher concurrency starts again."""
        about = path.with_suffix(".json")
        if not about.exists():
            level = self._one_at_a_time(indices, path) if concurrency == 1 else self._many(concurrency, indices, path)
            write_json(about, {"format": FORMAT, "level": msgspec.to_builtins(level)})
        return msgspec.convert(read_versioned(about, FORMAT)["level"], Level)

    def _one_at_a_time(self, indices: Sequence[int], path: Path) -> Level:
        """A failed attempt and the wait after it hold up no other request, so they are simply not timed."""
        kept = list(replies_in(path))
        write_bytes(path, msgspec.json.Encoder().encode_lines(kept))
        sent = self._pass(1, indices[len(kept) :], path)
        if self._server.may_resend:
            self._resend_stalled(path)
        self._finish(path, set())

        replies = list(replies_in(path))
        seconds = sum(reply.seconds for reply in replies)
        tokens = sum(reply.new_tokens for reply in replies)
        is_shared = sum(reply.other_tokens for reply in replies) > MOST_OTHER_TRAFFIC * tokens
        return Level(
            concurrency=1,
            seconds=seconds,
            tokens_per_second=None if is_shared else tokens / seconds,
            untimed=SHARED if is_shared else None,
            concurrency_reached=1,
            resent=[Resent(reply.prompt_index, cause) for reply in replies for cause in reply.faults],
            counts=None if kept else sent.counts,
        )

    def _resend_stalled(self, path: Path) -> None:
        """A pause that comes again, such as a long prompt's prefill, is part of the request's time."""
        replies = list(replies_in(path))
        for line in stalls([reply.longest_pause for reply in replies], sum(reply.seconds for reply in replies)):
            first = replies[line]
            self._clear_memory()
            second, _ = self._reply(first.prompt_index, 1)
            if second.longest_pause < first.longest_pause / 2:
                second.faults = [*first.faults, _stall(first.longest_pause), *second.faults]
                second.other_tokens = first.other_tokens
                replies[line] = second
        write_bytes(path, msgspec.json.Encoder().encode_lines(replies))

    def _many(self, concurrency: int, indices: Sequence[int], path: Path) -> Level:
        """A failing request lightens the load on the others, so a pass that had one is made again.

        So is the first pass with a stall. If they come again, they are how the server bears this load.
        """
        passes: list[Pass] = []
        while True:
            write_bytes(path, b"")
            sent = self._pass(concurrency, indices, path, is_first=not passes)
            passes.append(sent)
            lacks_counts = self._server.uses_counters and sent.resent and not sent.counts
            is_clean = sent.clean_share >= CLEAN_SHARE and not lacks_counts
            is_first_stall = sent.stalled and not any(each.stalled for each in passes[:-1])
            if (is_clean and not is_first_stall) or len(passes) == MOST_PASSES or not self._server.may_resend:
                break
        resent = [attempt for each in passes for attempt in each.resent]
        if not sent.stalled:
            resent += [stall for each in passes if not each.resent for stall in each.stalled]
        timeline = Timeline(sent.spans)
        self._finish(path, {line for line, span in enumerate(sent.spans) if timeline.is_disturbed(span)})

        if self._server.uses_counters and not sent.counts:
            cause = "include attempts that failed" if sent.resent else "do not hold our requests alone"
            notice(f"The server's counters {cause}, so acceptance at concurrency {concurrency} is left empty.")
        untimed = self._why_untimed(sent)
        limits = (concurrency, timeline.concurrency_reached, self._server.identity.most_running)
        return Level(
            concurrency=concurrency,
            seconds=timeline.undisturbed_seconds,
            tokens_per_second=None if untimed else timeline.undisturbed_tokens / timeline.undisturbed_seconds,
            untimed=untimed,
            concurrency_reached=min(filter(None, limits)) if any(limits[1:]) else None,
            passes=len(passes),
            resent=resent,
            counts=sent.counts,
        )

    def _why_untimed(self, sent: Pass) -> str | None:
        if sent.other_tokens > MOST_OTHER_TRAFFIC * sent.tokens:
            return SHARED
        if sent.clean_share < LEAST_CLEAN_SHARE:
            return "requests kept failing"
        request_seconds = fmean(span.end - span.last_sent for span in sent.spans)
        if len(sent.lags) >= LEAST_TICKS and fmean(sent.lags) > max(MOST_LAG_SECONDS, MOST_LAG_SHARE * request_seconds):
            return "it streamed faster than this machine could read"
        return None

    def _clear_memory(self) -> None:
        server = self._server
        if server.can_forget and not server.engine.forget():
            raise MtpsimError(f"{server.address} would not empty its drafter's memory; let its other requests end")

    def _pass(self, concurrency: int, indices: Sequence[int], path: Path, is_first: bool = True) -> Pass:
        server = self._server
        self._clear_memory()
        before = server.engine.counters() if indices else None
        sent = Pass()
        with path.open("ab") as file:
            for reply, span in self._replies(concurrency, indices, sent.lags):
                sent.spans.append(span)
                sent.pauses.append((reply.prompt_index, reply.longest_pause))
                sent.resent += [Resent(reply.prompt_index, cause) for cause in reply.faults]
                if reply.faults and concurrency == 1:  # it may have come back as another server
                    server.confirm()
                if concurrency == 1 and before is not None:  # now, so that it is still known after a kill
                    earlier = sent.other_tokens
                    if not self._read_counters(sent, before):  # they have stopped, or started anew
                        before = None
                    reply.other_tokens = max(0, sent.other_tokens - earlier)
                file.write(msgspec.json.encode(reply) + b"\n")
                file.flush()
                if is_first:
                    self._on_reply()
        if concurrency > 1 and before is not None:
            self._read_counters(sent, before)
        return sent

    def _read_counters(self, sent: Pass, before: Counters) -> bool:
        """Note what they have gained in the pass so far, if they tell."""
        sent.counts = None
        if not (gain := gained(self._server.engine.counters, before, sent.tokens)):
            return False
        counts, surplus = gain
        if counts.proposed and not surplus:
            sent.counts = counts
        ours_too = len(sent.resent) * (self._server.settings.max_new_tokens + CONFIRMING_TOKENS)  # at most
        sent.other_tokens = max(0, surplus - ours_too)
        return True

    def _finish(self, path: Path, disturbed: set[int]) -> None:
        try:
            self._server.confirm()
        except ChangedError:
            path.unlink()  # nothing tells which of its replies came before the change
            raise
        settings = self._server.settings
        with replacing(path) as partial, partial.open("wb") as file:
            for line, reply in enumerate(replies_in(path)):
                prompt = self._prompts[reply.prompt_index].under(settings.system, {})
                reply.study_text(prompt.raw_text)
                reply.disturbed = line in disturbed
                file.write(msgspec.json.encode(reply) + b"\n")

    def _reply(self, index: int, concurrency: int) -> tuple[Reply, Span]:
        prompt = self._prompts[index]
        exchange = self._server.ask(prompt, self._seeds[index], is_alone=concurrency == 1)
        reply = reply_of(exchange, self._server)
        reply.concurrency = concurrency
        reply.prompt_index = index
        reply.prompt = prompt.text
        reply.opening = prompt.opening
        reply.category = prompt.category
        reply.request = request_for(prompt, self._server.settings)
        sent = exchange.last_sent
        first_token = None if reply.first_token_seconds is None else sent + reply.first_token_seconds
        return reply, Span(
            exchange.first_sent, sent, first_token, sent + reply.seconds, reply.new_tokens, bool(reply.faults)
        )

    def _replies(self, concurrency: int, indices: Sequence[int], lags: list[float]) -> Iterator[tuple[Reply, Span]]:
        """As they end. The threads are daemons, so that Ctrl-C need not wait for a server."""
        if concurrency == 1:
            yield from (self._reply(index, 1) for index in indices)
            return
        done = Queue[tuple[Reply, Span] | Exception]()
        started = Event()
        stopped = Event()
        waiting = iter(indices)

        def work() -> None:
            started.wait()
            try:
                for index in waiting:
                    if stopped.is_set():
                        return
                    done.put(self._reply(index, concurrency))
            except Exception as error:
                done.put(error)

        usual_switch = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            for _ in range(concurrency):
                Thread(target=work, daemon=True).start()
            started.set()
            for _ in indices:
                while done.empty():
                    asleep = time.perf_counter()
                    time.sleep(TICK_SECONDS)
                    lags.append(time.perf_counter() - asleep - TICK_SECONDS)
                if isinstance(result := done.get(), Exception):
                    raise result
                yield result
        finally:
            stopped.set()
            started.set()
            sys.setswitchinterval(usual_switch)
