"""Published heads whose config, files or target say something else than what is to be computed."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from published import FORMS, IDS, LAYER, WIDTH, Naive, drafted_logits, make_published, streams, with_tensors
from safetensors.torch import load_file, save_file
from test_models import LATENT
from test_published_heads import PROMPT, TOKENS, YARN
from test_replay import assert_same_rounds
from tiny import edited, make_model, stock, with_weights

from mtpsim import Model, MtpsimError, compare, generate
from mtpsim.drafters.conventions import Published
from mtpsim.drafters.head import HeadDrafter
from mtpsim.heads.attention import attend
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.heads.llama import Layer, Rotary, Sizes
from mtpsim.report.drafter_notes import drafter_notes
from mtpsim.targets.hf.runner import TransformersRunner

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def untried(monkeypatch):
    """Random heads are at chance in every reading, so luck would choose one."""
    monkeypatch.setattr("mtpsim.drafters.trial.Trial.beats", lambda *_: False)
    monkeypatch.setattr("mtpsim.drafters.conventions.TRIAL_TOKENS", 4)


def logits_of(folder, target, **options):
    source = Published.named(folder, target, options)
    head = source.under(source.convention)
    target.hidden_layers.update(source.loaded.outline.design.inputs)
    return next(drafted_logits(HeadDrafter(head), target, TOKENS, [len(TOKENS)], 3))


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """A target of one layer, and the tensors of an EAGLE-1 head that is that layer."""

    def without_norms(tensors):
        table = tensors["model.embed_tokens.weight"]
        table /= table.square().mean(1, keepdim=True).sqrt()
        tensors["model.norm.weight"][:] = tensors["model.layers.0.input_layernorm.weight"][:] = 1

    sizes = {key: value for key, value in LAYER.items() if key not in ("model_type", "rope_theta")}
    rope = {"rope_type": "default", "rope_theta": 10_000.0}
    folder = make_model(tmp_path_factory.mktemp("twin"), dtype=torch.float32, **sizes, rope_parameters=rope)
    tensors = load_file(f"{with_weights(folder, without_norms)}/model.safetensors")
    layer = {name: part for name, part in tensors.items() if "layers.0" in name and "input_layernorm" not in name}
    return Model(folder), layer | {"fc.weight": torch.eye(WIDTH, 2 * WIDTH)}


def twin_head(twin, name, **config):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(LAYER | config))
    save_file(twin[1], f"{name}/model.safetensors")
    return name


@pytest.mark.parametrize(
    ("config", "change"),
    [
        ({"rope_theta": 1e6}, "rope_theta=10000.0"),
        ({"rope_theta": 1e4, "rope_scaling": YARN}, 'rope_scaling="none"'),
    ],
)
def test_a_rotation_that_the_trainer_ignored_is_found_and_named(twin, config, change):
    heads = [twin_head(twin, "sound", rope_theta=1e4), twin_head(twin, "wrong", **config)]
    source = Published.named("wrong", twin[0], {})
    assert source.all_trials()[source.loader.stated].length > 1.5  # far from chance, as its config has it
    run = compare(heads, [PROMPT], model=twin[0], max_new_tokens=30)
    sound, wrong = run.results[-2:]
    assert sound["acceptance_length"] == wrong["acceptance_length"] > 2
    assert list(drafter_notes(run, "eagle:sound", "it")) == []
    assert list(drafter_notes(run, "eagle:wrong", "it")) == [f"it was not read as its config says, but with {change}"]


def test_two_wrong_points_are_both_found(twin):
    head = twin_head(twin, "head", rope_theta=1e6)
    with_tensors(head, **{"fc.weight": twin[1]["fc.weight"].roll(WIDTH, 1)})
    against_config = Published.named(head, twin[0], {}).identity["published"]["against_config"]
    assert against_config == {"state_first": True, "rope_theta": 10_000}


def test_a_sound_head_is_tried_on_the_short_text_alone(twin, monkeypatch):
    monkeypatch.setattr("mtpsim.drafters.conventions.MANY_TRIAL_PROMPTS", None)
    source = Published.named(twin_head(twin, "sound", rope_theta=1e4, comment="not in the cache"), twin[0], {})
    assert source.convention == source.loader.stated


ANGELSLIM = {"architectures": ["Eagle3LlamaForCausalLM"], "target_model_type": "qwen3"}
MROPE = {"type": "mrope", "mrope_section": [1, 2, 2]}


@pytest.mark.parametrize(
    ("config", "against_config"),
    [
        ({}, None),
        (ANGELSLIM, {"rope_theta": 10_000}),
        (ANGELSLIM | {"rope_scaling": MROPE}, None),
        ({"norm_output": True}, {"norm_output": False}),
        ({"eagle_config": {IDS: [0, 1, 2]}}, {"layers": [1, 2, 3]}),
        ({"num_hidden_layers": 24, "head_dim": 128}, {"num_hidden_layers": 1, "head_dim": 10}),
    ],
)
def test_a_head_is_read_as_its_trainer_and_its_tensors_have_it(model, untried, caplog, config, against_config):
    source = Published.named(edited(make_published("head", "eagle3"), "config.json", **config), model, {})
    assert source.identity["published"].get("against_config") == against_config
    assert all(key in caplog.text for key in against_config or ())
    assert source.loader.stated in source.all_trials()  # so the config's reading wins where it does better


def test_deepspecs_form_reads_the_outputs_of_its_layers(model, untried):
    ids = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 0, -1], "num_target_layers": 3}
    folder = edited(make_published("head", "eagle3"), "config.json", **ids)
    with pytest.raises(MtpsimError, match="it has norms on queries and keys"):
        logits_of(folder, model)
    with_tensors(folder, **{f"midlayer.self_attn.{x}_norm.weight": torch.ones(LAYER["head_dim"]) for x in "qk"})
    naive = Naive(folder, "eagle3", model)
    torch.testing.assert_close(logits_of(folder, model)[:, naive.tokens], naive.logits(TOKENS, 3), atol=2e-3, rtol=0)


def test_an_eagle3_head_without_a_part_is_refused_or_marked(model, untried):
    folder = edited(make_published("head", "eagle3"), "config.json", draft_vocab_size=LAYER["vocab_size"])
    with_tensors(folder, d2t=None, **{"lm_head.weight": None})
    assert Published.named(folder, model, {}).identity["published"]["against_config"] == {"lm_head": "target"}
    with pytest.raises(MtpsimError, match="lacks the tensor mask_hidden"):
        Published.named(edited(folder, "config.json", architectures=["PEagleDraftModel"]), model, {})


def test_a_lone_shard_of_several_is_refused():
    Path(make_published("head", "eagle"), "model.safetensors").rename("head/model-00001-of-00002.safetensors")
    with pytest.raises(MtpsimError, match="only 1 of its 2 shards"):
        HeadFiles("head").digest  # noqa: B018


def test_p_eagle_takes_masks_in_place_of_its_drafts(model, untried):
    mask = torch.randn(1, 1, 3 * WIDTH, generator=torch.Generator().manual_seed(0))
    folder = with_tensors(edited(make_published("head", "eagle3"), "config.json", mask_token_id=7), mask_hidden=mask)
    naive = Naive(folder, "eagle3", model)
    hidden = streams(model, TOKENS[:-1])[0]
    tapped = torch.cat([torch.cat([hidden[layer] for layer in FORMS["eagle3"][2]["layers"]], 1), mask[0], mask[0]])
    wanted = naive.eagle3(naive.linear("fc", tapped), naive.embedding[[*TOKENS[1:], 7, 7]])[0][-3:] @ naive.output.T
    torch.testing.assert_close(logits_of(folder, model)[:, naive.tokens], wanted, atol=2e-3, rtol=0)
    assert_same_rounds([folder], [PROMPT], model=model, depths=3, max_new_tokens=12)


GEMMA = {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "rope_parameters": None}
LATENT_YARN = {"rope_parameters": YARN | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}}


@pytest.mark.parametrize(
    ("layout", "config", "stored"),
    [
        ("deepseek_v3", LATENT | LATENT_YARN | {"first_k_dense_replace": 1}, {}),
        ("gemma4_text", GEMMA | {"attention_k_eq_v": True}, {"head_dim": 16}),
        ("gemma4_text", GEMMA, {"head_dim": 16}),
    ],
)
def test_latent_attention_and_gemmas_layer_equal_transformers_own(tmp_path, layout, config, stored):
    target = Model(make_model(tmp_path / "m", layout=layout, dtype=torch.float32, num_hidden_layers=1, **config))
    theirs = stock(target).model.layers[0].state_dict()
    config = target.checkpoint.stated | stored
    sizes = Sizes.of(config)
    layer = Layer(sizes, 0, [f"layers.0.{name}" for name in theirs]).eval().requires_grad_(False)
    layer.load_state_dict(theirs)
    entering, wanted = streams(target, TOKENS)[0]
    inputs = layer.input_layernorm(entering), torch.arange(len(TOKENS)), Rotary(config, sizes.head_size)
    visible = torch.ones(len(TOKENS), len(TOKENS), dtype=torch.bool).tril()
    attended = attend(layer.self_attn.queries(*inputs), *layer.self_attn.keys_and_values(*inputs), visible)
    torch.testing.assert_close(layer.finish(entering, attended), wanted, atol=1e-3, rtol=1e-3)


LONGCAT = {key: value for key, value in LATENT.items() if "rank" in key or "head" in key}
LONGCAT |= {"num_hidden_layers": 6, "ffn_hidden_size": 16, "expert_ffn_hidden_size": 16}
LONGCAT |= {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "head_dim": LATENT["qk_rope_head_dim"]}


@pytest.mark.parametrize(
    ("layout", "config"),
    [("longcat_flash", LONGCAT), ("llama4_text", {"intermediate_size_mlp": 16, "num_local_experts": 2})],
)
def test_a_targets_layers_are_those_that_run(tmp_path, untried, layout, config):
    """LongCat's config counts each twice. Llama 4 gives its whole model as its decoder."""
    target = Model(make_model(tmp_path / "m", layout=layout, dtype=torch.float32, **config))
    assert target.checkpoint.layer_count == 3
    heads = [make_published(f"a-{form}", form) for form in ("eagle3-specforge", "eagle", "dflash")]
    assert_same_rounds(heads, [PROMPT], model=target, depths=2, max_new_tokens=6)


def test_the_weights_are_those_that_transformers_would_load_and_other_files_are_named(caplog):
    folder = Path(make_published("head", "eagle"))
    wanted = HeadFiles("head").digest
    save_file({"fc.weight": torch.zeros(1)}, folder / "model_old.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model_old.safetensors"}}))
    (folder / "optimizer.pt").touch()
    assert HeadFiles("head").digest == wanted
    assert "read from model.safetensors. Not read: model_old.safetensors." in caplog.text
    (folder / "model.safetensors.index.json").unlink()
    (folder / "model.safetensors").rename(folder / "new.safetensors")
    with pytest.raises(MtpsimError, match="no index says which"):
        HeadFiles("head").digest  # noqa: B018


def test_every_file_that_an_index_names_is_fetched(tmp_path, monkeypatch, caplog):
    remote = Path(make_model(tmp_path / "remote"))
    (remote / "model.safetensors").rename(remote / "part.safetensors")
    for name in ("mtp", "consolidated"):
        save_file({f"{name}.fc.weight": torch.ones(1)}, remote / f"{name}.safetensors")
    files = dict.fromkeys(load_file(remote / "part.safetensors"), "part.safetensors")
    index = {"metadata": {}, "weight_map": files | {"mtp.fc.weight": "mtp.safetensors"}}
    (remote / "model.safetensors.index.json").write_text(json.dumps(index))
    (local := tmp_path / "snapshots" / "abc").mkdir(parents=True)

    def download(_name, allow_patterns, local_files_only=False, **_):
        names = [] if local_files_only else [path.name for path in remote.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(remote / name, local)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Model("lab/tiny").checkpoint.dtypes == Model(str(remote)).checkpoint.dtypes
    assert sorted(path.stem for path in local.glob("*.safetensors")) == ["mtp", "part"]
    assert "Not read: consolidated.safetensors" in caplog.text


def test_a_config_with_a_number_for_its_architectures_is_read_by_its_other_keys(model):
    folder = edited(make_published("head", "eagle3"), "config.json", architectures=5)
    assert Published.named(folder, model, {}).loader.kind == "eagle3"


def test_an_error_in_the_runners_probe_is_named(model, monkeypatch):
    monkeypatch.setattr(TransformersRunner, "forward", lambda *_, **__: len(5))
    with pytest.raises(MtpsimError, match="TypeError: object of type 'int' has no len"):
        generate("a", "plain", model=Model(model.name, runner="transformers"))
