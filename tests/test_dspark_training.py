"""`train --drafter dspark`: its loss against a naive one, its start, and its way out to vLLM's form."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from published import drafted_logits
from test_block_drafters import request_after
from test_objective import exact  # noqa: F401
from test_published_heads import PROMPT
from test_replay import assert_same_rounds
from test_training import learnable  # noqa: F401
from tiny import Killed, build_drafters, kill_at
from torch.nn import functional

from mtpsim import MtpsimError, Needs, export, generate, train
from mtpsim.heads.dflash.dspark import DSparkDesign, DSparkHead
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.store import StoredHead
from mtpsim.policy import DraftPolicy
from mtpsim.training.batch import Batch, sample_of
from mtpsim.training.conversation import ANSWERED, GIVEN, Conversation
from mtpsim.training.corpus import Corpus
from mtpsim.training.learner import Learner
from mtpsim.training.objective import Objective
from mtpsim.training.recipe import Recipe

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, learnable):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTPSIM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("mtpsim.training.spec.Recipe", lambda: Recipe(batch_tokens=256))
        out = tmp_path_factory.mktemp("dspark") / "head"
        train("dspark", out, model=learnable, tokens=6000, epochs=2, learning_rate=0.01)
    return out


@pytest.fixture
def head(folder, learnable):  # noqa: F811
    module = StoredHead(folder).module().requires_grad_(True)
    module.attach(learnable)
    return module


@pytest.fixture
def talks(head, learnable):  # noqa: F811
    needs = Needs(head.design.inputs)
    whole = [talk.narrowed(needs) for talk in Corpus(learnable, needs=[needs]).first(300)][:2]
    fields = "tokens", "roles", "states", "hidden", "hidden_sizes"
    ends = [max(30, int((talk.roles != GIVEN).nonzero()[0]) + 12) for talk in whole]
    return [
        replace(talk, **{field: getattr(talk, field)[:end] for field in fields})
        for talk, end in zip(whole, ends, strict=True)
    ]


def naive_loss(head, model, talk, loss):
    """The sum over one conversation's rounds, each by itself, as the paper writes it."""
    batch = Batch.of([talk], head, model)
    output = model.runner.output_rows(range(model.tokenizer.size))
    total = 0
    for start in (talk.roles != GIVEN).nonzero()[:, 0] - 1:
        rounds = Rounds(head, batch.text, start[None])
        for row, at in enumerate(range(start + 1, start + 8)):
            logits = output @ rounds.step()[0]
            wanted = (output @ batch.text.states[at]).softmax(0)
            distance = (logits.softmax(0) - wanted).abs().sum()
            entropy = functional.cross_entropy(logits, wanted)
            confidence = functional.binary_cross_entropy(rounds.confidence[0].sigmoid(), 1 - distance.detach() / 2)
            of_drafts = entropy if loss == "kl" else 0.1 * entropy + 0.9 * distance
            total = total + torch.e ** (-row / 4) * (of_drafts + confidence)
            if batch.roles[at + 1] == GIVEN:
                break
    return total


@pytest.mark.parametrize("loss", ["kl", "l1"])
def test_a_batchs_loss_and_gradient_are_those_of_its_rounds(learnable, head, talks, exact, monkeypatch, loss):  # noqa: F811
    monkeypatch.setattr(DSparkHead, "round_share", 0.999999)  # all of them, by the way of a share
    batch = Batch.of(talks, head, learnable)
    ours = Objective(learnable, head.vocabulary, batch, Recipe(loss=loss), True).loss(head)
    rounds = sum((talk.roles != GIVEN).sum() for talk in talks)
    naive = sum(naive_loss(head, learnable, talk, loss) for talk in talks) / rounds
    assert ours.item() == pytest.approx(naive.item(), rel=1e-4)
    weights = head.fc.weight, head.markov_in.weight, head.confidence.weight
    for first, second in zip(torch.autograd.grad(ours, weights), torch.autograd.grad(naive, weights), strict=True):
        assert (first - second).norm() < 2e-3 * second.norm()


def test_it_drafts_what_it_was_trained_as(learnable, folder, head, talks):  # noqa: F811
    text = talks[0].tokens.tolist()[:30]
    (drafter,) = build_drafters([folder], learnable)
    (drafted,) = drafted_logits(drafter, learnable, text, [len(text)], 7)
    request = request_after(drafter, learnable, text, 1)
    drafter.propose([request], DraftPolicy(1))

    rounds = Rounds(head, Batch.of(talks[:1], head, learnable).text, torch.tensor([len(text) - 2]))
    states = [rounds.step()]
    confidence = rounds.confidence.sigmoid().tolist()
    states += [rounds.step(head.embed_for(learnable, [int(row.argmax())])) for row in drafted[:-1]]
    trained = torch.cat(states) @ learnable.runner.output_rows(range(learnable.tokenizer.size)).T
    # The output matrix and the Markov head's are rounded to int8.
    assert (drafted - trained).abs().max() < 0.02 * trained.abs().max()
    assert drafter.head.stepper.confidences([request.state.memory]) == pytest.approx(confidence, abs=0.01)


@pytest.mark.parametrize(("rule", "heads"), [("last state", 1), ("last state", 4), ("anchor", 4), ("copy", 4)])
def test_least_squares_alone_teaches_it_the_first_draft(exact, rule, heads):  # noqa: F811
    """The next token is told only by the last hidden state, by the anchor, or by what followed the anchor before."""
    torch.manual_seed(0)
    table = functional.rms_norm(torch.randn(50, 96) + 0.5, [96])

    def talk(index):
        texts = {"anchor": (index + 7 * torch.arange(40)) % 50, "copy": torch.randperm(50)[:10].repeat(4)}
        text = texts.get(rule, torch.randint(50, (40,)))
        layers = {"last state": [table[text.roll(-2)]] * 2, "copy": [table[text], table[text.roll(1)]]}
        hidden = torch.stack(layers.get(rule, [torch.randn(40, 96) + 0.5] * 2), 1)
        roles = torch.where(torch.arange(40) < 12, GIVEN, ANSWERED)
        none = torch.zeros(40, 0, 64)
        return Conversation(text, roles, Needs([0, 1]), table[text.roll(-1)], hidden, none, none, torch.ones(40, 2))

    runner = SimpleNamespace(embed=lambda tokens: table[tokens], embedding_scale=1)
    target = SimpleNamespace(device=torch.device("cpu"), runner=runner)
    config = {
        "hidden_size": 96,
        "intermediate_size": 8,
        "num_attention_heads": heads,
        "head_dim": 64,
        "rope_theta": 1e6,
    }
    sizes = {"width": 96, "vocabulary_size": 50, "head_size": 64, "inputs": (0, 1), "markov_rank": 24}
    block = {"block_size": 3, "mask_token": 0, "first_draft": 0, "windows": (None,), "causal_layers": (False,)}
    names = ("layers.0.self_attn.q_norm.weight",)
    head = DSparkHead(DSparkDesign(kind="dspark", config=config, tensor_names=names, **sizes, **block))
    head.attach(target)
    with torch.no_grad():
        head.initialise(target, sample_of([talk(index) for index in range(100)], head, target))
        batch = Batch.of([talk(777)], head, target)
        starts = torch.arange(11, 37)
        drafts = (Rounds(head, batch.text, starts).step() @ table.T).argmax(1)
    assert (drafts == batch.tokens[starts + 2]).float().mean() > 0.5  # chance is 0.02


def test_an_exported_head_drafts_as_it_did(cli, folder, learnable):  # noqa: F811
    status, out, _ = cli("export", folder, "--out", "served")
    assert status == 0
    assert '"method": "dspark"' in out
    assert '"num_speculative_tokens": 7' in out
    run = assert_same_rounds([folder, "served"], [PROMPT], model=learnable, depths=7, tree="0,7", max_new_tokens=40)
    ours, served = (
        [row["acceptance_length"] for row in run.results if row["drafter"] == name]
        for name in ("dspark:head", "dspark:served")
    )
    assert ours == served
    assert ours[0] > 2.5
    outputs = (generate(PROMPT, each, model=learnable, temperature=0.8, depth=7) for each in (folder, "served"))
    ours, served = ([(each.drafts, each.tokens) for each in output.rounds] for output in outputs)
    assert ours == served
    assert "for vLLM alone" in cli("export", folder, "--out", "other", "--format", "sglang")[2]


def test_a_reduced_vocabulary_is_exported_with_its_maps(model, monkeypatch):
    monkeypatch.setattr("mtpsim.heads.eagle.eagle3.VOCABULARY", 30)
    train("dspark", "head", model=model, tokens=2000, epochs=1)
    export("head", "served")
    assert json.loads(Path("served/config.json").read_text())["draft_vocab_size"] == 30
    text = list(range(3, 20))
    ours, served = (
        next(drafted_logits(drafter, model, text, [len(text)], 7))
        for drafter in build_drafters(["head", "served"], model)
    )
    assert ours[0].isfinite().sum() == 30
    torch.testing.assert_close(ours, served, atol=1e-3, rtol=1e-3)


def test_a_killed_training_ends_with_the_same_head_and_can_be_continued(model, monkeypatch):
    monkeypatch.setattr("mtpsim.training.spec.Recipe", lambda: Recipe(batch_tokens=512))
    monkeypatch.setattr("mtpsim.training.loop.SAVE_EVERY_SECONDS", 0)
    options = {"model": model, "tokens": 2000, "epochs": 1}
    whole = train("dspark", "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        kill_at(patch, Learner, "step", 2)
        train("dspark", "killed", **options)
    assert train("dspark", "killed", **options)["sha256"] == whole["sha256"]
    assert train(None, "more", from_head="whole", **options)["continued_from"]["sha256"] == whole["sha256"]


@pytest.mark.parametrize(("option", "message"), [({"steps": 3}, "--steps"), ({"loss": "regression"}, "not states")])
def test_an_option_that_does_not_fit_is_refused(model, option, message):
    with pytest.raises(MtpsimError, match=message):
        train("dspark", "head", model=model, **option)
