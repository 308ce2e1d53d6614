import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from published import (
    DFLASH,
    FORMS,
    IDS,
    QWEN,
    THETA,
    WIDTH,
    Naive,
    drafted_logits,
    make_published,
    streams,
    with_tensors,
)
from safetensors.torch import load_file
from test_batches import PROMPTS, by_batch
from test_published_models import GEMMA4, TEXT
from test_replay import assert_same_rounds
from tiny import build_drafters, edited, make_model, naive_greedy, stock
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from mtpsim import Model, check, compare, generate
from mtpsim.drafters.choice import choose_drafters
from mtpsim.heads.rounds import Rounds, TorchStepper

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPT = "the cat sat on the mat"
TOKENS = torch.randint(3, 45, (24,), generator=torch.Generator().manual_seed(0)).tolist()
LENGTHS = (9, 10, 14, 24)


@pytest.fixture(autouse=True)
def as_stated(monkeypatch):
    """Random heads are at chance in every reading, so luck would choose one."""
    monkeypatch.setattr("mtpsim.drafters.trial.Trial.beats", lambda *_: False)
    monkeypatch.setattr("mtpsim.drafters.conventions.TRIAL_TOKENS", 4)
    for prompts in ("TRIAL_PROMPTS", "MANY_TRIAL_PROMPTS"):
        monkeypatch.setattr(f"mtpsim.drafters.conventions.{prompts}", ["the cat sat"])


def runs_in_torch(drafter):
    stepper = drafter.head.stepper
    return isinstance(getattr(stepper, "backbone", stepper), TorchStepper)


@pytest.mark.parametrize("form", FORMS)
def test_each_format_gives_the_logits_of_a_naive_implementation(any_drafting, form):
    (drafter,) = build_drafters([folder := make_published("head", form)], any_drafting)
    assert runs_in_torch(drafter) != any_drafting.has_kernels
    naive = Naive(folder, form, any_drafting)
    for length, ours in zip(LENGTHS, drafted_logits(drafter, any_drafting, TOKENS, LENGTHS, 4), strict=True):
        torch.testing.assert_close(ours[:, naive.tokens], naive.logits(TOKENS[:length], 4), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("form", ["eagle3", "eagle3-deep", "eagle", "dflash", "dflash-speculators"])
def test_each_format_is_lossless_and_replays_as_it_decodes(model, monkeypatch, form):
    monkeypatch.setattr("mtpsim.heads.rounds.PROMPT_ROWS_AT_ONCE", 7)
    monkeypatch.setattr("mtpsim.heads.base.ROUNDS_AT_ONCE", 16)
    heads = [make_published("head", form), "head+lookup"]
    deepest = 4 if "dflash" in form else 6
    run = assert_same_rounds(heads, [PROMPT], model=model, depths="2,6", tree="0,9", max_new_tokens=40)
    assert {tuple(output.token_ids) for output in run.outputs} == {tuple(naive_greedy(model, PROMPT, 40))}
    assert max(each.proposed for output in run.outputs if not output.tree for each in output.rounds) == deepest


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}


@pytest.mark.parametrize(
    ("form", "config", "options", "on_kernels"),
    [
        ("eagle", {}, {"state_first": True, "before_final_norm": True}, True),
        ("eagle3", {"rope_scaling": YARN}, {"norm_before_residual": True}, True),
        ("eagle3", {"use_aux_hidden_state": False}, {"norm_output": True}, True),
        ("dflash", {"is_causal": True}, {"sample_from_anchor": True}, True),
        ("eagle3", {"partial_rotary_factor": 0.4}, {}, False),
        ("dflash", MIXED, {}, True),
    ],
)
def test_the_kernels_give_the_logits_of_the_torch_step_or_leave_it_to_torch(model, form, config, options, on_kernels):
    folder = edited(make_published("head", form), "config.json", **config)
    in_torch = Model(model.name, runner="transformers")
    in_torch.has_kernels = False
    logits = []
    for target in (in_torch, model):
        (drafter,) = choose_drafters([folder], target, options=options)[1]
        logits.append(torch.cat(list(drafted_logits(drafter, target, TOKENS, LENGTHS, 4))))
    assert runs_in_torch(drafter) != on_kernels
    # Rounding goes by the largest logit, and a random EAGLE-1 has no norm to keep that small.
    largest = logits[0].nan_to_num(neginf=0).abs().max().item()
    torch.testing.assert_close(*logits, atol=2e-4 * largest, rtol=0)


@pytest.mark.parametrize(("form", "tree"), [("eagle3-deep", 6), ("dflash", 0)])
def test_a_batch_gives_the_rounds_of_one_request_at_a_time(any_drafting, form, tree):
    options = {"model": any_drafting, "max_new_tokens": 10, "depth": 3, "tree": tree}
    found = by_batch(compare([make_published("head", form)], PROMPTS[:4], batch="1,3", **options))
    assert found[3] == found[1]


def test_in_torch_one_step_serves_a_whole_batch(model, heads, monkeypatch):
    target = Model(model.name, runner="transformers")
    target.has_kernels = False
    rows, step = [], Rounds.step
    monkeypatch.setattr(Rounds, "step", lambda self, *given: rows.append(len(self.starts)) or step(self, *given))
    compare([heads["eagle"]], PROMPTS[:3], model=target, batch=3, max_new_tokens=6, depth=2)
    assert max(rows) == 3


def test_a_published_head_passes_the_sampled_checks(model):
    assert check([make_published("head", "eagle3")], [PROMPT], model=model, max_new_tokens=12, samples=64)["passed"]


def test_dflash_gives_the_logits_of_transformers_own(model):
    settings = {key: value for key, value in QWEN.items() if key not in ("model_type", "vocab_size", "rope_theta")}
    settings |= {"block_size": 5, "mask_token_id": 2, "target_layer_ids": [0, 1], "layer_types": ["full_attention"] * 2}
    config = AutoConfig.for_model(
        "muse_glimmer_assistant", **settings, rope_parameters={"rope_theta": THETA, "rope_type": "default"}
    )
    theirs = AutoModel.from_config(config).requires_grad_(False)
    weights = load_file(make_published("z", "dflash") + "/model.safetensors")
    weights["encoder.fc.weight"], weights["encoder.output_norm_enc.weight"] = (
        weights.pop("fc.weight"),
        weights.pop("hidden_norm.weight"),
    )
    theirs.load_state_dict(weights)
    theirs.save_pretrained("muse")
    target, hidden = stock(model), torch.cat(streams(model, TOKENS[:-1])[0][1:3], 1)
    block = target.get_input_embeddings()(torch.tensor([[TOKENS[-1], 2, 2, 2, 2]]))
    wanted = target.lm_head(theirs(block, hidden[None], use_cache=False).last_hidden_state[0, 1:])
    for drafter in build_drafters(["z", "muse"], model):
        (ours,) = drafted_logits(drafter, model, TOKENS, [len(TOKENS)], 4)
        torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("clustered", [False, True])
def test_gemmas_assistant_gives_the_logits_of_transformers_own(tmp_path, clustered):
    wide = TEXT | GEMMA4 | {"num_kv_shared_layers": 2, "initializer_range": 0.15}
    narrow = wide | {"hidden_size": 24, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    narrow |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": "gemma4_text"}
    clusters = {"use_ordered_embeddings": clustered, "num_centroids": 9, "centroid_intermediate_top_k": 4}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_text", **wide)).save_pretrained(
            folder := make_model(tmp_path / "m")
        )
        config = AutoConfig.for_model(
            "gemma4_assistant", text_config=narrow, backbone_hidden_size=wide["hidden_size"], **clusters
        )
        theirs = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for weight in theirs.parameters():
            weight += 0.1 * torch.randn_like(weight)
        if clustered:
            theirs.masked_embedding.token_ordering.copy_(torch.randperm(45))
        theirs.save_pretrained("assistant")
    (drafter,), module = build_drafters(["assistant"], target := Model(folder)), stock(Model(folder))
    for length, ours in zip((5, 20), drafted_logits(drafter, target, TOKENS, (5, 20), 3), strict=True):
        seen = module(torch.tensor([TOKENS[: length - 1]]), output_hidden_states=True, return_shared_kv_states=True)
        state, token = seen.hidden_states[-1][:, -1:], torch.tensor([[TOKENS[length - 1]]])
        for row in ours:
            step = theirs(
                inputs_embeds=torch.cat([module.get_input_embeddings()(token), state], -1),
                position_ids=torch.tensor([[length - 1]]),
                shared_kv_states=dict(seen.shared_kv_states),
            )
            torch.testing.assert_close(row, step.logits[0, 0], atol=1e-3, rtol=1e-3)
            state, token = step.last_hidden_state, step.logits.argmax(-1)
    assert_same_rounds(["assistant"], [PROMPT], model=target, depths=3, tree="0,5", max_new_tokens=20)


def test_a_pickle_gives_the_same_drafts_and_runs_no_code(model, cli):
    heads = [make_published(name, "eagle", pickled=name == "pickled") for name in ("safe", "pickled")]
    safe, pickled = (
        [each.drafts for each in generate(PROMPT, head, model=model, max_new_tokens=9).rounds] for head in heads
    )
    assert safe == pickled

    class Planted:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"fc.weight": Planted()}, "pickled/pytorch_model.bin")
    status, _, err = cli("generate", "a", "--model", model.name, "--drafter", "pickled")
    assert (status, "no code in a pickle is run" in err, Path("ran").exists()) == (1, True, False)


def test_a_hub_name_is_fetched_and_the_run_records_its_revision_and_reading(model, monkeypatch):
    folder = shutil.move(make_published("head", "eagle3"), "hub/snapshots/abc123")
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: folder if name == "lab/tiny_eagle3" else 1 / 0
    )
    run = compare("lab/tiny_eagle3", [PROMPT], model=model, max_new_tokens=4, drafter_options=["layers=1,1,2"])
    about = run.about["request"]["drafters"][-1]
    assert (about["name"], about["published"]["revision"]) == ("eagle3:tiny_eagle3", "abc123")
    assert about["published"]["reading"] == {"layers": [1, 1, 2], "norm_before_residual": False, "norm_output": False}


def configured(**changes):
    return lambda folder: edited(folder, "config.json", **changes)


def stored(**changes):
    return lambda folder: with_tensors(folder, **changes)


@pytest.mark.parametrize(
    ("form", "spoil", "cause"),
    [
        ("eagle3", configured(target_hidden_size=64), "is for a target whose width is 64"),
        ("eagle3", configured(vocab_size=32_000), "whose vocabulary size is 32000"),
        ("eagle3", configured(**{IDS: [2, 16, 29]}), "takes 3 of those from 0 to 3"),
        ("eagle3", configured(hidden_act="gelu"), "only silu and"),
        ("eagle3", configured(rope_scaling={"rope_type": "spiral"}), "spiral"),
        ("eagle3", configured(num_attention_heads=None), "cannot read the config"),
        ("eagle3", stored(**{"norm.weight": None}), "lacks the tensor norm.weight"),
        ("eagle3", stored(d2t=None), "lacks the tensor d2t"),
        ("eagle3", stored(d2t=torch.arange(30) + 15), "should hold offsets"),
        ("eagle3", stored(**{"fc.weight": torch.zeros(WIDTH, WIDTH)}), "fc.weight of head is [72, 72]"),
        ("eagle3", stored(**{"fc.weight": torch.zeros(WIDTH, 3 * WIDTH, dtype=torch.int8)}), "is quantised"),
        ("eagle3", lambda folder: Path(folder, "model.safetensors").write_bytes(b"cut"), "damaged"),
        ("eagle3", lambda folder: Path(folder, "model.safetensors").unlink(), "has no weights"),
        ("eagle3", lambda folder: Path(folder, "config.json").write_text("{"), "damaged"),
        ("eagle3-speculators", configured(speculators_model_type="hydra"), "unknown variant, hydra"),
        ("eagle", stored(**{"fc.weight": None}), "no head of a known format"),
        ("dflash", configured(num_target_layers=36), "number of layers is 36"),
        ("dflash", configured(dflash_config={"target_layer_ids": [0, 1]}), "it has no 'mask_token_id'"),
        ("dflash", stored(**{"markov_head.weight": torch.zeros(DFLASH["norm.weight"])}), "unknown variant of dflash"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_head_that_cannot_run_is_refused_before_the_target_loads(cli, model, no_long_work, form, spoil, cause):
    spoil(make_published("head", form))
    status, _, err = cli("compare", "--model", model.name, "--drafters", "head")
    assert (status, cause in err, err.count("\n")) == (1, True, 1), err


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("layers=1,2", "takes 3 of those"),
        ("layers=a", "takes 3"),
        ("norm_output=2", "true or false"),
        ("lyers=1", "take layers, norm"),
    ],
)
def test_a_bad_option_is_refused(cli, model, no_long_work, option, cause):
    status, _, err = cli(
        "check", "--model", model.name, "--drafters", make_published("head", "eagle3"), "--head-option", option
    )
    assert (status, cause in err) == (1, True), err


def test_a_whole_model_is_not_taken_for_a_head(model, small_folder, no_long_work):
    assert build_drafters([small_folder], model)[0].name.startswith("draft:")
