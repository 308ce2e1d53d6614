"""Conversations of the corpus, joined for a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.base import Head
from mtpsim.heads.unrolling import Sequences
from mtpsim.targets.model import Model
from mtpsim.training.conversation import GIVEN, Conversation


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
        keys, values = (joined("keys"), joined("values")) if design.reads else (None, None)
        chosen = None if not design.reads or conversations[0].chosen is None else joined("chosen", torch.int32)
        hidden = (joined("hidden"), joined("hidden_sizes")) if design.inputs else (None, None)
        text = Sequences(lengths, target.runner.embed(tokens.tolist()), joined("states"), keys, values, chosen, *hidden)
        return cls(text, tokens, functional.pad(joined("roles", torch.uint8), (0, 2), value=GIVEN))
