"""`score`: the rounds of a sweep from saved answers alone, and the test of their text."""

import json
import re
import shutil
from dataclasses import replace
from itertools import product, takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import END, LETTERS, UNKNOWN, Killed, Scripted, kill_at, make_model, rounds_of
from tokenizers import Tokenizer, models

import mtpsim
from mtpsim import Model, MtpsimError, Needs, load_run, sweep
from mtpsim.engine.answer import Request
from mtpsim.engine.sampling import distribution
from mtpsim.prompts.encoding import encode_text
from mtpsim.prompts.sources import gather_prompts
from mtpsim.replay.recorder import record
from mtpsim.replay.trace import Trace
from mtpsim.results.folder import RunFolder
from mtpsim.results.records import Output, Round
from mtpsim.results.scoring import Breakdowns
from mtpsim.scoring.fit import STRAY_SHARES, fit_of
from mtpsim.scoring.margins import margins_along
from mtpsim.settings import Settings
from mtpsim.targets.cpu.runner import TunedRunner
from mtpsim.targets.layerwise.model import BESIDE_WEIGHTS, LayerwiseModel

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = [f"{word} {number}" for word in ("the cat sat", "abc abc", "why, then") for number in range(4)]
MANY = [f"{word} {number}" for word in ("the cat sat", "abc abc", "why, then") for number in range(16)]
TOKENS = 40


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """About as sure of its tokens as a real model is, and it ends some answers."""
    return Model(make_model(tmp_path_factory.mktemp("sharp"), ends=True, initializer_range=0.3), runner="tuned")


def written(model, prompts=PROMPTS, **sampling):
    """Rows with token ids."""
    settings = Settings(max_new_tokens=TOKENS, **sampling)
    requests = [[Request(encode_text(model, prompt), 0, settings)] for prompt in prompts]
    answers = {tuple(trace.prompt): trace.tokens for (trace,) in record(model, requests, Needs())}
    return [{"prompt": prompt, "token_ids": answers[tuple(encode_text(model, prompt))]} for prompt in prompts]


def score(answers, model, drafters="lookup", **options):
    return mtpsim.score(answers, drafters, model=model, **{"depths": 3, "timing": False} | options)


def counts(run):
    return [(output.combination, output.token_ids, output.stop, rounds_of(output)) for output in run.outputs]


def test_a_run_s_answers_get_the_rounds_of_its_sweep(either_runner, heads, small_folder):
    options = {"model": either_runner, "draft_model": small_folder, "depths": "1,4"}
    drafters = [heads["mtp"], heads["eagle"], "draft", "lookup"]
    prompts = ["the cat sat", "abc abc", "abc abc"]
    swept = sweep(drafters, prompts, temperatures="0,1", top_p=0.9, max_new_tokens=12, **options)
    scored = mtpsim.score(swept.folder, drafters, timing=False, **options)
    assert sorted(counts(scored), key=repr) == sorted(counts(swept), key=repr)
    confidences = [{tuple(output.token_ids): output.confidence for output in run.outputs} for run in (scored, swept)]
    assert confidences[0] == {tokens: pytest.approx(own, abs=2e-4) for tokens, own in confidences[1].items()}
    assert counts(mtpsim.score(scored, drafters, timing=False, **options)) == counts(scored)


def test_text_alone_gets_its_end_token_back_and_a_cut_answer_gets_none(sharp):
    limit = 12
    swept = sweep("lookup", MANY[::2], model=sharp, depths=3, max_new_tokens=limit)
    whole = [output for output in swept.outputs if output.depth and min(output.token_ids[:-1], default=0) > 2]
    assert {output.stop for output in whole} == {"end", "limit"}
    rows = [{"prompt": output.prompt, "response": output.text, "max_tokens": limit} for output in whole]
    ours = [output for output in score(rows, sharp).outputs if output.depth]
    assert [(output.token_ids, output.stop, rounds_of(output)) for output in ours] == [
        (output.token_ids, output.stop, rounds_of(output)) for output in whole
    ]
    ended = next(output for output in whole if output.stop == "end" and len(output.token_ids) > 3)
    cut = score([{"prompt": ended.prompt, "response": ended.text, "finish_reason": "length"}], sharp).outputs[0]
    assert (cut.token_ids, cut.stop) == (ended.token_ids[:-1], "limit")
    short = score([{"prompt": ended.prompt, "response": ended.text}], sharp, max_new_tokens=2).outputs[0]
    assert (short.token_ids, short.stop) == (ended.token_ids[:2], "limit")


def test_a_draft_model_has_room_for_a_longer_answer_to_the_same_prompt(model, small_folder):
    (row,) = written(model, PROMPTS[:1])
    longer = row | {"token_ids": row["token_ids"] * 8}
    options = {"draft_model": small_folder, "unfit": "keep"}
    after = score([row | {"token_ids": row["token_ids"][:3]}, longer], model, "draft", **options)
    assert counts(after)[2:] == counts(score([longer], model, "draft", **options))


def test_a_stop_string_that_the_server_names_is_put_back(model):
    row = next(row for row in written(model) if min(row["token_ids"]) > 2)
    text = model.tokenizer.decode(row["token_ids"])
    stop = text[8:11]
    choice = {"message": {"content": text.partition(stop)[0]}, "finish_reason": "stop", "stop_reason": stop}
    output = score([{"prompt": row["prompt"], "stop": [stop], "choices": [choice]}], model).outputs[0]
    assert (output.token_ids, output.stop) == (row["token_ids"][: text.index(stop) + 3], "end")


@pytest.fixture(params=["whole", "by layers"])
def held(request):
    """Gives a model in memory, or the same one a layer at a time."""
    return LayerwiseModel if request.param == "by layers" else lambda model: model


def test_text_is_read_in_the_tokens_that_the_model_wrote(tmp_path, held, monkeypatch):
    """Its tokenizer joins two pairs of letters, and the model often writes their letters one by one."""
    folder = make_model(tmp_path / "model", letters=[*"abc :u", "ab", "ca"], initializer_range=0.3)
    inner = Tokenizer.from_file(f"{folder}/tokenizer.json")
    inner.model = models.BPE(inner.get_vocab(), [("a", "b"), ("c", "a")], unk_token="<unk>")
    inner.pre_tokenizer = None
    inner.save(f"{folder}/tokenizer.json")
    model = Model(folder, runner="tuned")
    rows = written(model, ["".join(letters) for letters in product("abc", repeat=3)])
    answers = {row["prompt"]: list(takewhile(lambda token: token > UNKNOWN, row["token_ids"])) for row in rows}
    encode, decode = model.tokenizer.encode, model.tokenizer.decode
    unusual = [(prompt, tokens) for prompt, tokens in answers.items() if encode(decode(tokens)) != tokens]
    assert len(unusual) >= 3
    log = [
        {"prompt": prompt, "response": model.tokenizer.decode(tokens), "finish_reason": "length"}
        for prompt, tokens in unusual
    ]
    # A layer at a time, only a gap that rounding cannot explain earns a pass. This model has no rounding.
    monkeypatch.setattr("mtpsim.scoring.margins.ROUNDING_GAP", 0)
    monkeypatch.setattr("mtpsim.scoring.store.MOST_RESPELLINGS", 5)
    found = [output.token_ids for output in score(log, held(model), [], unfit="keep").outputs]
    assert [model.tokenizer.decode(tokens) for tokens in found] == [row["response"] for row in log]
    assert found == [tokens for _, tokens in unusual]


def test_white_space_that_was_stripped_or_added_at_the_start_is_put_right(tmp_path, held, monkeypatch):
    model = Model(make_model(tmp_path / "model", letters=[*"abc :u"], initializer_range=0.5), runner="tuned")
    rows = written(model, ["".join(letters) for letters in product("abc", repeat=3)])
    answers = {row["prompt"]: list(takewhile(lambda token: token > UNKNOWN, row["token_ids"][:8])) for row in rows}
    texts = {prompt: model.tokenizer.decode(tokens) for prompt, tokens in answers.items()}
    stripped = {prompt: text[1:] for prompt, text in texts.items() if re.match(r" \S...", text)}
    padded = {prompt: f" {text}" for prompt, text in texts.items() if re.match(r"\S...", text)}
    assert stripped
    assert padded
    logged = stripped | padded
    log = [{"prompt": prompt, "response": text, "finish_reason": "length"} for prompt, text in logged.items()]
    monkeypatch.setattr("mtpsim.scoring.margins.ROUNDING_GAP", 0)
    assert [output.token_ids for output in score(log, held(model), []).outputs] == [answers[each] for each in logged]


def test_a_token_that_a_server_s_rounding_changed_can_be_drafted(model):
    """On that server it was the target's choice. The share is reported, and the text passes."""
    rows = written(model)
    prompt = encode_text(model, rows[0]["prompt"])
    tokens = []
    for at in range(TOKENS):
        logits = model.runner.forward(prompt + tokens, model.runner.new_cache(99), scored=1).logits[0]
        tokens.append(int(np.argsort(-logits)[int(at == 6)]))
    rows[0]["token_ids"] = tokens
    run = score(rows, model, [Scripted(tokens)])
    assert [len(one.tokens) for one in run.outputs[1].rounds] == [4] * 9 + [3]
    assert run.scoring.text[0].changed_share == pytest.approx(1 / (len(rows) * TOKENS))


def test_a_sampled_token_just_outside_the_cut_keeps_its_odds(model):
    prompt = encode_text(model, "abc")
    states, (logits,) = model.runner.forward(prompt, model.runner.new_cache(20), scored=1)
    settings = Settings(max_new_tokens=1, temperature=1, top_k=2)
    first, _, third = np.argsort(-logits)[:3].tolist()
    probs = Trace(model, Request(prompt, 0, settings), [third], [], "limit", {"states": states})._probs_at(len(prompt))
    assert probs[third] / probs[first] == pytest.approx(np.exp(logits[third] - logits[first]))


@pytest.mark.parametrize("cuts", [{}, {"top_p": 0.8}, {"top_k": 5}])
def test_the_likelihood_is_that_of_the_sampler(sharp, cuts):
    settings = Settings(max_new_tokens=TOKENS, temperature=0.8, **cuts)
    row = max(written(sharp, temperature=0.8, **cuts), key=lambda row: len(row["token_ids"]))
    prompt = encode_text(sharp, row["prompt"])
    text = prompt + row["token_ids"]
    states, logits = sharp.runner.forward(text, sharp.runner.new_cache(len(text)), scored=len(text))
    fit = fit_of(margins_along(sharp, text, len(prompt), states, len(prompt)).rows(0, -1), settings)
    probs = [distribution(scores, settings) for scores in logits[len(prompt) - 1 : -1]]
    own = np.array([each[token] for each, token in zip(probs, row["token_ids"], strict=True)])
    # Each gap is rounded by up to 0.05, which is 0.06 nats at this temperature, and the errors mostly cancel.
    assert fit.log_likelihood[0, 0, 0] == pytest.approx(np.log(own).sum(), abs=(0.02 + STRAY_SHARES[0]) * len(own))
    assert fit.expected_changes[0, 0] == pytest.approx(sum(1 - each.max() for each in probs), rel=0.03)


@pytest.mark.parametrize(
    ("true", "flags", "cause"),
    [
        ({"temperature": 0.7}, {}, r"greedily .* fit temperature 0\.[67]5?; give --temperature 0\.[67]"),
        ({}, {"temperature": 0.7}, "fit temperature 0; give --temperature 0$"),
        ({"temperature": 1}, {"temperature": 0.5}, r"at temperature 0.5 .* fit temperature (0\.95?|1|1\.05|1\.1);"),
    ],
)
def test_another_temperature_is_refused_and_named_before_a_folder_is_made(model, true, flags, cause):
    rows = written(model, MANY, **true)
    with pytest.raises(MtpsimError, match=cause):
        score(rows, model, out="run", **flags)
    assert not Path("run").exists()
    assert score(rows, model, out="run", **true).scoring.answers == len(rows)


@pytest.mark.parametrize(
    ("true", "stated", "cause"),
    [
        ({"top_k": 3}, {}, "fit temperature 1 with top-k 3; give --top-k 3 if the server applies that by default"),
        ({"top_p": 0.5}, {}, "fit temperature 1 with top-p 0.5; give --top-p 0.5 if"),
        ({}, {"top_k": 3}, "fit temperature 1 with (no top-k|top-k .0), against what their rows say; mend the rows"),
        ({}, {"top_p": 0.5}, "fit temperature 1 with no top-p, against what their rows say; mend the rows"),
    ],
)
def test_another_cut_is_named(sharp, true, stated, cause):
    rows = [row | {"temperature": 1} for row in written(sharp, MANY[::2], temperature=1, **true)]
    with pytest.raises(MtpsimError, match=cause):
        score([row | stated for row in rows], sharp)
    assert score(rows, sharp, **true).scoring.answers == len(rows)


def test_a_mix_whose_average_is_the_claimed_temperature_is_not_told_to_claim_it(model):
    rows = written(model, MANY[:12], temperature=0.4) + written(model, MANY[12:24], temperature=1.2)
    fitted = 0.8
    for _ in range(3):  # as a user would follow the advice
        with pytest.raises(MtpsimError) as refusal:
            score(rows, model, temperature=fitted)
        if not (advice := re.search(r"give --temperature ([\d.]+)", str(refusal.value))):
            break
        assert float(advice[1]) != fitted
        fitted = float(advice[1])
    assert "only their average fits" in str(refusal.value)


def test_another_author_is_refused_at_any_temperature_and_can_be_kept(sharp):
    rng = np.random.default_rng(0)
    rows = [
        {"prompt": prompt, "response": "".join(rng.choice(list(LETTERS), TOKENS)), "model": "other"}
        for prompt in PROMPTS
    ]
    for temperature in (0, 1):
        with pytest.raises(MtpsimError, match=r"12 of the 12 answers .* another author \(the log calls it other\)"):
            score(rows, sharp, temperature=temperature)
    run = score(rows, sharp, unfit="keep")
    assert (run.rows[0].prompts, run.scoring.text[0].unfit) == (12, 12)


def test_the_log_s_own_counts_name_another_template_and_missing_reasoning(model):
    rows = [row | {"usage": {"prompt_tokens": 99}} for row in written(model, temperature=0.7)]
    with pytest.raises(
        MtpsimError, match=r"counted 99 tokens in a prompt that has \d+ here, so it had another template"
    ):
        score(rows, model)
    texts = [
        {
            "prompt": row["prompt"],
            "response": model.tokenizer.decode(row["token_ids"][20:]),
            "usage": {"completion_tokens": 99},
        }
        for row in written(model)
    ]
    with pytest.raises(MtpsimError, match="leaves out their reasoning"):
        score(texts, model)


def test_answers_that_differ_only_in_their_openings_had_another_template(model):
    """Under 6% of all their tokens are changed, which rounding might also do."""
    settings = Settings(max_new_tokens=TOKENS)
    openings = [
        (encode_text(model, row["prompt"]), row["token_ids"][:3]) for row in written(model, MANY[::2], temperature=1)
    ]
    requests = [[Request(prompt + opening, 0, settings)] for prompt, opening in openings]
    rows = [
        {"prompt_token_ids": trace.prompt[:-3], "token_ids": trace.text[len(trace.prompt) - 3 :]}
        for (trace,) in record(model, requests, Needs())
    ]
    with pytest.raises(MtpsimError, match="first tokens, so they followed another template; give the --system"):
        score(rows, model)
    assert score(rows, model, unfit="keep").scoring.text[0].changed_share < 0.06


def test_foreign_answers_do_not_hide_in_an_average(model, monkeypatch):
    monkeypatch.setattr("mtpsim.scoring.writing.SAMPLE", 4)
    own = written(model, MANY[:24])
    foreign = written(model, MANY[24:27], temperature=1)
    with pytest.raises(
        MtpsimError, match=r"3 of the 27 answers greedily \(first: item 25 .*--unfit skip and --out run"
    ):
        score(own + foreign, model, out="run")
    monkeypatch.setattr(RunFolder, "save_prompt", lambda *_: pytest.fail("an answer was replayed again"))
    skipped = score(own + foreign, model, out="run", unfit="skip")
    assert [output.token_ids for output in load_run(skipped.folder).outputs[::2]] == [row["token_ids"] for row in own]


def test_a_rare_foreign_answer_is_left_out_and_named(model, cli):
    rows = written(model, MANY[:24])
    rows.insert(3, *written(model, MANY[-1:], temperature=1))
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status, out, _ = cli(
        "score", "log.jsonl", "--model", model.name, "--drafters", "lookup", "--no-timing", "--out", "run"
    )
    assert status == 0
    assert "24 saved answers of log," in out
    assert "did not write 1 of the 25 answers greedily (first: log.jsonl, line 4)" in out
    assert "By position in the answer" in out
    lines = [json.loads(line) for line in Path("run/answers.jsonl").read_text().splitlines()]
    assert [line["prompt_index"] for line in lines] == [0, 1, 2, None, *range(3, 24)]


def test_rows_keep_their_own_temperatures_and_an_untimed_run_is_an_ordinary_one(model):
    hot = [row | {"temperature": 1, "top_k": 5} for row in written(model, PROMPTS[:8], temperature=1, top_k=5)]
    run = score(hot + written(model, PROMPTS[8:]), model, depths="1-3")
    assert [(row.temperature, row.prompts) for row in run.rows if row.depth == 3] == [(1, 8), (0, 4)]
    assert {(row.speedup, row.tokens_per_second) for row in run.rows} == {(None, None)}
    page = (mtpsim.write_report(run.folder, formats="svg", figures="answer_position") / "report.html").read_text()
    assert "8 saved answers, up to 40 new tokens, temperature 1, top-k 5" in page
    assert "By context length" in page
    assert "Speed estimated" not in page
    assert mtpsim.project(run.folder, model="llama-3.1-8b", drafter="lookup", temperature=1)


def test_speeds_are_estimated_for_trees_and_batches_too(model, heads):
    run = score(written(model, PROMPTS[:3]), model, [heads["mtp"]], depths=2, tree="0,3", batch="1,2", timing=True)
    assert len(run.rows) == 6
    assert all(row.speedup and row.speedup_estimated for row in run.rows)


def test_a_killed_run_goes_on_and_more_drafters_reuse_the_records(model, heads, monkeypatch):
    rows = written(model, PROMPTS[:4])
    whole = score(rows, model, [heads["mtp"]])
    monkeypatch.setattr(TunedRunner, "forward_batch", lambda *_: pytest.fail("the target ran again"))
    kill_at(monkeypatch, RunFolder, "save_prompt", 3)
    with pytest.raises(Killed):
        score(rows, model, [heads["mtp"]], out="run")
    assert score(rows, model, [heads["mtp"]], out="run").summary == whole.summary
    assert not Path("run/unfinished").exists()
    assert score(rows, model, depths="1-2").rows[-1].depth == 2
    with pytest.raises(MtpsimError, match="holds a run with other settings"):
        score(rows[1:], model, [heads["mtp"]], out="run")
    with pytest.raises(MtpsimError, match="was scored from saved answers"):
        sweep("lookup", PROMPTS, model=model, out="run", extend=True)


def test_the_turns_of_a_conversation_share_their_passes(either_runner, monkeypatch):
    messages = [{"role": role, "content": f"{role} says {at}"} for at in range(4) for role in ("user", "assistant")]
    fed = []
    real = type(either_runner.runner).forward_batch
    monkeypatch.setattr(
        type(either_runner.runner),
        "forward_batch",
        lambda self, feeds: fed.extend(feeds[0].tokens) or real(self, feeds),
    )
    outputs = score([{"messages": messages}], either_runner, [], unfit="keep").outputs
    assert [output.turn for output in outputs] == [0, 1, 2, 3]
    last = outputs[-1]
    text = either_runner.tokenizer.encode(last.rendered_prompt) + last.token_ids
    assert len(fed) <= len(text)
    logits = either_runner.runner.forward(
        text[:-1], either_runner.runner.new_cache(len(text)), len(last.token_ids)
    ).logits
    assert last.confidence == pytest.approx(torch.as_tensor(logits).softmax(1).amax(1).tolist(), abs=2e-4)


def test_a_model_that_does_not_fit_gets_the_same_rounds(model, heads, monkeypatch, caplog):
    rows = written(model, PROMPTS[:3]) * 2
    whole = score(rows, model, [heads["eagle"], heads["mtp"]])
    monkeypatch.setattr("mtpsim.api.score.fits_in_memory", lambda *_: False)
    monkeypatch.setenv("MTPSIM_RECORDS_GB", "0")
    score(rows, model.name, [heads["eagle"]], max_memory="64GB")
    by_layers = score(rows, model.name, [heads["mtp"]], timing=True)
    assert "runs a layer at a time" in caplog.text
    assert by_layers.rows[-1].speedup is None
    monkeypatch.setattr("mtpsim.targets.layerwise.model.LayerwiseModel.passes", lambda *_: pytest.fail("a third pass"))
    assert counts(score(rows, model.name, [heads["eagle"], heads["mtp"]])) == counts(whole)


def test_a_long_text_counts_against_the_cap(model, monkeypatch, caplog):
    monkeypatch.setattr("mtpsim.targets.layerwise.model.resident_memory", lambda: 0)
    monkeypatch.setattr("mtpsim.scoring.passes.PASSED_AT_ONCE", 16)
    (row,) = written(model, PROMPTS[:1])
    whole = score([row], model)
    assert whole.outputs[0].token_ids == row["token_ids"]
    assert whole.scoring.text[0].changed_share == 0
    cap = f"{(BESIDE_WEIGHTS + 2 * model.weight_bytes + 2e6) / 1e9}GB"
    assert score([row], model.name, max_memory=cap).about["request"]["runner"] != "layerwise"
    long = row | {"token_ids": row["token_ids"] * 8}
    assert score([long], model.name, max_memory=cap, unfit="keep").about["request"]["runner"] == "layerwise"
    assert "does not fit in --max-memory with a text of" in caplog.text


def test_a_text_past_a_draft_model_s_window_is_refused_so_that_no_other_drafter_loses_it(model, tmp_path):
    short = make_model(tmp_path / "draft", max_position_embeddings=64)
    rows = written(model, [*PROMPTS[:2], "a" * 64])
    with pytest.raises(MtpsimError, match=r"item 3 of the answers is too long for drafter draft.*--max-new-tokens"):
        score(rows, model, "lookup,draft", draft_model=short)


def test_a_served_run_is_scored_with_its_own_settings(model):
    shutil.copytree(Path(__file__).parent / "stored/served-1", "served")
    lines = [json.loads(line) for line in Path("served/outputs.jsonl").read_text().splitlines()]
    run = score("served", model, unfit="keep", temperature=1)
    asked = [(line["prompt"], line["category"], 0) for line in lines if line["concurrency"] == 1]
    assert [(output.prompt, output.category, output.temperature) for output in run.outputs if output.depth] == asked


@pytest.mark.parametrize(
    ("answers", "options", "cause"),
    [
        ([{"prompt": "why"}], {}, "no request with its answer, only 1 row with no answer .* `mtpsim sweep`"),
        ("missing.jsonl", {}, "cannot read missing.jsonl"),
        ([{"prompt_token_ids": [3], "token_ids": [9999]}], {}, "token ids that .* lacks"),
        ([{"prompt": "why", "response": "so"}], {"max_memory": "12"}, "give a size with its unit"),
        ([{"prompt": "why", "response": "so"}], {"unfit": "drop"}, "choose from refuse, skip, keep"),
        (Path(__file__).parent / "stored/import-1", {}, "keeps no answers"),
    ],
)
def test_bad_input_is_named_before_any_weights_load(model_folder, no_long_work, answers, options, cause):
    with pytest.raises(MtpsimError, match=cause):
        score(answers, model_folder, **options)


def made_up(index, category, prompt_tokens, lengths):
    rounds = [Round([], [END] * length, 0, 0.0, 0.0) for length in lengths]
    fields = dict.fromkeys(
        ("token_ids", "confidence", "stop", "first_token_seconds", "text", "loops", "pieces", "rejected")
    )
    output = Output(
        **fields,
        rounds=rounds,
        drafter="mtp",
        depth=5,
        temperature=0.0,
        replayed=True,
        prompt_index=index,
        category=category,
        prompt=str(index),
        prompt_tokens=prompt_tokens,
    )
    return replace(output, token_ids=[END] * (1 + sum(lengths)))


def test_a_change_of_task_does_not_pass_for_a_change_with_length():
    """Code has rounds of 4 and mostly long prompts, and chat has rounds of 2 and mostly short ones."""
    kinds = [("chat", 70, 2)] * 5 + [("chat", 140, 2), ("code", 70, 4)] + [("code", 140, 4)] * 5
    breakdowns = Breakdowns()
    for index, (category, prompt_tokens, length) in enumerate(kinds):
        breakdowns.counting(made_up(index, category, prompt_tokens, [length] * 10))
    (breakdown,) = breakdowns.all()
    short, long = breakdown.by_context
    assert (short.start, short.end, long.end) == (64, 128, 256)
    assert (short.acceptance_length, long.acceptance_length) == pytest.approx((14 / 6, 22 / 6))
    assert (short.change, long.change) == (None, pytest.approx(0, abs=1e-4))
    early, late = breakdown.by_position  # only code goes on past 32 tokens
    assert (early.answers, late.answers, late.acceptance_length, late.change) == (12, 6, 4, 0)


def test_a_fall_within_every_answer_is_found():
    breakdowns = Breakdowns()
    for index in range(6):
        breakdowns.counting(made_up(index, None, 10, [4] * 8 + [1] * 20))
    late = breakdowns.all()[0].by_position[1]
    assert (late.change, late.change_ci95) == (pytest.approx(-3), pytest.approx([-3, -3]))


@pytest.mark.real
def test_a_real_model_s_numbered_list_gets_its_own_tokens_back():
    """It writes a blank line before a number as one token, and goes on to imitate whichever spelling it reads."""
    model = Model()
    output = mtpsim.generate(gather_prompts(None, 24)[18], "lookup", model=model, max_new_tokens=96)
    assert len(model.tokenizer.encode(output.text)) >= len(output.token_ids) + 2
    (scored,) = score([{"prompt": output.prompt, "response": output.text}], model, []).outputs
    assert scored.token_ids == output.token_ids


@pytest.mark.real
def test_a_real_model_s_text_is_read_through_line_ends_and_stop_strings_and_told_from_a_person_s():
    model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = {"model": model, "system": "Be brief."}
    own = sweep("lookup", ["List three fruits."], depths=3, max_new_tokens=32, **options).outputs[0]
    cut = own.text.partition("its")[0]  # inside " fruits"
    rows = [
        {"prompt": own.prompt, "response": own.text.replace("\n", "\r\n")},
        {"prompt": own.prompt, "response": cut, "stop": ["its"]},
    ]
    whole, stopped = (output.token_ids for output in score(rows, **options).outputs if output.depth)
    assert whole == own.token_ids
    assert stopped == own.token_ids[: own.pieces.index(" fruits") + 1]
    people = {
        "What is the capital of France?": "Paris, obviously.",
        "Say yes.": "Sure thing, yes",
        "Count from 1 to 10.": "1 2 3 4 5 6 7 8 9 10",
        "List three fruits.": "mango, kiwi and plums",
        "Name a bird.": "A wren, I guess",
        "Translate to Chinese: good morning, my friend": "早上好朋友",
        "Write a python function that adds two numbers.": "add=lambda a,b:a+b",
        "Give me three emojis 😀": "nope sorry",
    }
    with pytest.raises(MtpsimError, match="another author"):
        score([{"prompt": prompt, "response": answer} for prompt, answer in people.items()], **options)


def test_white_space_that_a_logger_added_is_not_the_models(sharp):
    rows = [row for row in written(sharp, MANY) if 2 < len(row["token_ids"]) < TOKENS]
    rows = [row for row in rows if min(row["token_ids"][:-1]) > UNKNOWN]  # text leaves special tokens out
    texts = [{"prompt": row["prompt"], "response": sharp.tokenizer.decode(row["token_ids"])} for row in rows]
    clean = score(texts, sharp, unfit="keep")
    padded = score([row | {"response": row["response"] + " "} for row in texts], sharp, unfit="keep")
    assert len(rows) > 3
    assert counts(padded) == counts(clean)


def test_a_log_given_twice_counts_once_and_a_projection_says_if_its_text_failed(sharp):
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in written(sharp, temperature=1.0)))
    run = score(["log.jsonl", "./log.jsonl"], sharp, unfit="keep")
    assert run.scoring.answers == len(PROMPTS)
    assert "did not write" in mtpsim.project(run, depths=3)["notes"][0]


def test_a_missing_shard_is_named(model):
    folder = Path(shutil.copytree(model.name, "sharded"))
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = {"weight_map": {"one": "first.safetensors", "other": "second.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(MtpsimError, match=r"lacks second\.safetensors"):
        score([{"prompt": "why", "response": "so"}], Model(folder))


def test_rows_that_cannot_be_used_are_left_out_counted_and_recorded(model, cli):
    rows = written(model)
    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "response": "so"}
    too_long = [{"prompt": "a" * (model.checkpoint.window + extra), "response": "so"} for extra in (1, 2)]
    surrogates = [{"prompt": "why", "response": "\ud83d"}, rows[0] | {"category": "\ud83d"}]
    lines = [json.dumps(row) for row in [image, *too_long, *rows, *surrogates]]
    Path("log.jsonl").write_text("\n".join([*lines, lines[3][:20]]))
    flags = ["--model", model.name, "--drafters", "lookup", "--depths", "3", "--no-timing"]
    status, out, _ = cli("score", "log.jsonl", *flags, "--out", "run")
    run = load_run("run")
    assert (status, counts(run)) == (0, counts(score(rows, model)))
    found = {re.search(r"line (\d+)", rows.first)[1]: rows.count for rows in run.scoring.passed_over}
    assert found == {"1": 1, "2": 2, "16": 2, "18": 1}
    assert "leave out 6 rows" in out
    with pytest.raises(MtpsimError, match=r"2 of 3 rows cannot be used, as the prompt in item 1 .* is too long"):
        score([*too_long, rows[0]], model)


def test_an_engine_s_values_for_greedy_and_for_no_cut_are_understood(model):
    rows = written(model)
    run = score([row | {"temperature": -1, "top_k": 2**30} for row in rows], model, temperature=1)
    assert [(check.temperature, check.top_k, check.unfit) for check in run.scoring.text] == [(0, 0, 0)]
