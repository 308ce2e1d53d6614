"""AcceptanceCallback inside real trainers, on tiny models."""

import csv
import json
import random
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from datasets import Dataset
from test_training import learnable  # noqa: F401
from tiny import END, Killed, make_head, make_model, snapshot
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from mtpsim import AcceptanceCallback, Model, MtpsimError, export, load_run, plot, sweep, train, write_report
from mtpsim.heads.store import StoredHead
from mtpsim.results.steps import STEP, step_folders, trainings_among
from mtpsim.rl.online import OnlineHead
from mtpsim.rl.texts import _sequences_in
from mtpsim.training.conversation import ANSWERED, GIVEN

PROMPTS = ["what is it?", "say more", "why not"]
TASKS = [f"task {number}." for number in range(24)]
SWEPT = {"depths": 3, "temperatures": "0,1", "max_new_tokens": 12, "drafter_options": {"other_weights": True}}
QUIET = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_steps": 3, "learning_rate": 3e-3}


@pytest.fixture(scope="module", autouse=True)
def quick_and_offline():
    """The callback collects garbage after each piece of work, which takes a while with so much imported."""
    with patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True), patch("gc.collect"):
        yield


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("policy"), dtype=torch.float32, ends=True, attention_dropout=0.2)


@pytest.fixture(scope="module")
def head(tmp_path_factory, policy):
    return make_head(tmp_path_factory.mktemp("heads") / "head", "mtp", Model(policy))


def callback_for(head, out="out", prompts=PROMPTS, **options):
    usual = {"every": 2, "max_new_tokens": 12, "depth": 3}
    if options.get("online", True):
        usual |= {"online": True, "online_every": 1}
    return AcceptanceCallback(head, prompts, out=out, **usual | options)


def vowels(completions, **_):
    return [float(sum(letter in "aeiou" for letter in str(text))) + random.random() for text in completions]


def grpo(policy, callbacks, folder="policy", tasks=TASKS, **options):
    sizes = {"max_steps": 5, "save_steps": 3, "num_generations": 2, "per_device_train_batch_size": 4}
    config = GRPOConfig(str(folder), max_completion_length=10, bf16=False, **QUIET | sizes | options)
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": task}]} for task in tasks])
    return GRPOTrainer(policy, vowels, config, prompts, callbacks=callbacks)


def plain(policy, callbacks, folder="policy", **options):
    tokenizer = AutoTokenizer.from_pretrained(policy, pad_token="</s>")
    rows = [tokenizer.encode(f"{task} and some text to learn"[:24]) for task in TASKS]
    sizes = {"max_steps": 3, "save_steps": 3, "per_device_train_batch_size": 4}
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return Trainer(
        AutoModelForCausalLM.from_pretrained(policy, dtype=torch.float32),
        TrainingArguments(str(folder), **QUIET | sizes | options),
        train_dataset=examples,
        eval_dataset=examples[:2],
        processing_class=tokenizer,
        callbacks=callbacks,
    )


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_log(self, args, state, control, logs, **_):
        self.heard.append({**logs, "step": state.global_step})


def killer(event, step):
    def die(self, args, state, control, **_):
        if state.global_step == step:
            raise Killed

    return type("Killer", (TrainerCallback,), {event: die})()


def ours(logs):
    return [entry for entry in logs if any(key.startswith("acceptance_length/") for key in entry)]


def outcome(trainer):
    """All that a training leaves, but for its timings and the callback's logs."""
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if entry not in ours(trainer.state.log_history)]
    return {
        "weights": {name: weight.tolist() for name, weight in trainer.model.state_dict().items()},
        "optimiser": [[part.tolist() for part in state.values()] for state in trainer.optimizer.state.values()],
        "random": [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()],  # noqa: NPY002
        "logs": [{key: entry[key] for key in entry if not re.search("time|second", key)} for entry in logs],
        "saved": sorted(path.name for path in Path(trainer.args.output_dir).iterdir()),
    }


def series(folder):
    return {
        step: (load_run(path).results, json.loads((path / STEP).read_text())["entropy"])
        for step, path in step_folders(Path(folder)).items()
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, policy, head):
    folder = tmp_path_factory.mktemp("unbroken")
    listener = Listener()
    trainer = grpo(policy, [listener, callback_for(head, folder / "out")], folder / "policy")
    return folder, outcome(trainer), listener.heard, trainer.state.log_history


def test_grpo_trains_and_logs_bit_for_bit_as_it_would_have(unbroken, policy):
    assert outcome(grpo(policy, [])) == unbroken[1]
    assert [entry["step"] for entry in unbroken[1]["logs"] if "reward" in entry] == [3, 5]


def test_a_plain_trainer_is_not_disturbed_on_the_transformers_runner_or_by_a_drafter_that_draws():
    class Gambler:
        name = "gambler"

        def start(self, context):
            torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002

        def propose(self, context, depth, sampler):
            return []

    policy = make_model(Path("mistral"), layout="gemma", dtype=torch.float32, attention_dropout=0.2)
    head = make_head(Path("head"), "eagle", Model(policy))
    followed = outcome(plain(policy, [callback_for([head, Gambler()], every=3)], "followed"))
    assert followed == outcome(plain(policy, []))
    assert load_run("out/step-3").about["request"]["runner"] == "transformers"
    assert (
        json.loads(Path("followed/checkpoint-3/mtpsim/eagle-head-online/head.json").read_text())["training"]["steps"]
        == 3
    )


def test_every_logger_gets_what_the_runs_hold(unbroken):
    folder, _, heard, history = unbroken
    assert ours(heard) == ours(history)
    assert [entry["step"] for entry in ours(heard)] == list(series(folder / "out")) == [0, 2, 4, 5]
    for entry, (rows, entropy) in zip(ours(heard), series(folder / "out").values(), strict=True):
        lengths = [row["acceptance_length"] for row in rows if row["depth"]]
        keys = [f"acceptance_length/mtp-head{copy}/T{heat}" for heat in (0, 1) for copy in ("", "-online")]
        assert [entry[key] for key in keys] == lengths
        assert entry["policy_entropy/T1"] == entropy[0]["nats"]


@pytest.fixture(scope="module")
def swept(unbroken, head):
    checkpoint = unbroken[0] / "policy" / "checkpoint-5"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("MTPSIM_CACHE", str(unbroken[0] / "cache"))
        monkeypatch.setattr("mtpsim.timing.cost_timer.MOST_LAPS", 5)
        drafters = [head, checkpoint / "mtpsim" / "mtp-head-online"]
        return sweep(drafters, PROMPTS, model=checkpoint, out=unbroken[0] / "swept", **SWEPT)


def test_a_step_is_what_a_sweep_of_its_checkpoint_gives(unbroken, swept):
    checkpoint = unbroken[0] / "policy" / "checkpoint-5"
    step = load_run(unbroken[0] / "out" / "step-5")
    ours, theirs = (
        [[(one.drafts, one.tokens) for one in output.rounds] for output in run.outputs] for run in (step, swept)
    )
    assert ours == theirs
    assert "mtp:mtp-head-online" in {row.drafter for row in swept.rows}  # with no mark of other weights

    module = AutoModelForCausalLM.from_pretrained(checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    entropies = []
    for output in (output for output in step.outputs if output.temperature and not output.depth):
        prompt = tokenizer.encode(output.rendered_prompt, add_special_tokens=False)
        logits = module(torch.tensor([prompt + output.token_ids])).logits[0, len(prompt) - 1 : -1]
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    assert series(unbroken[0] / "out")[5][1][0]["nats"] == pytest.approx(np.mean(entropies), abs=1e-4)


@pytest.mark.parametrize(("event", "step", "abandoned"), [("on_step_end", 5, ["step-4"]), ("on_save", 3, [])])
def test_after_a_kill_the_series_and_the_heads_are_those_of_an_unbroken_run(
    unbroken, policy, head, event, step, abandoned
):
    with pytest.raises(Killed):
        grpo(policy, [killer(event, step), callback_for(head)]).train()
    with pytest.raises(MtpsimError, match=r"other settings \(settings.max_new_tokens is 12 there and 9 here"):
        grpo(policy, [callback_for(head, max_new_tokens=9)]).train(resume_from_checkpoint=True)
    trainer = grpo(policy, [callback_for(head)])
    trainer.train(resume_from_checkpoint=True)
    assert series("out") == series(unbroken[0] / "out")
    assert ours(trainer.state.log_history) == ours(unbroken[3])
    assert [path.name for path in Path("out").glob("abandoned/*/*")] == abandoned
    for file in (
        "checkpoint-3/mtpsim/mtp-head-online/head.safetensors",
        "checkpoint-5/mtpsim/mtp-head-online.safetensors",
    ):
        assert Path("policy", file).read_bytes() == (unbroken[0] / "policy" / file).read_bytes()
    assert sorted(path.name for path in Path("policy").iterdir()) == unbroken[1]["saved"]


def test_another_training_cannot_use_the_folder_but_one_killed_before_any_checkpoint_starts_again(
    unbroken, policy, head
):
    shutil.copytree(unbroken[0] / "out", "taken")
    before = snapshot(Path("taken"))
    with pytest.raises(MtpsimError, match="holds the steps of another training"):
        plain(policy, [callback_for(head, "taken")]).train()

    with pytest.raises(Killed):
        plain(policy, [callback_for("lookup", online=False), killer("on_step_end", 2)]).train()
    plain(policy, [callback_for("lookup", online=False, every=5)]).train()
    assert list(series("out")) == [0, 3]
    assert sorted(path.name for path in Path("out/abandoned/1").iterdir()) == ["step-0", "step-2"]
    with pytest.raises(MtpsimError, match="holds the steps of another training"):
        plain(policy, [callback_for(head, "taken")]).train(resume_from_checkpoint=True)
    assert snapshot(Path("taken")) == before


@pytest.mark.parametrize(("parent", "steps"), [("mtp", 5), ("frozen", 2)])
def test_a_resumed_training_with_another_out_keeps_the_copies_of_the_same_heads(unbroken, policy, parent, steps):
    shutil.copytree(unbroken[0] / "policy" / "checkpoint-3", "policy/checkpoint-3")
    head = make_head(Path("head"), parent, Model(policy))
    grpo(policy, [callback_for(head)]).train(resume_from_checkpoint=True)
    saved = Path("policy/checkpoint-5/mtpsim/mtp-head-online")
    assert json.loads((saved / "head.json").read_text())["training"]["steps"] == steps
    is_unbroken = (saved / "head.safetensors").read_bytes() == (unbroken[0] / saved / "head.safetensors").read_bytes()
    assert is_unbroken == (parent == "mtp")


def test_online_heads_are_kept_if_the_trainer_saves_no_checkpoint(unbroken, policy, head):
    trainer = grpo(policy, [callback_for(head)], save_strategy="no")
    trainer.train()
    trainer.save_model()
    file = "mtp-head-online/head.safetensors"
    expected = (unbroken[0] / "policy/checkpoint-5/mtpsim" / file).read_bytes()
    assert Path("policy/mtpsim-step-5", file).read_bytes() == expected
    stored = StoredHead(Path("policy/mtpsim-step-5", file).parent)
    stored.require_fit(Model(stored.target["name"]))


@pytest.mark.parametrize(
    "saving", [{"save_strategy": "no"}, {"save_strategy": "epoch", "load_best_model_at_end": True}]
)
def test_the_last_step_is_measured_if_an_evaluation_stops_the_training(policy, saving):
    class Stopper(TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            control.should_training_stop = state.epoch == 2
            self.weights = Model(trainer.model, trainer.processing_class).digests.whole

    stopper = Stopper()
    options = {"max_steps": 9, "per_device_train_batch_size": 12, "greater_is_better": True}
    callbacks = [callback_for("lookup", online=False, every=50), stopper]
    trainer = plain(policy, callbacks, eval_strategy="epoch", **options | saving)
    trainer.train()
    assert list(series("out")) == [0, 4]
    assert load_run("out/step-4").about["request"]["model"]["weights"] == stopper.weights


def test_a_step_with_no_text_for_the_online_heads_is_reported(policy, head, caplog):
    plain(policy, [callback_for(head, prompts=["task"])], max_steps=1).train()
    assert "Step 1 has no text that the online heads can train on" in caplog.text


def test_online_heads_learn_from_the_rollouts_and_never_from_a_measured_prompt(policy, head, monkeypatch, caplog):
    seen = []
    rollouts = []
    monkeypatch.setattr(OnlineHead, "train_on", lambda self, conversations, policy: seen.extend(conversations))
    trainer = grpo(policy, [callback_for(head, prompts=["task 1."])], tasks=TASKS[:2], max_steps=1)

    def remember(prompts, completion_ids, **_):
        rollouts.extend(ids for prompt, ids in zip(prompts, completion_ids, strict=True) if "0" in str(prompt))
        return [0.0] * len(prompts)

    trainer.reward_funcs[0] = remember
    trainer.train()
    assert len(rollouts) == 2
    assert sorted(talk.tokens[talk.roles != GIVEN].tolist() for talk in seen) == sorted(rollouts)
    assert "trains on some of the measured prompts" in caplog.text


@pytest.mark.parametrize(("own", "top_p"), [({}, 0.8), ({"top_p": 1}, 1)])
def test_the_policy_is_sampled_as_in_its_rollouts(policy, caplog, own, top_p):
    sampling = {"top_p": 0.8, "top_k": 7, "min_p": 0.01, "generation_kwargs": {"temperature": 0.5}}
    callback = callback_for("lookup", online=False, **own)
    grpo(policy, [callback], max_steps=1, chat_template_kwargs={"enable_thinking": False}, **sampling).train()
    settings = load_run("out/step-1").about["request"]["settings"]
    assert (settings["temperatures"], settings["top_p"], settings["top_k"]) == ([0, 0.5], top_p, 7)
    assert settings["template_kwargs"] == {"enable_thinking": False}
    assert "measures without the rollouts' min_p." in caplog.text


def test_padded_and_packed_rows_come_apart():
    ids = torch.tensor([[END, 5, 6, 7, 8, END]])
    labels = torch.tensor([[-100, -100, -100, 7, 8, -100]])
    padded = {"input_ids": ids, "labels": labels, "attention_mask": torch.tensor([[0, 1, 1, 1, 1, 0]])}
    assert list(_sequences_in(padded)) == [([5, 6, 7, 8], bytes([GIVEN, GIVEN, ANSWERED, ANSWERED]))]
    packed = {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    roles = bytes([GIVEN, ANSWERED, ANSWERED])
    assert list(_sequences_in(packed)) == [([END, 5, 6], roles), ([7, 8, END], roles)]


def test_an_online_head_overtakes_the_frozen_one_and_export_takes_it(learnable):  # noqa: F811
    train("eagle3", "head", model=learnable, tokens=2000, epochs=1)
    callback = callback_for("head", every=8, learning_rate=0.01, max_new_tokens=32, temperatures=1)
    plain(learnable.name, [callback], max_steps=8, save_steps=8, per_device_train_batch_size=24).train()
    (_, frozen, online), (_, frozen_later, online_later) = (
        [row["acceptance_length"] for row in rows] for rows, _ in series("out").values()
    )
    assert online == frozen
    assert online_later > frozen_later + 0.3
    assert "checkpoint-8" in export("policy/checkpoint-8/mtpsim/eagle3-head-online", "served")["commands"]["vLLM"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every is 0"),
        ({"evry": 5}, "takes no evry; give every"),
        ({"head": "nothing"}, "unknown drafter"),
        ({"head": []}, "has no drafters"),
        ({"prompts": []}, "has no prompts"),
        ({"temperatures": -1}, "positive number"),
        ({"learning_rate": 2}, "between 0 and 1"),
        ({"online": False, "online_every": 2}, "add online=True"),
        ({"top_p": 2}, "top-p is 2"),
        ({"out": "."}, "holds other files"),
    ],
)
def test_bad_arguments_fail_at_construction(options, message):
    Path("notes.txt").touch()
    with pytest.raises(MtpsimError, match=message):
        callback_for(**{"head": "lookup"} | options)


def test_what_depends_on_the_trainer_fails_before_its_first_step(policy, head):
    def refusal(*callbacks, change=lambda trainer: None):
        trainer = plain(policy, list(callbacks))
        change(trainer)
        with pytest.raises(MtpsimError) as error:
            trainer.train()
        assert (trainer.state.global_step, Path("out").exists()) == (0, False)
        return str(error.value)

    assert "none of the drafters is one" in refusal(callback_for("lookup"))
    assert "other shapes" in refusal(callback_for("mtp"))
    assert "too long" in refusal(callback_for(head, prompts=["a" * 600]))
    assert "takes one" in refusal(callback_for(head), callback_for(head, "other"))
    assert "processing_class" in refusal(
        callback_for(head), change=lambda trainer: setattr(trainer, "processing_class", None)
    )
    as_zero_3 = lambda trainer: setattr(trainer.model.lm_head.weight, "ds_id", 0)  # noqa: E731
    assert "sharded; run `mtpsim sweep`" in refusal(callback_for(head), change=as_zero_3)


def test_only_the_main_process_writes(policy, head):
    trainer = plain(policy, [callback_for(head)])
    trainer.is_world_process_zero = lambda: False
    trainer.train()
    assert [path for path in Path().rglob("*") if "out" in path.parts or "mtpsim" in path.name] == []


def test_a_later_fault_leaves_a_gap_and_spares_the_training(policy, caplog):
    class FullDisk(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            Path("out/step-2.partial").touch()

    plain(policy, [FullDisk(), callback_for("lookup", online=False)]).train()
    assert list(series("out")) == [0, 3]
    assert "gave up measuring at step 2" in caplog.text


def drawn(report):
    with (report / "data" / "training.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return sorted((int(row["step"]), float(row["temperature"]), float(row["acceptance_length"])) for row in rows)


def run_of(unbroken, model, folder, dtype=None, **settings):
    """A copy of one step, as if it were a sweep of a saved model."""
    folder = Path(shutil.copytree(unbroken[0] / "out" / "step-0", folder))
    (folder / STEP).unlink()
    about = json.loads((folder / "run.json").read_text())
    about["request"]["model"] |= {"name": model, "dtype": dtype}
    about["request"]["settings"] |= settings
    (folder / "run.json").write_text(json.dumps(about))
    return load_run(folder)


def test_saved_checkpoints_draw_as_the_callbacks_folder_does(unbroken, swept, policy, head):
    sweep([head], PROMPTS, model=policy, out="step-0", **SWEPT)
    only = {"figures": "training", "formats": "svg"}
    saved = drawn(write_report([swept, "step-0"], "saved", **only))
    followed = drawn(write_report(unbroken[0] / "out", "followed", drafters="mtp:head", **only))
    assert len(followed) == 8
    assert saved == [row for row in followed if row[0] in (0, 5)]
    caption = Path("saved/captions/training.txt").read_text(encoding="utf-8")
    assert f"{Path(policy).name}, 3 prompts" in caption  # the model that it set out from, and no one checkpoint


def test_the_key_tells_the_entropies_of_two_trainings_apart(unbroken):
    folders = [shutil.copytree(unbroken[0] / "out", name) for name in ("first", "second")]
    report = write_report(folders, "both", labels="a,b", figures="training", formats="svg")
    key = re.findall(r">([^<>]+ \([ab]\))<", (report / "figures" / "training.svg").read_text(encoding="utf-8"))
    heads = [f"mtp:head {kind} ({label})" for label in "ab" for kind in ("frozen", "online")]
    assert key == [*heads, "entropy (a)", "entropy (b)"]


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["a/global_step_20/actor/huggingface", "a/global_step_3/actor/huggingface"], [[3, 20]]),
        (["hf/iter_0000009", "hf/iter_0000019"], [[9, 19]]),
        (["a/checkpoint-1", "b/checkpoint-1", "a/checkpoint-2", "b/checkpoint-4"], [[1, 2], [1, 4]]),
        (["a/checkpoint-1", "b/checkpoint-2"], []),
        (["writer-7", "writer-13"], []),
    ],
)
def test_checkpoints_are_known_by_their_paths(unbroken, models, expected):
    runs = [run_of(unbroken, name, f"run{index}") for index, name in enumerate(models)]
    assert [[point.step for point in points] for points in trainings_among(runs).values()] == expected


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ({"step-0": "sft/checkpoint-500", "1": "rl/checkpoint-1"}, [["step-0", "1"]]),
        (
            {"a/step-0": "small", "a/1": "one/checkpoint-1", "b/step-0": "large", "b/1": "two/checkpoint-1"},
            [["a/step-0", "a/1"], ["b/step-0", "b/1"]],
        ),
        ({"a-step-0": "small", "b-step-0": "large", "1": "rl/checkpoint-1", "2": "rl/checkpoint-2"}, [["1", "2"]]),
    ],
)
def test_a_training_sets_out_from_its_own_model(unbroken, models, expected):
    trainings = trainings_among(run_of(unbroken, model, folder) for folder, model in models.items())
    folders = [[point.run.folder.resolve().relative_to(Path.cwd()) for point in line] for line in trainings.values()]
    assert folders == [list(map(Path, line)) for line in expected]


@pytest.mark.parametrize("change", [{"template_kwargs": {"enable_thinking": False}}, {"seed": 1}, {"dtype": "int4"}])
def test_a_step_that_ran_in_another_way_is_left_out_with_a_warning(unbroken, caplog, change):
    runs = [run_of(unbroken, f"checkpoint-{step}", f"run{step}") for step in (1, 2)]
    runs.append(run_of(unbroken, "checkpoint-3", "odd", **change))
    assert {row[0] for row in drawn(write_report(runs, "report", figures="training", formats="svg"))} == {1, 2}
    assert re.search(r"leaves out \S*odd\.", caplog.text)


def test_a_step_of_few_rounds_is_not_drawn(policy):
    plain(policy, [callback_for("lookup", online=False, max_new_tokens=4, temperatures=0)], max_steps=1).train()
    assert np.isnan(plot("out", "training").lines[0].get_ydata()).tolist() == [True, True]


def test_the_example_in_the_docs(policy, head):
    page = (Path(__file__).parent.parent / "docs" / "rl.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(example.splitlines()) < 30
    example = re.sub(r"(?m)^MODEL = .*", lambda _: f"MODEL = {policy!r}", example)
    exec(re.sub(r"(?m)^HEAD = .*", lambda _: f"HEAD = {str(head)!r}", example), {})
    assert {row[0] for row in drawn(Path("acceptance/report"))} == {0, 5, 10}
    assert "mtp:head frozen" in Path("acceptance/report/figures/training.svg").read_text(encoding="utf-8")
