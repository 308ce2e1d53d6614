"""--dtype on the tuned runner, through the commands. tests/test_rounded.py has its arithmetic."""

import json

import pytest
from tiny import make_model

import mtpsim
from mtpsim import Model, MtpsimError
from mtpsim.checking import precision
from mtpsim.targets.cpu.runner import TunedRunner

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = ["why is it so?", "count to 9."]
ROUNDED = ("bfloat16", "int8", "int4")


@pytest.mark.parametrize("dtype", ROUNDED)
def test_check_passes_with_the_stored_models_heads(dtype, model_folder, small_folder, heads):
    target = Model(model_folder, dtype=dtype)
    drafters = [heads["mtp"], heads["eagle"], "draft"]
    answer = mtpsim.check(drafters, PROMPTS[:1], model=target, draft_model=small_folder, max_new_tokens=12, samples=4)
    assert (answer["passed"], answer["runner"], answer["model"]["dtype"]) == (True, "tuned", dtype)
    assert precision.NAME in [outcome["check"] for outcome in answer["checks"]]
    assert not any("other weights" in str(outcome["drafter"]) for outcome in answer["checks"])


def test_check_fails_a_precision_that_loses_the_model(model_folder):
    target = Model(model_folder, dtype="int4")
    assert isinstance(target.runner, TunedRunner)
    target.runner.blocks.reverse()
    checks = mtpsim.check([], PROMPTS[:1], model=target, max_new_tokens=12, samples=1)["checks"]
    assert [outcome["check"] for outcome in checks if outcome["status"] == "failed"] == [precision.NAME]


def test_no_precision_replays_anothers_records(model_folder):
    digests = set()
    confidences = set()
    for dtype in ("float32", *ROUNDED):
        asked = {"model": Model(model_folder, dtype=dtype), "max_new_tokens": 8}
        swept = mtpsim.sweep(["lookup"], PROMPTS[:1], depths=1, **asked)
        assert swept.outputs[0].token_ids == mtpsim.generate(PROMPTS[0], "plain", **asked).token_ids
        digests.add(swept.about["request"]["model"]["digest"])
        confidences.add(tuple(swept.outputs[0].confidence))
    digests.add(Model(model_folder, dtype="bfloat16", runner="transformers").identity["digest"])
    assert (len(digests), len(confidences)) == (5, 4)


def test_a_draft_model_follows_the_dtype_and_batches_stay_lossless(model_folder, small_folder, heads):
    run = mtpsim.compare(
        ["draft", "draft-int8", heads["mtp"]],
        PROMPTS,
        model=Model(model_folder, dtype="int4"),
        draft_model=small_folder,
        batch=[1, 2],
        max_new_tokens=8,
    )
    _, draft, draft_int8, _ = run.about["request"]["drafters"]
    assert (draft["model"]["dtype"], draft_int8["model"].get("dtype")) == ("int4", None)
    assert len({(output.prompt, tuple(output.token_ids)) for output in run.outputs}) == len(PROMPTS)


def test_commands_run_and_name_the_precision(cli, model_folder, heads, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in PROMPTS))
    shared = ["--model", model_folder, "--dtype", "int8", "--drafters", heads["mtp"]]
    decoding = ["--prompts", "prompts.jsonl", "--max-new-tokens", 8]
    for command in (
        ["compare", *decoding, "--fastest", "--out", "run"],
        ["score", "run", "--depths", 2],
        ["bench", *decoding, "--laps", 1, "--context", 16, "--long-context", 0],
    ):
        status, printed, error = cli(*command, *shared)
        assert not status, error
        assert "int8" in printed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int8", "runner": "transformers"}, "leave out it or --runner transformers"),
        ({"dtype": "int4", "device_map": "auto"}, "leave out it or --device-map"),
        ({"dtype": "float16", "runner": "tuned"}, "takes no --dtype float16"),
    ],
)
def test_flags_that_exclude_each_other_are_refused(options, cause):
    with pytest.raises(MtpsimError, match=cause):
        Model("anything", **options)


def test_another_family_keeps_bfloat16_and_is_refused_int8(tmp_path):
    folder = make_model(tmp_path / "gpt2", layout="gpt2")
    narrow = Model(folder, dtype="bfloat16")
    assert (narrow.runner_name, str(narrow.dtype), narrow.dtype_name) == ("transformers", "torch.bfloat16", "bfloat16")
    with pytest.raises(MtpsimError, match=r"--dtype int8 needs the tuned runner, .* its layout is gpt2"):
        mtpsim.generate("a", "plain", model=Model(folder, dtype="int8"))


def test_a_quantised_model_is_not_run_a_layer_at_a_time(model_folder):
    with pytest.raises(MtpsimError, match="runs a layer at a time; give"):
        mtpsim.score([{"prompt": "a", "answer": "b"}], [], model=Model(model_folder, dtype="int8"), max_memory="1MB")
