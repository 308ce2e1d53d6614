"""The losses against naive ones, the fused kernels against torch, and the start that can copy."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from mtpsim import Needs
from mtpsim.heads import caches, layers, products
from mtpsim.heads.eagle.eagle3 import Eagle3Design, Eagle3Head
from mtpsim.heads.mtp.block import MtpDesign
from mtpsim.heads.mtp.model import MtpHead
from mtpsim.heads.mtp.start import fit_for_copying
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.store import StoredHead
from mtpsim.targets.rotary import Rotation
from mtpsim.training import objective, optimiser
from mtpsim.training.batch import Batch, sample_of
from mtpsim.training.conversation import ANSWERED, GIVEN, Conversation
from mtpsim.training.corpus import Corpus
from mtpsim.training.recipe import Recipe
from mtpsim.training.writer import _likeliest


@pytest.fixture
def talks(model, heads):
    needs = Needs(StoredHead(heads["eagle"]).design.inputs)
    return [talk.narrowed(needs) for talk in Corpus(model, needs=[needs]).first(450)][:3]


@pytest.fixture
def head(heads):
    head = copy.deepcopy(StoredHead(heads["eagle"]).module()).requires_grad_(True)
    head.vocabulary = torch.arange(45)
    return head


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(products, "precision", lambda device: "fp32")


def naive_loss(head, model, talk, recipe):
    """The sum over one conversation's rounds, each by itself."""
    batch, output, total = Batch.of([talk], head, model), model.runner.output_rows(range(45)), 0
    for start in (talk.roles != GIVEN).nonzero()[:, 0] - 1:
        rounds, chance = Rounds(head, batch.text, start[None]), 1
        for at in range(start + 1, start + 4):
            logits, wanted = output @ rounds.step()[0], output @ batch.text.states[at]
            if recipe.loss == "acceptance":
                chance = chance * (1 - (logits.softmax(0) - wanted.softmax(0)).abs().sum() / 2)
                total, right = total - chance, chance > objective.LEAST_PROB
            else:
                weight, temperature = (0.3, 0.7) if recipe.loss == "regression" else (1, 1)
                total = total + weight * functional.cross_entropy(logits, (wanted / temperature).softmax(0))
                right = logits.argmax() == batch.tokens.roll(-1)[at]
            if not right or batch.roles[at + 1] == GIVEN:
                break
    return total


@pytest.mark.parametrize("loss", ["regression", "kl", "acceptance"])
def test_a_batchs_loss_and_gradient_are_those_of_its_rounds_one_by_one(model, head, talks, exact, loss):
    recipe = Recipe(loss=loss, state_weight=0)
    ours = objective.Objective(model, head.vocabulary, Batch.of(talks, head, model), recipe, True).loss(head)
    rounds = sum((talk.roles != GIVEN).sum() for talk in talks)
    naive = sum(naive_loss(head, model, talk, recipe) for talk in talks) / rounds
    assert ours.item() == pytest.approx(naive.item(), rel=1e-4)
    (first,), (second,) = (torch.autograd.grad(value, head.block(0).merge.weight) for value in (ours, naive))
    assert (first - second).norm() < 1e-3 * second.norm()


def test_the_fused_kernels_give_torchs_gradients(model, head, talks, exact, monkeypatch):
    for module in (layers, caches):
        monkeypatch.setattr(module, "has_kernels", lambda device: True)
    batch, fast = Batch.of(talks, head, model), copy.deepcopy(head)
    for version in (head.eval(), fast.train()):
        objective.Objective(model, head.vocabulary, batch, Recipe(), True).loss(version).backward()
    for slow, quick in zip(head.parameters(), fast.parameters(), strict=True):
        assert (slow.grad - quick.grad).norm() < 1e-4 * slow.grad.norm()


@pytest.mark.parametrize("fused", [False, True])
def test_the_optimiser_is_adam_for_a_vector(monkeypatch, fused):
    monkeypatch.setattr(optimiser, "has_kernels", lambda device: fused)
    ours, theirs = (torch.linspace(-1, 2, 50, requires_grad=True) for _ in range(2))
    steppers = optimiser.RotatedAdam([ours], 0.1, 0.1), torch.optim.Adam([theirs], 0.1, optimiser.BETAS, 1e-10)
    for _ in range(5):
        for weight, stepper in zip((ours, theirs), steppers, strict=True):
            stepper.zero_grad()
            weight.sin().sum().backward()
            stepper.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("size", [10, 9000])
def test_the_candidates_are_the_likeliest_tokens(size):
    logits = torch.randn(size, generator=torch.Generator().manual_seed(0))
    assert _likeliest(logits.numpy())[0].tolist() == logits.topk(min(64, size)).indices.tolist()


def test_least_squares_alone_teaches_a_head_to_copy(exact):
    """A made-up target: a key holds the token before, a value its own, and each text repeats itself."""
    generator = torch.Generator().manual_seed(0)
    table = functional.rms_norm(torch.randn(200, 64, generator=generator), [64])

    def talk(index):
        text = torch.randperm(200, generator=generator)[:20].repeat(3)
        keys, values = table[text.roll(1)][:, None], table[text][:, None]
        states = table[text.roll(-1)] + 0.1 * torch.randn(60, 64, generator=generator)
        roles = torch.where(torch.arange(60) < 22, GIVEN, ANSWERED)
        return Conversation(text, roles, Needs((), [(0, 0)]), states, None, keys, values)

    runner = SimpleNamespace(embed=lambda tokens: table[tokens])
    target = SimpleNamespace(device=torch.device("cpu"), runner=runner, rotations=[Rotation.none(64)])
    design = MtpDesign(
        kind="mtp",
        width=64,
        ffn_size=8,
        head_size=64,
        kv_heads=1,
        group=1,
        cache="target",
        reads=((0, 0),),
        vocabulary_size=200,
    )

    def accuracy(conversations):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            head, unseen = MtpHead(design), talk(999)
            head.block(0).ffn_out.weight.zero_()
            fit_for_copying(
                design, head.block(0), None, head.frequencies, target, sample_of(conversations, head, target)
            )
            draft_states = Rounds(head, Batch.of([unseen], head, target).text, torch.arange(25, 58)).step()
        return ((draft_states @ table.T).argmax(1) == unseen.tokens[27:]).float().mean()

    conversations = [talk(index) for index in range(300)]
    assert accuracy(conversations) > 0.8
    assert accuracy([replace(one, keys=one.keys.flip(0)) for one in conversations]) < 0.3


@pytest.mark.parametrize("copies", [False, True])
def test_least_squares_alone_shows_eagle3_its_token_and_teaches_it_to_copy(exact, copies):
    """Either each text repeats itself, or a token always has the same successor and the hidden states are noise."""
    torch.manual_seed(0)
    table = functional.rms_norm(torch.randn(50, 64), [64])

    def talk(index):
        text = torch.randperm(50)[:10].repeat(4) if copies else (index + 7 * torch.arange(40)) % 50
        hidden, none = (table[text] if copies else torch.randn(40, 64))[:, None], torch.zeros(40, 0, 64)
        roles = torch.where(torch.arange(40) < 12, GIVEN, ANSWERED)
        states = table[text.roll(-1)] + 2 * table[text]
        return Conversation(text, roles, Needs([0]), states, hidden, none, none, torch.ones(40, 1))

    target = SimpleNamespace(
        device=torch.device("cpu"), runner=SimpleNamespace(embed=lambda tokens: table[tokens], embedding_scale=1)
    )
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = sizes | {"head_dim": 64, "rope_theta": 1e6}
    head = Eagle3Head(
        Eagle3Design(kind="eagle3", width=64, vocabulary_size=50, head_size=64, inputs=(0,), config=config)
    )
    with torch.no_grad():
        head.initialise(target, sample_of([talk(index) for index in range(200)], head, target))
        batch, starts = Batch.of([talk(777)], head, target), torch.arange(11, 37)
        logits = Rounds(head, batch.text, starts).step() @ table.T
    given, drafts = logits.topk(2).indices.T  # a state holds its own token too
    assert (given == batch.tokens[starts + 1]).all()
    assert (drafts == batch.tokens[starts + 2]).float().mean() > (0.35 if copies else 0.8)  # chance is 0.02
