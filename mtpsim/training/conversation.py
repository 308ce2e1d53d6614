"""One conversation of the corpus: its text, which is small, and the target's states and cache, which are not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
from torch import Tensor

from mtpsim.engine.drafter import Needs
from mtpsim.targets.base import KVHead

# Where a token comes from: a template or opener, the target as the user, the target as itself, or a document.
GIVEN, ASKED, ANSWERED, READ = range(4)


class Text(msgspec.Struct, frozen=True):
    index: int  # in the corpus. Held-out prompts count down from -1.
    kind: str
    tokens: list[int]
    roles: bytes  # one for each token


@dataclass(frozen=True)
class Conversation:
    tokens: Tensor  # [length]
    roles: Tensor  # [length]
    holds: Needs  # the layers and KV heads that the rest comes from
    states: Tensor  # [length, width]
    hidden: Tensor  # [length, layers, width], each at unit size
    keys: Tensor  # [length, KV heads, head size]
    values: Tensor
    hidden_sizes: Tensor | None = None  # [length, layers], which `hidden` has been divided by
    chosen: Tensor | None = None  # [length, KV heads, top k]: the top-k indices, if the target has an indexer

    @property
    def kv_heads(self) -> Sequence[KVHead]:
        return self.holds.kv_heads

    def narrowed(self, needs: Needs) -> "Conversation":
        layers = [list(self.holds.hidden_layers).index(layer) for layer in needs.hidden_layers]
        heads = [list(self.holds.kv_heads).index(head) for head in needs.kv_heads]
        return replace(
            self,
            holds=needs,
            hidden=self.hidden[:, layers],
            hidden_sizes=None if self.hidden_sizes is None else self.hidden_sizes[:, layers],
            keys=self.keys[:, heads],
            values=self.values[:, heads],
            chosen=None if self.chosen is None else self.chosen[:, heads],
        )


def count_tokens(conversations: Sequence[Conversation] | Sequence[Text]) -> int:
    return sum(len(talk.tokens) for talk in conversations)
