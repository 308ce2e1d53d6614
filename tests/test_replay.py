"""Replay against the live loop: the same rounds when greedy, and the same distribution when sampling."""

import json
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from scipy.stats import chi2_contingency
from tiny import make_model, naive_greedy, rounds_of

from mtpsim import Draft, Model, MtpsimError, Needs, sweep
from mtpsim.engine.answer import Prefill, Request
from mtpsim.policy import DraftPolicy
from mtpsim.replay import trace as answer_module
from mtpsim.replay.recorder import record
from mtpsim.replay.stepwise import replay_rounds, stepwise
from mtpsim.replay.trace import Trace
from mtpsim.replay.walk import walk
from mtpsim.settings import Settings

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = ["the cat sat on the mat", "z", "abc abc abc, 0123456789?"]
SAMPLES, PROMPT = 1500, [0, 3, 4, 5, 3, 3, 5, 4, 2]
WARM, CUT = {"temperature": 1.3}, {"temperature": 0.8, "top_k": 4, "top_p": 0.9}
BLOCK = {**WARM, "verify": "block"}


def assert_same_rounds(drafters, prompts, **options):
    with patch.multiple("mtpsim.timing.cost_timer", LEAST_LAPS=2, MOST_LAPS=2):  # no speed is looked at
        replayed, live = (sweep(drafters, prompts, live=live, **options) for live in (False, True))
    for ours, real in zip(replayed.outputs, live.outputs, strict=True):
        assert (ours.combination, ours.token_ids, ours.stop) == (real.combination, real.token_ids, real.stop)
        assert rounds_of(ours) == rounds_of(real)
        assert ours.confidence == pytest.approx(real.confidence, abs=2e-4)
    return replayed


def test_greedy_replay_gives_the_live_rounds(either_runner, heads, small_folder, monkeypatch):
    monkeypatch.setattr("mtpsim.heads.base.ROUNDS_AT_ONCE", 11)
    monkeypatch.setattr("mtpsim.drafters.draft_model.SCORED_AT_ONCE", 11)
    options = {"model": either_runner, "draft_model": small_folder, "depths": "1,3,16", "max_new_tokens": 30}
    prompts = PROMPTS if either_runner.is_tuned else PROMPTS[1:]  # the other runner is several times slower
    run = assert_same_rounds([*heads.values(), "draft", "lookup", f"{heads['eagle']}+lookup"], prompts, **options)
    assert len(run.results) == 1 + 3 * (len(heads) + 3)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_so_it_does_where_long_chains_are_accepted(parts, temperature):
    """With six tokens even a random head is often right. A model that drafts for itself always is."""
    target, drafters = parts
    prompts = ["".join(np.random.default_rng(seed).choice(list("abc"), 9)) for seed in range(12)]
    options = {"model": target, "depths": "2,5", "temperatures": temperature, "max_new_tokens": 20}
    if temperature:
        run = sweep(["draft"], prompts, draft_model=target, **options)
        assert [row["acceptance_rate"] for row in run.results] == [None, 1, 1]
    else:
        run = assert_same_rounds(list(drafters.values()), prompts, **options)
        assert sum(row["round_length_histogram"][-1] > 0 for row in run.results if row["depth"] == 2) >= 2


@pytest.mark.parametrize("position", [0, 2, 6])
def test_an_end_token_cuts_a_replayed_round_as_it_cuts_a_live_one(model, tmp_path, position):
    path = Path(make_model(tmp_path / "model"), "generation_config.json")
    ends = [1, naive_greedy(model, PROMPTS[0], 7)[position]]
    path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token_id": ends}))
    target = Model(str(path.parent))
    run = assert_same_rounds(["draft", "lookup"], PROMPTS[:1], model=target, draft_model=target, depths="1-6")
    assert {(len(output.token_ids), output.stop) for output in run.outputs} == {(position + 1, "end")}


@pytest.mark.parametrize(("target_window", "draft_window"), [(37, 512), (37, 37), (512, 48)])
def test_either_models_window_ends_a_replay_as_it_ends_decoding(tmp_path, target_window, draft_window):
    target = make_model(tmp_path / "target", max_position_embeddings=target_window)
    small = make_model(tmp_path / "small", max_position_embeddings=draft_window)
    assert_same_rounds(["draft"], PROMPTS[:1], model=target, draft_model=small, depths="1,5", max_new_tokens=20)


class ReadsEverything:
    """Its drafts depend on the target's states and on a layer of its cache, and their number on the text."""

    name = "reader"

    def start(self, context):
        self.size = 45

    def propose(self, context, depth, sampler):
        keys, _ = context.cache.read(1)
        logits = (context.states[-1, : self.size] + keys.mean(1).flatten().repeat(2)[: self.size]).numpy()
        return [sampler.draft(np.roll(logits, step)) for step in range(min(depth, len(context.tokens) % 4))]


def test_a_users_drafter_is_replayed(either_runner):
    assert_same_rounds([ReadsEverything()], PROMPTS, model=either_runner, depths="1,4", max_new_tokens=20)


def test_a_drafter_that_draws_after_a_fixed_token_is_refused_rather_than_misjudged(model):
    drafter = ReadsEverything()
    drafter.propose = lambda context, depth, sampler: [Draft(3), sampler.draft(np.zeros(45))][:depth]
    with pytest.raises(MtpsimError, match=r"reader cannot be replayed.*--live"):
        sweep([drafter], PROMPTS, model=model, temperatures=1.0, max_new_tokens=5)


@pytest.fixture(scope="module")
def samples(parts):
    """For some settings: recorded answers. For a drafter too: the first rounds of live ones."""
    target, drafters = parts
    kept = {}

    def get(name, options):
        settings = Settings.of(max_new_tokens=5, depth=2, **options)
        if settings not in kept:
            requests = [Request(PROMPT, repeat, settings) for repeat in range(SAMPLES)]
            (kept[settings],) = record(target, [requests], Needs((0, 2), drafters["mtp"].needs.kv_heads))
        if (settings, name) not in kept:
            decoder, repeats = Prefill(target, PROMPT, 5), range(SAMPLES, 2 * SAMPLES)
            kept[settings, name] = [decoder.decode(drafters[name], settings, repeat=n).rounds for n in repeats]
        return kept[settings], kept[settings, name]

    return get


def p_value(parts, samples, name, options, is_stepwise=False):
    """That replayed and live answers agree in their rounds' lengths, and in the first round's rejected draft."""
    (target, drafters), (answers, live) = parts, samples(name, options)
    drafter, policy, replayed = drafters[name], DraftPolicy(2), []
    for one in answers:
        fresh = Trace(target, one.request, one.tokens, one.confidence, one.stop, one.tensors)
        replayed += (
            [walk(fresh, 2, stepwise(drafter, fresh, policy))]
            if is_stepwise
            else replay_rounds(drafter, fresh, [policy])
        )
    values = []
    for trait in (lambda own: tuple((one.accepted, one.proposed) for one in own), lambda own: own and own[0].rejected):
        counts = [Counter(str(trait(own)) for own in side) for side in (replayed, live)]
        table = np.array([[own[key] for own in counts] for key in counts[0] | counts[1]])
        rare = table.sum(1) < 20
        table = np.vstack([table[~rare], table[rare].sum(0)]) if rare.any() else table
        values.append(chi2_contingency(table).pvalue)
    return min(values)


@pytest.mark.parametrize(
    ("name", "options", "stepwise"),
    [
        ("mtp", CUT, False),
        ("eagle", WARM, False),
        ("draft", WARM, False),
        ("draft", WARM, True),
        ("draft", CUT, False),
        ("draft", {**WARM, "greedy_drafts": True}, False),
        ("lookup", WARM, False),
        ("mtp+lookup", WARM, False),
        ("draft", BLOCK, False),
        ("draft", BLOCK, True),
        ("mtp", BLOCK, False),
        ("lookup", BLOCK, False),
    ],
)
def test_sampled_replay_gives_the_live_distribution(parts, samples, name, options, stepwise):
    assert p_value(parts, samples, name, options, stepwise) > 1e-3


def _drawn_blind(self, position, logits, tokens, carries):
    probs = answer_module.distribution(logits, self.settings)
    return {1.0: (answer_module.draw(probs, self._uniforms[position - len(self.prompt)][0]), 1.0)}


@pytest.mark.parametrize(
    ("part", "broken"),
    [
        ("drafts_for", _drawn_blind),
        ("drafts_for", lambda self, position, logits, *_: {1.0: (int(logits.argmax()), 1.0)}),
        ("_probs_at", lambda self, position: np.full(6, 1 / 6)),
    ],
    ids=["draws-without-the-record", "ignores-temperature", "ignores-p"],
)
def test_a_broken_replay_fails_the_same_test(parts, samples, monkeypatch, part, broken):
    monkeypatch.setattr(Trace, part, broken)
    assert p_value(parts, samples, "draft", WARM) < 1e-5
