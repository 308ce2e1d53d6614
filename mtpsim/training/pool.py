"""The order in which a stream of conversations is trained on, several times over, with few of them kept at once.

Time is counted in tokens written. A conversation stays for as long as it takes to write the pool's size. That span is
cut into a part for each epoch, and it is due at a random moment in each. So a corpus that is much smaller than the pool
is simply shuffled for each epoch, and a larger one is an even blend of first and later passes.
"""

import heapq
import random
from typing import NamedTuple

import msgspec

from mtpsim.files import digest
from mtpsim.training.conversation import GIVEN, Text


class Due(NamedTuple):
    time: float
    number: int  # the conversation's index, which settles ties
    epoch: int
    entered: float
    text: Text


class Pool(msgspec.Struct, kw_only=True):
    size: int
    epochs: int
    seed: int
    next_index: int  # of the conversation to add
    due: list[Due] = []  # a heap
    conversations: int = 0  # these three are of all that it has taken in
    tokens: int = 0  # which is also the time
    checksum: str = ""

    @property
    def has_room(self) -> bool:
        return not self.due or self.tokens <= self.due[0].time

    def add(self, text: Text, is_trained_on: bool = True) -> None:
        if is_trained_on and any(role != GIVEN for role in text.roles):  # a prompt may fill the window
            self._schedule(text, 0, self.tokens)
        self.next_index = text.index + 1
        self.tokens += len(text.tokens)
        self.conversations += 1
        self.checksum = digest([self.checksum, text.tokens])

    def take(self) -> tuple[Text, bool]:
        """The next to train on, and whether this is its last time."""
        due = heapq.heappop(self.due)
        if not (is_last := due.epoch + 1 == self.epochs):
            self._schedule(due.text, due.epoch + 1, due.entered)
        return due.text, is_last

    def _schedule(self, text: Text, epoch: int, entered: float) -> None:
        share = (epoch + random.Random(f"{self.seed} {text.index} {epoch}").random()) / self.epochs
        heapq.heappush(self.due, Due(entered + share * self.size, text.index, epoch, entered, text))
