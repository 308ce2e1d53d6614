import json
import os
import shutil
import signal
from collections import Counter, namedtuple
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import Killed, build_drafters, kill_at, make_model, snapshot

from mtpsim import Model, MtpsimError, generate, train
from mtpsim.api import train as job
from mtpsim.engine.answer import Prefill
from mtpsim.heads import products
from mtpsim.heads.options import Options
from mtpsim.heads.store import StoredHead
from mtpsim.settings import CORPUS_MIX, Settings
from mtpsim.training import corpus as corpus_module
from mtpsim.training import display, loop, spec
from mtpsim.training import folder as folder_module
from mtpsim.training.budget import Budget
from mtpsim.training.checkpoint import HeadProgress, Progress, load_checkpoint, trained_text
from mtpsim.training.conversation import Text
from mtpsim.training.corpus import Corpus
from mtpsim.training.learner import Learner
from mtpsim.training.pool import Pool
from mtpsim.training.recipe import Recipe

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(
        spec, "Recipe", lambda: Recipe(batch_tokens=256, learning_rate=0.01, draft_vocabulary=35, average_from=5)
    )


@pytest.fixture(scope="module")
def learnable(tmp_path_factory):
    """Its next token depends mostly on its last, and sharply."""
    folder = make_model(tmp_path_factory.mktemp("learnable"), initializer_range=0.04)
    weights = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
    weights["model.embed_tokens.weight"] *= 8
    weights["lm_head.weight"] *= 12
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    return Model(folder)


@pytest.mark.parametrize(("kind", "least"), [("mtp", 3), ("eagle", 3), ("medusa", 1.5)])
def test_a_trained_head_drafts_well_and_as_well_as_training_said(learnable, tmp_path, kind, least):
    record = train(kind, "head", model=learnable, tokens=15_000, epochs=2)
    assert sorted(path.name for path in (tmp_path / "head").glob("[!.]*")) == [
        "curve.csv",
        "curve.png",
        "head.json",
        "head.safetensors",
        "text.jsonl",
    ]
    assert record["training"]["tokens"] == 2 * record["data"]["tokens"]
    assert generate("hello", "head", model=learnable).acceptance_length > least

    (drafter,), tokens, rounds = build_drafters(["head"], learnable), Counter(), Counter()
    for prompt in Corpus(learnable).held_out(record["data"]["held_out_prompts"]):
        answer = Prefill(learnable, prompt.tokens, 128).decode(drafter, Settings(max_new_tokens=128))
        tokens[prompt.kind] += len(answer.token_ids) - 1
        rounds[prompt.kind] += len(answer.rounds)
    assert record["held_out_acceptance_length"] == pytest.approx(tokens.total() / rounds.total())
    assert record["held_out_by_kind"] == pytest.approx({kind: tokens[kind] / rounds[kind] for kind in rounds})


def test_a_continued_head_starts_where_its_parent_stopped_and_leaves_it_alone(learnable, tmp_path, monkeypatch):
    monkeypatch.setattr("mtpsim.heads.mtp.start.fit_for_copying", lambda *_: None)  # it would leave nothing to learn
    options = {"model": learnable, "tokens": 4000, "epochs": 1, "learning_rate": 0.001}  # so would a faster rate
    parent = train("eagle", "parent", **options)
    before, options = snapshot(tmp_path / "parent"), options | {"seed": 1}
    child, fresh = train(None, "child", from_head="parent", **options), train("eagle", "fresh", **options)
    assert (child["design"], child["continued_from"]["sha256"]) == (parent["design"], parent["sha256"])
    assert child["held_out_acceptance_length"] > child["continued_from"]["held_out_acceptance_length"]
    assert child["held_out_acceptance_length"] > fresh["held_out_acceptance_length"]
    with pytest.raises(MtpsimError, match="another --out"):
        train(None, "parent", from_head="parent", **options)
    assert snapshot(tmp_path / "parent") == before


def test_every_continuation_has_a_low_rate_and_only_a_long_one_starts_with_single_steps(model):
    first = train("mtp", "first", model=model, tokens=2000, epochs=2)
    brief = train(None, "brief", model=model, from_head="first", tokens=2000, epochs=1)
    second = train(None, "second", model=model, from_head="brief", tokens=2000, epochs=3)
    long = train(None, "long", model=model, from_head="brief", tokens=2000, epochs=6)
    low = first["recipe"] | {"learning_rate": first["recipe"]["learning_rate"] / 4}
    assert brief["recipe"] == second["recipe"] == low | {"unroll_from": 0, "warm_up": 0.1}
    assert long["recipe"] == low


def test_a_long_training_has_larger_batches_and_a_lower_rate_unless_the_clock_may_cut_it_short(model):
    budgets = [(500_000, 3, None), (2_000_000, 4, None), (10**9, 4, None), (4_000_000, 4, 10)]
    recipes = [spec.head_specs("mtp", None, Options(), Budget.of(*budget), model)[0].recipe for budget in budgets]
    assert [recipe.batch_tokens for recipe in recipes] == [256, 362, 1024, 256]
    assert [recipe.learning_rate for recipe in recipes] == [0.01, 0.005, 0.0025, 0.01]


@pytest.mark.parametrize("kind", ["mtp", "eagle", "medusa", "eagle3"])
def test_the_stored_head_is_the_weighted_mean_of_the_heads_along_the_way(model, monkeypatch, kind):
    monkeypatch.setattr(spec, "Recipe", lambda: Recipe(batch_tokens=256, learning_rate=0.03, average_from=3))
    heads, real = [], Learner.step

    def step(self, *arguments):
        real(self, *arguments)
        heads.append({name: weight.detach().clone() for name, weight in self.head.named_parameters()})

    monkeypatch.setattr(Learner, "step", step)
    train(kind, "head", model=model, tokens=3000, epochs=1)
    shares = torch.tensor([n * (n + 1.0) for n in range(1, len(heads) - 2)])
    off_the_mean, off_the_last = 0, 0
    for name, stored in StoredHead(Path("head")).module().named_parameters():
        mean = sum(share * head[name] for share, head in zip(shares / shares.sum(), heads[3:], strict=True))
        assert (stored - mean).abs().max() <= mean.abs().max() / 200  # int8's rounding
        off_the_mean += (stored - mean).abs().sum()
        off_the_last += (stored - heads[-1][name]).abs().sum()
    assert off_the_last > 3 * off_the_mean


def test_heads_that_train_together_are_those_that_train_alone(model, cli):
    status, out, _ = cli("train", "--drafter", "mtp,eagle", "--model", model.name, "--out", "both", "--tokens", 4000)
    assert (status, "eagle head in both/eagle" in out) == (0, True)
    together = train("mtp,eagle", "both", model=model, tokens=4000)["heads"]
    mtp, eagle = (train(kind, kind, model=model, tokens=4000) for kind in ("mtp", "eagle"))
    assert [mtp["sha256"], eagle["sha256"]] == [together["mtp"]["sha256"], together["eagle"]["sha256"]]
    assert mtp["data"] == eagle["data"] == together["mtp"]["data"]
    assert mtp["parameters"] == pytest.approx(eagle["parameters"], rel=0.06)


def test_heads_go_on_from_a_finished_folder_with_text_that_is_new(model):
    first = train("mtp,eagle", "first", model=model, tokens=2000, epochs=1)["heads"]
    shutil.rmtree("cache")
    second = train(None, "second", from_head="first", model=model, tokens=2000, epochs=1)["heads"]
    assert {kind: head["continued_from"]["sha256"] for kind, head in second.items()} == {
        kind: head["sha256"] for kind, head in first.items()
    }
    lines = Path("first/text.jsonl").read_text() + Path("second/text.jsonl").read_text()
    indices = [json.loads(line)["index"] for line in lines.splitlines()]
    assert indices == list(range(second["mtp"]["data"]["next_index"]))
    assert train("eagle", "one", from_head="first", model=model, tokens=2000, epochs=1)["design"]["kind"] == "eagle"


@pytest.fixture
def small_pool(model, monkeypatch):
    """It holds 3,000 tokens, and every step is saved."""
    monkeypatch.setattr(Corpus, "pool_tokens", 3000)
    monkeypatch.setattr(corpus_module, "WIDEST_BATCH", 2)
    monkeypatch.setattr(loop, "START_TOKENS", 1000)
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)


def test_the_disk_stays_flat_and_each_conversation_gets_its_epochs(model, small_pool, monkeypatch):
    seen, kept, real = Counter(), [], Learner.step

    def step(self, conversations, *arguments):
        seen.update(tuple(talk.tokens.tolist()) for talk in conversations)
        kept.append(len(list(Path("cache").glob("corpora/*/states-*/*-*"))))
        return real(self, conversations, *arguments)

    monkeypatch.setattr(Learner, "step", step)
    record = train("medusa", "head", model=model, tokens=25_000, epochs=2)
    assert seen == Counter(2 * [tuple(tokens) for tokens in trained_text(Path("head"))])
    assert max(kept) < record["data"]["conversations"] / 4
    held_out = [tuple(prompt.tokens) for prompt in Corpus(model).held_out(record["data"]["held_out_prompts"])]
    assert not any(tokens[: len(prompt)] == prompt for tokens in seen for prompt in held_out)


def test_training_goes_on_from_its_folder_alone(model, small_pool, monkeypatch):
    options = {"model": model, "tokens": 6000, "epochs": 2}
    kill_at(monkeypatch, Learner, "step", call=14)
    with pytest.raises(Killed):
        train("mtp", "killed", **options)
    before = list(trained_text(Path("killed")))
    shutil.rmtree("cache")
    with Path("killed/text.jsonl").open("a") as file:
        file.write('{"format": 1, "tok')
    record = train("mtp", shutil.move("killed", "moved"), **options)
    after = list(trained_text(Path("moved")))
    assert (after[: len(before)], len(after)) == (before, record["data"]["conversations"])
    assert record["training"]["tokens"] == 2 * sum(map(len, after)) >= 12_000


@pytest.mark.parametrize("tokens", [2000, 14_000], ids=["finished early", "extended"])
def test_the_end_of_an_unfinished_training_can_move(model, small_pool, monkeypatch, tokens):
    levels, real = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *arguments: levels.append(arguments[-1]) or real(*arguments))
    kill_at(monkeypatch, Learner, "step", call=12)
    with pytest.raises(Killed):
        train("medusa", "head", model=model, tokens=9000, epochs=2)
    with pytest.raises(MtpsimError, match="another --out"):
        train("medusa", "head", model=model, tokens=9000, epochs=3)
    record = train("medusa", "head", model=model, tokens=tokens, epochs=2)
    assert len(levels) == record["training"]["steps"]  # none was done twice
    assert (record["data"]["tokens"] >= 14_000) if tokens > 9000 else (record["data"]["tokens"] < 7000)
    assert levels[3:] == sorted(levels[3:], reverse=True)
    assert (levels[10], levels[-1] < 0.35) == (1, True)


def test_prompts_that_the_budget_leaves_out_are_counted(model, caplog):
    record = train("mtp", "head", model=model, prompts=[f"{n}?" for n in range(100)], tokens=2000, epochs=1)
    assert 0 < record["data"]["own_prompts"] < 100
    assert f"covers {record['data']['own_prompts']} of your 100 prompts" in caplog.text


def test_killed_training_goes_on_to_the_same_weights(model, monkeypatch, caplog):
    options = {"model": model, "tokens": 5000, "epochs": 3}
    whole = train("eagle", "whole", **options)
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    kill_at(monkeypatch, Learner, "step", call=12)
    with pytest.raises(Killed):
        train("eagle", "killed", **options)
    with pytest.raises(MtpsimError, match="another --out"):
        train("mtp", "killed", **options)
    resumed = train("eagle", "killed", **options)
    assert "Going on from step 11" in caplog.text
    assert (resumed["sha256"], resumed["training"]["curve"]) == (whole["sha256"], whole["training"]["curve"])


def test_a_finished_head_is_never_overwritten(model, tmp_path):
    first = train("mtp", "head", model=model, tokens=2000, epochs=1)
    written = (tmp_path / "head/head.safetensors").stat().st_mtime_ns
    assert train("mtp", "head", model=model, tokens=2000, epochs=1) == first
    with pytest.raises(MtpsimError, match="another --out"):
        train("mtp", "head", model=model, tokens=2000, epochs=2)
    assert (tmp_path / "head/head.safetensors").stat().st_mtime_ns == written


def test_minutes_stop_the_corpus_and_the_training(model, monkeypatch):
    """On a clock that moves a tenth of a second whenever it is read."""
    ticks = []
    clock = namedtuple("Clock", "monotonic")(lambda: ticks.append(1) or len(ticks) / 10)
    for module in (job, loop, corpus_module):
        monkeypatch.setattr(module, "time", clock)
    record = train("mtp", "head", model=model, minutes=2, epochs=1000)
    assert 500 < record["data"]["tokens"] < record["request"]["tokens"] / 2
    assert 0.9 * 120 < len(ticks) / 10 <= 120


def test_a_full_disk_is_named_before_any_work(model, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10**8))
    with pytest.raises(MtpsimError, match=r"needs 0\.\d GB and its disk has 0\.1 GB free; lower --tokens"):
        train("mtp", "head", model=model, tokens=10**6)
    assert [*tmp_path.glob("head"), *tmp_path.glob("cache/corpora")] == []


@pytest.mark.parametrize("kind", ["mtp", "eagle"])
def test_the_command_trains_for_a_model_without_rotary_positions_or_template(cli, tmp_path, kind):
    folder = make_model(tmp_path / "gpt2", layout="gpt2", template=None, max_position_embeddings=128)
    status, out, err = cli("train", "--drafter", kind, "--model", folder, "--out", "h", "--tokens", 2000, "--json")
    assert (status, json.loads(out)["design"]["kind"]) == (0, kind)
    assert "held-out acceptance length" in err
    assert generate("abc", "h", model=folder, max_new_tokens=20).rounds[0].drafts


@pytest.mark.parametrize("precision", products.PRODUCTS)
def test_every_kind_of_product_gives_torchs_gradients(monkeypatch, precision):
    monkeypatch.setattr(products, "precision", lambda device: precision)
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 33, generator=generator, requires_grad=True) for rows in (21, 50))
    ours, theirs = (torch.autograd.grad(y.square().sum(), (x, w)) for y in (products.linear(x, w), x @ w.T))
    assert all(
        (a - b).norm() < (0.02 if precision == "int8" else 0.01) * b.norm() for a, b in zip(ours, theirs, strict=True)
    )


@pytest.mark.parametrize(
    ("options", "design"),
    [
        ({"cache": "last", "loss": "kl"}, {"reads": [[2, 0], [2, 1]], "cache": "target"}),
        ({"cache": "frozen", "attention_top_k": 8, "reuse_indices": True}, {"cache": "frozen", "reuse_indices": True}),
        ({"cache": "growing", "attention_top_k": 8, "loss": "acceptance"}, {"cache": "growing", "attention_top_k": 8}),
        ({"blocks": 2, "inputs": "chosen", "steps": 4}, {"blocks": 2}),
    ],
)
def test_each_option_gives_its_design_and_a_head_that_drafts_well(learnable, options, design):
    record = train("mtp", "head", model=learnable, tokens=8000, epochs=1, **options)
    assert record["design"] == record["design"] | design
    assert (record["recipe"]["loss"], record["recipe"]["unrolled_steps"]) == (
        options.get("loss", "regression"),
        options.get("steps", 3),
    )
    assert generate("hello", "head", model=learnable, max_new_tokens=60).acceptance_length > 2.5
    with pytest.raises(MtpsimError, match="another --out"):
        train(
            "mtp", "head", model=learnable, tokens=8000, epochs=1, **options | {"inputs": "last", "learning_rate": 0.1}
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cache", "own"], "choose from chosen, last, frozen, growing"),
        (["--loss", "tv"], "choose from regression, kl, l1, acceptance"),
        (["--drafter", "eagle", "--cache", "last"], "give --drafter mtp"),
        (["--cache", "frozen", "--blocks", 2], "needs the target's cache"),
        (["--blocks", 4, "--steps", 2], "give 4 or more"),
        (["--reuse-indices"], "give --attention-top-k too"),
        (["--attention-top-k", -1], "give a whole number"),
        (["--learning-rate", "nan"], "between 0 and 1"),
        (["--drafter", "medusa", "--cache", "last"], "no use for --cache"),
        (["--drafter", "medusa", "--steps", 5], "no use for --steps"),
        (["--from", "mtp", "--blocks", 2], "leave out one of them"),
        (["--drafter", "mtp,mtp"], "of one kind"),
        (["--from", "mtp", "--drafter", "mtp,eagle"], "cannot become eagle"),
        (["--text", "nowhere"], "cannot read nowhere"),
        (["--mix", "document=5"], "give them with --text"),
        (["--mix", "prompts:code=5"], "give them with --prompts"),
        (["--mix", "maths=80"], "choose from chat, fact"),
        *((["--mix", mix], "as in math=80") for mix in ("math", "math=-1", "math=0.5", "math=80,", "")),
        (["--mix", ",".join(f"{kind}=0" for kind in CORPUS_MIX)], "a weight above 0"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_any_work(cli, tmp_path, no_long_work, flags, message):
    status, _, err = cli("train", "--out", "h", *flags)
    assert (status, message in err, err.count("\n")) == (1, True, 1)
    assert list(tmp_path.iterdir()) == []


def test_a_head_that_reads_other_parts_than_the_corpus_holds_can_be_continued(model, heads):
    options = {"model": model, "tokens": 2000, "epochs": 1}
    usual = train("mtp", "usual", **options)
    child = train(None, "child", from_head=heads["blocks"], attention_top_k=4, **options)
    assert child["design"] == StoredHead(heads["blocks"]).record["design"] | {
        "attention_top_k": 4,
        "vocabulary_size": 35,
    }
    assert child["design"]["reads"] != usual["design"]["reads"]


def test_seeds_can_share_a_corpus(model):
    first, second = (
        train("mtp", f"{seed}", model=model, tokens=2000, epochs=1, seed=seed, corpus_seed=0) for seed in (0, 1)
    )
    assert first["data"] == second["data"]
    assert first["sha256"] != second["sha256"]


def test_another_mix_is_another_corpus_and_is_recorded(model):
    usual, same, other = (
        train("mtp", name, model=model, tokens=2000, epochs=1, mix=mix)
        for name, mix in (("usual", None), ("same", "math=20"), ("other", "math=80,passage=0"))
    )
    assert usual["data"] == same["data"]
    assert other["data"]["mix"] == usual["data"]["mix"] | {"math": 80, "passage": 0}
    assert other["data"]["text"] != usual["data"]["text"]


def test_ctrl_c_leaves_a_checkpoint_of_whole_steps_and_a_hint(model, monkeypatch, caplog):
    options, real = {"model": model, "tokens": 3000, "epochs": 2}, loop.Trainer._step
    whole = train("mtp", "whole", **options)

    def step(self, *arguments):
        if self.progress.steps == 4:
            os.kill(os.getpid(), signal.SIGINT)
        return real(self, *arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts out ignoring it
    monkeypatch.setattr(loop.Trainer, "_step", step)
    with pytest.raises(KeyboardInterrupt):
        train("mtp", "stopped", **options)
    assert "same command with --out stopped" in caplog.text
    assert train("mtp", "stopped", **options)["sha256"] == whole["sha256"]
    assert "Going on from step 5" in caplog.text


def test_documents_are_trained_on_and_judged_by(model, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text(f"the tide of {number} comes in. " * 30)
    record = train("mtp", "head", model=model, text="0.txt,1.txt,2.txt", mix="document=900", tokens=4000, epochs=1)
    text = " ".join(model.tokenizer.decode(tokens) for tokens in trained_text(Path("head")))
    assert [f"tide of {number} comes" in text for number in range(3)].count(True) == 2
    assert "document" in record["held_out_by_kind"]


def test_the_time_left_to_write_counts_neither_earlier_work_nor_cached_text(model, monkeypatch, capsys):
    corpus, pool = Corpus(model), Pool(size=10**6, epochs=1, seed=0, next_index=0)
    progress = Progress(pool=pool, held_out=[], heads={"mtp": HeadProgress(recipe=Recipe())})
    with display.Display(progress, corpus, Budget.of(100_000, 1, None), shown=True):
        pool.tokens = 38_000  # from the cache
        for seconds, written in [(1200, 500), (1220, 2500)]:  # 100 tokens a second, after 20 minutes of other work
            monkeypatch.setattr(display, "monotonic", lambda seconds=seconds: seconds)
            pool.tokens, corpus.tokens_written = 38_000 + written, written
            corpus.on_pass()
    assert "40,500 tokens written, 0 trained, about 09:55 of writing left" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("begun", "changed", "epochs"),
    [({}, {"minutes": 0.01}, 3), ({"minutes": 100}, {"tokens": 2000}, 8)],
    ids=["minutes are added", "tokens take their place"],
)
def test_a_training_with_default_epochs_can_be_finished_early(model, small_pool, monkeypatch, begun, changed, epochs):
    monkeypatch.setattr("mtpsim.training.budget.MOST_HELD_OUT", 2)
    kill_at(monkeypatch, Learner, "step", call=3)
    with pytest.raises(Killed):
        train("medusa", "head", model=model, **begun)
    record = train("medusa", "head", model=model, **changed)
    assert record["request"]["epochs"] == epochs
    assert record["data"]["tokens"] < 10_000
    assert train("medusa", "head", model=model, **changed) == record


def test_a_head_with_chosen_epochs_is_not_taken_for_one_with_the_default(model):
    train("medusa", "head", model=model, tokens=2000, epochs=1)
    with pytest.raises(MtpsimError, match="another --out"):
        train("medusa", "head", model=model, tokens=2000)


@pytest.mark.parametrize("drafters", ["mtp", "mtp,medusa"])
@pytest.mark.parametrize("source", ["prompts", "text", "system"])
def test_the_folder_to_share_holds_none_of_the_users_text(model, monkeypatch, drafters, source):
    secret = "my secret plan"
    Path("notes.txt").write_text(f"{secret}. " * 40)
    own = {"prompts": [f"{secret} {n}" for n in range(9)], "text": "notes.txt", "system": secret}
    options = {"model": model, "tokens": 3000, "epochs": 1, source: own[source]}
    kill_at(monkeypatch, folder_module, "save_head", call=1)
    with pytest.raises(Killed):
        train(drafters, "head", **options)
    train(drafters, "head", **options)
    files = [path for path in Path("head").rglob("[!.]*") if path.is_file()]
    assert {path.name for path in files} == {"curve.csv", "curve.png", "head.json", "head.safetensors"}
    assert not any(secret.encode() in path.read_bytes() for path in files)
    kept = list(trained_text(Path("head")))
    assert sum(map(len, kept)) >= 3000
    assert any(secret in model.tokenizer.decode(tokens) for tokens in kept)


def test_a_question_that_the_target_asks_again_is_not_trained_on(model, monkeypatch):
    first = Corpus(model).text(0, 1)
    seen, real = [], Learner.step
    monkeypatch.setattr(Corpus, "held_out", lambda *_: [Text(-1, "chat", first.tokens[:-1], first.roles[:-1])])
    monkeypatch.setattr(Learner, "step", lambda self, talks, *rest: seen.extend(talks) or real(self, talks, *rest))
    record = train("medusa", "head", model=model, tokens=2000, epochs=1)
    assert len(seen) == record["data"]["conversations"] - 1
    assert first.tokens not in [talk.tokens.tolist() for talk in seen]


def test_a_kill_before_the_first_step_keeps_the_starting_weights(model, monkeypatch):
    options = {"model": model, "tokens": 2000, "epochs": 1}
    whole = train("mtp", "whole", **options)
    kill_at(monkeypatch, Learner, "step", call=1)
    with pytest.raises(Killed):
        train("mtp", "killed", **options)
    monkeypatch.setattr(Learner, "start", lambda *_: pytest.fail("the start was made again"))
    assert train("mtp", "killed", **options)["sha256"] == whole["sha256"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Learner, "start"), (Learner, "step"), (folder_module.TrainingFolder, "finish")],
    ids=["start", "step", "finish"],
)
def test_no_held_out_check_is_made_again_after_a_kill(model, heads, monkeypatch, owner, name):
    checked = []
    real = loop.held_out_scores
    monkeypatch.setattr(loop, "held_out_scores", lambda *given: checked.append(given[3:]) or real(*given))
    monkeypatch.setattr(loop, "CHECKS", 2)
    options = {"model": model, "from_head": heads["mtp"], "tokens": 2000, "epochs": 1}
    whole = train(None, "whole", **options)
    once = checked.copy()
    checked.clear()
    kill_at(monkeypatch, owner, name, call=whole["training"]["steps"] if name == "step" else 1)
    with pytest.raises(Killed):
        train(None, "killed", **options)
    again = train(None, "killed", **options)
    assert checked == once
    assert len(once) == 3  # before, halfway and at the end
    assert (again["sha256"], again["training"]["curve"]) == (whole["sha256"], whole["training"]["curve"])


def test_a_request_to_end_saves_as_ctrl_c_does(model, cli, monkeypatch):
    real = loop.Trainer._step

    def step(self, *arguments):
        if self.progress.steps == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(self, *arguments)

    monkeypatch.setattr(loop.Trainer, "_step", step)
    assert cli("train", "--model", model.name, "--out", "head", "--tokens", 3000)[0] == 130
    assert load_checkpoint(Path("head"))[0].steps == 3
