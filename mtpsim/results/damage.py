"""What a lossy rule gains in acceptance, and what it does to the text. docs/lossy.md defines each figure."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from mtpsim.results.intervals import (
    Sums,
    by_prompt,
    interval,
    paired_interval,
    paired_share_interval,
    pooled,
    share_interval,
)
from mtpsim.results.schema import Damage, known
from mtpsim.results.tally import Tally, length_sums

Answers = Sequence[Tally]  # of one method, in the order of the prompts


def damage_of(ours: Answers, lossless: Answers | None, plain: Answers | None) -> Damage:
    """`lossless` is the same drafter under the lossless rule. A run of `generate` has neither that nor `plain`."""
    forgiven = by_prompt((tally.prompt, tally.forgiven, tally.new_tokens) for tally in ours)
    damage = Damage(
        forgiven_share=known(pooled(forgiven)),
        forgiven_share_ci95=interval(forgiven),
        log_likelihood=pooled(_likelihoods(ours)),
    )
    if graded := _rights(ours):
        damage = replace(
            damage,
            graded=sum(count for _, count in graded.values()),
            accuracy=pooled(graded),
            accuracy_ci95=share_interval(graded),
            cut_off=_cut_off(ours),
        )
    if lossless is not None:
        damage = _with_gain(damage, ours, lossless)
    return damage if plain is None else _beside_plain(damage, ours, plain)


def _with_gain(damage: Damage, ours: Answers, lossless: Answers) -> Damage:
    """A rule that leads the text into loops gains much that is worth nothing, so the gain is also given without."""
    sound = [pair for pair in zip(ours, lossless, strict=True) if not any(tally.loops for tally in pair)]
    return replace(
        damage,
        acceptance_gain=_change(length_sums(ours), length_sums(lossless)),
        acceptance_gain_ci95=paired_interval(length_sums(ours), length_sums(lossless)),
        acceptance_gain_without_loops=_change(
            length_sums(one for one, _ in sound), length_sums(other for _, other in sound)
        ),
    )


def _beside_plain(damage: Damage, ours: Answers, plain: Answers) -> Damage:
    """Plain decoding's answers are resampled in our clusters, which differ if the drafter has a memory."""
    plain = [dataclasses.replace(theirs, prompt=own.prompt) for own, theirs in zip(ours, plain, strict=True)]
    damage = replace(
        damage,
        plain_log_likelihood=pooled(_likelihoods(plain)),
        log_likelihood_change=_change(_likelihoods(ours), _likelihoods(plain)),
        log_likelihood_change_ci95=paired_interval(_likelihoods(ours), _likelihoods(plain)),
        plain_looping_outputs=sum(tally.loops for tally in plain),
    )
    if not (graded := _rights(plain)):
        return damage
    return replace(
        damage,
        plain_accuracy=pooled(graded),
        plain_accuracy_ci95=share_interval(graded),
        accuracy_change=_change(_rights(ours), graded),
        accuracy_change_ci95=paired_share_interval(_rights(ours), graded),
        plain_cut_off=_cut_off(plain),
    )


def _change(ours: Sums, theirs: Sums) -> float | None:
    return known(pooled(ours)) - known(pooled(theirs)) if ours and theirs else None


def _likelihoods(tallies: Answers) -> Sums:
    """Empty if any answer lacks one, as in a run of an earlier release that was extended."""
    if any(tally.log_likelihood is None for tally in tallies):
        return {}
    return by_prompt((tally.prompt, known(tally.log_likelihood), tally.new_tokens) for tally in tallies)


def _rights(tallies: Answers) -> Sums:
    return by_prompt((tally.conversation, tally.is_right, 1) for tally in tallies if tally.is_right is not None)


def _cut_off(tallies: Answers) -> int:
    return sum(tally.is_cut_off for tally in tallies if tally.is_right is not None)
