"""Models as they are published: nothing in a checkpoint is ignored, and a head suits its target's every quirk."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from test_models import LATENT, SLIDING, SPARSE
from test_replay import assert_same_rounds
from tiny import LETTERS, TEMPLATE, edited, make_head, make_model, naive_greedy, stock, with_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mtpsim import Model, MtpsimError, check, compare, generate, sweep, train
from mtpsim.heads.store import StoredHead
from mtpsim.prompts.encoding import encode_text
from mtpsim.targets.base import Feed, padded_to
from mtpsim.targets.rotary import rotated
from mtpsim.training import spec
from mtpsim.training.layers import copying_heads
from mtpsim.training.recipe import Recipe

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPT = "the cat sat on the mat"


def as_fp8(tensors):
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[f"{key}_scale"] = tensors[key].float().abs().max() / 448
        tensors[key] = (tensors[key] / tensors[f"{key}_scale"]).to(torch.float8_e4m3fn)


def adding(key):
    return lambda folder: with_weights(folder, lambda tensors: tensors.update({key: torch.ones(72)}))


def with_file(name):
    return lambda folder: Path(folder, name).write_text("{}")


@pytest.mark.parametrize("runner", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: with_weights(folder, as_fp8), "is quantised"),
        (
            lambda folder: edited(folder, "config.json", quantization_config={"quant_method": "modelopt"}),
            "quantised with modelopt",
        ),
        (with_file("hf_quant_config.json"), "is quantised"),
        (adding("model.layers.1.mlp.up_proj.input_scale"), "is quantised"),
        (adding("model.layers.1.mlp.up_proj.bias"), "stores model.layers.1.mlp.up_proj.bias"),
        (adding("model.layers.0.self_attn.q_proj.lora_A.weight"), "merge the adapter"),
        (lambda folder: edited(folder, "config.json", num_hidden_layers=2), "stores model.layers.2"),
        (lambda folder: edited(folder, "config.json", num_hidden_layers=4), "lacks the weight model.layers.3"),
        (lambda folder: edited(folder, "config.json", intermediate_size=101), "correct the model's files"),
        (with_file("adapter_config.json"), "merge it into its base model"),
        (lambda folder: Path(folder, "config.json").rename(Path(folder, "q4.gguf")), "give the path of one .gguf file"),
        (lambda folder: Path(folder, "model.safetensors").write_bytes(b"cut off"), "download it again"),
        (lambda folder: edited(folder, "generation_config.json", repetition_penalty=-1), "generation config"),
    ],
)
def test_what_would_be_ignored_is_refused_with_its_true_cause(tmp_path, runner, change, message):
    change(folder := make_model(tmp_path / "model"))
    with pytest.raises(MtpsimError, match=message) as raised:
        generate("a", "plain", model=Model(folder, runner=runner))
    assert ("download" in str(raised.value)) == (message == "download it again")


@pytest.mark.parametrize("runner", ["tuned", "transformers"])
def test_a_built_in_mtp_head_is_left_aside(model, tmp_path, runner):
    folder = edited(make_model(tmp_path / "model"), "config.json", num_nextn_predict_layers=1)
    for key in ("model.layers.3.enorm.weight", "mtp.norm.weight", "model.mtp_layers.0.final_layernorm.weight"):
        adding(key)(folder)
    assert generate(PROMPT, "plain", model=Model(folder, runner=runner), max_new_tokens=6).token_ids == naive_greedy(
        model, PROMPT, 6
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama", "hidden_size": 2**16, "num_hidden_layers": 999}, "GB of memory"),
        ({"model_type": "gpt2", "n_embd": 12 * 2**13, "n_layer": 99}, "GB of memory"),
        ({"model_type": "mamba"}, "no plain KV cache"),
        ({"model_type": "rwkv"}, "no plain KV cache"),
        ({"model_type": "vit"}, "does not write text"),
        ({"model_type": "from_next_year"}, "upgrade transformers"),
    ],
)
def test_the_config_alone_shows_that_a_model_cannot_run(tmp_path, monkeypatch, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("mtpsim.targets.folder.fetch_description", lambda name: tmp_path)
    monkeypatch.setattr("mtpsim.targets.folder.weight_files", lambda _: pytest.fail("it looked for weights"))
    with pytest.raises(MtpsimError, match=message):
        compare(["lookup"], ["a"], model="org/large")


def test_too_little_memory_while_loading_is_named(model_folder, monkeypatch):
    monkeypatch.setattr("mtpsim.kernels.decode.linear.aligned_zeros", lambda size: np.zeros(2**60, np.uint8))
    with pytest.raises(MtpsimError, match="out of memory; close other programs"):
        generate("a", "plain", model=model_folder)


@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2, "suppress_tokens": [7, 8], "bad_words_ids": [[9], [30, 31]]},
        {"min_new_tokens": 9, "sequence_bias": [[[1], 30.0]]},
        {"stop_strings": ["?", ".w"]},
    ],
)
def test_greedy_text_follows_the_generation_config_as_in_transformers(model, small_folder, tmp_path, rules):
    target = Model(edited(make_model(tmp_path / "model"), "generation_config.json", **rules))
    prompt = torch.tensor([encode_text(target, PROMPT)])
    wanted = (
        stock(target)
        .generate(prompt, max_new_tokens=40, tokenizer=target.tokenizer.inner)[0, prompt.shape[1] :]
        .tolist()
    )
    assert wanted != naive_greedy(model, PROMPT, 40)
    options = {"model": target, "draft_model": model, "depths": 4, "tree": "0,9", "max_new_tokens": 40}
    run = assert_same_rounds(["draft", make_head(tmp_path / "head", "mtp", target)], [PROMPT], **options)
    assert [output.token_ids for output in run.outputs] == [wanted] * 5
    assert run.about["request"]["model"]["generation"] == rules


def test_a_sampled_replay_judges_drafts_by_the_penalised_distribution(model, tmp_path):
    target = edited(make_model(tmp_path / "model"), "generation_config.json", repetition_penalty=3.0)
    options = {"model": target, "draft_model": model, "depths": 1, "temperatures": 1}
    replayed, live = (
        sweep(["draft"], list("abcdefghijklmnop"), live=live, **options).results[1] for live in (False, True)
    )
    assert replayed["acceptance_rate"] == pytest.approx(live["acceptance_rate"], abs=0.08)
    assert live["acceptance_rate"] < 0.85


def test_a_stop_string_may_span_tokens_and_what_is_not_applied_is_named(model, tmp_path, caplog):
    text = generate(PROMPT, "plain", model=model, max_new_tokens=20).text
    target = edited(make_model(tmp_path / "model"), "generation_config.json", stop_strings=text[7:11], num_beams=4)
    output = generate(PROMPT, "draft", model=target, draft_model=model, out="run")
    assert (output.text, output.stop) == (text[:11], "end")
    assert "num_beams, which is not applied" in caplog.text
    assert json.loads(Path("run/run.json").read_text())["request"]["model"]["not_applied"] == ["num_beams"]


def test_a_template_that_lies_with_the_processor_is_used(tmp_path):
    folder = make_model(tmp_path / "model", template=None)
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert generate("ab", "plain", model=folder, max_new_tokens=1).rendered_prompt == "<s>u:ab</s>a:"


def test_a_model_without_a_template_runs_raw_and_says_so(tmp_path, caplog):
    run = compare([], ["ab"], model=make_model(tmp_path / "model", template=None), max_new_tokens=2)
    assert (run.about["request"]["settings"]["raw"], run.outputs[0].rendered_prompt) == (True, "<s>ab")
    assert "has no chat template" in caplog.text


@pytest.mark.parametrize("order", [1, -1])
def test_either_model_may_have_more_tokens_at_its_end(tmp_path, order):
    target, draft = [
        make_model(tmp_path / "more", letters=LETTERS + "{}"),
        make_model(tmp_path / "fewer"),
    ][::order]
    run = assert_same_rounds(["draft"], ["a{b}c"], model=target, draft_model=draft, depths=3, max_new_tokens=20)
    assert run.outputs[1].token_ids == naive_greedy(Model(target), "a{b}c", 20)


def test_the_window_is_found_under_another_name(tmp_path):
    sizes = {"d_model": 48, "n_layers": 2, "n_heads": 4, "max_seq_len": 24, "vocab_size": 45}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("mpt", **sizes)).save_pretrained(
        folder := make_model(tmp_path / "m")
    )
    with pytest.raises(MtpsimError, match="too long"):
        generate(PROMPT, "plain", model=folder)


TEXT = {
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16},
    **{"num_key_value_heads": 2, "initializer_range": 0.15, "vocab_size": 45, "eos_token_id": 1, "pad_token_id": None},
}
PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
}
CLIP = {
    "model_type": "clip_vision_model",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
QWEN = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [],
}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
GEMMA4 = {
    **{"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32},
    **{"vocab_size_per_layer_input": 45, "hidden_size_per_layer_input": 8, "tie_word_embeddings": False},
}


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        ("mistral3", {"text_config": {**TEXT, "model_type": "mistral"}, "vision_config": PIXTRAL}),
        ("llava", {"text_config": {**TEXT, "model_type": "llama"}, "vision_config": CLIP}),
        ("qwen3_vl", {"text_config": {**TEXT, "rope_parameters": MROPE}, "vision_config": QWEN}),
        ("gemma4_text", TEXT | GEMMA4),
        ("gemma4_text", TEXT | GEMMA4 | {"num_kv_shared_layers": 2}),
    ],
)
def test_wrapped_models_and_those_with_unlike_layers_decode_train_and_replay(tmp_path, monkeypatch, layout, config):
    monkeypatch.setattr("mtpsim.training.budget.LEAST_TOKENS", 1)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    folder = make_model(tmp_path / "m")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto.from_config(AutoConfig.for_model(layout, **config)).save_pretrained(folder)
    target = Model(folder)
    train("mtp", "head", model=target, tokens=700, epochs=1)
    assert_same_rounds(["head", "lookup"], [PROMPT], model=target, depths=2, max_new_tokens=12)
    assert check(["head"], [PROMPT], model=target, max_new_tokens=8, samples=16)["passed"]


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
ROTATIONS = {
    "llama": {},
    "llama yarn": {"rope_parameters": YARN},
    "gemma3_text": {**SLIDING, "rope_parameters": None},
    "glm4": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}},
    "phi": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}},
    "gpt_neox": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.34},
        "num_key_value_heads": 6,
    },
    "gpt_oss": {**SLIDING, "rope_parameters": YARN, "num_local_experts": 4, "intermediate_size": 96},
    "smollm3": {"no_rope_layers": [1, 0, 1]},
    "llama4_text": {"no_rope_layers": [1, 0, 1], "intermediate_size_mlp": 100, "num_local_experts": 2},
    "cohere": {},
    "ernie4_5": {},
    "deepseek_v3": LATENT,
    "glm_moe_dsa": LATENT | SPARSE,
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_a_heads_queries_are_rotated_as_each_layers_keys_are(tmp_path, name):
    """If they are, moving a whole text along leaves every product of a query with a key as it was."""
    target = Model(make_model(tmp_path / "m", layout=name.split()[0], **ROTATIONS[name]), runner="transformers")
    runner, text, shift, keys = target.runner, [5, 9, 3, 30, 7], 137, []
    for first in (0, shift):
        cache = runner.new_cache(5)
        runner._alone(Feed(text, cache, 0), position_ids=torch.arange(first, first + 5)[None])
        keys.append([padded_to(12, cache.read(layer)[0]).transpose(0, 1) for layer in range(3)])
    for (order, frequencies), before, after in zip(target.rotations, *keys, strict=True):
        moved = rotated(before[..., order], torch.full([5], shift), frequencies[None])
        np.testing.assert_allclose(moved, after[..., order], atol=2e-3 * before.abs().max())
    assert [bool(rotation.frequencies.any()) for rotation in target.rotations] == ROTATIONS[name].get(
        "no_rope_layers", [1] * 3
    )


@pytest.mark.parametrize(("name", "dtype"), [*((name, "bfloat16") for name in ROTATIONS), ("llama", "float16")])
def test_16_bits_show_the_same_rotation(tmp_path, name, dtype):
    """They are the default on a GPU."""
    folder = make_model(tmp_path / "m", layout=name.split()[0], dtype=getattr(torch, dtype), **ROTATIONS[name])
    narrow, wide = (Model(folder, runner="transformers", dtype=each) for each in (dtype, "float32"))
    torch.testing.assert_close(narrow.rotations, wide.rotations, atol=1e-6, rtol=0)


@pytest.mark.parametrize("device_map", [None, {"model": "disk", "lm_head": "cpu"}], ids=["whole", "offloaded"])
def test_preparing_a_head_needs_no_second_copy_and_leaves_the_model_as_it_was(model, monkeypatch, device_map):
    wanted, narrow = (
        copying_heads(model),
        Model(model.name, dtype="bfloat16", runner="transformers", device_map=device_map),
    )
    before = narrow.runner.forward([3, 4, 5], narrow.runner.new_cache(3), 3).logits
    monkeypatch.setattr("mtpsim.targets.hf.modules._from_pretrained", lambda *_, **__: pytest.fail("loaded again"))
    assert copying_heads(narrow) == wanted
    torch.testing.assert_close(narrow.rotations, model.rotations, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(narrow.runner.forward([3, 4, 5], narrow.runner.new_cache(3), 3).logits, before)


def test_a_trained_head_keeps_the_rotation_of_each_kv_head_that_it_reads(tmp_path):
    for layout in ("smollm3", "cohere"):
        target = Model(make_model(tmp_path / layout, layout=layout, **ROTATIONS[layout]))
        train("mtp", f"{layout}-head", model=target, tokens=2000, epochs=1)
        head = StoredHead(Path(f"{layout}-head")).module()
        for (layer, _), order, frequencies in zip(head.design.reads, head.key_order, head.frequencies, strict=True):
            assert all(map(torch.equal, (order, frequencies), target.rotations[layer]))
        assert_same_rounds([f"{layout}-head"], [PROMPT], model=target, depths=3, max_new_tokens=12)


def test_both_runners_know_the_same_rotation(model, model_folder):
    (ours, *_), (probed, *_) = model.rotations, Model(model_folder, runner="transformers").rotations
    assert torch.equal(ours.order, probed.order)
    np.testing.assert_allclose(ours.frequencies, probed.frequencies, atol=1e-6)


def sharpened(tensors, scale=1):
    tensors["lm_head.weight"] *= 2 * scale
    tensors["model.embed_tokens.weight"] *= 20


def granite(folder, is_twin):
    scale = 8.0 if is_twin else 1.0
    make_model(
        folder,
        layout="granite",
        dtype=torch.float32,
        logits_scaling=scale,
        attention_multiplier=0.05,
        initializer_range=0.1,
    )
    return with_weights(folder, lambda tensors: sharpened(tensors, scale))


def phi(folder, is_twin):
    def change(tensors):
        sharpened(tensors)
        shift = torch.randn(72, generator=torch.Generator().manual_seed(1))
        name, added = ("lm_head", tensors["lm_head.weight"] @ shift) if is_twin else ("model.final_layernorm", shift)
        tensors[f"{name}.bias"] += added

    return with_weights(make_model(folder, layout="phi", dtype=torch.float32, initializer_range=0.1), change)


@pytest.mark.parametrize(("make", "temperature"), [(granite, 1.0), (phi, 0.0)])
def test_two_models_with_the_same_logits_get_equally_good_heads(tmp_path, monkeypatch, make, temperature):
    monkeypatch.setattr(spec, "Recipe", lambda: Recipe(batch_tokens=512, learning_rate=0.01))
    lengths = []
    for is_twin in (False, True):
        target = Model(make(tmp_path / f"model-{is_twin}", is_twin))
        train("mtp", f"head-{is_twin}", model=target, tokens=5000, epochs=3)
        run = sweep([f"head-{is_twin}"], list("abcdefgh"), model=target, depths=5, temperatures=temperature)
        lengths.append(run.results[1]["acceptance_length"])
    assert lengths[1] == pytest.approx(lengths[0], rel=0.15)
    assert min(lengths) > 2.5


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "gemma2", **SLIDING, "final_logit_softcapping": 3.0},
        {"layout": "cohere", "logit_scale": 0.3},
        {"layout": "granite", "logits_scaling": 8.0},
        {"layout": "phi"},
    ],
)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("bfloat16", 0.05), ("float16", 0.01)])
def test_the_output_layer_gives_the_models_own_logits(tmp_path, options, dtype, error):
    folder = make_model(tmp_path / "m", **options)
    with_weights(folder, lambda tensors: tensors.get("lm_head.bias", torch.zeros(45)).add_(torch.arange(45) / 9))
    target = Model(folder, dtype=dtype)
    states, logits = target.runner.forward([3, 4, 5], target.runner.new_cache(3), 3)
    tokens, layer = [40, 2, 17], target.output_layer
    np.testing.assert_allclose(layer.finish(states @ layer.rows(tokens).T, tokens), logits[:, tokens], atol=error)
