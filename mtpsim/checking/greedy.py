"""At temperature 0: the verifier itself, each drafter's output, and its replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from mtpsim.checking.oracle import OracleDrafter, RecordingDrafter
from mtpsim.checking.outcome import FAILED, PASSED, ROUNDING, SKIPPED, Outcome, within_rounding
from mtpsim.engine.answer import Prefill, Request
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.errors import MtpsimError, first_line
from mtpsim.policy import NO_DRAFTS
from mtpsim.replay.stepwise import replay_rounds
from mtpsim.replay.trace import Trace
from mtpsim.results.records import Decoded
from mtpsim.settings import Settings
from mtpsim.targets.logits import on_host
from mtpsim.targets.model import Model

TREE_SIZE = 11


def fresh_logits(target: Model, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
    """Those behind each token of the answer, from one pass with no rollback."""
    text = [*prompt, *answer[:-1]]
    runner = target.runner
    logits = runner.forward(text, runner.new_cache(len(text)), scored=len(answer)).logits
    return on_host(target.generation.adjusted(logits, text, len(prompt)))[:, : target.tokenizer.size]


def require_sound(drafter: BaseDrafter, decoded: Decoded, origin: str) -> Decoded:
    """Decoding goes on past a drafter's fault, and a check does not."""
    if decoded.fault:
        raise MtpsimError(f"drafter {drafter.name} is broken: {decoded.fault}, on {origin}")
    return decoded


class Case:
    """One prompt, with the answer that plain greedy decoding gives."""

    def __init__(
        self, target: Model, origin: str, prompt: list[int], settings: Settings, stop: tuple[str, ...] = ()
    ) -> None:
        self.target = target
        self.origin = origin
        self.settings = settings
        self.request = Request(prompt, 0, settings, stop)

    @cached_property
    def prefill(self) -> Prefill:
        return Prefill(self.target, self.request.prompt, self.settings.max_new_tokens, self.request.stop)

    @cached_property
    def plain(self) -> list[int]:
        return self.prefill.decode(None, replace(self.settings, policy=NO_DRAFTS)).token_ids

    @cached_property
    def logits(self) -> np.ndarray:
        return fresh_logits(self.target, self.request.prompt, self.plain)

    def decode(self, drafter: BaseDrafter, tree: int = 0) -> Decoded:
        settings = replace(self.settings, policy=replace(self.settings.policy, tree=tree))
        return require_sound(drafter, self.prefill.decode(drafter, settings), self.origin)

    def difference(self, check: str, drafter: str | None, tokens: Sequence[int]) -> Outcome | None:
        """Where some tokens leave plain decoding's, and whether rounding explains it."""
        at = next((at for at, (ours, plain) in enumerate(zip(tokens, self.plain, strict=False)) if ours != plain), None)
        if at is None:
            detail = f"{self.origin} has {len(tokens)} tokens where plain decoding has {len(self.plain)}"
            return Outcome(check, drafter, FAILED, detail) if len(tokens) != len(self.plain) else None
        theirs, ours = (float(self.logits[at, token]) for token in (self.plain[at], tokens[at]))
        # The tuned runner gives a row the same bits in any pass, so there even a tie is no excuse.
        is_rounding = within_rounding(theirs, ours, self.target.dtype) and not self.target.is_tuned
        label = self.target.tokenizer.label
        detail = (
            f"{self.origin}, position {at}: {label(tokens[at])!r} where plain decoding has {label(self.plain[at])!r}; "
            f"logit margin {abs(theirs - ours):.2g}, {'which rounding explains' if is_rounding else 'a real fault'}"
        )
        return Outcome(check, drafter, ROUNDING if is_rounding else FAILED, detail, at, abs(theirs - ours))


def _worst(outcomes: Sequence[Outcome | None], otherwise: Outcome) -> Outcome:
    return min(filter(None, outcomes), key=lambda outcome: outcome.status != FAILED, default=otherwise)


def check_verifier(cases: Sequence[Case]) -> Iterator[Outcome]:
    case = max(cases, key=lambda case: len(case.plain))
    depth = case.settings.policy.depth
    left = len(case.plain) - 1
    name = "plain decoding equals one fresh pass"
    yield _worst(
        [case.difference(name, None, case.logits.argmax(1).tolist()) or _overrun(name, case) for case in cases],
        Outcome(name, None, PASSED, f"{sum(len(case.plain) for case in cases)} tokens"),
    )
    trials: dict[str, Sequence[int | None]] = {
        "an oracle gets every draft accepted": [depth],
        "a drafter that proposes nothing gets none": [None],
        "a drafter that goes wrong after j gets j": range(depth),
    }
    for name, rights in trials.items():
        detail = f"{left} tokens, j from 0 to {depth - 1}" if len(rights) > 1 else f"{left} tokens"
        sound = Outcome(name, None, PASSED, detail) if left else Outcome(name, None, SKIPPED, "no rounds")
        yield _worst([_trial(name, case, right) for right in rights], sound)


def _trial(name: str, case: Case, right: int | None) -> Outcome | None:
    try:
        decoded = case.decode(OracleDrafter(case.request.prompt + case.plain, right))
    except (ValueError, IndexError) as error:  # the cache's own guards
        return Outcome(name, None, FAILED, f"decoding broke: {first_line(error)}")
    whole, rest = divmod(len(case.plain) - 1, (right or 0) + 1)
    accepted = [round_.accepted for round_ in decoded.rounds]
    expected = [right or 0] * whole + ([rest - 1] if rest else [])
    miscounted = Outcome(name, None, FAILED, f"rounds accepted {accepted}, not {expected}")
    return case.difference(name, None, decoded.token_ids) or (miscounted if accepted != expected else None)


def _overrun(name: str, case: Case) -> Outcome | None:
    if len(case.plain) > case.settings.max_new_tokens or any(
        case.target.generation.ends(case.plain[:end], case.request.stop) for end in range(1, len(case.plain))
    ):
        return Outcome(name, None, FAILED, f"{case.origin} runs past its end token or the limit")
    return None


def check_greedy(drafter: BaseDrafter, cases: Sequence[Case], traces: Sequence[Trace]) -> Iterator[Outcome]:
    same = "greedy output equals plain decoding"
    replayed = "replay gives the live rounds"
    rounds = 0
    differences: list[Outcome | None] = []
    disagreements: list[Outcome | None] = []
    for case, trace in zip(cases, traces, strict=True):
        live = case.decode(watched := RecordingDrafter(drafter))
        rounds += len(live.rounds)
        differences.append(case.difference(same, drafter.name, live.token_ids))
        if differences[-1]:
            disagreements.append(Outcome(replayed, drafter.name, SKIPPED, f"{case.origin} has another text live"))
            continue
        (replay,) = replay_rounds(drafter, trace, [case.settings.policy])
        disagreement = case.difference(replayed, drafter.name, trace.tokens)
        at = 1
        for ours, real in zip(replay, live.rounds, strict=False):
            if not disagreement and (ours.accepted, ours.proposed) != (real.accepted, real.proposed):
                at += min(ours.accepted, real.accepted)
                best = watched.best_logits.get(len(trace.prompt) + at, [])
                margin, is_rounding = (
                    (best[1] - best[0], within_rounding(best[0], best[1], case.target.dtype))
                    if len(best) == 2
                    else (None, False)
                )
                cause = (
                    "which rounding explains" if is_rounding else "so its drafts depend on more than the verified text"
                )
                detail = (
                    f"{case.origin}, position {at}: {ours.accepted} of {ours.proposed} drafts accepted in replay and "
                    f"{real.accepted} of {real.proposed} live; "
                    + ("it gave no logits" if margin is None else f"its logit margin is {margin:.2g}")
                )
                status = ROUNDING if is_rounding else FAILED
                disagreement = Outcome(replayed, drafter.name, status, f"{detail}, {cause}", at, margin)
            at += len(real.tokens)
        disagreements.append(disagreement)
    yield _worst(differences, Outcome(same, drafter.name, PASSED, f"{sum(len(case.plain) for case in cases)} tokens"))
    yield _worst(disagreements, Outcome(replayed, drafter.name, PASSED, f"{rounds} rounds"))


def check_tree(drafter: BaseDrafter, cases: Sequence[Case]) -> Outcome:
    name = "its trees give the same output"
    if reason := cases[0].target.runner.tree_obstacle:
        return Outcome(name, drafter.name, SKIPPED, reason)
    decoded = [case.decode(drafter, TREE_SIZE) for case in cases]
    return _worst(
        [case.difference(name, drafter.name, answer.token_ids) for case, answer in zip(cases, decoded, strict=True)],
        Outcome(
            name, drafter.name, PASSED, f"{sum(len(answer.rounds) for answer in decoded)} trees of up to {TREE_SIZE}"
        ),
    )
