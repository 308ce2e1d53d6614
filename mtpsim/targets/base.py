"""What decoding, drafting and training need from a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, Self

import torch
from torch.nn.functional import pad, rms_norm

from mtpsim.targets.logits import Logits
from mtpsim.targets.rotary import Rotation

EVERY_HEAD = slice(None)
KVHead = tuple[int, int]  # a layer, and one of its KV heads
# Of the tuned runner: float32 sums of the stored weights; a --dtype; or the int8 of draft-int8 or of a corpus.
Precision = Literal["exact", "bfloat16", "int8", "int4", "int8 weights", "int8 products"]


class Cache(Protocol):
    """The keys and values of one sequence."""

    @property
    def length(self) -> int: ...

    def copy(self) -> Self:
        """For another sequence to go on from."""

    def truncate(self, length: int) -> None:
        """Forget every position from `length` on."""

    def keep_path(self, first: int, rows: Sequence[int]) -> None:
        """After a tree's pass from position `first`: keep these ascending rows of it, as if they alone had been run."""

    def read(self, layer: int, heads: slice = EVERY_HEAD) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's keys (already rotated) and values, each [KV heads, length, head size].

        With latent attention, both are the one compressed vector and its rotary key.
        """

    def chosen(self, layer: int) -> torch.Tensor | None:
        """With sparse attention, the positions that the indexer chose at each position: [length, top k].

        Where fewer than k were there to choose, the rest lie outside 0..position.
        """

    def hidden_states(self, layer: int) -> torch.Tensor:
        """The residual stream that entered a layer, [length, width]. It keeps `Model.hidden_layers` only.

        The layer after the last is the final norm.
        """


class Heads(NamedTuple):
    """Some KV heads of a cache, side by side."""

    keys: torch.Tensor  # [length, KV heads, head size]
    values: torch.Tensor
    chosen: torch.Tensor | None  # [length, KV heads, top k]


def padded_to(size: int, heads: torch.Tensor) -> torch.Tensor:
    return heads if heads.shape[-1] == size else pad(heads, (0, size - heads.shape[-1]))


def read_heads(cache: Cache, heads: Sequence[KVHead], size: int, first: int = 0) -> Heads:
    """From position `first` on. Layers may differ in head size, so all are padded to `size`."""
    pairs = [cache.read(layer, slice(head, head + 1)) for layer, head in heads]
    keys, values = (
        torch.cat([padded_to(size, head[:, first:]) for head in part]).transpose(0, 1)
        for part in zip(*pairs, strict=True)
    )
    chosen = [positions[first:] for layer, _ in heads if (positions := cache.chosen(layer)) is not None]
    return Heads(keys, values, torch.stack(chosen, 1) if chosen else None)


def read_hidden_states(cache: Cache, layers: Sequence[int], first: int = 0) -> torch.Tensor | None:
    """[positions from `first`, layers, width], each at unit size."""
    if not layers:
        return None
    hidden = torch.stack([cache.hidden_states(layer)[first:] for layer in layers], 1)
    return rms_norm(hidden, hidden.shape[-1:], eps=1e-12)


def hidden_sizes(cache: Cache, layers: Sequence[int]) -> torch.Tensor | None:
    """[positions, layers]: what `read_hidden_states` divides by."""
    sizes = [cache.hidden_states(layer).square().mean(1).sqrt() for layer in layers]
    return torch.stack(sizes, 1) if sizes else None


class Feed(NamedTuple):
    """One sequence's part of a forward pass. The tokens run after what the cache holds, and are added to it.

    With `parents`, they are the last rows of a tree in which row i + 1 follows row `parents[i]`, and the cache ends in
    its other rows. Once the tree is whole, `cache.keep_path` must come next.
    """

    tokens: Sequence[int]
    cache: Cache
    scored: int = 1  # how many of the last tokens get logits
    parents: Sequence[int] = ()


class Pass(NamedTuple):
    states: torch.Tensor  # [tokens, width], after the final norm
    logits: Logits  # [the last `scored` tokens, vocabulary]


class Runner(ABC):
    device: torch.device
    embedding_scale: float  # by which the model multiplies a token's row before its first layer

    @abstractmethod
    def new_cache(self, capacity: int) -> Cache:
        """An empty cache with room for `capacity` positions."""

    @abstractmethod
    def forward_batch(self, feeds: Sequence[Feed]) -> list[Pass]:
        """The forward pass, of any number of sequences, each with its own prompt, chain or tree."""

    def forward(self, tokens: Sequence[int], cache: Cache, scored: int, parents: Sequence[int] = ()) -> Pass:
        """A batch of one."""
        return self.forward_batch([Feed(tokens, cache, scored, parents)])[0]

    @property
    def tree_obstacle(self) -> str | None:
        """Why it cannot run a tree, if it cannot."""
        return None

    @property
    def batch_obstacle(self) -> str | None:
        """Why it runs the sequences of a batch one after another, if it does."""
        return None

    @abstractmethod
    def score(self, states: torch.Tensor) -> Logits:
        """The logits that go with some final states."""

    @abstractmethod
    def rotations(self) -> list[Rotation]:
        """Of the keys of each layer that has a cache, padded to the largest head size."""

    @abstractmethod
    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        """Rows of the embedding matrix, in float32."""

    @abstractmethod
    def output_products(self, states: torch.Tensor) -> torch.Tensor:
        """Of some final states with the whole output matrix, in float32."""

    @abstractmethod
    def output_rows(self, tokens: Sequence[int]) -> torch.Tensor:
        """Rows of the output matrix, in float32."""


def check_truncation(cache: Cache, length: int) -> None:
    if not 0 <= length <= cache.length:
        raise ValueError(f"cannot truncate a cache of {cache.length} positions to {length}")


def ancestor_masks(parents: Sequence[int]) -> list[int]:
    """For each row of a tree, a bit for it and for each of its ancestors."""
    ancestors = [1]
    for row, parent in enumerate(parents, start=1):
        ancestors.append(ancestors[parent] | 1 << row)
    return ancestors


def quantise(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 values and the scale of each row, as heads are stored and as drafters read weights."""
    scales = matrix.abs().amax(1).clamp(min=1e-30) / 127
    return (matrix / scales[:, None]).round().to(torch.int8), scales
