"""Conversations of the corpus, joined for a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.base import Head, Sample, Sequences
from mtpsim.targets.model import Model
from mtpsim.training.conversation import GIVEN, Conversation

SAMPLE_TOKENS = 40_000
SIZED_CONVERSATIONS = 64  # the sizes of the target's states are measured on this many


@dataclass(frozen=True)
class Batch:
    text: Sequences
    tokens: Tensor
    roles: Tensor  # with GIVEN after the end, so that looking a step ahead stays in bounds

    @classmethod
    def of(cls, conversations: Sequence[Conversation], head: Head, target: Model) -> "Batch":
        def joined(field: str, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.cat([getattr(talk, field) for talk in conversations]).to(target.device, dtype)

        design = head.design
        tokens = joined("tokens", torch.long)
        lengths = [len(talk.tokens) for talk in conversations]
        # A sequence's last state is paired with the next sequence's first token. No round starts there.
        text = Sequences(lengths, head.embed_for(target, tokens.roll(-1).tolist()), joined("states"))
        if design.reads:
            text = text._replace(keys=joined("keys"), values=joined("values"))
            if conversations[0].chosen is not None:
                text = text._replace(top_k_indices=joined("chosen", torch.int32))
        if design.inputs:
            text = text._replace(hidden=joined("hidden"), hidden_sizes=joined("hidden_sizes"))
        return cls(text, tokens, functional.pad(joined("roles", torch.uint8), (0, 2), value=GIVEN))


def sample_of(conversations: Sequence[Conversation], head: Head, target: Model) -> Sample:
    """The first conversations, as a new head takes them to fit its starting weights."""
    totals = accumulate((len(talk.tokens) for talk in conversations), initial=0)
    talks = [talk for talk, total in zip(conversations, totals, strict=False) if total < SAMPLE_TOKENS]
    batch = Batch.of(talks, head, target)
    is_written = batch.roles != GIVEN
    states = torch.cat([talk.states for talk in conversations[:SIZED_CONVERSATIONS]]).float()
    hidden_sizes = [talk.hidden_sizes for talk in conversations if talk.hidden_sizes is not None]
    return Sample(
        text=batch.text,
        starts=(is_written[1:-1] & is_written[2:]).nonzero()[:, 0],
        kv_heads=talks[0].kv_heads,
        keys=torch.cat([talk.keys for talk in talks]).to(target.device),
        state_sizes=states.square().mean(0).sqrt(),
        layer_sizes=torch.cat(hidden_sizes).median(0).values if hidden_sizes else None,
    )
