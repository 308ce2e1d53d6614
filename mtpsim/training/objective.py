"""What a head is trained to lower, and what it is judged by."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.module import Head
from mtpsim.heads.unroll import Recorded, Unrolling
from mtpsim.targets.base import Runner
from mtpsim.training.products import linear
from mtpsim.training.recipe import Recipe
from mtpsim.training.scripts import ANSWERED, GIVEN
from mtpsim.training.writer import Conversation

JUDGED_DEPTH = 5


@dataclass(frozen=True)
class Batch:
    text: Recorded
    tokens: Tensor
    roles: Tensor  # with GIVEN after the end, so that looking a step ahead stays in bounds

    @classmethod
    def of(cls, conversations: Sequence[Conversation], head: Head, runner: Runner) -> "Batch":
        def joined(field: str, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.cat([getattr(talk, field) for talk in conversations]).to(runner.device, dtype)

        tokens, lengths = joined("tokens", torch.long), [len(talk.tokens) for talk in conversations]
        keys, values = (None, None) if head.design.own_cache else (joined("keys"), joined("values"))
        chosen = None if head.design.own_cache or conversations[0].chosen is None else joined("chosen", torch.int32)
        text = Recorded(lengths, runner.embed(tokens.tolist()), joined("states"), keys, values, chosen)
        return cls(text, tokens, functional.pad(joined("roles", torch.uint8), (0, 2), value=GIVEN))


def loss(head: Head, runner: Runner, batch: Batch, recipe: Recipe, steps: int) -> Tensor:
    """Regression to the target's next state, plus cross-entropy to its next distribution.

    A round goes a step further only if its draft was right, since only then does that step count
    in decoding. That also makes the later steps cheap.
    """
    vocabulary = torch.cat([head.vocabulary[: recipe.scored_vocabulary], batch.tokens]).unique()
    output = runner.output_rows(vocabulary.tolist())
    written = batch.roles != GIVEN  # every conversation opens with given text, so no round crosses into the next
    rounds = Unrolling(head, batch.text, written.nonzero()[:, 0] - 1)
    count, scale = len(rounds.starts), batch.text.states.square().mean().sqrt()
    wanted = functional.softmax(linear(batch.text.states[rounds.starts + 1], output / recipe.teacher_temperature), -1)
    rows = written.cumsum(0) - 1  # where each written token's distribution is in `wanted`
    total = scale.new_zeros(())
    while rounds.depth < steps and len(rounds.starts):
        guesses = rounds.step()
        at, logits = rounds.starts + rounds.depth, linear(guesses, output)
        state_loss = functional.smooth_l1_loss(guesses / scale, batch.text.states[at] / scale, reduction="sum")
        token_loss = functional.cross_entropy(
            logits, wanted if rounds.depth == 1 else wanted[rows[at]], reduction="sum"
        )
        total = total + recipe.state_weight * state_loss / head.design.width + recipe.token_weight * token_loss
        if rounds.depth < steps:
            rounds.keep(written[at + 1] & (vocabulary[logits.argmax(1)] == batch.tokens.roll(-1)[at]))
    return total / count


@torch.no_grad()
def held_out_acceptance(head: Head, runner: Runner, conversations: Sequence[Conversation]) -> float | None:
    """The greedy acceptance length at JUDGED_DEPTH, walking each answer round by round as decoding would."""
    tokens = rounds = 0
    common = runner.output_rows(head.vocabulary.tolist())
    for talk in conversations:
        batch = Batch.of([talk], head, runner)
        answered = (batch.roles == ANSWERED).tolist()
        runs = _right_drafts(head, runner, batch, common)
        last = 0  # the last token emitted. An answer's first token comes from the prompt pass.
        while last < len(talk.tokens):
            if answered[last] and answered[last + 1]:
                emitted = runs[last - 1] + answered[last + runs[last - 1] + 1]
                tokens, rounds, last = tokens + emitted, rounds + 1, last + emitted
            else:
                last += 1
    return tokens / rounds if rounds else None


def _right_drafts(head: Head, runner: Runner, batch: Batch, common: Tensor) -> list[int]:
    """For a round from each position of one conversation, how many drafts in a row are right."""
    answered, runs = batch.roles == ANSWERED, torch.zeros_like(batch.tokens)
    rare_at = (~torch.isin(batch.tokens, head.vocabulary)).nonzero()[:, 0]
    vocabulary = torch.cat([head.vocabulary, batch.tokens[rare_at]])
    output = torch.cat([common, runner.output_rows(batch.tokens[rare_at].tolist())]) if len(rare_at) else common
    rounds = Unrolling(head, batch.text, (answered[1:-1] & answered[2:]).nonzero()[:, 0])
    while rounds.depth < JUDGED_DEPTH and len(rounds.starts):
        logits = linear(rounds.step(), output)
        logits[:, len(common) :].masked_fill_(
            rare_at > rounds.starts[:, None] + 1, -torch.inf
        )  # not yet in the context
        drafted = rounds.starts + rounds.depth + 1
        right = vocabulary[logits.argmax(1)] == batch.tokens[drafted]
        runs[rounds.starts[right]] += 1
        rounds.keep(right & answered[drafted + 1])
    return runs.tolist()
