"""What a head is trained to lower."""

from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.base import Head
from mtpsim.heads.products import linear
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.vocabulary import TrainingVocabulary
from mtpsim.targets.model import Model
from mtpsim.training.batch import Batch
from mtpsim.training.conversation import GIVEN
from mtpsim.training.recipe import Recipe

L1_SHARE = 0.9  # as in DSpark
LEAST_PROB = 0.1  # the acceptance loss drops a round that is less likely than this to have come so far


class Objective:
    """One batch, with the target's distributions on it. The recipe names the loss of a draft step:

    regression  SmoothL1 to the target's next state, plus cross-entropy to its sharpened distribution
    kl          cross-entropy to its distribution, which is the KL divergence plus a constant
    l1          DSpark's: mostly the L1 distance between the distributions, and some cross-entropy
    acceptance  minus the drafts that rejection sampling is expected to accept

    The gradients of the last two are faint while the distributions hardly overlap, so KL stands in until the unrolling
    starts. A confidence head learns that overlap, which is the chance that a sampled draft is accepted.
    """

    def __init__(
        self,
        target: Model,
        common: Tensor,
        batch: Batch,
        recipe: Recipe,
        is_unrolled: bool,
        own_output: Tensor | None = None,
    ) -> None:
        """`own_output` has a row for each `common` token. A head with one cannot draft any others."""
        self._batch = batch
        self._recipe = recipe
        self.steps = recipe.unrolled_steps if is_unrolled else 1
        self._loss = "kl" if recipe.loss in ("l1", "acceptance") and not is_unrolled else recipe.loss
        scored = torch.cat([common[: recipe.scored_vocabulary], batch.tokens])
        if own_output is not None:
            scored = scored[torch.isin(scored, common)]
        self._vocabulary = TrainingVocabulary(target, scored.tolist())
        self._scores = self._vocabulary.scores
        if own_output is not None:
            place = {token: row for row, token in enumerate(common.tolist())}
            rows = own_output[[place[token] for token in self._vocabulary.tokens.tolist()]]
            self._scores = lambda states: linear(states, rows)
        # Every conversation opens with given text, so no round crosses into the next.
        self._written = batch.roles != GIVEN
        self._starts = self._written.nonzero()[:, 0] - 1
        logits = self._vocabulary.scores(batch.text.states[self._starts + 1])  # [rounds, scored tokens]
        self._wanted = logits.div_(recipe.teacher_temperature if self._loss == "regression" else 1).softmax(-1)

    def loss(self, head: Head) -> Tensor:
        """The mean over rounds of the loss of the head's steps.

        A step counts in decoding only if the drafts before it were right. Dropping the other rounds also saves time.
        """
        batch = self._batch
        recipe = self._recipe
        starts = self._starts
        if head.round_share < 1:
            chosen = torch.randperm(len(starts))[: ceil(head.round_share * len(starts))]
            starts = starts[chosen.sort().values]
        rounds = Rounds(head, batch.text, starts)
        steps = head.deepest if head.has_independent_steps else self.steps
        scale = batch.text.states.square().mean().sqrt()
        rows = self._written.cumsum(0) - 1  # for each position, its row of `_wanted`
        tokens = torch.from_numpy(self._vocabulary.tokens).to(scale.device)
        following = batch.tokens.roll(-1)
        total = scale.new_zeros(())
        survival = scale.new_ones(len(starts))
        while rounds.depth < steps and len(rounds.starts):
            draft_states = rounds.step()
            at = rounds.starts + rounds.depth
            logits = self._scores(draft_states)
            probs = self._wanted if rounds.depth == 1 and starts is self._starts else self._wanted[rows[at]]
            if self._loss == "acceptance":
                survival = survival * _overlap(logits, probs)
                loss = -survival.sum()
            else:
                loss = _CrossEntropy.apply(logits, probs)
            if self._loss == "l1":
                loss = (1 - L1_SHARE) * loss + L1_SHARE * 2 * (1 - _overlap(logits, probs)).sum()
            if self._loss == "regression":
                state_loss = functional.smooth_l1_loss(
                    draft_states / scale, batch.text.states[at] / scale, reduction="sum"
                )
                loss = recipe.state_weight * state_loss / head.design.width + recipe.token_weight * loss
            if rounds.confidence is not None:
                chances = _overlap(logits.detach(), probs)
                loss = loss + functional.binary_cross_entropy_with_logits(rounds.confidence, chances, reduction="sum")
            total = total + head.loss_decay ** (rounds.depth - 1) * loss
            if rounds.depth < steps:
                going_on = self._written[at + 1]
                if self._loss == "acceptance":
                    going_on = going_on & (survival > LEAST_PROB)
                elif not head.has_independent_steps:
                    going_on = going_on & (tokens[logits.max(1).indices] == following[at])
                rounds.keep(going_on)
                survival = survival[going_on]
        return total / len(starts)


def _overlap(logits: Tensor, probs: Tensor) -> Tensor:
    """For each row: 1 less half the L1 distance."""
    return torch.minimum(logits.softmax(-1), probs).sum(1)


class _CrossEntropy(torch.autograd.Function):
    """Summed over rows. It sweeps over the logits half as often as torch's own."""

    @staticmethod
    def forward(context: Any, logits: Tensor, probs: Tensor) -> Tensor:
        context.slope = logits.softmax(-1).sub_(probs)
        return -logits.log_softmax(-1).flatten().dot(probs.flatten())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.slope.mul_(gradient), None
