"""DFlash and its descendants against the naive drafter of naive_blocks.py."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from naive_blocks import BLOCK, FORMS, RANK, TAPS, NaiveBlocks, make_block_head
from published import DRAFTED, VOCABULARY, WIDTH, drafted_logits, with_tensors
from safetensors.torch import load_file, save_file
from test_batches import PROMPTS, by_batch
from test_published_heads import LENGTHS, PROMPT, TOKENS, as_stated  # noqa: F401
from test_replay import assert_same_rounds
from tiny import build_drafters, edited, naive_greedy, propose

from mtpsim import Context, MtpsimError, Sampler, check, compare, project
from mtpsim.drafters.choice import choose_drafters
from mtpsim.engine.drafter import DraftRequest
from mtpsim.heads.rounds import TorchStepper
from mtpsim.policy import CostModel, DraftPolicy
from mtpsim.settings import Settings

pytestmark = pytest.mark.usefixtures("no_charts")


def request_after(drafter, model, text, depth):
    cache = model.runner.new_cache(99)
    context = Context(text, model.runner.forward(text[:-1], cache, 0).states, cache, 99, model)
    sampler = Sampler(Settings(max_new_tokens=1), VOCABULARY, np.random.default_rng(0))
    return DraftRequest(drafter.new_state(context), context, depth, sampler)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_naive_logits_to_the_end_of_its_block(any_drafting, form):
    (drafter,) = build_drafters([make_block_head("head", form)], any_drafting)
    assert drafter.name == f"{form.split('-')[0]}:head"
    on_kernels = any_drafting.has_kernels and form != "dflare"
    assert isinstance(drafter.head.stepper.backbone, TorchStepper) != on_kernels
    naive = NaiveBlocks("head", form, any_drafting)
    for length, ours in zip(LENGTHS, drafted_logits(drafter, any_drafting, TOKENS, LENGTHS, 9), strict=True):
        torch.testing.assert_close(ours[:, naive.tokens], naive.greedy_round(TOKENS[:length])[0], atol=3e-3, rtol=1e-3)


@pytest.mark.parametrize("form", ["dflash-mixed", "dspark-rnn", "dflash2", "domino"])
def test_a_tree_is_the_likeliest_of_all_paths(model, monkeypatch, form):
    (drafter,) = build_drafters([make_block_head("head", form)], model)
    naive = NaiveBlocks("head", form, model)
    block = naive.block(TOKENS)
    tokens = naive.tokens.tolist()
    probs = {(): 1.0}
    for depth in range(3):
        for path in itertools.product(tokens, repeat=depth):
            following = (probs[path] * naive.logits(block, [TOKENS[-1], *path]).softmax(0)).tolist()
            probs |= {(*path, token): prob for token, prob in zip(tokens, following, strict=True)}

    state, context, depth, sampler = request_after(drafter, model, TOKENS, 3)
    passes = []
    backbone = drafter.head.stepper.backbone
    begin = backbone.begin
    monkeypatch.setattr(backbone, "begin", lambda *given: passes.append(given) or begin(*given))
    for size in (1, 8, 32):
        tree = propose(drafter, state, context, depth, sampler, tree=size)
        paths = [()]
        for token, parent in zip(tree.tokens, tree.parents, strict=True):
            paths.append((*paths[parent], token))
        assert set(paths) == set(sorted(probs, key=probs.get, reverse=True)[: size + 1])
    assert len(passes) == 3


@pytest.mark.parametrize("form", ["dspark", "dspark-rnn"])
def test_the_confidence_head_decides_how_deep_an_adaptive_round_drafts(model, form):
    (drafter,) = build_drafters([make_block_head("head", form)], model)
    naive = NaiveBlocks("head", form, model)
    _, block, path = naive.greedy_round(TOKENS)
    survival = np.cumprod([naive.confidence(block, path[:length]) for length in range(1, len(path))])
    for depth, chance in enumerate(survival[:3]):
        for row_cost, drafted in ((0.999 * chance, depth + 1), (1.001 * chance, depth)):
            costs = CostModel(passes=(0, row_cost), step=0)
            request = request_after(drafter, model, TOKENS, BLOCK)
            (chain,) = drafter.propose([request], DraftPolicy(BLOCK, adaptive=True, cost_model=costs))
            assert chain.tokens == path[1 : drafted + 1]


@pytest.mark.parametrize("form", ["dspark-rnn", "dflash2", "domino"])
def test_it_is_lossless_and_replays_as_it_decodes(model, monkeypatch, form):
    monkeypatch.setattr("mtpsim.heads.rounds.PROMPT_ROWS_AT_ONCE", 7)
    monkeypatch.setattr("mtpsim.heads.base.ROUNDS_AT_ONCE", 16)
    heads = [make_block_head("head", form), "head+lookup"]
    run = assert_same_rounds(heads, [PROMPT], model=model, depths=6, tree="0,9", max_new_tokens=30)
    assert {tuple(output.token_ids) for output in run.outputs} == {tuple(naive_greedy(model, PROMPT, 30))}
    assert not any(each.fault for output in run.outputs for each in output.rounds)


@pytest.mark.parametrize("form", ["dspark", "dflash2"])
def test_it_passes_the_sampled_checks(model, form):
    assert check([make_block_head("head", form)], [PROMPT], model=model, max_new_tokens=12, samples=64)["passed"]


@pytest.mark.parametrize(("form", "tree"), [("dspark-rnn", 6), ("dflash2", 0)])
def test_a_batch_gives_the_rounds_of_one_request_at_a_time(any_drafting, form, tree):
    options = {"model": any_drafting, "max_new_tokens": 10, "depth": 3, "tree": tree}
    found = by_batch(compare([make_block_head("head", form)], PROMPTS[:4], batch="1,3", **options))
    assert found[3] == found[1]


def logits_of(folder, model, **options):
    (drafter,) = choose_drafters([folder], model, options=options)[1]
    return next(drafted_logits(drafter, model, TOKENS, [len(TOKENS)], 9))


def test_torchspecs_names_and_counts_are_read(model):
    wanted = logits_of(make_block_head("deepspec", "dspark"), model)
    folder = make_block_head("torchspec", "dspark")
    edited(folder, "config.json", architectures=["DFlashDraftModel"], num_target_layers=2, target_num_hidden_layers=3)
    theirs = {"fc.weight": "context_proj.weight", "hidden_norm.weight": "context_norm.weight"}
    theirs["norm.weight"] = "final_norm.weight"
    path = Path(folder, "model.safetensors")
    save_file({theirs.get(name, name): tensor.clone() for name, tensor in load_file(path).items()}, path)
    torch.testing.assert_close(logits_of(folder, model), wanted)


def test_block_size_sets_the_rows_of_its_pass(model):
    wanted = logits_of(edited(make_block_head("short", "dspark"), "config.json", block_size=3), model)
    torch.testing.assert_close(logits_of(make_block_head("head", "dspark"), model, block_size=3), wanted)
    assert len(wanted) == 3
    assert not torch.allclose(logits_of("head", model)[:3], wanted, atol=0.01)


def test_a_mask_embedding_of_its_own_takes_the_place_of_the_masks_row(model):
    table = load_file(f"{make_block_head('other', 'dspark')}/model.safetensors")["embed_tokens.weight"]
    wanted = logits_of(edited("other", "config.json", mask_token_id=9), model)
    own = with_tensors(make_block_head("own", "dspark"), mask_embedding=table[9].clone())
    torch.testing.assert_close(logits_of(own, model), wanted)


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("dspark", {"markov_head.markov_w2.weight": None}, "lacks the tensor markov_head.markov_w2.weight"),
        ("dspark", {"markov_head.markov_w2.weight": torch.zeros(DRAFTED, 6)}, "markov_w2.weight of head is"),
        ("dspark", {"markov_head.other.weight": torch.zeros(WIDTH)}, "unknown variant of dspark"),
        ("dflash2", {"layers.1.mlp_conv.base_kernel": None}, "lacks the tensor layers.1.mlp_conv.base_kernel"),
    ],
)
def test_a_damaged_head_is_refused_with_its_cause(model, form, changes, message):
    with pytest.raises(MtpsimError, match=message):
        build_drafters([with_tensors(make_block_head("head", form), **changes)], model)


def without(folder, *parts):
    names = load_file(f"{folder}/model.safetensors")
    return with_tensors(folder, **{name: None for name in names if any(part in name for part in parts)})


@pytest.mark.parametrize(
    ("form", "config", "lost", "cause"),
    [
        ("dflash2", {"selector_rank": RANK}, ["selector"], "it has a candidate selector"),
        ("dflash2", {"architectures": ["DFlash2DraftModel"]}, ["selector"], "it has a candidate selector"),
        ("dflash2", {"conv_kernel_size": TAPS}, ["_conv"], "it has convolutions"),
        ("domino", {"projector_type": "domino"}, ["gru", "embed_proj"], "it has Domino's GRU"),
        ("dspark", {}, ["markov"], "it has a Markov head;"),
        ("dspark", {}, ["markov", "confidence"], "it has a Markov head;"),
        ("dspark", {"markov_head_type": "gated"}, [], "Markov head of the type gated"),
        ("dspark", {}, ["q_norm", "k_norm"], "norms on queries and keys"),
        ("dspark", {}, ["1.self_attn.q_norm", "1.self_attn.k_norm"], "layers.1.self_attn.q_norm"),
        ("dspark", {"head_dim": 20, "num_attention_heads": 2}, [], "the config that it was saved with"),
    ],
)
def test_a_head_without_a_part_that_its_config_names_is_refused(model, caplog, form, config, lost, cause):
    folder = without(edited(make_block_head("head", form), "config.json", **config), *lost)
    with pytest.raises(MtpsimError, match=cause):
        build_drafters([folder], model)
    assert "which is used" not in caplog.text


FULL = "full_attention"


@pytest.mark.parametrize(
    ("form", "config", "lost", "against_config"),
    [
        ("dspark", {"enable_confidence_head": True, "markov_head_type": "vanilla"}, [], {}),
        ("dspark", {"enable_confidence_head": True}, ["confidence"], {"enable_confidence_head": False}),
        ("dspark", {}, ["lm_head"], {"lm_head": "target"}),
        ("dspark", {"attention_bias": True}, [], {"attention_bias": False}),
        ("dspark", {"num_hidden_layers": 1, "layer_types": [FULL]}, [], {"num_hidden_layers": 2}),
        ("dspark", {"layer_types": [FULL] * 2}, ["layers.1"], {"num_hidden_layers": 1}),
        ("dspark", {"num_attention_heads": 8}, [], {"num_attention_heads": 4}),
        ("dspark-gated", {}, [], {"markov_head_type": "gated"}),
        ("dflash2", {"conv_group_size": 4, "conv_kernel_size": 2}, [], {"conv_group_size": 8, "conv_kernel_size": 3}),
    ],
)
def test_where_its_tensors_overrule_its_config_the_run_says_so(model, caplog, form, config, lost, against_config):
    folder = without(edited(make_block_head("head", form), "config.json", **config), *lost)
    (drafter,) = build_drafters([folder], model)
    assert drafter.identity["published"].get("against_config", {}) == against_config
    assert all(key in caplog.text for key in against_config)
    wanted = logits_of(without(make_block_head("sound", form), *lost), model)
    torch.testing.assert_close(logits_of(folder, model), wanted)


def test_a_block_size_that_is_assumed_is_named(model, caplog):
    config = {key: value for key, value in FORMS["dspark"][0].items() if key != "block_size"}
    Path(make_block_head("head", "dspark"), "config.json").write_text(json.dumps(config))
    for options, rows in (({}, 16), ({"block_size": 3}, 3)):
        (drafter,) = choose_drafters(["head"], model, options=options)[1]
        assert drafter.identity["published"]["against_config"] == {"block_size": rows}
    assert "has no block_size" in caplog.text


def test_a_confidence_head_that_gives_nan_is_a_fault(model):
    folder = with_tensors(make_block_head("head", "dspark"), **{"confidence_head.proj.bias": torch.tensor([torch.nan])})
    (drafter,) = build_drafters([folder], model)
    policy = DraftPolicy(BLOCK, adaptive=True, cost_model=CostModel(passes=(0, 0.01), step=0))
    request = request_after(drafter, model, TOKENS, BLOCK)
    drafter.propose([request], policy)
    assert request.sampler.take_fault() == "its confidence head gives NaN"


def test_a_projection_knows_the_end_of_its_block_and_how_it_was_read(model):
    options = {"model": model, "max_new_tokens": 8, "depth": 2, "drafter_options": {"block_size": 3}}
    notes = project(compare([make_block_head("head", "dspark")], [PROMPT], **options), batch=1)["notes"]
    assert "was not read as its config says, but with block_size=3" in notes[0]
    assert any("deepest draft is at depth 3" in note for note in notes)
