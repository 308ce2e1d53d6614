import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import astuple, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up import make_run
from matplotlib.figure import Figure
from matplotlib.image import imread
from msgspec import structs
from transformers import AutoConfig, AutoModelForCausalLM

from mtpsim import MtpsimError, Run, load_run, plot, project
from mtpsim.projection import rollouts
from mtpsim.projection.acceptance import from_length, from_positions
from mtpsim.projection.architecture import Architecture, Attention, Experts
from mtpsim.projection.configs import FOLDER, load_architecture
from mtpsim.projection.figures import PROJECTED_FIGURES
from mtpsim.projection.hardware import GPUS, Gpu
from mtpsim.projection.passes import COMPUTE_SHARE, Constants, Placed, fitted_constants
from mtpsim.projection.server import Server

GLM = load_architecture("glm-5")


def server(model=GLM, kind="mtp", gpus=4):
    return Server(Placed(model, GPUS["gb300"], gpus, "fp8", "bf16", fitted_constants()), kind)


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("glm-5", 744, 40),
        ("glm-5.2", 744, 40),
        ("deepseek-r1", 671, 37),
        ("llama-3.1-8b", 8.03, 7.5),
        ("qwen3-8b", 8.2, 7.6),
        ("glm-5.3", 744, 40),
        ("llama-3.3-70b", 70.6, 70),
        ("qwen3-0.6b", 0.6, 0.6),
        ("qwen3-235b", 235, 22),
        ("qwen3.5-397b", 397, 17),
    ],
)
def test_presets_have_the_published_sizes(name, total, active):
    model = load_architecture(name)
    assert model.parameters == pytest.approx(total * 1e9, rel=0.01)
    assert model.active_parameters == pytest.approx(active * 1e9, rel=0.05)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        *[
            (name, {})
            for name in ("llama", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt_neox", "starcoder2")
        ],
        *[
            (name, {})
            for name in ("mixtral", "qwen2_moe", "gpt_oss", "llama4_text", "deepseek_v3", "glm4_moe", "falcon")
        ],
        *[(name, {}) for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "mimo_v2_flash", "minimax_m2")],
        ("gpt2", {"n_embd": 1600, "n_head": 25, "n_layer": 48}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
        ("deepseek_v3", {"q_lora_rank": None}),
        ("glm_moe_dsa", {"index_topk_freq": 4}),
    ],
    ids=str,
)
def test_a_configs_parameters_are_those_that_transformers_builds(tmp_path, layout, changes):
    config = AutoConfig.for_model(layout, **changes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config).num_parameters()
    assert load_architecture(tmp_path).parameters == pytest.approx(built, rel=0.002)


def test_a_pass_worked_by_hand():
    model = Architecture("toy", 2, 10, 4, 50, Attention.grouped(4, 2, 5), 600, 900, 0, Experts(1, 4, 1, 300, 0))
    gpu = Gpu("slow", 1, 1e-12, 1e-11 / COMPUTE_SHARE, link_gb_s=1e-8)  # 1 byte and 10 operations a second; 10 by link
    placed = Placed(model, gpu, 2, "bf16", "bf16", Constants(1, 7, 3, 0, 0, 0))
    assert placed.seconds(batch=1, each=2, context=8) == pytest.approx(
        {
            "weights": 2 * (2 * 600 + 40 + 900 + 500) / 2,
            "experts": 2 * 1.75 * 300 / 2,
            "attention": 2 * 2 * 8 * 20 / 2,
            "indexer": 0,
            "communication": 2 * 2 * 2 * (3 + 2 * 10 * 2 / 2 / 10),
            "overhead": 7 * (2 * 10 + 4) / 10,
        }
    )
    assert placed.seconds(batch=100, each=1, context=8)["weights"] == pytest.approx(2 * 100 * 2640 / 2 / 10)


def test_the_experts_touched_are_those_of_random_routing():
    chosen = np.random.default_rng(0).random((400, 24, 256)).argsort()[..., :8]
    assert GLM.experts.touched(24) == pytest.approx(np.mean([len(np.unique(rows)) for rows in chosen]), rel=0.01)


def test_sparse_attention_stops_growing_and_shared_indices_cost_less():
    short, long, longer = (server().target.seconds(8, 1, context) for context in (1024, 2048, 131072))
    assert 2 * short["attention"] == long["attention"] == longer["attention"]
    assert longer["indexer"] == pytest.approx(64 * long["indexer"])
    shared = server(load_architecture("glm-5.2")).target.seconds(8, 1, 131072)
    assert shared["indexer"] == pytest.approx(longer["indexer"] * 21 / 78)
    drafting = {
        kind: [server(kind=kind).round_seconds(8, at, 5, 3)["drafting"] for at in (8192, 131072)]
        for kind in ("mtp", "nextn", "lookup")
    }
    assert drafting["lookup"] == [0, 0]
    assert drafting["mtp"][0] == drafting["mtp"][1] < drafting["nextn"][0] < drafting["nextn"][1]


def test_a_block_drafter_pays_for_one_pass_at_any_depth():
    def drafting(kind, depth):
        return server(load_architecture("qwen3-8b"), kind=kind).round_seconds(1, 1024, depth, 3)["drafting"]

    assert drafting("dflash", 15) == pytest.approx(drafting("dflash", 1), rel=0.01)
    assert drafting("eagle", 1) < drafting("dflash", 7) < drafting("dspark", 7) < drafting("eagle", 7)
    # z-lab's config for this target has 1.05 billion weights: five of its layers, and a projection of five states.
    drafter = server(load_architecture("qwen3-8b"), kind="dflash").drafter.model
    layer = 4096 * (2 * 32 * 128 + 2 * 8 * 128 + 3 * 12288)
    assert drafter.parameters - drafter.output_weights == 5 * layer + 5 * 4096**2


def test_caches_are_as_large_as_their_kind_of_attention_makes_them():
    llama = load_architecture("llama-3.1-8b")
    assert [server(llama, "mtp", gpus).cache_bytes(1) for gpus in (1, 8, 16)] == [131072, 16384, 16384]
    assert server(llama, "eagle", 1).drafter_cache_bytes(1) == 4096
    assert server(gpus=1).cache_bytes(1) == server(gpus=8).cache_bytes(1) == 78 * (2 * 576 + 128)
    assert server(replace(llama, sliding_layers=16, window=10), "mtp", 1).cache_bytes(100) == 16 * 110 * 4096


@given(st.floats(0, 1), st.integers(1, 16))
def test_one_length_extends_as_a_steady_drafter_would(rate, depth):
    steady = [sum(rate**at for at in range(own + 1)) for own in range(17)]
    acceptance = from_length(steady[depth], depth)
    assert [acceptance.length(own) for own in range(1, 17)] == pytest.approx(steady[1:], abs=1e-6)
    assert [own for own in range(1, 17) if not acceptance.extrapolated(own)] == [depth]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_positions_give_exact_lengths_and_a_tail_that_never_steepens(shares):
    shares.sort(reverse=True)
    lengths = [1, *map(from_positions(shares).length, range(1, 17))]
    gains = [deeper - shallower for shallower, deeper in pairwise(lengths)]
    assert gains[: len(shares)] == pytest.approx(shares, abs=1e-9)
    assert all(-1e-9 <= later <= earlier + 1e-9 for earlier, later in pairwise(gains))


def test_a_run_gives_its_own_lengths_and_says_so():
    run = make_run("run", depths=(1, 3))
    answer = project("run", model="llama-3.1-8b", gpu="h100", batch=1, depths="1-4", drafter="lookup")
    one, three = (row for row in run.results if row["drafter"] == "lookup")
    lengths = [one["acceptance_length"], 1 + sum(three["position_acceptance"][:2]), three["acceptance_length"]]
    assert [row["acceptance_length"] for row in answer["results"][:3]] == pytest.approx(lengths)
    assert [row["extrapolated"] for row in answer["results"]] == [False, False, False, True]
    assert answer["setup"]["drafter"] == "lookup"
    assert "a run of lookup (tiny, 8 prompts" in answer["notes"][0]
    assert "an assumption for another" in answer["notes"][1]


@pytest.mark.parametrize("options", [{"model": "llama-3.1-8b", "gpu": "h100"}, {"gpus": 8, "acceptance_length": 1.8}])
def test_best_depths_and_the_break_even_batch_follow_from_the_rows(options):
    (limit,) = project(context=256, **options)["break_even"]
    answer = project(context=256, batch=[limit["batch"] - 1, limit["batch"], limit["largest_batch"]], **options)
    assert [row["depth"] > 0 for row in answer["best_depths"]] == [True, False, False]
    assert answer["best_depths"][0]["speedup"] == max(row["speedup"] for row in answer["results"][:8])
    for row in answer["results"]:
        assert row["speedup"] == pytest.approx(row["tokens_per_second"] / row["plain_tokens_per_second"])


def test_what_does_not_fit_gets_no_speed_but_the_gpus_that_would_do():
    options = {"model": "llama-3.1-8b", "gpu": "rtx4090", "context": "8k", "depths": 3}
    small, large = project(gpus=1, batch="1,64", **options)["results"]
    assert (small["fits"], large["fits"], large["speedup"], large["gpus_needed"]) == (True, False, None, 8)
    assert [project(gpus=gpus, batch="1,64", **options)["results"][1]["fits"] for gpus in (4, 8)] == [False, True]


def test_rollouts_take_the_time_that_a_token_by_token_simulation_gives():
    answer = project(gpus=4, batch=1, context=500, depths="1,6", rollouts=40, rollout_length=60)
    lengths, machine = rollouts.rollout_lengths(40, 60), server()
    acceptance = {0: 1, **{row["depth"]: row["acceptance_length"] for row in answer["results"]}}
    steps = [(sum(length > step for length in lengths), 500 + step) for step in range(max(lengths))]
    times = np.array(
        [[batch / machine.tokens_per_second(batch, at, *way) for way in acceptance.items()] for batch, at in steps]
    )
    seconds = [row["seconds"] for row in answer["rollouts"]["results"]]
    assert seconds == pytest.approx([*times.sum(0), times.min(1).sum()], rel=0.01)
    assert max(lengths) > 5 * np.median(lengths)


def test_rollouts_that_do_not_all_fit_wait_their_turn():
    lengths = rollouts.rollout_lengths(3000, 4096)
    plan = rollouts.schedule(server(), lengths, 2048)
    assert plan.total() == sum(lengths)
    assert all(batch * server().cache_bytes(context) < 1.04 * server().free_bytes() for batch, context in plan)


def test_the_constants_are_the_fit_and_predict_runs_that_were_left_out():
    script = runpy.run_path(str(Path(__file__).parent.parent / "experiments/projection/calibrate.py"))
    points = script["read_points"]()
    assert astuple(fitted_constants()) == pytest.approx(astuple(script["fit"](points)), rel=0.02)
    errors = script["errors"](points, script["left_out"](points, script["task_or_depth"]))
    assert errors["speedup_median"] <= 0.07
    assert errors["speedup_worst"] <= 0.25
    assert errors["plain_median"] <= 0.08
    assert errors["plain_worst"] <= 0.30  # one model's published plain throughput varies by 25% with the task


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("gpu.json", '{"memory_gb": 80, "Bandwidth_TB_s": 3.35, "bf16_tflops": 989}'.encode("utf-16")),
        ("gpu.toml", b"\xef\xbb\xbfmemory_gb = 80\r\nbandwidth_tb_s = 3.35\r\nbf16_tflops = 989\r\n"),
    ],
)
def test_a_file_of_figures_stands_for_a_gpu(name, data):
    Path(name).write_bytes(data)
    assert project(model="qwen3-8b", gpu=name)["results"] == project(model="qwen3-8b", gpu="h100")["results"]


def test_the_command_prints_its_answer_and_draws_it(cli):
    status, out, _ = cli(
        "project", "--gpus", 4, "--depths", "1-9", "--batch", "1,8,9999", "--rollouts", 64, "--out", "p"
    )
    assert status == 0
    for phrase in (
        "not measured",
        "published curve of GLM-5.2",
        "extrapolated (*) at depth 9",
        "no room",
        "each moment",
    ):
        assert phrase in out
    for name in ("projected_speedup", "context_cost", "round_time"):
        assert imread(f"p/{name}.png").std() > 0.05
        assert "glm-5" in Path(f"p/{name}.txt").read_text()
    assert json.loads(Path("p/projection.json").read_text()) == project(
        gpus=4, depths="1-9", batch="1,8,9999", rollouts=64
    )


def test_an_answer_loads_nothing_heavy():
    program = (
        "import sys, mtpsim; mtpsim.project(rollouts=9); sys.exit(bool({'torch', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.call([sys.executable, "-c", program]) == 0


@pytest.mark.parametrize(
    ("arguments", "file", "cause"),
    [
        (["--gpu", "h100", "--gpus", 8], "", "16 GPUs would do"),
        (["--batch", 64, "--context", "128k"], "", "no number of GPUs would do"),
        (["--model", "gpt-9"], "", "unknown model"),
        (["--gpu", "tpu"], "", "unknown GPU"),
        (["--gpus", 0], "", "--gpus"),
        (["--weights", "int3"], "", "choose from bf16"),
        (["--batch", "1,many"], "", "--batch"),
        (["--context", "2,048"], "", "--context"),
        (["--acceptance-length", 4.5, "--depths", 2], "", "depth 2 allows 1 to 3"),
        (["--acceptance-length", "nan"], "", "--acceptance-length"),
        (["--position-acceptance", "0.5,0.7"], "", "never rise"),
        (["--position-acceptance", "80,60"], "", "never rise"),
        (["--acceptance-length", 3, "--curve", "glm-5.2"], "", "two sources"),
        (["--curve", "glm-1"], "", "choose from glm-5.3"),
        (["--drafter", "draft"], "", "give --draft-model"),
        (["--tree", 10], "", "one depth"),
        (["--rollouts", 0], "", "--rollouts"),
        (["nowhere"], "", "does not exist"),
        (["--model", "file"], "{", "cannot read"),
        (["--model", "file"], "[" * 10**5, "cannot read"),
        (["--model", "file"], "{}", "has no num_hidden_layers"),
        (["--model", "file"], '{"n_layer": "9"}', "has n_layer '9'"),
        (["--model", "file"], '{"n_layer": 1, "layer_types": ["linear_attention"]}', "does not cover"),
        (["--gpu", "file"], "memory_gb = 80", "lacks bandwidth_tb_s and bf16_tflops"),
        (["--gpu", "file"], "memory = 80", "unknown field 'memory'"),
        (["--gpu", "file"], "memory_gb = -1", "positive number"),
        (["--gpu", "file"], "memory_gb = 300\nbandwidth_tb_s = 1\nbf16_tflops = 1", "add link_gb_s"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_one_line(cli, arguments, file, cause):
    Path("file").write_text(file)
    status, out, err = cli("project", *arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    "layout", ["gemma2", "gemma3_text", "cohere2", "olmo3", "gpt_oss", "llama4_text", "qwen3_next"]
)
def test_a_config_without_layer_types_gets_those_that_transformers_gives_it(layout):
    config = AutoConfig.for_model(layout)
    left_out = ("layer_types", "no_rope_layers", "sliding_window_pattern")
    Path("config.json").write_text(
        json.dumps({k: v for k, v in config.to_dict().items() if k not in left_out}, default=str)
    )
    model = load_architecture("config.json")
    windowed = sum(kind in ("sliding_attention", "chunked_attention") for kind in config.layer_types)
    assert (model.sliding_layers, model.linear.layers if model.linear else 0) == (
        windowed,
        config.layer_types.count("linear_attention"),
    )


def test_linear_attention_keeps_a_state_for_each_verified_row():
    rows = [
        project(model="qwen3.5-397b", gpus=4, batch=1, context="1k,2k", depths=depth)["results"] for depth in (1, 3)
    ]
    state, position = 45 * (4 * 64 * 128 * 128 + 2 * 3 * (2 * 2048 + 8192)) / 4, (15 + 1) * 2 * 256 * 2
    assert [1e9 * row["cache_gb_per_gpu"] for row in rows[0]] == pytest.approx(
        [2 * state + n * position for n in (1024, 2048)]
    )
    assert 1e9 * (rows[1][0]["cache_gb_per_gpu"] - rows[0][0]["cache_gb_per_gpu"]) == pytest.approx(2 * state)


@pytest.mark.parametrize(
    ("field", "cause"),
    [({"compress_ratios": [4]}, "compressed cache"), ({"linear_attn_config": {"a": 1}}, "linear attention of another")],
)
def test_a_part_that_is_not_covered_is_named_before_any_missing_field(cli, field, cause):
    Path("config.json").write_text(json.dumps(field))
    assert cause in cli("project", "--model", "config.json")[2]


def test_time_and_cost_of_a_token_follow_from_the_throughput():
    (row,) = project(gpus=4, batch=8, depths=3, gpu_price=9)["results"]
    assert row["ms_per_token"] == pytest.approx(8000 / row["tokens_per_second"])
    assert row["cost_per_million_tokens"] == pytest.approx(4 * 9 / 3600 * 1e6 / row["tokens_per_second"])
    assert row["speedup_range"][0] < row["speedup"] < row["speedup_range"][1]


def test_an_answer_that_depends_on_the_listed_depths_says_so():
    whole, shallow, deep = (
        project(model="llama-3.1-8b", gpu="h200", batch=1, context=128, depths=each) for each in ("1-16", "1-2", "8")
    )
    assert [answer["best_depths"][0]["at_edge"] for answer in (whole, shallow)] == [False, True]
    assert [answer["break_even"][0]["at_edge"] for answer in (whole, deep)] == [False, True]


def test_a_huge_grid_is_refused(cli):
    assert "the most is 5,000" in cli("project", "--batch", ",".join(map(str, range(1, 700))))[2]


def test_several_drafters_each_get_their_own_acceptance_and_cost(cli):
    run, options = make_run("run", {"mtp": 0.7, "eagle": 0.5}), {"gpus": 4, "batch": 1, "depths": "1-3"}
    together = project(run, drafter="mtp,eagle", out="charts", **options)
    assert together["drafters"] == {name: project(run, drafter=name, **options) for name in ("mtp", "eagle")}
    assert "32,000 tokens" in Path("charts/drafters.txt").read_text()
    assert "eagle: A draft step is costed as one dense block" in cli("project", "run", "--drafter", "mtp,eagle")[1]


def test_calibration_finds_the_overheads_of_a_slower_engine():
    usual = fitted_constants()
    slow = replace(usual, layer_seconds=3 * usual.layer_seconds, draft_step_seconds=5 * usual.draft_step_seconds)
    truth = Server(Placed(GLM, GPUS["gb300"], 4, "fp8", "bf16", slow), "mtp")
    load = [
        {"concurrency": batch, "acceptance_length": 3.0}
        | {"request_tokens_per_second": truth.tokens_per_second(batch, 2048, 4, 3) / batch}
        | {"baseline_request_tokens_per_second": truth.tokens_per_second(batch, 2048, 0, 1) / batch}
        for batch in (1, 8, 32)
    ]
    run = served_with("GLM-5", load)
    answer = project(calibrate=run, gpus=4, acceptance_length=3, depths=4, batch=64)
    assert all(point["uncalibrated"] > 1.2 * point["measured"] for point in answer["calibration"])
    assert all(point["predicted"] == pytest.approx(point["measured"], rel=0.02) for point in answer["calibration"])
    assert answer["results"][0]["tokens_per_second"] == pytest.approx(truth.tokens_per_second(64, 2048, 4, 3), rel=0.02)


def served_with(name, load):
    """The stored run of a server, as if of this model at depth 4, with these fields in its rows of speeds."""
    run = load_run(Path(__file__).parent / "stored/served-1")
    about = run.about | {"request": run.about["request"] | {"model": {"name": name}}}
    rows = [structs.replace(run.rows[0], drafter="mtp", depth=4)]
    load = [structs.replace(run.load[0], **fields) for fields in load]
    return Run(run.folder, about, structs.replace(run.figures, results=rows, load=load))


def served(name, speeds, **last):
    load = [
        {"concurrency": batch, "acceptance_length": 3.0}
        | {"request_tokens_per_second": 2 * speed, "baseline_request_tokens_per_second": speed}
        for batch, speed in speeds.items()
    ]
    return served_with(name, [*load[:-1], load[-1] | last])


@pytest.mark.parametrize(
    ("name", "speeds", "model", "cause"),
    [
        ("org/small", {1: 900, 8: 850, 32: 700}, "glm-5", "finds no fit: at concurrency"),
        ("org/large", {1: 0.5}, "qwen3-0.6b", "times the usual one"),
        ("org/slow", {1: 40, 8: 36}, None, "measured org/slow, and the default model is glm-5"),
        ("zai-org/GLM-5.3", {1: 40, 8: 36}, None, "the default model is glm-5"),
    ],
)
def test_a_calibration_for_another_server_is_refused(name, speeds, model, cause):
    with pytest.raises(MtpsimError, match=f"{cause}.*--model"):
        project(calibrate=served(name, speeds), model=model, gpus=4, acceptance_length=3)


def test_a_server_of_the_default_model_needs_no_name():
    assert project(calibrate=served("zai-org/GLM-5-FP8", {1: 40, 8: 36}), gpus=4, acceptance_length=3)["calibration"]


def test_a_calibration_goes_by_the_concurrency_that_the_server_reached():
    run = served("GLM-5", {1: 40, 64: 36}, concurrency_reached=6, baseline_concurrency_reached=8)
    points = project(calibrate=run, gpus=4, acceptance_length=3)["calibration"]
    assert [point["batch"] for point in points] == [1, 1, 6, 8]


@pytest.mark.parametrize(
    "record",
    [
        {"head": {"design": {"kind": "medusa", "blocks": 3}}},
        {"head": {"design": {"kind": "dspark", "blocks": 1, "block_size": 4, "first_draft": 1}}},
        {"published": {"format": "dflash", "deepest": 3}},
    ],
)
def test_acceptance_is_flat_beyond_the_deepest_draft_and_no_such_depth_is_recommended(tmp_path, record):
    folder = make_run(tmp_path / "run", {"dspark": 0.95}, depths=(3,)).folder
    assert project(folder, depths="5-12", batch=1)["best_depths"][0]["depth"] > 3
    about = json.loads((folder / "run.json").read_text())
    about["request"]["drafters"][0] |= record
    (folder / "run.json").write_text(json.dumps(about))
    answer = project(
        folder, depths="5-12", batch=1, rollouts=4, out=tmp_path / "charts" if "published" in record else None
    )
    assert len({row["acceptance_length"] for row in answer["results"]}) == 1
    assert not any(row["extrapolated"] for row in answer["results"])
    assert (answer["best_depths"][0]["depth"], answer["best_depths"][0]["at_edge"]) == (3, False)
    assert answer["schedules"][0]["vllm"]["num_speculative_tokens"] == 3
    assert {row["depth"] for row in answer["rollouts"]["results"]} == {0, 3, None}


def test_a_hub_name_is_read_from_its_config_alone(monkeypatch):
    asked = []

    def download(name, allow_patterns, **_):
        asked.append((name, allow_patterns))
        return shutil.copy(FOLDER / "qwen3-8b.json", "config.json") and "."

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    answer = project(model="Qwen/Qwen3-8B", batch=1)
    assert (asked, answer["model"]["name"]) == ([("Qwen/Qwen3-8B", ["config.json"])], "Qwen3-8B")
    assert answer["results"] == project(model="qwen3-8b", batch=1)["results"]
    with pytest.raises(MtpsimError, match="unknown model"):
        project(model="mistyped/config.json")
    assert len(asked) == 1


@pytest.mark.parametrize("has_config", [True, False])
def test_the_draft_model_is_the_one_that_the_run_records(has_config):
    run = make_run("run", {"draft": 0.7, "mtp": 0.6}, prompts=2)
    config = json.loads((FOLDER / "qwen3-0.6b.json").read_bytes())
    run.about["request"]["drafters"][0]["model"] = (
        {"name": "org/small", "config": config} if has_config else {"name": "qwen3-0.6b"}
    )
    options = {"model": "qwen3-8b", "drafter": "draft,mtp", "batch": 1}
    answer = project(run, **options, out="out")
    assert answer["results"] == project(run, **options, draft_model="qwen3-0.6b")["results"]
    assert answer["results"] != project(run, **options, draft_model="qwen3-8b")["results"]
    assert f"a pass of {'small' if has_config else 'qwen3-0.6b'}," in Path("out/drafters.txt").read_text()


def test_every_depth_that_ties_for_the_best_is_named_and_ringed_within_its_range(cli):
    answer = project(batch=1)
    speedups = {row["depth"]: row["speedup"] for row in answer["results"]}
    tied = [depth for depth, speedup in speedups.items() if speedup >= 0.98 * max(speedups.values())]
    (best,) = answer["best_depths"]
    assert 1 < len(tied) < 8
    assert sorted([best["depth"], *best["tied_depths"]]) == tied
    assert f"depths {tied[0]}-{tied[-1]} tie for the best" in cli("project", "--batch", 1)[1]
    axes = plot(answer, "projected_speedup", ax=Figure().subplots())
    assert [list(line.get_xdata()) for line in axes.lines if line.get_label() == "best depth"] == [tied]
    band = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    assert band == {(row["depth"], end) for row in answer["results"] for end in row["speedup_range"]}


def test_plot_draws_a_projection_from_its_answer_or_its_folder():
    answer = project(drafter="mtp,eagle", batch="1,8")
    Path("out").mkdir()
    Path("out/projection.json").write_text(json.dumps(answer))
    for name in PROJECTED_FIGURES:
        assert plot("out", name, ax=Figure().subplots()).has_data()
    axes = plot(answer, "drafters", ax=Figure().subplots())
    assert list(axes.lines[2].get_ydata()) == [row["speedup"] for row in answer["drafters"]["eagle"]["results"][:8]]
    for source, name, options, cause in [
        ("nowhere", "round_time", {}, "drawn from a projection"),
        ({"format": 1}, "round_time", {}, "project again"),
        (answer, "round_time", {"depth": 3}, "takes no depth"),
        (answer, "speedup", {}, "draws projected_speedup"),
        (project(batch=1), "drafters", {}, "needs several drafters"),
    ]:
        with pytest.raises(MtpsimError, match=cause):
            plot(source, name, **options)
