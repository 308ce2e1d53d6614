"""Each kind of model, tiny and random: as a target, as a draft, and with heads trained for it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from test_replay import assert_same_rounds
from tiny import make_head, make_model, naive_greedy, propose

from mtpsim import Context, Model, MtpsimError, compare, generate, train
from mtpsim.drafters.head import HeadDrafter
from mtpsim.drafters.trained_head import TrainedHead
from mtpsim.heads.base import Sequences
from mtpsim.heads.rounds import Rounds
from mtpsim.heads.store import StoredHead
from mtpsim.heads.vocabulary import DraftVocabulary
from mtpsim.targets.base import Feed, read_heads

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPT = "the cat sat on the mat"
LATENT = {
    **{"num_key_value_heads": 6, "q_lora_rank": 20, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6},
    **{"v_head_dim": 10, "head_dim": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 16},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
}
SPARSE = {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 8, "indexer_types": ["full", "full", "shared"]}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
LAYOUTS = {
    "qwen2": ("tuned", {"use_sliding_window": True, **SLIDING}),
    "qwen3": ("tuned", {}),
    "mistral": ("tuned", {"sliding_window": 7}),
    "gemma2": ("transformers", {**SLIDING, "final_logit_softcapping": 3.0, "tie_word_embeddings": False}),
    "gemma3_text": ("transformers", {**SLIDING, "rope_parameters": None, "tie_word_embeddings": False}),
    "mixtral": ("transformers", {"num_local_experts": 4}),
    "deepseek_v3": ("transformers", LATENT),
    "glm_moe_dsa": ("transformers", LATENT | SPARSE),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        layout: Model(make_model(tmp_path_factory.mktemp(layout), layout=layout, **options), device="cpu")
        for layout, (_, options) in LAYOUTS.items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_lossless_as_a_target_and_as_a_draft(models, model, layout):
    target = models[layout]
    run = compare(["draft", "lookup"], [PROMPT], model=target, draft_model=model, max_new_tokens=24)
    assert [output.token_ids for output in run.outputs] == [naive_greedy(target, PROMPT, 24)] * 3
    assert run.about["request"]["runner"] == LAYOUTS[layout][0]
    drafting = generate(PROMPT, "draft", model=model, draft_model=target, max_new_tokens=12)
    assert drafting.token_ids == naive_greedy(model, PROMPT, 12)
    result = target.runner.forward([3, 4, 5], target.runner.new_cache(3), scored=3)
    np.testing.assert_allclose(target.runner.score(result.states), result.logits, atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_heads_train_for_it_and_replay_as_they_decode(models, monkeypatch, layout):
    monkeypatch.setattr("mtpsim.training.budget.LEAST_TOKENS", 1)
    monkeypatch.setattr("mtpsim.training.budget.Budget.conversations_at_once", 2)
    options = {"model": models[layout], "depths": 3, "max_new_tokens": 16}
    for kind in ("mtp", "eagle"):
        assert train(kind, f"{kind}-head", model=models[layout], tokens=160, epochs=2)["training"]["steps"] > 0
    assert_same_rounds(["mtp-head", "eagle-head"], [PROMPT], **options)


@pytest.mark.parametrize("layout", [*LAYOUTS, "gpt2"])
def test_a_padded_batch_gives_each_sequence_its_own_result(models, tmp_path, layout):
    folder = make_model(tmp_path / "gpt2", layout=layout) if layout == "gpt2" else models[layout].name
    runner, rng = Model(folder, runner="transformers").runner, np.random.default_rng(0)
    texts = [rng.integers(3, 45, length).tolist() for length in (12, 3, 30)]
    caches = [runner.new_cache(30) for _ in texts]
    for part in (slice(-2), slice(-2, -1), slice(-1, None)):
        passes = runner.forward_batch([Feed(text[part], cache) for text, cache in zip(texts, caches, strict=True)])
    for text, cache, batched in zip(texts, caches, passes, strict=True):
        alone = runner.forward(text, own := runner.new_cache(30), scored=1)
        np.testing.assert_allclose(batched.logits, alone.logits, atol=1e-4)
        np.testing.assert_allclose(batched.states, alone.states[-1:], atol=1e-4)
        np.testing.assert_allclose(cache.read(1)[0], own.read(1)[0], atol=1e-4)


class Showing:
    def __init__(self):
        self.logits = []

    def draft(self, logits, tokens):
        self.logits.append(logits.copy())
        return type("Drafted", (), {"token": 5})


def test_on_glm_mtp_reads_the_latent_cache_at_the_indexers_positions_and_nowhere_else(models, tmp_path):
    target, tokens = models["glm_moe_dsa"], np.random.default_rng(0).integers(3, 45, 20).tolist()
    stored, runner = StoredHead(make_head(tmp_path / "head", "mtp", target)), target.runner
    assert (
        stored.tensors["blocks.0.attention_in.weight"].shape[0] == stored.design.query_size
    )  # no keys, values or indexer
    states = runner.forward(tokens[:-1], cache := runner.new_cache(30), scored=0).states
    runner.forward([7, 8, 9], cache, scored=0)  # drafts that are then rejected
    cache.truncate(19)
    drafter, context = (
        HeadDrafter(TrainedHead.stored("mtp", stored, target, {})),
        Context(tokens, states, cache, 30, target),
    )

    def logits():
        propose(drafter, drafter.new_state(context), context, 2, sampler := Showing())
        return np.array(sampler.logits)

    recorded = Sequences(
        [21],
        runner.embed([*tokens[1:], 5, 0]),
        *(torch.cat([own, own[:2]]) for own in (states, *read_heads(cache, stored.design.reads, 12))),
    )
    vocabulary = DraftVocabulary(target, [*stored.tensors["vocabulary"].tolist(), *tokens])
    unrolled = Rounds(stored.module(), recorded, torch.tensor([18]))
    np.testing.assert_allclose(logits(), [vocabulary.logits(unrolled.step())[0] for _ in range(2)], atol=1e-4)

    assert torch.equal(cache.chosen(2), cache.chosen(1))
    for layer in (0, 2):
        read = set()
        for position in range(19):
            before = logits()
            cache.inner.layers[layer].keys[0, 0, position] += 0.01
            read |= {position} if (logits() != before).any() else set()
        assert read == set(cache.chosen(layer)[18].tolist())
        assert len(read) == 6


def test_ties_in_an_indexer_fall_the_same_way_in_any_pass(tmp_path, model):
    """With one head, half of the scores are exactly 0."""
    folder = make_model(
        tmp_path / "glm", layout="glm_moe_dsa", **LATENT | SPARSE | {"index_n_heads": 1, "index_topk": 20}
    )
    plain, drafted = compare(["draft"], [PROMPT], model=folder, draft_model=model, max_new_tokens=40).outputs
    assert drafted.token_ids == plain.token_ids
    assert drafted.confidence == pytest.approx(plain.confidence, abs=2e-4)


def test_no_code_and_no_pickle_of_a_models_is_run(tmp_path):
    folder = Path(make_model(tmp_path / "model"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(MtpsimError, match="no pickle is loaded"):
        generate("a", "plain", model=str(folder))
    (folder / "own.py").write_text("open('ran', 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(MtpsimError, match="code of its own"):
        generate("a", "plain", model=str(folder))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("stated", "scaling"),
    [
        (16, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        (64, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        (16, {"rope_type": "linear", "factor": 4.0}),
        (64, {"rope_type": "dynamic", "factor": 4.0}),
    ],
)
def test_rotary_scaling_widens_the_window_once(tmp_path, stated, scaling):
    rope = {"rope_theta": 500.0, **scaling}
    target = Model(make_model(tmp_path / "model", max_position_embeddings=stated, rope_parameters=rope))
    output = generate(PROMPT, "draft", model=target, draft_model=target, max_new_tokens=99)
    assert (output.prompt_tokens + len(output.token_ids), output.stop) == (64, "window")
    assert output.token_ids == naive_greedy(target, PROMPT, len(output.token_ids))


def test_the_window_ends_where_a_pass_would_change_its_rotation(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 36}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "factor": 4.0, **factors}
    target = Model(make_model(tmp_path / "model", rope_parameters=rope))
    output = generate(PROMPT, "draft", model=target, draft_model=target)
    assert (output.token_ids, output.stop) == (naive_greedy(target, PROMPT, 8), "window")


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic"},
        {
            "rope_type": "longrope",
            "short_factor": [1.0] * 6,
            "long_factor": [4.0] * 6,
            "original_max_position_embeddings": 16,
        },
    ],
)
def test_a_prompt_past_the_unscaled_window_is_refused_with_that_cause(tmp_path, scaling):
    rope = {"rope_theta": 500.0, "factor": 4.0, **scaling}
    target = Model(make_model(tmp_path / "model", max_position_embeddings=24, rope_parameters=rope))
    with pytest.raises(MtpsimError, match=f"too long.*its {scaling['rope_type']} rotary scaling"):
        generate(PROMPT, "lookup", model=target)


def test_cuda_is_picked_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("mtpsim.targets.model._usable", torch.device)
    assert [Model(**own).device.type for own in ({}, {"runner": "tuned"}, {"device": "cpu"})] == ["cuda", "cpu", "cpu"]
    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    Model().clock()
    assert waited == [torch.device("cuda")]
