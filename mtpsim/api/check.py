"""`check`: run every check on one model and its drafters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mtpsim.api.logs import read_log
from mtpsim.api.requests import CheckRequest, takes
from mtpsim.checking.conventions import check_conventions
from mtpsim.checking.greedy import Case, check_greedy, check_tree, check_verifier
from mtpsim.checking.loading import check_loading
from mtpsim.checking.lossy import check_lossy, check_made_up
from mtpsim.checking.outcome import FAILED, Outcome
from mtpsim.checking.sampled import check_rule, check_sampled
from mtpsim.drafters.choice import choose_drafters
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.engine.lossy import LossyRule
from mtpsim.errors import MtpsimError, first_line
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.sources import gather_prompts
from mtpsim.replay.store import TraceStore
from mtpsim.running.plan import encode_for
from mtpsim.running.rules import choose_rules
from mtpsim.settings import Settings, whole_number


@takes(CheckRequest)
def check(request: CheckRequest) -> dict[str, Any]:
    """What `mtpsim check --json` prints. The temperature is the sampled test's."""
    sampling = request.settings
    if not sampling.temperature or not sampling.policy.depth or not sampling.policy.is_fixed_chain:
        raise MtpsimError(
            "a check needs a --depth and a --temperature above 0; greedy decoding and trees are always checked too"
        )
    samples = whole_number("--samples", request.samples, 1)
    chosen = gather_prompts(request.prompts, request.limit, field=request.prompt_field)
    target, built = choose_drafters(request.drafters, request.model, request.draft_model, request.drafter_options)
    rules = choose_rules(request.lossy_rule, request.verify_options, target)
    sampling = fit_to_template(sampling, target)
    read_log(built, target, sampling)
    cases = [
        Case(target, str(prompt.origin), tokens, replace(sampling, temperature=0.0), prompt.stop)
        for prompt, (_, tokens) in zip(chosen, encode_for(target, built, chosen, sampling), strict=True)
    ]
    outcomes = []
    for outcome in _outcomes(cases, built, rules, sampling, samples):
        outcomes.append(outcome._asdict())
        if request.on_outcome:
            request.on_outcome(outcomes[-1])
    return {
        "format": 1,
        "passed": all(outcome["status"] != FAILED for outcome in outcomes),
        "checks": outcomes,
        "model": target.identity,
        "runner": target.runner_name,
        "settings": sampling.flags,
        **({"lossy_rules": {rule.label: rule.identity for rule in rules}} if rules else {}),
    }


def _outcomes(
    cases: list[Case], drafters: list[BaseDrafter], rules: list[LossyRule], sampling: Settings, samples: int
) -> Iterator[Outcome]:
    """A faulty runner or verifier would be blamed on every drafter, so none is checked then."""
    store = TraceStore(cases[0].target, [drafter.needs for drafter in drafters])
    engine = [*check_loading(cases), *check_verifier(cases), check_rule(sampling.verify, sampling.seed)]
    yield from engine
    if any(outcome.status == FAILED for outcome in engine):
        return
    yield from (check_made_up(rule, sampling) for rule in rules)
    traces = list(store.traces([case.request for case in cases]))
    for drafter in drafters:
        try:
            yield from check_conventions(drafter)
            yield from check_greedy(drafter, cases, traces)
            if drafter.drafts_trees:
                yield check_tree(drafter, cases)
            yield check_sampled(drafter, cases, sampling, samples)
        except MtpsimError as error:
            yield Outcome("its drafts are well formed", drafter.name, FAILED, first_line(error))
            continue
        for rule in rules:
            yield from check_lossy(rule, drafter, cases, sampling)
