"""An EAGLE-3 head on its way out, in again, and read wrongly; and heads on a target that has moved."""

import shlex
from pathlib import Path

import pytest
import torch
from published import IDS, drafted_logits, make_published, with_tensors
from safetensors.torch import load_file
from test_published_heads import LENGTHS, PROMPT, TOKENS
from test_replay import assert_same_rounds
from test_training import learnable  # noqa: F401
from tiny import LETTERS, build_drafters, edited, make_model
from transformers import AutoConfig

from mtpsim import Model, MtpsimError, check, compare, export, generate, train, write_report
from mtpsim.drafters.choice import choose_drafters
from mtpsim.drafters.conventions import Published
from mtpsim.drafters.trial import Trial, trial_of
from mtpsim.engine.answer import Request
from mtpsim.replay.store import TraceStore
from mtpsim.settings import Settings
from mtpsim.training.recipe import Recipe

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def head(tmp_path_factory, learnable):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTPSIM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("mtpsim.training.spec.Recipe", lambda: Recipe(batch_tokens=256, learning_rate=0.01))
        train("eagle3", folder := tmp_path_factory.mktemp("eagle3") / "head", model=learnable, tokens=12_000, epochs=3)
    return folder


@pytest.mark.parametrize("form", ["speculators", "sglang"])
def test_an_exported_head_drafts_as_it_did(cli, head, learnable, form):  # noqa: F811
    status, out, _ = cli("export", head, "--out", "served", "--format", form)
    assert (status, {"speculators": "vllm serve", "sglang": "draft-eagle3"}[form] in out) == (0, True)
    run = assert_same_rounds([head, "served"], [PROMPT], model=learnable, depths=4, tree="0,7", max_new_tokens=40)
    ours, served = (
        [row["acceptance_length"] for row in run.results if row["drafter"] == name]
        for name in ("eagle3:head", "eagle3:served")
    )
    assert ours == served
    assert ours[0] > 2.5
    for temperature in (0, 0.8):
        outputs = (
            generate(PROMPT, each, model=learnable, temperature=temperature, max_new_tokens=24)
            for each in (head, "served")
        )
        ours, served = ([(each.drafts, each.tokens) for each in output.rounds] for output in outputs)
        assert ours == served
    assert "holds other files" in cli("export", head, "--out", "served")[2]


@pytest.mark.parametrize(("dtype", "in_sglang"), [("bfloat16", "bfloat16"), ("float32", "float16")])
def test_an_export_has_its_targets_dtype_and_opens_whatever_its_width(dtype, in_sglang):
    sizes = {"hidden_size": 64, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    edited(make_model(Path("target"), layout="qwen3", **sizes), "config.json", dtype=dtype)
    train("eagle3", "head", model="target", tokens=2000, epochs=1)
    export("head", "served", format="sglang")
    config = AutoConfig.from_pretrained("served")
    assert (config.dtype, config.num_attention_heads, config.head_dim) == (getattr(torch, in_sglang), 6, 16)
    ours, served = (generate(PROMPT, each, model="target", max_new_tokens=12).rounds for each in ("head", "served"))
    assert [each.drafts for each in ours] == [each.drafts for each in served]

    command = shlex.split(export("head", "for vllm")["commands"]["vLLM"][0])
    assert command[2] == str(Path("target").absolute())
    assert command[-2:] == ["--per-request-spec-decode-metrics", "summary"]


def test_a_design_that_no_engine_runs_is_refused_with_the_reason(cli, heads):
    status, _, err = cli("export", heads["mtp"], "--out", "served")
    assert (status, "reads KV heads" in err, "--drafter eagle3" in err, Path("served").exists()) == (
        1,
        True,
        True,
        False,
    )


@pytest.mark.parametrize("form", ["eagle3", "eagle3-speculators"])
def test_a_published_head_is_continued_from_its_own_weights(model, monkeypatch, form):
    monkeypatch.setattr(Trial, "beats", lambda *_: False)
    record = train(
        None, "more", from_head=make_published("theirs", form), model=model, tokens=2000, epochs=1, learning_rate=1e-9
    )
    assert (record["design"]["kind"], record["continued_from"]["published"]["source"]) == ("eagle3", "theirs")
    page = write_report(compare(["more"], [PROMPT], model=model, max_new_tokens=4), figures=[]) / "report.html"
    assert "It set out from a published head, whose training is not counted." in page.read_text()
    export("more", "again")
    theirs, ours, again = (
        next(drafted_logits(each, model, TOKENS, LENGTHS, 1))
        for each in build_drafters(["theirs", "more", "again"], model)
    )
    torch.testing.assert_close(ours, again, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours, theirs, atol=0.15, rtol=0)  # its matrices are now in int8
    with pytest.raises(MtpsimError, match="predicts tokens and not states"):
        train(None, "refused", from_head="theirs", model=model, loss="regression")
    better = train(None, "better", from_head="theirs", model=model, tokens=6000, epochs=3, learning_rate=0.02)
    assert better["held_out_acceptance_length"] > better["continued_from"]["held_out_acceptance_length"]


def test_a_reading_near_chance_is_replaced_and_check_names_the_right_one(head, learnable, caplog, monkeypatch):  # noqa: F811
    export(head, "served")
    right = generate(PROMPT, "served", model=learnable).acceptance_length
    weights = load_file("served/model.safetensors")
    # Attention gets what it did, and only a residual that is taken after this norm changes.
    undone = torch.tensor([1.0, -1 / 50]).repeat_interleave(72)
    names = [f"layers.0.self_attn.{x}_proj.weight" for x in "qkv"]
    norm = {"layers.0.hidden_norm.weight": -50 * weights["layers.0.hidden_norm.weight"]}
    with_tensors("served", **norm, **{name: undone * weights[name] for name in names})
    edited("served", "config.json", norm_before_residual=True)
    assert generate(PROMPT, "served", model=learnable).acceptance_length == right
    assert "is read with norm_before_residual=false" in caplog.text
    monkeypatch.setattr("mtpsim.drafters.conventions.NEAR_CHANCE", 0)
    (outcome,) = (
        each
        for each in check(["served"], [PROMPT], model=learnable, max_new_tokens=8, samples=8)["checks"]
        if "reading" in each["check"]
    )
    assert outcome["status"] == "failed"
    assert outcome["detail"].endswith("The right reading is --head-option norm_before_residual=false")
    assert (
        generate(PROMPT, "served", model=learnable, drafter_options=["norm_before_residual=false"]).acceptance_length
        == right
    )


def test_ambiguous_layer_ids_are_read_in_the_sense_that_wins(model, monkeypatch, caplog):
    lengths = {(0, 1, 2): 1.9, (1, 2, 3): 2.8}
    monkeypatch.setattr(
        Published,
        "_trials",
        lambda _, conventions, __: [Trial(lengths.get(each.layers, 1.0), {}) for each in conventions],
    )

    def reading(folder, **options):
        return choose_drafters([folder], model, options=options)[1][0].identity["published"]["reading"]["layers"]

    flat = edited(make_published("flat", "eagle3"), "config.json", **{IDS: [0, 1, 2]})
    assert (reading(flat), reading(flat, layers=[0, 1, 2])) == ([1, 2, 3], [0, 1, 2])
    assert "is read with layers=[1,2,3], which gives an acceptance length of 2.80" in caplog.text
    assert reading(make_published("nested", "eagle3-deep")) == [0, 1, 2]  # speculators' ids have one sense
    lengths[0, 1, 2] = 1.04
    assert reading("nested") == [1, 2, 3]


def test_ranks_decide_between_readings_whose_lengths_are_close():
    def trial(length, *ranks):
        return Trial(length, dict(enumerate(ranks * 20)))

    right, shifted = trial(1.94, 1, 2, 5, 30), trial(1.99, 1, 3, 5, 50)
    assert (right.beats(shifted), shifted.beats(right, is_doubtful=True)) == (True, False)
    assert not trial(1.99, 1, 3, 4, 25).beats(trial(1.9, 1, 2, 5, 30))  # it wins some and loses some
    assert trial(1.99, 1, 2).beats(trial(1.9, 1, 2), is_doubtful=True)  # they differ after the first step
    assert not trial(1.01, 90, 200).beats(trial(1.0, 100, 400))  # both are at chance


def test_a_trial_ranks_the_targets_token_among_the_first_drafts(model):
    """A model that drafts for itself always ranks it first."""
    (drafter,) = choose_drafters(["draft"], model, model)[1]
    request = Request([0, 5, 9], 0, Settings(max_new_tokens=13))
    trial = trial_of(drafter.head, list(TraceStore(model, []).traces([request])))
    assert trial == Trial(6, {f"0 {position}": 1 for position in range(4, 16)})


def test_a_head_runs_on_a_fine_tune_only_if_asked_and_the_results_say_so(model, heads, tmp_path):
    tuned = Model(make_model(tmp_path / "tuned", seed=9))
    options = {"drafter_options": ["other_weights=true"], "max_new_tokens": 8}
    with pytest.raises(MtpsimError, match="--head-option other_weights=true"):
        compare([heads["mtp"]], [PROMPT], model=tuned)
    run = compare([heads["mtp"], f"{heads['mtp']}+lookup"], [PROMPT], model=tuned, **options)
    assert [row["drafter"] for row in run.results[1:]] == ["mtp:mtp (other weights)", "mtp:mtp (other weights)+lookup"]
    train(None, "caught-up", from_head=heads["mtp"], model=tuned, tokens=2000, epochs=1)
    assert compare(["caught-up"], [PROMPT], model=tuned, max_new_tokens=8).results[1]["drafter"] == "mtp:caught-up"
    for change, cause in (
        ({"num_hidden_layers": 4}, "other shapes"),
        ({"letters": LETTERS[::-1]}, "another tokenizer"),
    ):
        with pytest.raises(MtpsimError, match=cause):
            compare([heads["mtp"]], [PROMPT], model=make_model(tmp_path / cause, seed=9, **change), **options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_check_tells_rounding_from_a_fault(model, heads, monkeypatch, dtype):
    narrow = Model(model.name, dtype=dtype, runner="transformers")
    drafters = [heads["mtp"], heads["eagle"], make_published("theirs", "eagle3"), "lookup"]
    options = {"max_new_tokens": 16, "samples": 8}
    answer = check(drafters, [PROMPT], model=narrow, **options)
    assert (answer["passed"], answer["runner"], answer["model"]["dtype"]) == (True, "transformers", dtype)
    assert (narrow.runner.module.dtype, answer["model"]["digest"] != model.identity["digest"]) == (
        getattr(torch, dtype),
        True,
    )
    monkeypatch.setattr("mtpsim.targets.hf.kv_cache.TransformersCache.truncate", lambda *_: None)
    assert not check([], [PROMPT], model=narrow, **options)["passed"]


@pytest.mark.parametrize("device_map", ["Auto", {"model": "cpu", "lm_head": "disk"}], ids=["auto", "offloaded"])
def test_a_device_map_gives_the_same_rounds(model, heads, device_map):
    spread = Model(model.name, device_map=device_map)
    ours, whole = (generate(PROMPT, heads["mtp"], model=each, max_new_tokens=12) for each in (spread, model))
    assert [(each.drafts, each.tokens) for each in ours.rounds] == [(each.drafts, each.tokens) for each in whole.rounds]
