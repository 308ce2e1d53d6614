"""What decoding, drafting and training need from a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch


class Cache(Protocol):
    """The keys and values of one sequence."""

    @property
    def length(self) -> int: ...

    def truncate(self, length: int) -> None:
        """Forget every position from `length` on."""

    def read(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's keys (already rotated) and values, each [KV heads, length, head size].

        With latent attention, both are the one compressed vector and its rotary key.
        """

    def chosen(self, layer: int) -> torch.Tensor | None:
        """With sparse attention, the positions that the indexer chose at each position: [length, top k].

        Where fewer than k were there to choose, the rest lie outside 0..position.
        """


class Layers(NamedTuple):
    """Some layers of a cache, side by side."""

    keys: torch.Tensor  # [length, the layers' KV heads, head size]
    values: torch.Tensor
    chosen: torch.Tensor | None  # [length, layers, top k]


def read_layers(cache: Cache, layers: Sequence[int]) -> Layers:
    keys, values = (torch.cat(part).transpose(0, 1) for part in zip(*map(cache.read, layers), strict=True))
    chosen = [own for own in map(cache.chosen, layers) if own is not None]
    return Layers(keys, values, torch.stack(chosen, 1) if chosen else None)


class Pass(NamedTuple):
    states: torch.Tensor  # [tokens, width], after the final norm
    logits: np.ndarray  # [the last `scored` tokens, vocabulary], float32


class Runner(Protocol):
    device: torch.device

    def new_cache(self, capacity: int) -> Cache:
        """An empty cache with room for `capacity` positions."""

    def forward(self, tokens: Sequence[int], cache: Cache, scored: int) -> Pass:
        """Run `tokens` after what `cache` holds, and add them to it."""

    def forward_batch(self, batch: Sequence[tuple[Sequence[int], Cache]]) -> list[Pass]:
        """`forward` for several sequences, scoring the last token of each."""

    def score(self, states: torch.Tensor) -> np.ndarray:
        """The logits that go with some final states."""

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        """Rows of the embedding matrix, in float32."""

    def output_rows(self, tokens: Sequence[int]) -> torch.Tensor:
        """Rows of the output matrix, in float32."""


def check_truncation(cache: Cache, length: int) -> None:
    if not 0 <= length <= cache.length:
        raise ValueError(f"cannot truncate a cache of {cache.length} positions to {length}")
