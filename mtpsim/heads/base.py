"""The interface of a head architecture. A subclass needs only `__init__` and `step`; the rest has defaults.

Step i of a round that starts at position t (the last that the target has run):

    input     the target's state h[t] if i = 0, else the head's last output; and the token x[t+1+i]
    position  t + 1 + i
    output    a guess at h[t+1+i], which the target's output layer turns into a draft of x[t+2+i]
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from mtpsim.heads.options import Options
from mtpsim.policy import MAX_DEPTH
from mtpsim.targets.base import KVHead
from mtpsim.targets.model import Model
from mtpsim.targets.rotary import rotated

if TYPE_CHECKING:
    from mtpsim.heads.steppers import Stepper
    from mtpsim.heads.store import StoredHead
    from mtpsim.heads.unrolling import Sequences, Unrolling
    from mtpsim.heads.vocabulary import DraftVocabulary
    from mtpsim.training.conversation import Conversation
    from mtpsim.training.objective import Objective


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


class Offer(NamedTuple):
    """What a new head is designed from."""

    design: Design  # with all that the corpus holds: the KV heads that copy best, and some layers' hidden states
    options: Options
    target: Model


@dataclass(frozen=True)
class Step:
    """One draft step of several rounds at once. Each tensor has a row for each round."""

    index: int  # from 0
    states: Tensor  # [rounds, width]: the target's final state at step 0, and later the head's last output
    embeddings: Tensor  # [rounds, width]: of the token that follows those states
    target_states: Tensor  # [rounds, width]: the states of step 0
    hidden: Tensor | None  # [rounds, layers, width]: at the position of step 0, each at unit size
    # Queries [rounds, a multiple of the KV heads read, head size], not rotated, to [rounds, all their heads' values].
    attend: Callable[[Tensor], Tensor]


class Head(nn.Module):
    hidden_layers: ClassVar[Sequence[int]] = ()  # what `step.hidden` is to hold, numbered as in Needs
    reads_cache: ClassVar[bool] = False  # whether it calls `step.attend`
    design_type: ClassVar[type[Design]] = Design
    flags: ClassVar[Sequence[str]] = ()  # the design flags of `train` that it takes
    keeps_vocabulary: ClassVar[bool] = False  # when it is continued

    vocabulary: Tensor  # its common tokens; those of the context are added when it drafts
    key_order: Tensor  # [KV heads, head size]; with `frequencies`, each KV head's Rotation
    frequencies: Tensor  # [KV heads, head size / 2]

    def __init__(self, design: Any) -> None:
        super().__init__()
        self.design, heads = design, design.kv_head_count
        self.register_buffer("vocabulary", torch.zeros(design.vocabulary_size, dtype=torch.long))
        self.register_buffer("key_order", torch.arange(design.head_size).repeat(heads, 1))
        self.register_buffer("frequencies", torch.zeros(heads, design.head_size // 2))

    def step(self, step: Step) -> Tensor:
        """A guess at the target's next final state, [rounds, width]. Training, replay and decoding all call this."""
        raise NotImplementedError

    # Making one

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        """With its usual values filled in, or those of the design that it continues. It refuses what does not fit."""
        return options

    @classmethod
    def design_for(cls, offer: Offer) -> Design:
        design = offer.design
        reads, inputs = design.reads if cls.reads_cache else (), design.inputs if cls.hidden_layers else ()
        return msgspec.structs.replace(design, reads=reads, inputs=inputs, blocks=offer.options.blocks or 1)

    def initialise(self, target: Model, conversations: Sequence["Conversation"]) -> None:
        """Set the starting weights, if those of `__init__` will not do. torch's random numbers are seeded."""

    # Training it

    @property
    def own_output(self) -> Tensor | None:
        """[vocabulary, width], if it does not draft through the target's output layer."""
        return None

    def unroll(self, text: "Sequences", starts: Tensor) -> "Unrolling":
        from mtpsim.heads.unrolling import Unrolling

        return Unrolling(self, text, starts)

    def loss(self, objective: "Objective") -> Tensor:
        return objective.unrolled(self, objective.steps)

    def after_update(self, steps: int) -> None:
        """Called after each step of the optimiser, with the number of draft steps that the recipe unrolled."""

    # Drafting with it

    @property
    def deepest(self) -> int:
        return MAX_DEPTH

    @classmethod
    def stepper(cls, stored: "StoredHead", target: Model) -> "Stepper":
        """An architecture may offer faster draft steps than torch's."""
        from mtpsim.heads.steppers import OneByOne, TorchStepper

        head = stored.module().to(target.device)
        return OneByOne(lambda context: TorchStepper(head))

    @classmethod
    def draft_vocabulary(
        cls, tensors: Mapping[str, Tensor], target: Model, usual: "type[DraftVocabulary]"
    ) -> "DraftVocabulary":
        """What scores its guesses, given its stored tensors. `usual` is the class that suits the caller."""
        return usual(target, tensors["vocabulary"].tolist())

    # Reading the target's cache

    def ordered(self, keys: Tensor) -> Tensor:
        """The target's keys [positions, KV heads, head size], with each rotary pair half a head apart."""
        return keys.gather(2, self.key_order.expand_as(keys))

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Queries or `ordered` keys, each rotated as the keys of its KV head are."""
        return rotated(heads, positions, self.frequencies)
