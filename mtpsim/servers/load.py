"""Sending all the prompts at one concurrency, and keeping the replies."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, pairwise, takewhile
from pathlib import Path
from queue import Queue
from threading import Event, Thread
from typing import NamedTuple

import msgspec

from mtpsim.errors import MtpsimError, notice
from mtpsim.files import digest, read_versioned, replacing, write_bytes, write_json
from mtpsim.prompts.prompt import Prompt, copies_before
from mtpsim.results.loops import loops
from mtpsim.servers.engines import WRITTEN, Engine
from mtpsim.servers.replies import Counts, Reply
from mtpsim.settings import Settings

FORMAT = 1
WAVES = 3  # prompts are sent again until each connection has had so many, or it would never be under full load
COUNTER_LAG_SECONDS, ATTEMPTS = 2, 3
PROBE_TOKENS = 32
WORD = re.compile(r" ?[A-Za-z\u00c0-\u052f]+|\s+|.", re.DOTALL)  # these stand in for tokens


class Level(NamedTuple):
    concurrency: int
    seconds: float
    counts: Counts | None  # from the server's counters, if nothing else used it meanwhile


def requests_at(concurrency: int, prompts: int) -> int:
    return prompts if concurrency == 1 else prompts * -(-WAVES * concurrency // prompts)


def replies_in(path: Path) -> Iterator[Reply]:
    """Up to a line that a kill cut short."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from (
            msgspec.json.decode(line, type=Reply) for line in takewhile(lambda line: line.endswith(b"\n"), file)
        )


def _mark_loops(path: Path) -> None:
    """Only once the clock has stopped, since it would hold up the requests."""
    with replacing(path) as partial, partial.open("wb") as file:
        for reply in replies_in(path):
            words = WORD.findall(reply.text)
            reply.loops = loops([hash(word) for word in words], words, reply.stop == "limit")
            file.write(msgspec.json.encode(reply) + b"\n")


def _seeds(prompts: Sequence[Prompt], seed: int) -> list[int]:
    """With one seed for all, a server would flip the same coins for every prompt, and luck would not average out."""
    texts = [prompt.texts for prompt in prompts]
    return [int(digest([seed, *pair]), 16) % 2**31 for pair in zip(texts, copies_before(texts), strict=True)]


class Sender:
    def __init__(self, engine: Engine, prompts: Sequence[Prompt], settings: Settings, drafts: bool) -> None:
        """`drafts` is whether the server should be drafting."""
        self._engine, self._prompts, self._settings, self._drafts = engine, prompts, settings, drafts
        self._seeds = _seeds(prompts, settings.seed)
        self._uses_counters = self._is_probed = False

    def level(self, concurrency: int, path: Path, on_reply: Callable[[], object]) -> Level:
        """Its replies go to `path`. After a kill, one at a time goes on, and any higher concurrency starts again."""
        if not (about := path.with_suffix(".json")).exists():
            self._probe()
            kept = list(replies_in(path)) if concurrency == 1 else []
            write_bytes(path, msgspec.json.Encoder().encode_lines(kept))
            before, started = None if kept else self._counters(), time.perf_counter()
            seconds, tokens = sum(reply.seconds for reply in kept), 0
            with path.open("ab") as file:
                for reply in self._replies(concurrency, len(kept)):
                    file.write(msgspec.json.encode(reply) + b"\n")
                    file.flush()
                    seconds, tokens = seconds + reply.seconds, tokens + reply.new_tokens
                    on_reply()
            seconds = seconds if concurrency == 1 else time.perf_counter() - started
            counts = before and self._since(before, tokens)
            if self._uses_counters and concurrency > 1 and not counts:
                notice(f"Other requests reached the server, so acceptance at concurrency {concurrency} is left empty.")
            _mark_loops(path)
            write_json(about, {"format": FORMAT, "level": Level(concurrency, seconds, counts or None)})
        return msgspec.convert(read_versioned(about, FORMAT)["level"], Level)

    def _counters(self) -> Counter[str | int] | None:
        return self._engine.counters() if self._drafts else None

    def _probe(self) -> None:
        """A text that any drafter can draft for warms the server up, and shows where its figures come from."""
        if self._is_probed:
            return
        engine, before = self._engine, self._counters()
        text = Prompt("Repeat this list, and then go on with it: " + "one, two, three, four, five, six, " * 4)
        reply = self._send(text, "a first short request", replace(self._settings, max_new_tokens=PROBE_TOKENS))
        has_drafter = reply.rounds is not None or engine.says_it_drafts()
        if not self._drafts and has_drafter:
            raise MtpsimError(
                f"{engine.client.address} is drafting, so it is no baseline; give a server without a drafter"
            )
        if self._drafts and not has_drafter:
            if before is None and engine.counters() is None:
                raise MtpsimError(
                    f"{engine.client.address} is not drafting, or gives no figures of it; {engine.how_to_draft}"
                )
            self._uses_counters = True
            if (counts := self._since(before or Counter(), reply.new_tokens)) and not counts.proposed:
                raise MtpsimError(f"{engine.client.address} is not drafting; {engine.how_to_draft}")
        self._is_probed = True

    def _since(self, before: Counter[str | int], tokens: int) -> Counts | None:
        """What the counters have gained, if that is from these tokens alone."""
        deadline = time.monotonic() + COUNTER_LAG_SECONDS
        expected = before[WRITTEN] + tokens
        while (now := self._counters() or Counter())[WRITTEN] < expected and time.monotonic() < deadline:
            time.sleep(0.05)
        now.subtract(before)
        if now[WRITTEN] != tokens:
            return None
        passed = [now["drafts"], *(now[at] for at in takewhile(now.__contains__, count())), 0]
        histogram = [more - less for more, less in pairwise(passed)] if len(passed) > 2 else None
        return Counts(now["drafts"], now["accepted_tokens"], now["draft_tokens"], histogram)

    def _send(self, prompt: Prompt, origin: str | None, settings: Settings) -> Reply:
        try:
            return self._engine.complete(prompt, settings)
        except MtpsimError as error:
            raise MtpsimError(f"at {origin}: {error}, and the same command goes on") from error
        except (KeyError, TypeError, AttributeError) as error:
            raise MtpsimError(
                f"at {origin}: the reply is not in {self._engine.name}'s form ({error!r}); "
                "give the engine's own address"
            ) from error

    def _reply(self, index: int, concurrency: int) -> Reply:
        index %= len(self._prompts)
        prompt, settings = self._prompts[index], replace(self._settings, seed=self._seeds[index])
        for _ in range(ATTEMPTS):
            before = self._counters() if self._uses_counters and concurrency == 1 else None
            reply = self._send(prompt, prompt.origin, settings)
            if before is None:
                break
            if counts := self._since(before, reply.new_tokens):
                reply.count(counts)
                break
        else:
            raise MtpsimError(
                f"other requests keep reaching {self._engine.client.address}, and its counters mix them with ours; "
                f"stop them, or {self._engine.how_to_draft}"
            )
        if reply.rounds is None and not self._uses_counters:  # nothing was drafted for it
            reply.count(Counts(None, 0, 0))
        reply.concurrency, reply.prompt_index = concurrency, index
        reply.prompt, reply.category = prompt.text, prompt.category
        return reply

    def _replies(self, concurrency: int, first: int) -> Iterator[Reply]:
        """As they end. The threads are daemons, so that Ctrl-C need not wait for a server."""
        indices = range(first, requests_at(concurrency, len(self._prompts)))
        done = Queue[Reply | Exception]()
        stopped = Event()
        waiting = iter(indices)

        def work() -> None:
            try:
                for index in takewhile(lambda _: not stopped.is_set(), waiting):
                    done.put(self._reply(index, concurrency))
            except Exception as error:
                done.put(error)

        for _ in range(concurrency):
            Thread(target=work, daemon=True).start()
        try:
            for _ in indices:
                if isinstance(result := done.get(), Exception):
                    raise result
                yield result
        finally:
            stopped.set()
