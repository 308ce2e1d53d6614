"""Above temperature 0: does the output follow the target's distribution?

A real model's outputs are too many to count. But each token is one draw from a distribution that a fresh pass gives,
so any score of a token that was fixed before its draw has a known mean and variance.
Summed over tokens, they give a z-test.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from mtpsim.checking.greedy import Case, fresh_logits, require_sound
from mtpsim.checking.oracle import RecordingDrafter
from mtpsim.checking.outcome import FAILED, PASSED, SKIPPED, Outcome
from mtpsim.engine.answer import Prefill
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.sampling import Draft, Sampler, distribution
from mtpsim.engine.verifier import verifier_named
from mtpsim.settings import Settings

LARGEST_Z = 4.0  # a sound run passes it about once in 16,000 tests
LEAST_VARIANCE = 4.0  # below it, a sum is too far from normal to judge
RULE_ROUNDS = 6000
RULE_TOKENS = 5


class _Tally:
    def __init__(self) -> None:
        self.surplus = self.variance = 0.0

    def add(self, scores: np.ndarray, probs: np.ndarray, token: int) -> None:
        mean = float(probs @ scores)
        self.surplus += float(scores[token]) - mean
        self.variance += float(probs @ (scores - mean) ** 2)

    @property
    def z(self) -> float | None:
        """An error far beyond the spread is a fault however small the spread is."""
        z = self.surplus / math.sqrt(max(self.variance, LEAST_VARIANCE))
        return z if self.variance >= LEAST_VARIANCE or abs(z) > LARGEST_Z else None


def check_rule(rule: str, seed: int) -> Outcome:
    """The accept rule alone, on made-up logits, where rounds are cheap enough to count every pair of tokens."""
    name = "the accept rule keeps the distribution"
    rng = np.random.default_rng(seed)
    worst = 0.0
    verifier = verifier_named(rule)
    target_logits, draft_logits = np.random.default_rng(0).normal(size=(2, 3, RULE_TOKENS))
    for greedy_drafts in (False, True):
        settings = Settings(max_new_tokens=3, temperature=0.8, greedy_drafts=greedy_drafts)
        sampler = Sampler(settings, RULE_TOKENS, rng)
        counts = np.zeros((3, RULE_TOKENS))
        for _ in range(RULE_ROUNDS):
            emitted = verifier.verify(target_logits, [sampler.draft(row) for row in draft_logits[:2]], sampler)
            counts[range(len(emitted)), emitted] += 1
        probs = np.exp(target_logits / settings.temperature)
        probs /= probs.sum(1, keepdims=True)
        expected = counts.sum(1, keepdims=True) * probs
        worst = max(worst, (np.abs(counts - expected) / np.sqrt(expected * (1 - probs) + 1)).max())
    detail = f"{rule} verification, {2 * RULE_ROUNDS:,} rounds, largest z {worst:.1f}"
    return Outcome(name, None, FAILED if worst > LARGEST_Z + 0.5 else PASSED, detail)  # 30 counts are tested


def check_sampled(drafter: BaseDrafter, cases: Sequence[Case], settings: Settings, tokens: int) -> Outcome:
    name = "sampled output follows the target"
    target = cases[0].target
    seen = 0
    tallies = {"the drafter's favourites": _Tally(), "surprise": _Tally()}
    for repeat, case in enumerate(islice(cycle(cases), tokens)):
        if seen >= tokens:
            break
        prompt = case.request.prompt
        watched = RecordingDrafter(drafter)
        limit = min(64, tokens - seen + 1, drafter.window - len(prompt))
        decoded = Prefill(target, prompt, limit).decode(watched, replace(settings, max_new_tokens=limit), repeat=repeat)
        require_sound(watched, decoded, case.origin)
        logits = fresh_logits(target, prompt, decoded.token_ids)
        for at, token in list(enumerate(decoded.token_ids))[1:]:
            probs = distribution(logits[at], settings)
            seen = seen + 1
            if not probs[token]:
                detail = (
                    f"{case.origin}, position {at}: {target.tokenizer.label(token)!r}, which the target never draws"
                )
                return Outcome(name, drafter.name, FAILED, detail, at)
            tallies["surprise"].add(-np.log(np.maximum(probs, 1e-9)), probs, token)
            if draft := watched.drafts.get(len(prompt) + at):
                tallies["the drafter's favourites"].add(_favoured(draft, probs), probs, token)
    if not (scores := {score: tally.z for score, tally in tallies.items() if tally.z is not None}):
        return Outcome(name, drafter.name, SKIPPED, f"{seen} tokens left too little to chance; raise --temperature")
    detail = f"{seen} tokens; z " + ", ".join(f"{z:+.1f} for {score}" for score, z in scores.items())
    return Outcome(name, drafter.name, FAILED if max(map(abs, scores.values())) > LARGEST_Z else PASSED, detail)


def _favoured(draft: Draft, target_probs: np.ndarray) -> np.ndarray:
    """1 for the tokens that the drafter likes more than the target does. A faulty rule shifts their share."""
    if draft.probs is None:
        return np.eye(1, len(target_probs), draft.token).ravel()
    return (draft.probs > target_probs).astype(float)
