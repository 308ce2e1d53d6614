"""One step of the engine: a round of speculative decoding for every sequence of a batch.

Plain decoding is a round with no drafts, and so is a prefill.
"""

from collections import abc
from typing import NamedTuple

from mtpsim.engine.drafter import NOTHING, BaseDrafter, DraftRequest, Proposal
from mtpsim.engine.sequence import Sequence, usable_depth
from mtpsim.engine.trees import Tree
from mtpsim.policy import NO_DRAFTS, DraftPolicy
from mtpsim.results.records import Round, Work
from mtpsim.targets.base import Feed, Pass
from mtpsim.targets.logits import Logits
from mtpsim.targets.model import Model


class Verdict(NamedTuple):
    """What verification made of one sequence's proposal."""

    emitted: list[int]  # the accepted drafts, then the bonus token
    rows: list[int]  # of the proposal's pass, from which they were chosen. Row 0 is the last verified token.
    drafts: list[int]  # of a tree, only the path that was tested
    proposed: int
    logits: Logits  # of every row
    forgiven: tuple[int, ...] = ()  # places in `emitted`


def step(
    target: Model, batch: abc.Sequence[Sequence], drafter: BaseDrafter | None = None, policy: DraftPolicy = NO_DRAFTS
) -> None:
    """Draft, score every draft in one pass of the target, keep those that it accepts, and roll back the rest."""
    started = target.clock()
    proposals = _draft(batch, drafter, policy)
    drafted = target.clock()

    feeds = [
        Feed(sequence.pending + proposal.tokens, sequence.cache, 1 + len(proposal.tokens), proposal.parents)
        for sequence, proposal in zip(batch, proposals, strict=True)
    ]
    passes = target.runner.forward_batch(feeds)

    verdicts = []
    for sequence, proposal, scored in zip(batch, proposals, passes, strict=True):
        verdict = _cut_at_the_end(sequence, _verify(sequence, proposal, scored.logits))
        _roll_back(sequence, proposal, scored, verdict.rows)
        sequence.tokens += verdict.emitted
        verdicts.append(verdict)
    verified = target.clock()

    works = [
        Work(proposal.steps, len(proposal.tokens), len(verdict.emitted))
        for proposal, verdict in zip(proposals, verdicts, strict=True)
    ]
    shared = Work.together(works) if len(batch) > 1 else None
    for sequence, verdict, work in zip(batch, verdicts, works, strict=True):
        round_ = Round(
            drafts=verdict.drafts,
            tokens=verdict.emitted,
            proposed=verdict.proposed,
            draft_seconds=drafted - started,
            verify_seconds=verified - drafted,
            draft_steps=work.steps,
            verified=work.verified,
            fault=sequence.sampler.take_fault(),
            batch_work=shared,
            forgiven=verdict.forgiven,
        )
        sequence.record(round_, verdict.logits[verdict.rows])


def _draft(batch: abc.Sequence[Sequence], drafter: BaseDrafter | None, policy: DraftPolicy) -> abc.Sequence[Proposal]:
    if drafter is None or not policy.depth:
        return [NOTHING] * len(batch)
    requests = [
        DraftRequest(
            sequence.draft_state,
            sequence.context,
            usable_depth(policy.depth, len(sequence.tokens), sequence.capacity),
            sequence.sampler,
        )
        for sequence in batch
    ]
    return drafter.propose(requests, policy)


def _verify(sequence: Sequence, proposal: Proposal, logits: Logits) -> Verdict:
    if isinstance(proposal, Tree):

        def choose(row: int, path: list[int]) -> int:
            logits[row] = sequence.adjusted(logits[row : row + 1], path)[0]
            return sequence.sampler.choose(logits[row])

        rows, emitted, drafts = proposal.follow(choose)
        return Verdict(emitted, rows, drafts, len(proposal.tokens), logits)
    logits = sequence.adjusted(logits, proposal.tokens)
    emitted, forgiven = sequence.verify(proposal, logits)
    return Verdict(emitted, list(range(len(emitted))), proposal.tokens, len(proposal.tokens), logits, forgiven)


def _cut_at_the_end(sequence: Sequence, verdict: Verdict) -> Verdict:
    """A draft that ends the text counts as the bonus token, and those after it as never proposed."""
    for count in range(1, len(verdict.emitted)):
        if sequence.ends_after(verdict.emitted[:count]):
            accepted = count - 1
            return verdict._replace(
                emitted=verdict.emitted[:count],
                rows=verdict.rows[:count],
                drafts=verdict.drafts[:accepted],
                proposed=accepted,
                forgiven=tuple(at for at in verdict.forgiven if at < count),
            )
    return verdict


def _roll_back(sequence: Sequence, proposal: Proposal, scored: Pass, rows: list[int]) -> None:
    """Of the pass, the cache and the states keep the tokens that were pending and the accepted drafts."""
    root = len(sequence.tokens) - 1
    if proposal.parents:
        sequence.cache.keep_path(root, rows)
    else:
        sequence.cache.truncate(root + len(rows))
    prefilled = len(scored.states) - len(proposal.tokens) - 1
    sequence.add_states(scored.states, [*range(prefilled), *(prefilled + row for row in rows)])
