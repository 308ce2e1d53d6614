"""However broken a drafter is, the text is the target's own, and the drafter is named."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from published import make_published, with_tensors
from safetensors.torch import load_file
from test_sampling import WARM, p_value
from tiny import build_drafters, make_model, naive_greedy, rounds_of, with_weights

from mtpsim import Draft, Model, MtpsimError, Needs, check, compare, generate, load_run, sweep
from mtpsim.drafters.head import HeadDrafter
from mtpsim.heads.store import StoredHead, save_head
from mtpsim.policy import CostModel

PROMPTS = ["the cat sat on the cat", "1, 2, 1, 2"]
NOT_FINITE = "its logits are not finite"
LOGITS = np.array([0.3, -1, 0.6, 0, 0.9, -0.4], np.float32)  # for the target with six tokens

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def no_quick_charts(monkeypatch):
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)


@pytest.fixture(autouse=True)
def fixed_costs(monkeypatch):
    """`auto` then drafts alike in every run, and nothing is timed for it."""
    costs = SimpleNamespace(cost_model=lambda _: CostModel((0.0, 0.02, 0.04), 0.01))
    monkeypatch.setattr("mtpsim.running.fastest.Tuner.costs", lambda *_: costs)


class Drafter:
    name = "mine"

    def __init__(self, propose):
        self.propose = propose

    def start(self, context):
        pass


@pytest.fixture(scope="module")
def nan_head(tmp_path_factory):
    folder = make_published(tmp_path_factory.mktemp("nan") / "head", "eagle3")
    weight = load_file(f"{folder}/model.safetensors")["fc.weight"].clone()
    weight[3, 5] = torch.nan
    return with_tensors(folder, **{"fc.weight": weight})


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("options", [{"tree": "0,5"}, {"verify": "block"}])
def test_a_head_with_a_nan_weight_gets_nothing_accepted(model, nan_head, caplog, live, options):
    drafters = [nan_head, f"{nan_head}+lookup"]
    options = {"depths": "3,auto", "temperatures": "0,1", "max_new_tokens": 8, **options}
    run = load_run(sweep(drafters, PROMPTS[:1], model=model, live=live, **options).folder)
    plain = {output.temperature: output.token_ids for output in run.outputs if output.drafter == "plain"}
    assert all(output.token_ids == plain[output.temperature] for output in run.outputs)
    drafting = [row for row in run.results if row["drafter"] != "plain"]
    assert {row["acceptance_length"] for row in drafting} == {1}
    assert {row["fault"] for row in drafting} == {NOT_FINITE}
    assert caplog.text.count(f"is broken: {NOT_FINITE}") == 2
    assert "another model" not in caplog.text


@pytest.mark.parametrize("live", [False, True])
def test_our_own_heads_and_draft_models_are_named_too(model, heads, tmp_path, live):
    stored = StoredHead(heads["mtp"])
    head = stored.module()
    next(weight for weight in head.parameters() if weight.ndim == 2)[0, 0] = torch.nan
    save_head(tmp_path, head, {"target": model.identity})
    small = make_model(tmp_path / "small", num_hidden_layers=1)
    with_weights(small, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][0].fill_(torch.nan))
    options = {"draft_model": small, "depths": 2, "temperatures": 1.0, "max_new_tokens": 6, "live": live}
    plain, *drafted = sweep([tmp_path, "draft", "draft-int8"], ["abc"], model=model, **options).outputs
    assert [(output.token_ids, output.fault) for output in drafted] == [(plain.token_ids, NOT_FINITE)] * 3


def test_generate_and_check_name_it_too(cli, model, nan_head, caplog):
    status, out, _ = cli(
        "generate", "abc", "--model", model.name, "--drafter", nan_head, "--max-new-tokens", 9, "--json"
    )
    assert status == 0
    assert json.loads(out)["token_ids"] == naive_greedy(model, "abc", 9)
    assert f"eagle3:head is broken: {NOT_FINITE}" in caplog.text
    checks = check([nan_head], ["abc"], model=model, max_new_tokens=6)["checks"]
    assert {(one["status"], NOT_FINITE in one["detail"]) for one in checks if one["drafter"]} == {("failed", True)}


@pytest.mark.parametrize(("value", "where"), [(np.nan, 7), (np.inf, 7), (-np.inf, slice(None))])
def test_a_drafter_that_breaks_now_and_then_keeps_its_other_drafts(model, monkeypatch, value, where):
    def process_logits(self, logits, tokens, text):
        logits = np.array(logits)
        if len(text) % 3 == 0:
            logits[where] = value
        return logits

    monkeypatch.setattr(HeadDrafter, "process_logits", process_logits)
    options = {"model": model, "draft_model": model, "depths": "4,auto", "tree": "0,6", "max_new_tokens": 14}
    live, replayed = (sweep(["draft"], PROMPTS[:1], live=live, **options) for live in (True, False))
    assert list(map(rounds_of, live.outputs)) == list(map(rounds_of, replayed.outputs))
    assert all(output.token_ids == naive_greedy(model, PROMPTS[0], 14) for output in live.outputs)
    chain = live.outputs[1]
    assert chain.fault == NOT_FINITE
    assert max(latest.accepted for latest in chain.rounds) == 2


def draws(sampler, count):
    return [sampler.draft(LOGITS) for _ in range(count)]


def claims_to_have_drawn_its_favourite(context, depth, sampler):
    return [Draft(4, draft.probs) for draft in draws(sampler, depth)]


def rewrites_its_probs(context, depth, sampler):
    (draft,) = draws(sampler, 1)
    draft.probs[:] = 0.99 / 5
    draft.probs[draft.token] = 0.01
    return [draft]


def picks_the_best_of_three(context, depth, sampler):
    return [max(draws(sampler, 3), key=lambda draft: draft.token)]


def stops_at_a_token_that_it_dislikes(context, depth, sampler):
    return list(itertools.takewhile(lambda draft: draft.token != 4, (sampler.draft(LOGITS) for _ in range(depth))))


def swaps_a_token_that_it_dislikes(context, depth, sampler):
    (draft,) = draws(sampler, 1)
    return [Draft(3), Draft(5)][:depth] if draft.token == 4 else [draft]


def breaks_after_one_token(context, depth, sampler):
    (first,) = draws(sampler, 1)
    return [first, sampler.draft(LOGITS * (np.nan if first.token == 4 else 1))][:depth]


@pytest.mark.parametrize(
    ("propose", "verify", "fault"),
    [
        (claims_to_have_drawn_its_favourite, "token", "probs that sampler.draft did not draw"),
        (rewrites_its_probs, "block", "probs that sampler.draft did not draw"),
        (picks_the_best_of_three, "token", "drops or reorders"),
        (stops_at_a_token_that_it_dislikes, "token", None),
        (stops_at_a_token_that_it_dislikes, "block", None),
        (swaps_a_token_that_it_dislikes, "token", None),
        (breaks_after_one_token, "block", NOT_FINITE),
    ],
)
def test_sampled_text_has_the_targets_distribution(parts, propose, verify, fault):
    target, _ = parts
    (drafter,) = build_drafters([Drafter(propose)], target)
    assert p_value(target, drafter, verify=verify, **WARM) > 1e-3
    outputs = [generate("abc", drafter, model=target, seed=seed, max_new_tokens=20, **WARM) for seed in range(6)]
    faults = {latest.fault for output in outputs for latest in output.rounds} - {None}
    assert any(fault in found for found in faults) if fault else not faults


def test_that_test_fails_if_a_withheld_draft_is_not_tested(parts, monkeypatch):
    monkeypatch.setattr("mtpsim.drafters.guard.Withheld", lambda *_: None)
    target, _ = parts
    (drafter,) = build_drafters([Drafter(stops_at_a_token_that_it_dislikes)], target)
    assert p_value(target, drafter, **WARM) < 1e-6


class Vandal:
    name = "vandal"
    needs = Needs(hidden_layers=[1])

    def start(self, context):
        context.states.numpy()[:] = 0

    def propose(self, context, depth, sampler):
        for tensor in (context.states, context.hidden_states(1), context.embed([3]), *context.cache.read(2)):
            tensor.mul_(-3)
        context.cache.truncate(1)
        sampler.vocabulary_size = 4
        return [Draft(3)]


@pytest.mark.parametrize("live", [False, True])
def test_a_drafter_that_writes_to_what_it_is_given_harms_no_other(either_runner, heads, live):
    options = {"model": either_runner, "depths": 2, "max_new_tokens": 10, "live": live}
    run = sweep([Vandal(), heads["blocks"]], PROMPTS, **options)
    for prompt, (plain, vandal, head) in zip(PROMPTS, (run.outputs[:3], run.outputs[3:]), strict=True):
        assert plain.token_ids == vandal.token_ids == head.token_ids == naive_greedy(either_runner, prompt, 10)
        assert vandal.fault == "it tries to cut the target's cache"
    alone = sweep([heads["blocks"]], PROMPTS, **options)
    assert list(map(rounds_of, run.outputs[2::3])) == list(map(rounds_of, alone.outputs[1::2]))


def test_writing_to_the_states_is_named(model):
    def propose(context, depth, sampler):
        context.states[-1] += 1
        return []

    assert generate("a", Drafter(propose), model=model, max_new_tokens=4).fault == "it writes to the target's states"


@pytest.mark.parametrize(
    ("logits", "tokens", "flaw"),
    [
        (np.zeros(3), [3, 4, 45], "in the vocabulary of 45"),
        (np.zeros(3), [3, 4, -1], "in the vocabulary of 45"),
        (np.zeros(3), [3, 4], "one for each logit"),
        (np.zeros(3), [3, 4, 4], "tokens that repeat"),
        (np.zeros((1, 45)), None, "in place of one row"),
    ],
)
def test_what_cannot_be_drawn_from_is_refused(model, logits, tokens, flaw):
    drafter = Drafter(lambda context, depth, sampler: [sampler.draft(logits, tokens)])
    with pytest.raises(MtpsimError, match=f"mine proposed.*{flaw}"):
        generate("a", drafter, model=model, temperature=1.0)


@pytest.mark.parametrize("runner", ["tuned", "transformers"])
def test_a_target_that_is_not_finite_is_refused(tmp_path, runner):
    folder = with_weights(make_model(tmp_path / "model"), lambda tensors: tensors["lm_head.weight"][9].fill_(torch.nan))
    options = {"model": Model(folder, runner=runner), "max_new_tokens": 4}
    for run in (
        lambda: generate("a", "plain", **options),
        lambda: compare(["lookup"], ["a"], temperature=1.0, **options),
        lambda: sweep(["lookup"], ["a"], **options),
        lambda: check(["lookup"], ["a"], **options),
    ):
        with pytest.raises(MtpsimError, match="the target's logits are not finite"):
            run()
