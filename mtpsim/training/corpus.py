"""The corpus: an endless row of conversations, written when they are first asked for and kept in the cache folder.

Their text stays there, so that every head gets the same. Their states can be dropped, and worked out again from it.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import torch
from safetensors.torch import load, save

from mtpsim.cache import ELSEWHERE, read_entry, write_entry
from mtpsim.engine.drafter import Needs
from mtpsim.files import digest, require_space, require_writable
from mtpsim.targets.model import Model
from mtpsim.training.conversation import Conversation, Text
from mtpsim.training.layers import usual_needs
from mtpsim.training.scripts import Script, Scripts
from mtpsim.training.writer import States, Writer

POOL_BYTES = 8 * 10**9
WIDEST_BATCH = 96
USUAL_TOKENS = 300  # of a conversation, until some are known


class Corpus:
    def __init__(
        self, model: Model, scripts: Scripts | None = None, needs: Sequence[Needs] = (), widest: int = WIDEST_BATCH
    ) -> None:
        """Its states hold what any built-in design reads, and `needs` too."""
        self._model = model
        self.scripts = scripts or Scripts(model)
        self._needs = needs
        self._widest = min(widest, WIDEST_BATCH)
        self.folder = model.checkpoint.cache_folder / "corpora" / self.scripts.cache_key
        self.on_pass: Callable[[], object] = lambda: None
        self.tokens_written = 0  # by this process
        self.seconds_writing = 0.0
        self._writing: Iterator[tuple[Text, States | None]] = iter(())
        self._ahead: dict[int, int | None] = {}  # the length of each conversation past the last one asked for
        self._asked = 0
        self._wanted = 0
        self._deadline = math.inf
        self._mean_length = float(USUAL_TOKENS)

    @cached_property
    def holds(self) -> Needs:
        parts = [usual_needs(self._model), Needs(kv_heads=self._model.checkpoint.last_kv_heads), *self._needs]
        layers = {layer for part in parts for layer in part.hidden_layers}
        return Needs(sorted(layers), sorted({head for part in parts for head in part.kv_heads}))

    @property
    def pool_tokens(self) -> int:
        """How many tokens' states are kept at once."""
        return POOL_BYTES // self._bytes_a_token

    def check_disk(self, tokens: int) -> None:
        require_writable(self._model.checkpoint.cache_folder, ELSEWHERE)
        held = sum(entry.stat().st_size for entry in self._states_folder.glob("*-*"))
        needed = min(tokens, int(1.2 * self.pool_tokens)) * self._bytes_a_token - held  # the writer runs ahead
        require_space(self.folder, needed, f"lower --tokens or --minutes, or {ELSEWHERE}")

    def held_out(self, count: int) -> list[Text]:
        """Prompts that no head trains on."""
        indices = range(-1, -count - 1, -1)
        if missing := [self.scripts.script(index) for index in indices if not self._stored(index)]:
            for written in self._writer.write(missing, self._widest, lambda _: True):
                self._keep(*written)
        return [text for index in indices if (text := self._stored(index))]

    def text(self, index: int, wanted: int, seconds: float = math.inf) -> Text | None:
        """Conversation `index`, or None if the seconds ran out before it began.

        Later ones are written beside it, up to about `wanted` tokens in all.
        """
        started = time.monotonic()
        self._asked = index
        self._wanted = wanted
        self._deadline = started + seconds
        self._ahead = {later: length for later, length in self._ahead.items() if later >= index}
        while (text := self._stored(index)) is None:
            if written := next(self._writing, None):
                self._keep(*written)
            elif self._go_on(0):
                self._ahead = {}
                self._writing = self._writer.write(self._upcoming(), self._widest, self._go_on)
            else:
                break
        self.seconds_writing += time.monotonic() - started
        return text

    def conversation(self, text: Text) -> Conversation:
        if data := read_entry(self._states_path(text)):
            states = load(data)
        else:
            write_entry(self._states_path(text), [save(states := self._writer.read(text))])
        tokens = torch.tensor(text.tokens)
        roles = torch.tensor(list(text.roles), dtype=torch.uint8)
        return Conversation(tokens, roles, self.holds, **states)

    def drop_states(self, text: Text) -> None:
        self._states_path(text).unlink(missing_ok=True)

    def first(self, tokens: int) -> Iterator[Conversation]:
        """The conversations that add up to so many tokens."""
        for index in itertools.count():
            if tokens <= 0 or (text := self.text(index, tokens)) is None:
                return
            tokens -= len(text.tokens)
            yield self.conversation(text)

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._model, self.holds, self.scripts.seed)

    @cached_property
    def _bytes_a_token(self) -> int:
        return 2 * self._model.checkpoint.values_kept(len(self.holds.kv_heads), len(self.holds.hidden_layers))

    @cached_property
    def _states_folder(self) -> Path:
        return self.folder / f"states-{digest(vars(self.holds))}"

    def _states_path(self, text: Text) -> Path:
        return self._states_folder / f"{text.index}-{digest(text.tokens)}"

    def _upcoming(self) -> Iterator[Script]:
        for index in itertools.count(self._asked):
            if index > self._asked and sum(n or self._mean_length for n in self._ahead.values()) >= self._wanted:
                return
            known = self._stored(index)
            self._ahead[index] = len(known.tokens) if known else None
            if not known:
                yield self.scripts.script(index)

    def _go_on(self, tokens: int) -> bool:
        if tokens:
            self.tokens_written += tokens
            self.on_pass()
        return self._deadline == math.inf or time.monotonic() < self._deadline

    def _stored(self, index: int) -> Text | None:
        data = read_entry(self.folder / "text" / str(index))
        return msgspec.msgpack.decode(data, type=Text) if data else None

    def _keep(self, text: Text, states: States | None) -> None:
        if self._stored(text.index):  # another process came first
            return
        if states:
            write_entry(self._states_path(text), [save(states)])
            self._ahead[text.index] = len(text.tokens)
            self._mean_length += (len(text.tokens) - self._mean_length) / 200
        write_entry(self.folder / "text" / str(text.index), [msgspec.msgpack.encode(text)])
