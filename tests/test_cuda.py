"""On a real GPU, with the CPU as the oracle: pytest --cuda tests/test_cuda.py"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from published import FORMS, make_published
from test_device_logits import PROMPTS
from test_models import LAYOUTS
from test_native import FAMILIES, with_mtp_layer
from test_published_heads import as_stated  # noqa: F401
from test_replay import assert_same_rounds
from test_training import learnable, small_batches  # noqa: F401
from tiny import DESIGNS, Killed, edited, kill_at, make_model, naive_greedy, rounds_of

from mtpsim import Model, check, export, generate, load_run, sweep, train
from mtpsim.training.learner import Learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and --cuda")


def on(device, folder, device_map=None):
    return Model(folder, device=device, runner="transformers", dtype="float32", device_map=device_map)


@pytest.fixture
def assert_rounds_of_the_cpu(monkeypatch):
    """Live and replayed. Without its kernels, the CPU runs a head in float32 too."""
    monkeypatch.setattr(Model, "has_kernels", False)

    def compare(drafters, folder, small=None, device_map=None, **options):
        options = {"depths": 3, "max_new_tokens": 16, **options}
        on_gpu = {"model": on("cuda", folder, device_map=device_map), "draft_model": small and on("cuda", small)}
        on_cpu = {"model": on("cpu", folder), "draft_model": small and on("cpu", small)}
        for live in (False, True):
            ours, wanted = (sweep(drafters, PROMPTS, live=live, **each, **options) for each in (on_gpu, on_cpu))
            assert list(map(rounds_of, ours.outputs)) == list(map(rounds_of, wanted.outputs))
        assert ours.about["machine"]["accelerator"] == torch.cuda.get_device_name()

    return compare


@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, model_folder, heads, design):
    assert_rounds_of_the_cpu([heads[design], f"{heads[design]}+lookup"], model_folder, tree="0,6", temperatures="0,1")


@pytest.mark.parametrize("form", FORMS)
def test_each_published_format_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, model_folder, form):
    trees = "0" if "dflash" in form else "0,6"
    assert_rounds_of_the_cpu([make_published("head", form)], model_folder, tree=trees, temperatures="0,1")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_native_layer_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, tmp_path, family):
    assert_rounds_of_the_cpu(["native"], with_mtp_layer(tmp_path, family)[0].name, temperatures="0,1")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_lossless_and_gets_a_head(tmp_path, small_folder, monkeypatch, layout):
    monkeypatch.setattr("mtpsim.training.budget.LEAST_TOKENS", 1)
    folder = make_model(tmp_path / "model", layout=layout, **LAYOUTS[layout][1])
    train("mtp", "head", model=(narrow := Model(folder)), tokens=300, epochs=1)
    torch.testing.assert_close(narrow.rotations, on("cpu", folder).rotations, atol=1e-6, rtol=0)
    options = {"model": on("cuda", folder), "draft_model": on("cuda", small_folder), "max_new_tokens": 16}
    train("eagle", "other", model=options["model"], tokens=300, epochs=1)
    run = assert_same_rounds(["head", "other", "draft"], PROMPTS[:1], depths=3, **options)
    assert [output.token_ids for output in run.outputs] == [naive_greedy(options["model"], PROMPTS[0], 16)] * 4


@pytest.mark.parametrize("verify", ["token", "block"])
def test_a_draft_model_and_penalties_give_the_rounds_of_the_cpu(
    assert_rounds_of_the_cpu, model_folder, small_folder, verify
):
    folder = edited(shutil.copytree(model_folder, "model"), "generation_config.json", repetition_penalty=1.3)
    options = {"temperatures": "0,0.9", "top_k": 20, "top_p": 0.9, "tree": "0,5" if verify == "token" else "0"}
    assert_rounds_of_the_cpu(["draft", "draft+lookup", "lookup"], folder, small_folder, verify=verify, **options)


HALVES = {"model.embed_tokens": "cpu", "model.rotary_emb": 0, "model.layers.0": "cpu", "model.layers.1": 0}
HALVES |= {"model.layers.2": 0, "model.norm": 0, "lm_head": "cpu"}


@pytest.mark.parametrize("device_map", ["auto", HALVES], ids=["auto", "half on the host"])
def test_a_device_map_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, model_folder, heads, device_map):
    drafters = [heads["mtp"], heads["eagle"], make_published("theirs", "eagle3")]
    assert_rounds_of_the_cpu(drafters, model_folder, device_map=device_map, tree="0,5")


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
def test_check_passes(model_folder, small_folder, heads, dtype):
    drafters = [heads["mtp"], heads["eagle"], heads["medusa"], make_published("theirs", "eagle3"), "draft", "lookup"]
    target = Model(model_folder, dtype=dtype)
    answer = check(drafters, PROMPTS, model=target, draft_model=small_folder, max_new_tokens=16, samples=32)
    assert [each for each in answer["checks"] if each["status"] not in ("passed", "rounding")] == []
    assert target.runner.module.dtype == getattr(torch, dtype.replace("auto", "bfloat16"))
    assert target.runner.module.device.type == "cuda"


@pytest.mark.parametrize(
    ("kind", "options", "least"),
    [
        ("mtp", {}, 2.5),
        ("mtp", {"inputs": "chosen", "blocks": 2, "loss": "kl"}, 2.5),
        ("mtp", {"attention_top_k": 8, "reuse_indices": True, "loss": "acceptance"}, 2.5),
        ("eagle", {}, 2.5),
        ("eagle3", {}, 2.5),
        ("medusa", {}, 1.5),
    ],
)
def test_a_head_trained_on_it_drafts_well_there_and_on_a_cpu(learnable, kind, options, least):  # noqa: F811
    record = train(kind, "head", model=Model(learnable.name), tokens=12_000, epochs=2, **options)
    assert (record["recipe"]["products"], bool(record["machine"]["accelerator"])) == ("bf16", True)
    for device in ("cuda", "cpu"):
        assert generate("hello", "head", model=Model(learnable.name, device=device)).acceptance_length > least


def test_training_goes_on_after_a_kill_and_from_a_finished_head(learnable, monkeypatch):  # noqa: F811
    options = {"model": Model(learnable.name), "tokens": 6000, "epochs": 2}
    kill_at(monkeypatch, Learner, "step", call=12)
    with pytest.raises(Killed):
        train("eagle3", "head", **options)
    assert train("eagle3", "head", **options)["training"]["tokens"] >= 12_000
    train("eagle3", "more", from_head="head", **options)
    export("more", "served", model=options["model"])
    train("eagle3", "tuned", from_head="served", **options)
    for head in ("head", "more", "served", "tuned"):
        assert generate("hello", head, model=options["model"]).acceptance_length > 2


def test_the_commands_take_the_gpu_by_default(cli, model_folder, small_folder, heads):
    Path("prompts.json").write_text(json.dumps(PROMPTS))
    models = ["--model", model_folder, "--draft-model", small_folder, "--max-new-tokens", 12]
    common = [*models, "--prompts", "prompts.json", "--drafters", f"{heads['mtp']},draft,lookup"]
    for command in (
        ["compare", *common, "--out", "compared"],
        ["compare", *common, "--out", "fastest", "--fastest"],
        ["sweep", *common, "--out", "swept", "--depths", "1-3"],
        ["bench", *common, "--laps", 1, "--context", 32, "--long-context", 64],
        ["generate", "hello", *models, "--drafter", heads["eagle"], "--depth", "auto"],
    ):
        status, _, err = cli(*command)
        assert status == 0, err
    assert {load_run(run).about["request"]["device"] for run in ("compared", "fastest", "swept")} == {"cuda"}
