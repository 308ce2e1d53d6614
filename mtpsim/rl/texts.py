"""The policy's recent text, taken from the batches that the trainer passes through it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mtpsim.engine.drafter import Needs
from mtpsim.errors import MtpsimError, notice
from mtpsim.prompts.prompt import Prompt
from mtpsim.targets.model import Model
from mtpsim.training.conversation import ANSWERED, GIVEN, Conversation, Text
from mtpsim.training.corpus import WIDEST_BATCH
from mtpsim.training.scripts import Given, Script
from mtpsim.training.turns import Gap
from mtpsim.training.writer import Writer

IGNORED = -100  # transformers' label for a token that is not trained on
WATCHED = ("input_ids", "attention_mask", "labels", "position_ids")
MOST_TOKENS = 32_768  # of one step's text
MOST_BATCHES = 1024  # a trainer that raises leaves the hook on its model
LEAST_WRITTEN = 2  # a round needs a token of the policy's own, and one to draft


class RecentText:
    """The batches since the last `clear`."""

    def __init__(self, module: torch.nn.Module, measured: Sequence[Prompt], has_rollouts: bool) -> None:
        self._batches = deque[dict[str, Tensor]](maxlen=MOST_BATCHES)
        self._has_seen_any = False
        self._measured = measured
        self._has_rollouts = has_rollouts
        self._has_warned = False
        self.hook = module.register_forward_pre_hook(self._watch, with_kwargs=True)

    def _watch(self, module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Passes that generate, evaluate or only score are not in training mode, or have no gradients."""
        given = dict(zip(WATCHED[:1], arguments, strict=False)) | keywords
        if module.training and torch.is_grad_enabled() and given.get("input_ids") is not None:
            self._has_seen_any = True
            self._batches.append({name: given[name] for name in WATCHED if isinstance(given.get(name), Tensor)})

    def require_any(self) -> None:
        if not self._has_seen_any:
            raise MtpsimError("this trainer passes no input_ids through the policy; leave out online=True")

    def clear(self) -> None:
        self._batches.clear()

    def conversations(self, policy: Model, needs: Needs, temperature: float, seed: int) -> list[Conversation]:
        """With the states of the policy as it stands. If they are no rollouts, it first writes its own answers."""
        writer = Writer(policy, needs, seed)
        texts = list(self._texts(policy))
        if self._has_rollouts:
            read = [(text, writer.read(text)) for text in texts]
        else:
            written = writer.write((_script(text, temperature) for text in texts), WIDEST_BATCH, lambda _: True)
            read = [(text, states) for text, states in written if states and _has_rounds(text)]
        return [
            Conversation(torch.tensor(text.tokens), torch.tensor(list(text.roles), dtype=torch.uint8), needs, **states)
            for text, states in read
        ]

    def _texts(self, policy: Model) -> Iterator[Text]:
        tokenizer = policy.tokenizer
        measured = {tokenizer.decode(tokenizer.encode(prompt.text)).strip() for prompt in self._measured}
        room = MOST_TOKENS
        sequences = (sequence for batch in self._batches for sequence in _sequences_in(batch))
        for index, (tokens, roles) in enumerate(sequences):
            length = min(room, policy.checkpoint.window)
            text = Text(index, "policy", tokens[:length], roles[:length])
            if not _has_rounds(text):
                continue
            spelt = tokenizer.decode(tokens)
            if not any(prompt in spelt for prompt in measured):
                room -= len(text.tokens)
                yield text
            elif not self._has_warned:
                self._has_warned = True
                notice("The policy trains on some of the measured prompts. The online heads leave those out.")


def _sequences_in(batch: dict[str, Tensor]) -> Iterator[tuple[list[int], bytes]]:
    """Tokens and their roles, without padding. A packed row is split where its positions start again."""
    ids = batch["input_ids"]
    mask = batch.get("attention_mask")
    is_real = mask.bool() if mask is not None and mask.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)
    roles = torch.where(batch.get("labels", ids) == IGNORED, GIVEN, ANSWERED)
    positions = batch.get("position_ids", torch.ones_like(ids)).expand_as(ids)
    for row, real in enumerate(is_real):
        tokens = ids[row, real].tolist()
        starts = (positions[row, real] == 0).nonzero()[:, 0].tolist()
        for start, end in pairwise(sorted({0, *starts, len(tokens)})):
            yield tokens[start:end], bytes([GIVEN, *roles[row, real][start + 1 : end].tolist()])


def _has_rounds(text: Text) -> bool:
    return bytes([ANSWERED] * LEAST_WRITTEN) in text.roles


def _script(text: Text, temperature: float) -> Script:
    """The policy answers a text's prompt, or goes on from its middle if it is trained on all of it."""
    start = text.roles.index(ANSWERED)
    if start == 1:
        start = len(text.tokens) // 2
    gap = Gap(ANSWERED, temperature, least=LEAST_WRITTEN, most=len(text.tokens) - start)
    return Script(text.index, text.kind, [Given(GIVEN, text.tokens[:start]), gap])
