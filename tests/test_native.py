"""MTP layers inside a checkpoint, and the targets with linear attention that some of them come in."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from published import WIDTH, drafted_logits, with_tensors
from safetensors.torch import load_file, save_file
from test_models import LATENT, SPARSE
from test_published_heads import LENGTHS, PROMPT, TOKENS, as_stated  # noqa: F401
from test_replay import assert_same_rounds
from tiny import build_drafters, edited, make_model, naive_greedy, stock
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from mtpsim import Context, Model, check, compare, generate, train
from mtpsim.drafters.choice import choose_drafters
from mtpsim.heads.caches import SequenceCache
from mtpsim.heads.formats.native import NativeLoader

pytestmark = pytest.mark.usefixtures("no_charts")

EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"], "head_dim": 16},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
DEEPSEEK = {
    "layer": "model.layers.3.",
    "own": "model.layers.3.",
    "names": ("enorm", "hnorm", "eh_proj", "shared_head.norm"),
}
QWEN = {"layer": "mtp.layers.0.", "own": "mtp.", "names": ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")}
MIMO = {"layer": "model.mtp_layers.0.", "own": "model.mtp_layers.0."}
MIMO |= {"names": ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")}
FAMILIES = {
    "deepseek_v3": (DEEPSEEK, LATENT),
    "glm4_moe": (DEEPSEEK, EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "glm_moe_dsa": (DEEPSEEK, LATENT | SPARSE | {"indexer_types": ["full", "full", "shared", "full"]}),
    "qwen3_next": (QWEN, HYBRID | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "qwen3_5_text": (QWEN, HYBRID | {"rope_parameters": MROPE}),
    "qwen2": (MIMO, {}),
}
HY3 = DEEPSEEK | {"names": ("enorm", "hnorm", "eh_proj", "final_layernorm")}
ERNIE = {"layer": "model.mtp_block.0.", "own": "model."}
ERNIE |= {"names": ("mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm")}
MIMO_V2 = HY3 | {"layer": "model.mtp.layers.0.", "own": "model.mtp.layers.0."}
# The fourth layer is the MTP layer. It slides, and has no experts.
SLIDES = {"layer_types": ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]}
SLIDES |= {"sliding_window": 5}
DENSE = EXPERTS | {"mlp_layer_types": ["dense", "sparse", "sparse", "dense"]}
RARER = {
    "hy_v3": (HY3, EXPERTS | {"num_experts": 4}),
    "exaone4": (QWEN, SLIDES),
    "exaone_moe": (QWEN, SLIDES | DENSE | {"num_experts": 4}),
    "ernie4_5_moe": (ERNIE, {"moe_intermediate_size": 16, "moe_num_experts": 4, "moe_k": 2, "moe_layer_end_index": 2}),
    "mimo_v2_flash": (
        MIMO_V2,
        SLIDES | DENSE | {"n_routed_experts": 4, "v_head_dim": 8, "num_key_value_heads": 1, "rope_parameters": None},
    ),
    "qwen3": (QWEN, {}),  # of which no such model is known
}


def with_mtp_layer(folder, family):
    """A model of three layers, whose MTP layer is the fourth of another.

    Returns the target, that other, and the parts.
    """
    layout, config = (FAMILIES | RARER)[family]
    deeper = make_model(folder / "deeper", layout=family, dtype=torch.float32, num_hidden_layers=4, **config)
    target = make_model(folder / "target", layout=family, dtype=torch.float32, num_hidden_layers=4, **config)
    generator = torch.Generator().manual_seed(0)
    shapes = [(WIDTH,), (WIDTH,), (WIDTH, 2 * WIDTH), (WIDTH,)]
    parts = [(len(shape) == 1) + 0.2 * torch.randn(shape, generator=generator) for shape in shapes]
    tensors = {
        key.replace("model.layers.3.", layout["layer"]).replace(
            "model.language_model.layers.3.", layout["layer"]
        ): value
        for key, value in load_file(f"{deeper}/model.safetensors").items()
    }
    tensors |= {f"{layout['own']}{name}.weight": part for name, part in zip(layout["names"], parts, strict=True)}
    if layout is MIMO_V2:
        tensors[f"{layout['own']}pre_mlp_layernorm.weight"] = tensors.pop(
            f"{layout['own']}post_attention_layernorm.weight"
        )
    if layout is ERNIE:
        with_tensors(deeper, **{"model.norm.weight": parts[3]})
    save_file(tensors, f"{target}/model.safetensors", {"format": "pt"})
    lists = {
        key: value[:3]
        for key, value in json.loads(Path(target, "config.json").read_text()).items()
        if key.endswith("_types") and value
    }
    mimo = {"model_type": "mimo", "auto_map": {"AutoConfig": "configuration_mimo.MiMoConfig"}} if layout is MIMO else {}
    edited(target, "config.json", num_hidden_layers=3, num_nextn_predict_layers=1, **lists, **mimo)
    return Model(target), stock(Model(deeper)), parts


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {family: with_mtp_layer(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def naive_logits(family, deeper, parts, text, depth):
    """The deeper model's last layer is fed the MTP layer's inputs, for the whole text anew at each step."""
    decoder, is_mimo = deeper.model, family == "qwen2"

    def norm(weight, x):
        module = type(decoder.norm)(WIDTH, eps=deeper.config.rms_norm_eps).requires_grad_(False)
        module.weight.copy_(weight)
        return module(x)

    entering = decoder(torch.tensor([text[:-1]]), output_hidden_states=True, use_cache=False).hidden_states[3][0]
    states, following, rows = entering if is_mimo else decoder.norm(entering), text[1:], []
    for _ in range(depth):
        pair, outputs = [norm(parts[0], decoder.embed_tokens.weight[following]), norm(parts[1], states)], []
        inputs = torch.cat(pair[::-1] if is_mimo else pair, 1) @ parts[2].T
        with (
            decoder.layers[3].register_forward_pre_hook(lambda *_, inputs=inputs: (inputs[None],)),
            decoder.norm.register_forward_pre_hook(lambda _, given, outputs=outputs: outputs.append(given[0][0])),
        ):
            decoder(torch.tensor([following]), use_cache=False)
        rows.append(deeper.lm_head(guess := norm(parts[3], outputs[0][-1])))
        states, following = torch.cat([states, guess[None]]), [*following, int(rows[-1].argmax())]
    return torch.stack(rows)


def three_steps(drafter, whole, ends):
    """[steps, rounds, vocabulary], of the rounds after each of these numbers of TOKENS. `whole` gives the states."""
    head = drafter.head.source.loaded
    whole.hidden_layers.add(3)
    cache = whole.runner.new_cache(len(TOKENS))
    states = whole.runner.forward(TOKENS[: ends[-1] - 1], cache, 0).states
    context = Context(TOKENS[: ends[-1]], states, cache, len(TOKENS), head.target)
    rounds = head.torch_stepper.rounds([SequenceCache()], [context], len(ends))
    embeddings = [None, *(head.embed([TOKENS[end + step] for end in ends]) for step in range(2))]
    return torch.stack([torch.as_tensor(head.replay_vocabulary.logits(rounds.step(each))) for each in embeddings])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_a_naive_implementation(families, family):
    target, deeper, parts = families[family]
    (drafter,) = build_drafters(["native"], target)
    for length, ours in zip(LENGTHS, drafted_logits(drafter, target, TOKENS, LENGTHS, 3), strict=True):
        torch.testing.assert_close(ours, naive_logits(family, deeper, parts, TOKENS[:length], 3), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", RARER)
def test_rarer_families_give_the_logits_of_a_naive_implementation(tmp_path, caplog, family):
    target, deeper, parts = with_mtp_layer(tmp_path, family)
    (drafter,) = choose_drafters(["native"], target, options={"before_final_norm": False})[1]
    for length, ours in zip((4, 20), drafted_logits(drafter, target, TOKENS, (4, 20), 7), strict=True):
        torch.testing.assert_close(ours, naive_logits(family, deeper, parts, TOKENS[:length], 7), atol=2e-3, rtol=1e-3)
    assert ("is not a known one" in caplog.text) == (family == "qwen3")


def test_a_layer_of_an_unknown_layout_names_its_family(cli, tmp_path, no_long_work):
    folder = with_tensors(make_model(tmp_path / "model"), **{"mtp.blocks.0.weight": torch.ones(3)})
    assert "that of llama is not supported" in cli("compare", "--model", folder, "--drafters", "native")[2]


def test_a_stray_tensor_beside_the_layer_is_refused(cli, tmp_path, no_long_work):
    folder = with_tensors(with_mtp_layer(tmp_path, "exaone4")[0].name, **{"mtp.gate.weight": torch.ones(3)})
    assert "stores mtp.gate.weight" in cli("compare", "--model", folder, "--drafters", "native")[2]


def test_the_layer_of_a_multimodal_model_in_fp8_is_scaled(tmp_path):
    """Its config states the quantisation outside the text config."""
    folder = with_mtp_layer(tmp_path, "qwen3_5_text")[0].name
    text = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    edited(folder, "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    key = "mtp.layers.0.mlp.up_proj.weight"
    rounded = (100 * load_file(f"{folder}/model.safetensors")[key]).to(torch.float8_e4m3fn)
    with_tensors(folder, **{key: rounded, f"{key}_scale_inv": torch.full([size // 4 for size in rounded.shape], 0.01)})
    loader = NativeLoader(Model(folder))
    loaded = loader.outline(loader.stated).layer.decoder.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(loaded, 0.01 * rounded.float())


def test_its_first_step_gives_the_logits_of_transformers_own(families):
    target = families["glm4_moe"][0]
    module = AutoModelForCausalLM.from_pretrained(target.name).requires_grad_(False)
    module._keys_to_ignore_on_load_unexpected = [r"model\.layers\.3.*"]
    states = module.model(torch.tensor([TOKENS[:-1]])).last_hidden_state
    positions = torch.arange(1, len(TOKENS))[None]
    theirs = MtpModel.from_pretrained(module)(torch.tensor([TOKENS[1:]]), states, None, positions, None)[1][0]
    (ours,) = drafted_logits(*build_drafters(["native"], target), target, TOKENS, [len(TOKENS)], 1)
    torch.testing.assert_close(ours, theirs.detach(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_lossless_and_replays_as_it_decodes(families, family):
    target = families[family][0]
    trees = "0" if target.runner.tree_obstacle else "0,5"
    run = assert_same_rounds(["native", "lookup"], [PROMPT], model=target, depths=3, tree=trees, max_new_tokens=16)
    assert len({tuple(output.token_ids) for output in run.outputs}) == 1


def test_shared_indices_change_only_the_later_steps(families):
    target = families["glm_moe_dsa"][0]
    (shared,) = choose_drafters(["native"], target, options={"share_indices": True})[1]
    anew, once = (
        list(drafted_logits(each, target, TOKENS, LENGTHS, 3))[-1]
        for each in (*build_drafters(["native"], target), shared)
    )
    assert [torch.allclose(*pair, atol=1e-4) for pair in zip(anew, once, strict=True)] == [True, False, False]


def test_shared_indices_replay_as_they_decode(families):
    target = families["glm_moe_dsa"][0]
    drafters = choose_drafters(["native"], target, options={"share_indices": True})[1]
    assert_same_rounds(drafters, [PROMPT], model=target, depths=3, max_new_tokens=16)


@pytest.mark.parametrize("shares", [False, True])
def test_sparse_rounds_side_by_side_give_the_logits_of_each_alone(families, shares):
    """Rounds on a random model seldom outlast their first step, so here all are made to."""
    target = families["glm_moe_dsa"][0]
    (drafter,) = choose_drafters(["native"], target, options={"share_indices": shares})[1]
    ends = range(3, len(TOKENS) - 3)
    alone = torch.cat([three_steps(drafter, target, range(end, end + 1)) for end in ends], 1)
    torch.testing.assert_close(three_steps(drafter, target, ends), alone, atol=1e-4, rtol=1e-4)


def test_the_default_comparison_includes_it(families):
    run = compare(None, [PROMPT], model=families["qwen2"][0], draft_model=families["qwen2"][0], max_new_tokens=4)
    assert [row["drafter"] for row in run.results] == ["plain", "draft", "draft-int8", "lookup", "native"]


def test_a_missing_or_incomplete_layer_is_named_before_the_target_loads(cli, model, tmp_path, no_long_work):
    assert "stores no MTP layer" in cli("compare", "--model", model.name, "--drafters", "native")[2]
    for key, cause in (("hnorm.weight", "state_norm"), ("self_attn.o_proj.weight", "o_proj")):
        target = with_mtp_layer(tmp_path / key, "glm4_moe")[0]
        with_tensors(target.name, **{f"model.layers.3.{key}": None})
        status, _, err = cli("compare", "--model", target.name, "--drafters", "native")
        assert (status, "lacks the tensor" in err, cause in err) == (1, True, True)


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 24)), min_size=1, max_size=4))
def test_linear_attention_rolls_back_to_any_position(families, moves):
    runner, text = families["qwen3_5_text"][0].runner, []
    cache = runner.new_cache(99)
    for turn, (added, dropped) in enumerate(moves):
        runner.forward(new := TOKENS[turn : turn + added], cache, 0)
        text = (text + new)[: max(0, len(text) + added - dropped)]
        cache.truncate(len(text))
    wanted = runner.forward([*text, 7], runner.new_cache(99), 1).logits
    np.testing.assert_allclose(runner.forward([7], cache, 1).logits, wanted, atol=1e-3)


def test_16_bits_show_the_rotation_of_a_model_with_linear_attention(families):
    wide = families["qwen3_5_text"][0]
    torch.testing.assert_close(
        Model(wide.name, dtype="bfloat16", runner="transformers").rotations, wide.rotations, atol=1e-6, rtol=0
    )


def test_a_model_with_linear_attention_decodes_drafts_and_gets_a_head(families, model, monkeypatch):
    monkeypatch.setattr("mtpsim.training.budget.LEAST_TOKENS", 1)
    target = families["qwen3_5_text"][0]
    assert generate(PROMPT, "native", model=target, max_new_tokens=12).token_ids == naive_greedy(target, PROMPT, 12)
    assert generate(PROMPT, "draft", model=model, draft_model=target, max_new_tokens=12).token_ids == naive_greedy(
        model, PROMPT, 12
    )
    assert {layer for layer, _ in train("mtp", "head", model=target, tokens=200, epochs=1)["design"]["reads"]} == {1}
    assert check(["head", "native"], [PROMPT], model=target, max_new_tokens=8, samples=16)["passed"]
