"""A model that runs a layer at a time, against the whole model in memory."""

import gc
import re
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from published import make_published
from safetensors.torch import load_file, save_file
from test_models import LATENT, SLIDING, SPARSE
from test_native import EXPERTS, HYBRID, MROPE, three_steps, with_mtp_layer
from test_published_models import GEMMA4, TEXT
from tiny import Killed, build_drafters, edited, kill_at, make_model, rounds_of, with_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.llama import modeling_llama

from mtpsim import Model, MtpsimError, score, sweep
from mtpsim.cache import cache_folder, files_of
from mtpsim.drafters.conventions import Published
from mtpsim.drafters.trial import Trial
from mtpsim.replay.trace import kept_tensors
from mtpsim.targets.layerwise.model import LayerwiseModel, fits_in_memory
from mtpsim.targets.layerwise.spill import TextStates
from mtpsim.targets.layerwise.stack import Stack
from mtpsim.targets.layerwise.tensors import StoredTensors
from mtpsim.targets.logits import on_host

pytestmark = pytest.mark.usefixtures("no_charts")

TEXTS = [np.random.default_rng(length).integers(3, 45, length).tolist() for length in (37, 1, 17, 16)]
QWEN = HYBRID | {"num_hidden_layers": 4, "rope_parameters": MROPE}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
GEMMA = TEXT | GEMMA4 | {"num_kv_shared_layers": 2, "rope_parameters": None, "final_logit_softcapping": 3.0}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GLM = {"layout": "glm_moe_dsa", **LATENT, **SPARSE}
FAMILIES = {
    "Llama, tied": {"tie_word_embeddings": True},
    "GPT-2": {"layout": "gpt2"},
    "Mistral": {"layout": "mistral", "sliding_window": 7},
    "Mixtral": {"layout": "mixtral", "num_local_experts": 4},
    "gpt-oss": {"layout": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, **SLIDING},
    "GLM-5": GLM,
    "Qwen3.5": {"layout": "qwen3_5_text", **QWEN},
    "Qwen3.5 with experts": {"layout": "qwen3_5_moe_text", **QWEN, **QWEN_EXPERTS},
    "Gemma 3": {"layout": "gemma3_text", **SLIDING, "rope_parameters": None},
    "Gemma 4": {"layout": "gemma4_text", **GEMMA},
    "Gemma 4 with experts": {"layout": "gemma4_text", **GEMMA, **GEMMA_EXPERTS},
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tiny texts and models cross every boundary, and take the products that large ones do."""
    for name, size in {
        "stack.CHUNK": 16,
        "experts.ROWS_AT_ONCE": 5,
        "experts.ROUTES_AT_ONCE": 32,
        "tables.VALUES_AT_ONCE": 1000,
        "products.LEAST_WEIGHTS": 2000,
    }.items():
        monkeypatch.setattr(f"mtpsim.targets.layerwise.{name}", size)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("glm"), **GLM)


def assert_same_as_whole(folder, whole_folder=None, tolerance=2e-4, device="cpu", dtype="auto"):
    """In the final states, every hidden state, KV head and choice of an indexer, and at both ends of the model."""
    whole = Model(whole_folder or folder, runner="transformers", device="cpu", dtype=dtype)
    target = LayerwiseModel(Model(folder, device=device, dtype=dtype))
    config = whole.checkpoint.config
    hidden = range(config.num_hidden_layers + 1)
    heads = [(layer, head) for layer, (count, _) in enumerate(whole.checkpoint.kv_shapes) for head in range(count)]
    whole.hidden_layers.update(hidden)
    close = {"atol": tolerance, "rtol": tolerance}
    for text, tensors in zip(TEXTS, target.passes(TEXTS, heads, hidden), strict=True):
        cache = whole.runner.new_cache(len(text))
        states, logits = whole.runner.forward(text, cache, scored=len(text))
        torch.testing.assert_close(tensors, {"states": states, **kept_tensors(cache, heads, hidden)}, **close)
        np.testing.assert_allclose(on_host(target.runner.score(states.to(device))), logits, tolerance, tolerance)
    ours = target.runner.embed(text), target.runner.output_rows(text), target.runner.output_products(states.to(device))
    wanted = whole.runner.embed(text), whole.runner.output_rows(text), whole.runner.output_products(states)
    torch.testing.assert_close([tensor.cpu() for tensor in ours], list(wanted), **close)
    assert target.runner.embedding_scale == whole.runner.embedding_scale
    assert not files_of("layers")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_states_of_the_whole_model(tmp_path, family):
    assert_same_as_whole(make_model(tmp_path / "m", **FAMILIES[family]))


@pytest.mark.parametrize(
    ("layout", "text"),
    [("qwen3_5_moe", QWEN | QWEN_EXPERTS), ("qwen3_vl_moe", EXPERTS | {"num_experts": 4, "rope_parameters": MROPE})],
)
def test_so_does_the_text_model_of_a_multimodal_one(tmp_path, layout, text):
    folder = make_model(tmp_path / "m")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model(layout, text_config=TEXT | text, vision_config=vision)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    assert_same_as_whole(folder)


def test_shards_may_part_a_layer(tmp_path, glm):
    folder = make_model(tmp_path / "m")
    Path(folder, "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(glm).save_pretrained(folder, max_shard_size="20KB")
    assert len(list(Path(folder).glob("*.safetensors"))) > 6
    assert_same_as_whole(folder, glm)


def test_it_computes_in_bfloat16_if_asked(model_folder):
    # States of up to about 30 are rounded to 8 bits, and chunks change the order of the sums.
    assert_same_as_whole(model_folder, dtype="bfloat16", tolerance=0.25)


def as_fp8(folder, block=(16, 32)):
    """Quantises a model in place. Returns the values that its codes and scales stand for."""
    path = Path(folder, "model.safetensors")
    stored, meant = {}, {}
    for key, tensor in load_file(path).items():
        stored[key] = meant[key] = tensor.clone()
        if tensor.dim() > 1 and re.search(r"layers\.\d+\.(self_attn|mlp)\..*(proj|wq_b|wk)", key):
            codes = torch.empty_like(tensor, dtype=torch.float8_e4m3fn)
            scales = torch.empty(*tensor.shape[:-2], *(-(np.array(tensor.shape[-2:]) // -np.array(block))))
            meant[key] = tensor.float()
            for *expert, row, column in np.ndindex(scales.shape):
                part = (
                    *expert,
                    *(slice(at * size, (at + 1) * size) for at, size in zip((row, column), block, strict=True)),
                )
                scale = scales[*expert, row, column] = tensor[part].float().abs().max() / 448
                codes[part] = (tensor[part].float() / scale).to(codes.dtype)
                meant[key][part] = codes[part].float() * scale
            stored |= {key: codes, f"{key}_scale_inv": scales}
    save_file(stored, path, {"format": "pt"})
    quantisation = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edited(folder, "config.json", quantization_config=quantisation)
    return meant


@pytest.mark.parametrize("family", ["GLM-5", "Gemma 4 with experts"])
def test_fp8_is_read_with_its_scales_even_where_a_block_is_cut_short(tmp_path, family):
    folder, plain = (make_model(tmp_path / name, **FAMILIES[family]) for name in ("fp8", "plain"))
    save_file(as_fp8(folder), Path(plain, "model.safetensors"), {"format": "pt"})
    assert_same_as_whole(folder, plain)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("family", ["GLM-5", "Qwen3.5 with experts", "Gemma 4 with experts"])
def test_a_gpu_gives_the_states_of_the_cpu(tmp_path, family):
    folder, plain = (make_model(tmp_path / name, **FAMILIES[family]) for name in ("fp8", "plain"))
    save_file(as_fp8(folder), Path(plain, "model.safetensors"), {"format": "pt"})
    assert_same_as_whole(folder, plain, device="cuda", dtype="float32")


def test_every_fp8_code_has_the_value_that_torch_gives_it(tmp_path):
    folder = make_model(tmp_path / "m")
    as_fp8(folder)
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(16, 16)
    with_weights(folder, lambda tensors: tensors.update(codes=codes, codes_scale_inv=torch.full((1, 1), 3.0)))
    values = StoredTensors(Model(folder).checkpoint).values("codes", torch.float32, torch.device("cpu"))
    is_number = ~codes.float().isnan()
    assert values[is_number].equal(3 * codes.float()[is_number])


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_next", "qwen2"])
def test_its_mtp_layer_drafts_as_in_memory_and_holds_one_expert(tmp_path, monkeypatch, family):
    whole = with_mtp_layer(tmp_path, family)[0]
    folder = shutil.copytree(whole.name, tmp_path / "fp8")
    save_file(as_fp8(folder), Path(whole.name, "model.safetensors"), {"format": "pt"})
    whole = Model(whole.name)
    monkeypatch.setattr(Published, "_trials", lambda _, conventions, __: [Trial(2.0, {})] * len(conventions))
    (in_memory,) = build_drafters(["native"], whole)
    (drafter,) = build_drafters(["native"], LayerwiseModel(Model(folder)))
    ends = range(3, 12)
    torch.testing.assert_close(
        three_steps(drafter, whole, ends), three_steps(in_memory, whole, ends), atol=1e-3, rtol=1e-3
    )
    weights = drafter.head.source.loaded.outline.named_parameters()
    assert {len(weight) for name, weight in weights if ".experts." in name} == (set() if family == "qwen2" else {1})


def test_a_head_is_read_as_its_files_say_until_there_is_a_text_to_try(tmp_path):
    (drafter,) = build_drafters(["native"], LayerwiseModel(with_mtp_layer(tmp_path, "glm4_moe")[0]))
    assert drafter.identity["published"]["chosen_by"] == "its files"


def test_each_weight_is_read_once_however_many_texts_there_are(glm, monkeypatch):
    reads = Counter()
    stored = StoredTensors.stored
    monkeypatch.setattr(StoredTensors, "stored", lambda *given: reads.update([given[1]]) or stored(*given))
    monkeypatch.setattr("mtpsim.targets.digests.digests_of", lambda *_: pytest.fail("it read every weight"))
    target = LayerwiseModel(Model(glm))
    for tensors in target.passes(TEXTS):
        target.runner.score(tensors["states"])
    del reads["model.embed_tokens.weight"]  # the rows of a text's own tokens
    assert set(reads.values()) == {1}
    assert any(".experts." in key for key in reads)


@pytest.mark.parametrize(("saves", "layers_left"), [(3, 9), (6, 6), (11, 1)])
def test_it_goes_on_after_a_kill(glm, monkeypatch, saves, layers_left):
    parts = [(0, 0), (2, 0)], [1]
    wanted = list(LayerwiseModel(Model(glm)).passes(TEXTS, *parts))
    with monkeypatch.context() as patch:
        kill_at(patch, TextStates, "save", saves + 1)
        with pytest.raises(Killed):
            next(LayerwiseModel(Model(glm)).passes(TEXTS, *parts))
    passed = set()
    through = Stack.through_layer
    monkeypatch.setattr(
        Stack, "through_layer", lambda *given: passed.add((len(given[1]), given[2].layer)) or through(*given)
    )
    torch.testing.assert_close(list(LayerwiseModel(Model(glm)).passes(TEXTS, *parts)), wanted, atol=1e-4, rtol=1e-4)
    assert len(passed) == layers_left


@pytest.mark.parametrize("changed", ["weights", "config"])
def test_it_starts_afresh_if_the_checkpoint_changed_after_a_kill(tmp_path, monkeypatch, changed):
    folder = make_model(tmp_path / "m")
    with monkeypatch.context() as patch:
        kill_at(patch, TextStates, "save", len(TEXTS) + 2)
        with pytest.raises(Killed):
            next(LayerwiseModel(Model(folder)).passes(TEXTS))
    assert files_of("layers")
    if changed == "config":
        edited(folder, "config.json", rms_norm_eps=0.5)
    else:
        path = Path(folder, "model.safetensors")
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        tensors["model.layers.0.mlp.down_proj.weight"] *= -1
        save_file(tensors, path, {"format": "pt"})
    whole = Model(folder, runner="transformers").runner
    for text, tensors in zip(TEXTS, LayerwiseModel(Model(folder)).passes(TEXTS), strict=True):
        states = whole.forward(text, whole.new_cache(len(text)), scored=0).states
        torch.testing.assert_close(tensors["states"], states, atol=2e-4, rtol=2e-4)


def test_a_damaged_state_and_a_repeated_text_change_nothing(glm):
    texts = [*TEXTS, TEXTS[0]]
    target = LayerwiseModel(Model(glm))
    wanted = list(target.passes(TEXTS))
    passes = target.passes(texts)
    first = next(passes)
    for path in files_of("layers"):
        path.write_bytes(path.read_bytes()[:-1])
    torch.testing.assert_close([first, *passes], [*wanted, wanted[0]], atol=1e-4, rtol=1e-4)


def test_the_bar_shows_the_time_left_and_ends_full(glm, capsys):
    list(LayerwiseModel(Model(glm)).passes(TEXTS, progress=True))
    tokens = 3 * sum(map(len, TEXTS))
    assert re.search(rf"Layer 3 of 3: 100%.* {tokens}/{tokens} \[\S+<\S+,", capsys.readouterr().err)


def test_other_weights_do_not_go_on_from_these_states(tmp_path):
    folder = make_model(tmp_path / "m")
    next(LayerwiseModel(Model(folder)).passes(TEXTS))
    make_model(tmp_path / "m", seed=1)
    whole = Model(folder, runner="transformers").runner
    states = next(LayerwiseModel(Model(folder)).passes(TEXTS))["states"]
    torch.testing.assert_close(states, whole.forward(TEXTS[0], whole.new_cache(40), 0).states, atol=2e-4, rtol=2e-4)


def test_a_cap_that_is_too_small_gets_one_that_works(model_folder):
    with pytest.raises(MtpsimError, match=r"--max-memory is 0.1 GB; give --max-memory \S+GB or more") as refusal:
        LayerwiseModel(Model(model_folder), 10**8).passes(TEXTS)
    assert not (cache_folder() / "layers").exists()
    least = float(re.search(r"(\S+)GB", str(refusal.value))[1])
    assert len(list(LayerwiseModel(Model(model_folder), int(least * 1e9)).passes(TEXTS))) == len(TEXTS)
    with pytest.raises(MtpsimError, match="--max-memory is"):
        LayerwiseModel(Model(model_folder), int((least - 0.2) * 1e9)).passes(TEXTS)


def test_whether_a_model_fits_is_known_from_its_config(tmp_path, model_folder):
    assert fits_in_memory(Model(model_folder), None)
    assert fits_in_memory(Model(model_folder), 10**11)
    assert not fits_in_memory(Model(model_folder), 10**9)
    huge = edited(make_model(tmp_path / "m"), "config.json", intermediate_size=10**10)
    assert not fits_in_memory(Model(huge), None)
    assert not fits_in_memory(Model(huge), 10**15)


def test_it_says_that_it_cannot_decode(model_folder):
    with pytest.raises(MtpsimError, match="can score saved answers but cannot decode"):
        LayerwiseModel(Model(model_folder)).runner.new_cache(8)


def test_another_quantisation_is_refused_from_the_config(tmp_path):
    quantisation = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    folder = edited(make_model(tmp_path / "m"), "config.json", quantization_config=quantisation)
    Path(folder, "model.safetensors").unlink()
    with pytest.raises(MtpsimError, match="fp8 that has no blocks, which is not read a layer at a time"):
        LayerwiseModel(Model(folder)).passes(TEXTS)


LAST = "model.layers.2.mlp.experts.7.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{LAST}_scale_inv"), f"lacks {LAST}_scale_inv"),
        (lambda tensors: [tensors.pop(LAST + end) for end in ("", "_scale_inv")], "does not have the shape"),
        (lambda tensors: tensors.pop("model.layers.2.input_layernorm.weight"), "lacks the weight model.layers.2.input"),
        (lambda tensors: tensors.update({"model.layers.2.extra": torch.ones(1)}), "for which its config has no place"),
        (lambda tensors: tensors.update({LAST: tensors[LAST].view(torch.int8)}), "as I8, which is not read"),
    ],
)
def test_a_fault_in_the_last_layer_is_named_before_the_first_runs(tmp_path, change, message):
    folder = make_model(tmp_path / "m", **GLM)
    as_fp8(folder)
    with pytest.raises(MtpsimError, match=message):
        LayerwiseModel(Model(with_weights(folder, change))).passes(TEXTS)


def adds_an_earlier_output(self, hidden):
    outputs = [hidden]
    for layer in self.layers:
        outputs.append(layer(sum(outputs[-2:])))
    return outputs[-1]


def runs_its_layers_twice(self, hidden):
    for layer in [*self.layers, *self.layers]:
        hidden = layer(hidden)
    return hidden


def keeps_notes(self, hidden):
    notes = []
    for layer in self.layers:
        hidden = layer(hidden, notes=notes)
    return hidden


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (adds_an_earlier_output, "uses a layer's output again"),
        (runs_its_layers_twice, "does not run each layer once"),
        (keeps_notes, "leave something for later ones in notes"),
    ],
)
def test_a_model_whose_layers_are_joined_in_another_way_is_refused(model_folder, monkeypatch, loop, cause):
    def layer(self, hidden, notes=None):
        if notes is not None:
            notes.append(hidden)
        return self.mlp(hidden)

    def decoder(self, input_ids, **_):
        return modeling_llama.BaseModelOutputWithPast(loop(self, self.embed_tokens(input_ids)))

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", layer)
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", decoder)
    with pytest.raises(MtpsimError, match=f"cannot run a layer at a time, since .*{cause}"):
        list(LayerwiseModel(Model(model_folder)).passes(TEXTS))


@pytest.fixture
def only_new_objects(glm):
    """Looking through all of torch's and transformers' would take seconds."""
    list(LayerwiseModel(Model(glm)).passes(TEXTS[:1]))
    gc.freeze()
    yield
    gc.unfreeze()


def test_memory_does_not_grow_with_the_number_of_texts(glm, only_new_objects):
    """The bytes of all live tensors, whenever the last text starts a layer."""

    def most_held(count):
        texts = [[3 + text, *TEXTS[3][1:]] for text in range(count)]
        held = []
        through = Stack.through_layer

        def watching(*given):
            if given[1] == texts[-1]:
                gc.collect()
                held.append(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor))
            return through(*given)

        with mock.patch.object(Stack, "through_layer", watching):
            for _ in LayerwiseModel(Model(glm)).passes(texts, [(0, 0)], [1]):
                pass
        return max(held)

    one_text = 4 * 16 * 72
    assert most_held(20) < most_held(2) + one_text


def test_score_gives_the_rounds_of_the_whole_model_and_reuses_its_record(tmp_path, monkeypatch, cli):
    whole = with_mtp_layer(tmp_path, "glm_moe_dsa")[0]
    drafters = ["native", str(make_published(tmp_path / "head", "eagle3")), "lookup"]
    monkeypatch.setattr(Published, "_trials", lambda _, conventions, __: [Trial(2.0, {})] * len(conventions))
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
    sweep(["lookup"], ["the cat sat", "on the mat"], model=whole, depths=1, temperatures=1, max_new_tokens=40, out="a")
    wanted = score("a", drafters, model=whole, depths="1,4", timing=False)
    assert max(len(one.tokens) for output in wanted.outputs for one in output.rounds) > 2

    monkeypatch.setattr("mtpsim.targets.layerwise.model.BESIDE_WEIGHTS", 1e12)
    run = score("a", drafters, model=whole.name, depths="1,4", max_memory="100GB")
    assert run.about["request"]["runner"] == "layerwise"
    assert list(map(rounds_of, run.outputs)) == list(map(rounds_of, wanted.outputs))

    monkeypatch.setattr(Stack, "through_layer", lambda *_: pytest.fail("it ran a layer again"))
    assert score("a", drafters[:1], model=whole.name, depths=2, max_memory="100GB").results
