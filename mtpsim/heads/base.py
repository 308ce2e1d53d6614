"""The one class of a head, whoever trained it. A subclass needs only `__init__` and `step`; the rest has defaults.

Step i of a round that starts at position t (the last that the target has run):

    input     the target's state h[t] if i = 0, else the head's last output; and the token x[t+1+i]
    position  t + 1 + i
    output    a draft hidden state in the place of h[t+1+i], which an output layer turns into a draft of x[t+2+i]
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from mtpsim.heads.caches import RoundsCache
from mtpsim.heads.options import Options
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.heads.vocabulary import DraftVocabulary
from mtpsim.policy import MAX_DEPTH
from mtpsim.targets.base import KVHead
from mtpsim.targets.model import Model
from mtpsim.targets.rotary import rotated

ROUNDS_AT_ONCE = 128  # bounds the memory of logits and attention masks
EVERY_ROW = slice(None)
TARGETS_CACHE = -1  # as a layer of `step.cache`: the KV heads that a design `reads`


class Design(msgspec.Struct, frozen=True, kw_only=True):
    """A head's sizes, as head.json stores them. An architecture may add fields."""

    kind: str
    width: int  # of the target's states
    vocabulary_size: int  # the common tokens that it may always draft
    head_size: int  # of the target's KV heads
    reads: tuple[KVHead, ...] = ()  # the KV heads of the target's cache that it attends to
    inputs: tuple[int, ...] = ()  # the layers whose incoming hidden states it takes in
    blocks: int = 1  # the draft steps that have weights of their own

    def __post_init__(self) -> None:
        if not 1 <= self.blocks <= MAX_DEPTH:
            raise ValueError("the parts of its design do not go together")

    @property
    def kv_head_count(self) -> int:
        return len(self.reads)


class HeadConfig(NamedTuple):
    """What a new head is designed from."""

    design: Design  # with all that the corpus holds: the KV heads that copy best, and some layers' hidden states
    options: Options
    target: Model


class Sequences(NamedTuple):
    """Several texts, joined end to end, with what a head reads of the target at each position."""

    lengths: Sequence[int]
    embeddings: Tensor  # [positions, width]: of the token that follows each position
    states: Tensor  # [positions, width]
    keys: Tensor | None = None  # [positions, KV heads, head size], from the target's cache, if the head reads it
    values: Tensor | None = None
    top_k_indices: Tensor | None = None  # [positions, KV heads, top k], by the target's indexer, within each sequence
    hidden: Tensor | None = None  # [positions, layers, width], for a head with more inputs than the final state
    hidden_sizes: Tensor | None = None  # [positions, layers], which `hidden` has been divided by

    @classmethod
    def joined(cls, parts: Sequence["Sequences"]) -> "Sequences":
        lengths = [length for part in parts for length in part.lengths]
        columns: list[Any] = list(zip(*parts, strict=True))[1:]
        tensors: list[Any] = [None if column[0] is None else torch.cat(column) for column in columns]
        return cls(lengths, *tensors)


class Sample(NamedTuple):
    """The start of the corpus, to which a new head may fit its starting weights."""

    text: Sequences
    starts: Tensor  # the positions that two tokens of the target's own follow
    kv_heads: Sequence[KVHead]  # those that the head reads, or else those that copy best
    keys: Tensor  # [positions, those KV heads, head size]
    state_sizes: Tensor  # [width]: the root mean square of each coordinate of the target's states
    layer_sizes: Tensor | None  # [layers]: the median of `hidden_sizes`


@dataclass(frozen=True)
class Step:
    """One draft step of several rounds at once. Each tensor has a row for each round.

    Step 0 of a head that `has_own_cache` has a row for every position that its cache lacks, and `rounds` picks those
    at which a round starts. It adds the keys and values of all rows to `cache`, and returns a row for each round.
    """

    index: int  # from 0
    states: Tensor  # [rounds, width]: the target's final state at step 0, and later the head's last output
    embeddings: Tensor  # [rounds, width]: of the token that follows those states
    target_states: Tensor  # [rounds, width]: the states of step 0
    hidden: Tensor | None  # [rounds, layers, width]: at the position of step 0, each at unit size
    # Queries [rounds, a multiple of the KV heads read, head size], not rotated, to [rounds, all their heads' values].
    attend: Callable[[Tensor], Tensor]

    # The rest serves the built-in architectures, and may change.
    hidden_sizes: Tensor | None = None  # [rounds, layers], which `hidden` has been divided by
    positions: Tensor = None  # type: ignore[assignment]  # [rounds]: of the token in `embeddings`
    rounds: Tensor | slice = None  # type: ignore[assignment]
    cache: RoundsCache = None  # type: ignore[assignment]

    @property
    def raw_hidden(self) -> Tensor:
        """[rounds, layers x width]: `hidden` as the target has it, side by side."""
        assert self.hidden is not None
        assert self.hidden_sizes is not None
        return (self.hidden * self.hidden_sizes[:, :, None]).flatten(1).to(self.states.dtype)


class StepOutput(NamedTuple):
    """For a head whose next step takes something else than what is scored."""

    draft_states: Tensor  # [rounds, width]
    carried: Tensor  # [rounds, ...]: the `states` of the next step
    confidence: Tensor | None = None  # [rounds]: the logit of the chance that the draft is accepted, to be trained too


class Head(nn.Module):
    hidden_layers: ClassVar[Sequence[int]] = ()  # what `step.hidden` is to hold, numbered as in Needs
    reads_cache: ClassVar[bool] = False  # whether it calls `step.attend`
    design_type: ClassVar[type[Design]] = Design
    scales_embeddings: ClassVar[bool] = False  # as the target does before its first layer, if it does
    input_dtype: torch.dtype = torch.float32  # of `step.states` and `step.embeddings`

    flags: ClassVar[Sequence[str]] = ()  # the design flags of `train` that it takes
    keeps_vocabulary: ClassVar[bool] = False  # when it is continued
    has_independent_steps: ClassVar[bool] = False  # then all learn from the first batch on, and from every position
    loss_decay: ClassVar[float] = 1.0  # each step's loss counts for this much of the one before
    round_share: ClassVar[float] = 1.0  # of a batch's positions, the share at which a round of training starts

    vocabulary: Tensor  # its common tokens; those of the context are added when it drafts
    key_order: Tensor  # [KV heads, head size]; with `frequencies`, each KV head's Rotation
    frequencies: Tensor  # [KV heads, head size / 2]

    def __init__(self, design: Any) -> None:
        super().__init__()
        self.design = design
        heads = design.kv_head_count
        with torch.device("cpu"):  # even in an outline, whose weights are on the meta device
            self.register_buffer("vocabulary", torch.zeros(design.vocabulary_size, dtype=torch.long))
            self.register_buffer("key_order", torch.arange(design.head_size).repeat(heads, 1))
            self.register_buffer("frequencies", torch.zeros(heads, design.head_size // 2))

    def step(self, step: Step) -> Tensor | StepOutput:
        """The draft hidden states, [rounds, width]. Training, replay and decoding all call this."""
        raise NotImplementedError

    @property
    def has_own_cache(self) -> bool:
        return False

    # Making one

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        """With its usual values filled in, or those of the design that it continues. It refuses what does not fit."""
        return options

    @classmethod
    def design_for(cls, config: HeadConfig) -> Design:
        design = config.design
        reads = design.reads if cls.reads_cache else ()
        inputs = design.inputs if cls.hidden_layers else ()
        return msgspec.structs.replace(design, reads=reads, inputs=inputs, blocks=config.options.blocks or 1)

    def attach(self, target: Model) -> None:
        """Called before it is initialised or trained, for what it takes from the target and does not store."""

    def initialise(self, target: Model, sample: Sample) -> None:
        """Set the starting weights, if those of `__init__` will not do. torch's random numbers are seeded."""

    # Training it

    @property
    def own_output(self) -> Tensor | None:
        """[vocabulary, width], if it does not draft through the target's output layer."""
        return None

    def after_update(self, steps: int) -> None:
        """Called after each step of the optimiser, with the number of draft steps that the recipe unrolled."""

    # Drafting with it

    @property
    def deepest(self) -> int:
        return MAX_DEPTH

    @property
    def rounds_at_once(self) -> int:
        """How many of one sequence a replay runs side by side."""
        return ROUNDS_AT_ONCE

    @classmethod
    def embed_for(cls, target: Model, tokens: Sequence[int]) -> Tensor:
        """[tokens, width], from the target's embedding matrix."""
        rows = target.runner.embed(tokens)
        return target.runner.embedding_scale * rows if cls.scales_embeddings else rows

    def cpu_stepper(self, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> Stepper | None:
        """Its steps on the CPU kernels, if they can run it. It is made from the stored tensors, in their precision."""
        return None

    def draft_vocabulary(
        self, tensors: Mapping[str, Tensor], target: Model, usual: type[DraftVocabulary]
    ) -> DraftVocabulary:
        """What scores its states, given its stored tensors. `usual` is the class that suits the caller."""
        return usual(target, tensors["vocabulary"].tolist())

    # Reading the target's cache

    def ordered(self, keys: Tensor) -> Tensor:
        """The target's keys [positions, KV heads, head size], with each rotary pair half a head apart."""
        return keys.gather(2, self.key_order.expand_as(keys))

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Queries or `ordered` keys, each rotated as the keys of its KV head are."""
        return rotated(heads, positions, self.frequencies)
