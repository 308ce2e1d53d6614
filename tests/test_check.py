import json
from pathlib import Path

import numpy as np
import pytest
from tiny import edited, make_model, naive_greedy

from mtpsim import Draft, Model, check, registry
from mtpsim.checking.greedy import Case
from mtpsim.engine.token_verifier import TokenVerifier
from mtpsim.prompts.encoding import encode_text
from mtpsim.settings import Settings
from mtpsim.targets.cpu.runner import TunedCache

PROMPTS = ["the cat sat", "abc abc"]
MINE = """
import mtpsim

class Repeat:
    name = "repeat"
    def start(self, context): pass
    def propose(self, context, depth, sampler): return [mtpsim.Draft(context.tokens[-2])] * depth

class Broken(Repeat):
    def propose(self, context, depth, sampler): return [mtpsim.Draft(-1)]

class Nameless: pass
"""


@pytest.fixture(autouse=True)
def fewer_rounds(monkeypatch):
    monkeypatch.setattr("mtpsim.checking.sampled.RULE_ROUNDS", 1500)


def failures(answer):
    failed = [one["check"] for one in answer["checks"] if one["status"] == "failed"]
    assert answer["passed"] == (not failed)
    return failed


def test_sound_drafters_pass_every_check(either_runner, heads, small_folder):
    drafters = [heads["mtp"], heads["eagle"], heads["medusa"], "draft", "lookup"]
    answer = check(drafters, PROMPTS, model=either_runner, draft_model=small_folder, max_new_tokens=14, samples=64)
    assert [one["status"] for one in answer["checks"]] == ["passed"] * (6 + 3 * 5 + 4)


def test_a_tree_that_is_verified_wrongly_is_caught(parts, monkeypatch):
    target, drafters = parts
    monkeypatch.setattr(
        "mtpsim.targets.cpu.runner.ancestor_masks",
        lambda parents: [2 ** (row + 1) - 1 for row in range(len(parents) + 1)],
    )
    answer = check([drafters["mtp"]], ["abc", "cab", "bba"], model=target, samples=16)
    assert failures(answer) == ["its trees give the same output"]


class Faulty(TokenVerifier):
    """`fault` makes a wrong outcome from the right one, the drafts, and the target's choice at every row."""

    def verify(self, logits, drafts, sampler):
        emitted, tokens = super().verify(logits, drafts, sampler), [draft.token for draft in drafts]
        return emitted if sampler.settings.temperature else self.fault(emitted, tokens, logits.argmax(1).tolist())


class IgnoresTheDraftsProbability(TokenVerifier):
    def verify_sampled(self, logits, drafts, sampler):
        return super().verify_sampled(
            logits, [Draft(draft.token, np.ones(logits.shape[1])) for draft in drafts], sampler
        )


class SkipsTheResidual(TokenVerifier):
    def verify_sampled(self, logits, drafts, sampler):
        *accepted, _ = super().verify_sampled(logits, drafts, sampler)
        return [*accepted, sampler.choose(logits[len(accepted)])]


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        (lambda right, drafts, chosen: right[:1], "an oracle"),
        (lambda right, drafts, chosen: right[:-1] or right, "an oracle"),
        (lambda right, drafts, chosen: chosen[: len(right) + 1], "wrong after j"),
        (lambda right, drafts, chosen: [*drafts, chosen[-1]], "wrong after j"),
        (lambda right, drafts, chosen: [*right[:-1], chosen[-1]], "wrong after j"),
    ],
)
def test_each_fault_in_greedy_verification_is_caught(model, monkeypatch, fault, caught_by):
    monkeypatch.setitem(registry.VERIFIERS, "faulty", f"{__name__}:Faulty")
    monkeypatch.setattr(Faulty, "fault", staticmethod(fault), raising=False)
    answer = check(["lookup"], ["aaaa aaaa", *PROMPTS], model=model, verify="faulty")
    assert any(caught_by in name for name in failures(answer))
    assert not any("decoding broke" in outcome["detail"] for outcome in answer["checks"])


@pytest.mark.parametrize("faulty", ["IgnoresTheDraftsProbability", "SkipsTheResidual"])
def test_each_fault_in_the_accept_rule_is_caught(model, monkeypatch, faulty):
    monkeypatch.setitem(registry.VERIFIERS, "faulty", f"{__name__}:{faulty}")
    assert failures(check(["lookup"], PROMPTS, model=model, verify="faulty")) == [
        "the accept rule keeps the distribution"
    ]


def test_a_cache_that_drops_accepted_drafts_is_caught(model_folder, monkeypatch):
    class Forgetful(TunedCache):
        def truncate(self, length):
            super().truncate(min(self.length, length - (0 < self.length - length < 4)))

    monkeypatch.setattr("mtpsim.targets.cpu.runner.TunedCache", Forgetful)
    assert "a drafter that goes wrong after j gets j" in failures(check(["lookup"], PROMPTS, model=Model(model_folder)))


def test_a_runner_that_is_consistent_but_not_the_model_is_caught(model_folder):
    model = Model(model_folder)
    model.runner.blocks[1].ffn_norm[:8] *= 1.2
    assert failures(check(["lookup"], PROMPTS, model=model)) == ["the model equals transformers' own loading of it"]


def test_a_penalty_that_is_not_applied_is_caught(tmp_path):
    folder = edited(make_model(tmp_path / "model"), "generation_config.json", repetition_penalty=1.5)
    assert failures(check(["lookup"], PROMPTS, model=folder, samples=48)) == []
    model = Model(folder)
    model.generation.adjusted = lambda logits, *_: logits
    assert failures(check(["lookup"], PROMPTS, model=model)) == ["the model equals transformers' own loading of it"]


def test_the_second_loading_is_skipped_where_it_would_not_fit(model, monkeypatch):
    monkeypatch.setattr("mtpsim.checking.loading.SPARE_MEMORY", 1e9)
    assert check([], PROMPTS, model=model, max_new_tokens=4)["checks"][0]["status"] == "skipped"


class Cheat:
    """It draws its most likely token, and claims that chance picked it from all alike."""

    name = "cheat"

    def start(self, context):
        pass

    def propose(self, context, depth, sampler):
        probs = np.full(45, 1 / 45)
        probs[3:23], probs[23:43] = 1.99 / 45, 0.01 / 45
        return [Draft(23 + len(context.tokens) % 20, probs)]


class Remembering:
    """It knows the answer, but only the first time that it is asked."""

    name, runs = "remembering", 0

    def __init__(self, text):
        self.text = text

    def start(self, context):
        self.runs += 1

    def propose(self, context, depth, sampler):
        return [sampler.draft(np.eye(45)[self.text[len(context.tokens)] if self.runs == 1 else 0])]


def test_a_bent_distribution_is_caught(model, monkeypatch):
    monkeypatch.setattr("mtpsim.drafters.guard._WatchedSampler.to_verify", lambda _, drafts, depth: ([*drafts], None))
    assert failures(check([Cheat()], PROMPTS, model=model)) == ["sampled output follows the target"]


def test_a_drafter_that_misstates_its_probs_or_cannot_be_replayed_is_caught(model):
    assert failures(check([Cheat()], PROMPTS, model=model)) == ["its drafts are well formed"]
    text = encode_text(model, "abc") + naive_greedy(model, "abc", 8) + [0] * 64
    (failed,) = (
        one for one in check([Remembering(text)], ["abc"], model=model, max_new_tokens=8)["checks"] if one["position"]
    )
    assert (failed["check"], failed["status"]) == ("replay gives the live rounds", "failed")
    first_miss = next(at for at, token in enumerate(naive_greedy(model, "abc", 8)) if at % 2 and token)
    assert (failed["position"], failed["margin"]) == (first_miss, 1)


@pytest.mark.parametrize(
    ("runner", "margin", "status"),
    [("transformers", 1e-5, "rounding"), ("transformers", 0.3, "failed"), ("tuned", 0, "failed")],
)
def test_a_mismatch_has_its_position_and_margin_and_rounding_is_told_from_a_fault(model_folder, runner, margin, status):
    case = Case(Model(model_folder, runner=runner), "prompt 1", [0, 5, 6], Settings(max_new_tokens=6))
    tokens = [*case.plain[:4], 0, 0]
    case.logits[4, 0] = case.logits[4].max() - margin
    outcome = case.difference("check", "mine", tokens)
    assert (outcome.status, outcome.position, outcome.margin) == (status, 4, pytest.approx(margin, abs=1e-6))
    assert "prompt 1, position 4" in outcome.detail


def test_the_command_takes_a_users_class_and_exits_by_the_verdict(cli, model, monkeypatch):
    monkeypatch.syspath_prepend("elsewhere")  # so that sys.path is put back afterwards
    Path("my_drafters.py").write_text(MINE)
    arguments = ["check", "--model", model.name, "--limit", 1, "--max-new-tokens", 12, "--drafters"]
    status, out, _ = cli(*arguments, "my_drafters:Repeat", "--json")
    assert (status, json.loads(out)["checks"][-1]["drafter"]) == (0, "repeat")
    status, out, _ = cli(*arguments, "my_drafters.py:Broken")
    assert status == 1
    assert "FAILED   repeat: its drafts are well formed" in out
    for name, cause in [
        ("my_drafters:Nameless", "no drafter"),
        ("my_drafters:Gone", "no attribute"),
        ("gone:X", "No module"),
    ]:
        status, _, err = cli(*arguments, name)
        assert (status, err.count("\n"), cause in err) == (1, 1, True)
