"""All that runs on a GPU, with the CPU as the oracle. The GPU is a pretend one, or with --cuda a real one."""

import json
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from naive_blocks import make_block_head
from published import FORMS, make_published
from test_models import LAYOUTS
from test_native import FAMILIES, with_mtp_layer
from test_published_heads import as_stated  # noqa: F401
from test_replay import assert_same_rounds
from test_training import learnable, small_batches  # noqa: F401
from tiny import DESIGNS, Killed, edited, kill_at, make_model, naive_greedy, rounds_of, with_weights

from mtpsim import Model, check, export, generate, load_run, score, sweep, train
from mtpsim.timing.costs import Costs, Timing
from mtpsim.training.learner import Learner

pytestmark = pytest.mark.usefixtures("gpu", "no_charts")

PROMPTS = ["the cat sat on the mat", "abc abc abc, 0123456789?", "z"]
TOKENS = 8


class MadeUpTimer:
    """In place of CostTimer, which takes longer than a test. With the same costs, `auto` drafts alike on any device."""

    def __init__(self, target, drafters, settings, text, context, widest, prompt_lengths=(), batch=1):
        names = [drafter.name for drafter in drafters]
        self.costs = Costs(
            context,
            passes=[1 + 0.01 * drafts for drafts in range(1 + max(widest.depth, widest.tree))],
            choosing={"greedy": 0.01, "sampled": 0.01},
            drafting={name: dict.fromkeys(["greedy", "sampled"], (0.01, 0.01 * widest.depth)) for name in names},
            branching=dict.fromkeys(names, 0.01),
            deepest=widest.depth,
            batch=batch,
        )

    def time_up_to(self, share):
        pass

    def finish(self):
        return Timing(self.costs, [self.costs])


@pytest.fixture(autouse=True)
def no_needless_work(monkeypatch):
    monkeypatch.setattr("mtpsim.training.folder.curve_files", lambda *_: {})
    monkeypatch.setattr("mtpsim.training.held_out.NEW_TOKENS", TOKENS)
    monkeypatch.setattr("mtpsim.training.loop.CHECKS", 1)


@pytest.fixture
def made_up_costs(monkeypatch):
    for module in ("replayed", "fastest"):
        monkeypatch.setattr(f"mtpsim.running.{module}.CostTimer", MadeUpTimer)


def on(device, folder, device_map=None):
    return Model(folder, device=device, runner="transformers", dtype="float32", device_map=device_map)


@pytest.fixture
def on_both(monkeypatch, tmp_path, made_up_costs):
    """Makes a run on each device, and returns both if their rounds are the same."""
    monkeypatch.setattr(Model, "has_kernels", False)  # so that the CPU runs a head in float32 too

    def compare(run_on):
        runs = {}
        for device in ("cuda", "cpu"):
            monkeypatch.setenv("MTPSIM_CACHE", str(tmp_path / device))  # or one would replay the other's record
            runs[device] = run_on(device)
        assert [run.about["machine"]["accelerator"] for run in runs.values()] == [torch.cuda.get_device_name(), None]
        for ours, wanted in zip(runs["cuda"].outputs, runs["cpu"].outputs, strict=True):
            assert (ours.token_ids, rounds_of(ours)) == (wanted.token_ids, rounds_of(wanted))
            assert ours.confidence == pytest.approx(wanted.confidence, abs=2e-4)
        return runs["cuda"], runs["cpu"]

    return compare


@pytest.fixture
def assert_rounds_of_the_cpu(on_both, model_folder):
    """Replayed and live."""

    def compare(drafters, folder=model_folder, small=None, device_map=None, prompts=PROMPTS[:1], **options):
        models = {"cuda": on("cuda", folder, device_map), "cpu": on("cpu", folder)}
        options = {"depths": 3, "max_new_tokens": TOKENS, **options}

        def swept(device, live):
            draft_model = small and on(device, small)
            return sweep(drafters, prompts, model=models[device], draft_model=draft_model, live=live, **options)

        on_both(lambda device: swept(device, live=False))
        run, _ = on_both(lambda device: swept(device, live=True))
        return run

    return compare


@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, heads, design):
    assert_rounds_of_the_cpu([heads[design]], tree="0,6", temperatures="0,1")


@pytest.mark.parametrize("form", FORMS)
def test_each_published_format_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, form):
    assert_rounds_of_the_cpu([make_published("head", form)], tree="0,6", temperatures="0,1")


@pytest.mark.parametrize("form", ["dspark", "dspark-gated", "dspark-rnn", "dflash2", "domino", "dflare"])
def test_each_block_drafter_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, form):
    run = assert_rounds_of_the_cpu([make_block_head("head", form)], depths="3,auto", tree="0,6", temperatures=1)
    assert all(any(round_.proposed for round_ in output.rounds) for output in run.outputs if output.depth)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_native_layer_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, tmp_path, family):
    assert_rounds_of_the_cpu(["native"], with_mtp_layer(tmp_path, family)[0].name, temperatures=1)


@pytest.mark.parametrize("verify", ["token", "block"])
def test_a_draft_model_the_hybrid_and_penalties_give_the_rounds_of_the_cpu(
    assert_rounds_of_the_cpu, model_folder, small_folder, heads, verify
):
    folder = edited(shutil.copytree(model_folder, "model"), "generation_config.json", repetition_penalty=1.3)
    options = {"temperatures": "0,0.9", "top_k": 20, "top_p": 0.9, "tree": "0,5" if verify == "token" else "0"}
    drafters = ["draft", f"{heads['mtp']}+lookup", "lookup"]
    assert_rounds_of_the_cpu(drafters, folder, small_folder, prompts=PROMPTS[1:2], verify=verify, **options)


def test_so_do_two_draft_models_by_folder(assert_rounds_of_the_cpu, tmp_path):
    """On a GPU they compute in their checkpoints' dtype. One has the target's weights, and is always right."""
    folders = [make_model(tmp_path / f"model-{seed}", seed, dtype=torch.float32) for seed in (0, 1)]
    run = assert_rounds_of_the_cpu(folders, folders[0], temperatures="0,1")
    assert [row["acceptance_rate"] for row in run.results].count(1) == 2


def test_so_does_suffix(assert_rounds_of_the_cpu):
    run = assert_rounds_of_the_cpu(["suffix"], prompts=PROMPTS, temperatures="0,1")
    assert any(round_.proposed for output in run.outputs for round_ in output.rounds)


@pytest.mark.parametrize("policy", [{"temperatures": 1}, {"tree": 5}, {"depths": "auto"}], ids=str)
def test_a_batch_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, small_folder, heads, policy):
    drafters = [heads["mtp"], f"{heads['eagle']}+lookup", heads["medusa"], make_published("theirs", "eagle3"), "draft"]
    drafters += [make_block_head(form, form) for form in ("dspark", "dflash2")]
    run = assert_rounds_of_the_cpu(drafters, small=small_folder, prompts=PROMPTS, batch=2, max_new_tokens=5, **policy)
    assert any(round_.work.further_sequences for output in run.outputs for round_ in output.rounds)


HALVES = {"model.embed_tokens": "cpu", "model.rotary_emb": 0, "model.layers.0": "cpu", "model.layers.1": 0}
HALVES |= {"model.layers.2": 0, "model.norm": 0, "lm_head": "cpu"}


def test_a_model_half_on_the_host_gives_the_rounds_of_the_cpu(assert_rounds_of_the_cpu, heads):
    drafters = [heads["mtp"], heads["eagle"], make_published("theirs", "eagle3")]
    assert_rounds_of_the_cpu(drafters, device_map=HALVES, tree=5)


def test_so_does_one_that_accelerate_places(assert_rounds_of_the_cpu, heads):
    assert_rounds_of_the_cpu([heads["mtp"]], device_map="auto")


@pytest.mark.parametrize("runner", ["transformers", "layerwise"])
def test_score_gives_the_rounds_of_the_cpu(on_both, tmp_path, small_folder, monkeypatch, runner):
    folder = with_mtp_layer(tmp_path, "glm_moe_dsa")[0].name
    drafters = ["native", make_published("theirs", "eagle3"), "draft", "lookup"]
    options = {"depths": 1, "temperatures": "0,1", "max_new_tokens": TOKENS}
    answers = sweep(["lookup"], PROMPTS[:1], model=on("cpu", folder), **options)
    monkeypatch.setattr("mtpsim.api.score.fits_in_memory", lambda *_: runner != "layerwise")

    def scored(device):
        return score(answers.folder, drafters, model=on(device, folder), draft_model=on(device, small_folder), depths=3)

    assert {run.about["request"]["runner"] for run in on_both(scored)} == {runner}


@pytest.mark.parametrize(("rule", "option"), [("relaxed", "delta=0.6"), ("threshold", "acc=0.5"), ("fly", "window=1")])
def test_a_lossy_rule_does_the_damage_that_it_does_on_the_cpu(on_both, model_folder, rule, option):
    """The draft model is nearly the target, since FLy forgives a draft only before right ones."""
    near = shutil.copytree(model_folder, "near")
    with_weights(near, lambda tensors: tensors["model.layers.2.mlp.down_proj.weight"].zero_())
    options = {"verify": rule, "verify_options": option, "depths": 3, "temperatures": "0,1", "max_new_tokens": TOKENS}

    def swept(device):
        return sweep(["draft"], PROMPTS[:2], model=on(device, model_folder), draft_model=on(device, near), **options)

    ours, wanted = ([row.damage for row in run.rows if row.lossy_rule] for run in on_both(swept))
    assert any(damage.forgiven_share for damage in ours)
    for field in ("forgiven_share", "log_likelihood", "plain_log_likelihood"):
        assert list(map(attrgetter(field), ours)) == pytest.approx(list(map(attrgetter(field), wanted)), abs=1e-3)


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
def test_check_passes(model_folder, small_folder, heads, monkeypatch, dtype):
    monkeypatch.setattr("mtpsim.checking.sampled.RULE_ROUNDS", 100)  # that check is made on the host
    drafters = [heads["mtp"], make_published("theirs", "eagle3"), "draft"]
    target = Model(model_folder, dtype=dtype)
    answer = check(drafters, PROMPTS[:1], model=target, draft_model=small_folder, max_new_tokens=TOKENS, samples=16)
    assert [each for each in answer["checks"] if each["status"] not in ("passed", "rounding")] == []
    assert target.runner.module.dtype == getattr(torch, dtype.replace("auto", "bfloat16"))
    assert target.runner.module.device.type == "cuda"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_lossless_and_gets_a_head(tmp_path, small_folder, monkeypatch, made_up_costs, layout):
    monkeypatch.setattr("mtpsim.training.budget.LEAST_TOKENS", 1)
    # A short window keeps the corpus short.
    folder = make_model(tmp_path / "model", layout=layout, max_position_embeddings=40, **LAYOUTS[layout][1])
    train("mtp,eagle", "heads", model=(narrow := Model(folder)), tokens=30, epochs=2)
    torch.testing.assert_close(narrow.rotations, on("cpu", folder).rotations, atol=1e-6, rtol=0)
    options = {"model": on("cuda", folder), "max_new_tokens": TOKENS}
    run = assert_same_rounds(["heads/mtp", "heads/eagle"], PROMPTS[:1], depths=3, **options)
    assert [output.token_ids for output in run.outputs] == [naive_greedy(options["model"], PROMPTS[0], TOKENS)] * 3


@pytest.fixture
def one_corpus(tmp_path_factory, monkeypatch):
    """Writing it takes longer than training on it, so the first test writes it for all."""
    monkeypatch.setenv("MTPSIM_CACHE", str(tmp_path_factory.getbasetemp() / "corpus of the gpu"))


def acceptance_length(head, model):
    return generate("hello", head, model=model, max_new_tokens=40).acceptance_length


# These fit a start that drafts well by itself, and would hide a training that does nothing.
FITS = {"mtp": "mtpsim.heads.mtp.start.fit_for_copying", "dspark": "mtpsim.heads.dflash.dspark.fit_first_layer"}


@pytest.mark.parametrize(
    ("kind", "options", "fitted"),
    [
        ("mtp", {}, True),
        ("mtp", {"inputs": "chosen", "blocks": 2, "loss": "kl"}, False),
        ("mtp", {"attention_top_k": 8, "reuse_indices": True, "loss": "acceptance"}, False),
        ("eagle", {}, True),
        ("eagle3", {}, True),
        ("medusa", {}, True),
        ("dspark", {}, True),
        ("dspark", {}, False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("one_corpus")
def test_a_head_trained_on_it_drafts_well_there_and_on_a_cpu(learnable, monkeypatch, kind, options, fitted):  # noqa: F811
    if not fitted:
        monkeypatch.setattr(FITS[kind], lambda *_: None)
    record = train(kind, "head", model=Model(learnable.name), tokens=2000, epochs=4, **options)
    assert (record["recipe"]["products"], bool(record["machine"]["accelerator"])) == ("bf16", True)
    for device in ("cuda", "cpu"):
        assert acceptance_length("head", Model(learnable.name, device=device)) > (1.5 if kind == "medusa" else 2.5)


def test_training_goes_on_after_a_kill_and_from_a_finished_head(learnable, one_corpus, monkeypatch):  # noqa: F811
    options = {"model": Model(learnable.name), "tokens": 2000, "epochs": 4}
    kill_at(monkeypatch, Learner, "step", call=8)
    with pytest.raises(Killed):
        train("eagle3", "head", **options)
    assert train("eagle3", "head", **options)["training"]["tokens"] >= 8000
    options["epochs"] = 1
    train("eagle3", "more", from_head="head", **options)
    export("more", "served", model=options["model"])
    train("eagle3", "tuned", from_head="served", **options)
    for head in ("head", "more", "served", "tuned"):
        assert acceptance_length(head, options["model"]) > 2


def test_the_commands_take_the_gpu_by_default_and_time_it(cli, model_folder, small_folder, heads, monkeypatch):
    for laps in ("LEAST_LAPS", "MOST_LAPS", "ATTEMPTS"):
        monkeypatch.setattr(f"mtpsim.timing.cost_timer.{laps}", 1)
    monkeypatch.setattr("mtpsim.running.fastest.TRIAL_TOKENS", 4)
    Path("prompts.json").write_text(json.dumps(PROMPTS[:1]))
    models = ["--model", model_folder, "--draft-model", small_folder, "--max-new-tokens", TOKENS]
    common = [*models, "--prompts", "prompts.json", "--drafters"]
    for command in (
        ["compare", *common, heads["mtp"], "--out", "fastest", "--fastest"],
        ["sweep", *common, "draft,lookup", "--out", "swept", "--depths", "1-2"],
        ["bench", *common, heads["mtp"], "--laps", 1, "--context", 32, "--long-context", 64],
        ["generate", "hello", *models, "--drafter", heads["mtp"], "--depth", "auto"],
    ):
        status, _, err = cli(*command)
        assert status == 0, err
    assert {load_run(run).about["request"]["device"] for run in ("fastest", "swept")} == {"cuda"}
