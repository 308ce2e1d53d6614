"""How a lossy rule's output differs from the lossless rule's. Each check fails if it finds a difference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mtpsim.checking.greedy import Case, require_sound
from mtpsim.checking.outcome import FAILED, PASSED, SKIPPED, Outcome
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.lossy import DraftChain, LossyRule, ThinkingTokens
from mtpsim.engine.sampling import Sampler
from mtpsim.errors import MtpsimError, first_line
from mtpsim.results.records import Decoded
from mtpsim.settings import Settings

MADE_UP_ROUNDS = 1000
MADE_UP_TOKENS = 5
THINKING = ThinkingTokens(0, 1)


def check_made_up(rule: LossyRule, settings: Settings) -> Outcome:
    """A few short answers may give a rule no occasion to act. These rounds have a good drafter and an unsure target."""
    name = f"lossy {rule.label} keeps no draft that the lossless rule refuses"
    rng = np.random.default_rng(settings.seed)
    sampler = Sampler(settings, MADE_UP_TOKENS, rng)
    forgiven = 0
    tokens = 0
    for _ in range(MADE_UP_ROUNDS):
        logits = rng.normal(size=(settings.policy.depth + 1, MADE_UP_TOKENS))
        drafts = [sampler.draft(row + rng.normal(scale=0.5, size=len(row))) for row in logits[:-1]]
        try:
            emitted, places = rule.verify(DraftChain([THINKING.opener], 1, drafts, None, logits, sampler, THINKING))
        except MtpsimError as error:  # a user's rule may need the real vocabulary
            return Outcome(name, None, SKIPPED, f"with {MADE_UP_TOKENS} tokens, {first_line(error)}")
        forgiven += len(places)
        tokens += len(emitted)
    detail = f"{MADE_UP_ROUNDS:,} rounds on made-up logits; it forgave {forgiven:,} of {tokens:,} tokens"
    return Outcome(name, None, FAILED if forgiven else PASSED, detail)


def check_lossy(rule: LossyRule, drafter: BaseDrafter, cases: Sequence[Case], settings: Settings) -> Iterator[Outcome]:
    for way, temperature in (("greedy", 0.0), ("sampled", settings.temperature)):
        name = f"{way} output under lossy {rule.label} is the target's own"
        yield _compare(name, rule, drafter, cases, replace(settings, temperature=temperature))


def _compare(name: str, rule: LossyRule, drafter: BaseDrafter, cases: Sequence[Case], settings: Settings) -> Outcome:
    """With sampling, a rule that looks ahead moves the random numbers on. So another text alone proves nothing."""

    def decode(case: Case, lossy_rule: LossyRule | None) -> Decoded:
        return require_sound(drafter, case.prefill.decode(drafter, settings, rule=lossy_rule), case.origin)

    answers = [decode(case, rule) for case in cases]
    same = sum(answer.token_ids == decode(case, None).token_ids for case, answer in zip(cases, answers, strict=True))
    forgiven = sum(len(answer.forgiven) for answer in answers)
    detail = (
        f"it forgave {forgiven} of {sum(len(answer.token_ids) for answer in answers)} tokens, "
        f"and {same} of {len(cases)} answers equal the lossless rule's"
    )
    for case, answer in zip(cases, answers, strict=True):
        if answer.forgiven:
            at = answer.forgiven[0]
            token = case.target.tokenizer.label(answer.token_ids[at])
            return Outcome(name, drafter.name, FAILED, f"{detail}; first {token!r} in {case.origin}, position {at}", at)
    if same == len(cases):
        return Outcome(name, drafter.name, PASSED, detail)
    if settings.temperature:
        return Outcome(name, drafter.name, SKIPPED, f"{detail}; looking ahead moved the random numbers on")
    return Outcome(name, drafter.name, FAILED, detail)
