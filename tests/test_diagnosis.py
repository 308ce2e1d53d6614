"""`score` on a run of `measure`: a head beside its server, on made-up servers that have each kind of fault.

A random head predicts nothing that a random target writes. So the answers here are what the head itself would write,
read in the right way. They fail the test of their text, and are kept.
"""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from published import IDS, LAYER, drafted_logits, make_published
from test_published_heads import YARN
from tiny import END, build_drafters, edited

import mtpsim
from mtpsim import MtpsimError, load_run, write_report
from mtpsim.drafters.choice import choose_drafters
from mtpsim.drafters.conventions import Published
from mtpsim.drafters.trial import Trial
from mtpsim.heads.formats.base import Convention
from mtpsim.prompts.encoding import encode_text
from mtpsim.report.served import describe_diagnosis
from mtpsim.results.folder import RunFolder
from mtpsim.servers.load import Level
from mtpsim.servers.replies import Reply
from mtpsim.servers.stream import Counts
from mtpsim.servers.summary import Measured, load_row, summarise
from mtpsim.targets.layerwise.model import LayerwiseModel

PROMPTS = [f"{word} {number}" for word in ("the cat sat", "why, then") for number in range(4)]
TOKENS, DEPTH = 40, 2
# As the head was trained. Its base is the target's.
RIGHT = {IDS: [1, 1, 2], "norm_before_residual": False, "rope_theta": 500.0}
NESTED = "transformer_layer_config."
WINDOW = {"sliding_window": 4}
REAL_TRIALS = Published._trials


@pytest.fixture(scope="module", autouse=True)
def no_charts_or_trials(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTPSIM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
        patch.setattr(Published, "_trials", lambda _, conventions, __: [Trial(2.0, {})] * len(conventions))
        patch.setattr("mtpsim.heads.formats.llama.USUAL_WINDOWS", (4,))
        yield


def head(folder, **changes):
    """In the speculators form."""
    keys = RIGHT | changes
    outer = {key: keys.pop(key) for key in (IDS, "norm_before_residual", "norm_output") if key in keys}
    outer |= {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER | keys, "draft_vocab_size": 30}
    (Path(make_published(folder, "eagle3")) / "config.json").write_text(json.dumps(outer))
    return str(folder)


@pytest.fixture(scope="module")
def answers(model, tmp_path_factory, no_charts_or_trials):
    (drafter,) = build_drafters([head(tmp_path_factory.mktemp("right") / "head")], model)
    rows = []
    for prompt in PROMPTS:
        prompt_ids = encode_text(model, prompt)
        text = list(prompt_ids)
        for _ in range(TOKENS):
            (logits,) = next(drafted_logits(drafter, model, text, [len(text)], 1))
            logits[END] = -np.inf
            text.append(int(logits.argmax()))
        rows.append({"prompt": prompt, "prompt_token_ids": prompt_ids, "token_ids": text[len(prompt_ids) :]})
    return rows


def score(answers, model, drafters, **options):
    return mtpsim.score(answers, drafters, model=model, depths=DEPTH, timing=False, unfit="keep", **options)


def served(model, answers, drafter, evidence="rounds", depth=DEPTH, temperature=0.0, spoil=None, **options):
    """A run of `measure` on a server that drafts as `drafter` does here. `spoil` changes its rounds' lengths."""
    rows = [row | {"max_tokens": TOKENS, "temperature": temperature} for row in answers]
    outputs = [output for output in score(rows, model, [drafter], **options).outputs if output.depth]
    replies = []
    for index, (row, output) in enumerate(zip(answers, outputs, strict=True)):
        lengths = (spoil or list)([len(round_.tokens) for round_ in output.rounds])
        replies.append(
            Reply(
                prompt_index=index,
                prompt=row["prompt"],
                prompt_token_ids=row["prompt_token_ids"],
                text=output.text,
                token_ids=row["token_ids"],
                stop="limit",
                new_tokens=TOKENS,
                seconds=1.0,
                first_token_seconds=0.1,
                rounds=len(lengths),
                round_length_histogram=np.bincount(lengths)[1:].tolist(),
                steps=[(length, length) for length in (1, *lengths)] if evidence == "rounds" else None,
            )
        )
    rounds = sum(reply.rounds for reply in replies)
    if evidence == "totals":
        replies = [msgspec.structs.replace(reply, rounds=None, round_length_histogram=None) for reply in replies]
    measured = Measured(
        Level(concurrency=1, seconds=8, tokens_per_second=40, counts=Counts(rounds, None, None)), replies
    )
    request = json.loads((Path(__file__).parent / "stored/served-1/run.json").read_text())["request"]
    request["settings"] |= {"max_new_tokens": TOKENS, "temperature": temperature}
    folder = RunFolder(Path(f"served{len(list(Path().glob('served*')))}"))
    folder.path.mkdir()
    folder.claim(request, None, None)
    (folder.path / "outputs.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(replies))
    folder.finish(
        folder.with_summary(summarise(measured, [load_row(measured, None, True)], "vllm", depth, 0, temperature))
    )
    return folder.path


def diagnosis(run, model, drafter, **options):
    (found,) = load_run(score(run, model, [drafter], **options).folder).scoring.served
    return found


def changes(found, which):
    return [reading.change for reading in found.readings if getattr(reading, which)]


@pytest.mark.parametrize("evidence", ["rounds", "requests"])
def test_a_sound_server_agrees(model, answers, evidence):
    found = diagnosis(served(model, answers, head("head"), evidence), model, "head")
    (reading,) = found.readings
    assert (found.verdict, found.evidence, found.mend, reading.reproduced_share) == ("agrees", evidence, {}, 1)
    assert reading.acceptance_length == found.acceptance_length > 1.8
    assert reading.position_acceptance == found.position_acceptance
    assert [reading.difference_ci95, *reading.position_difference_ci95] == [[0, 0]] * (1 + DEPTH)


NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": ["full_attention"]}
FAULTS = [  # the config; how it reads against the right one, and the right one against it; the mend
    ({IDS: [2, 2, 3]}, {"layers": [2, 2, 3]}, {"layers": [1, 1, 2]}, {IDS: [1, 1, 2]}),
    ({"norm_before_residual": True}, *[{"norm_before_residual": value} for value in (True, False, False)]),
    ({"rope_theta": 1e6}, {"rope_theta": 1e6}, {"rope_theta": 500}, {f"{NESTED}rope_theta": 500}),
    ({"rope_scaling": YARN}, None, {"rope_scaling": "none"}, {f"{NESTED}rope_scaling": None}),
    (WINDOW, {"window": 4}, {"window": 0}, {NESTED + key: value for key, value in NO_WINDOW.items()}),
]


@pytest.mark.parametrize(("config", "misread", "right", "mend"), FAULTS)
def test_each_fault_is_named_whether_the_config_or_the_server_has_it(model, answers, config, misread, right, mend):
    run = served(model, answers, head("faulty", **config))
    found = diagnosis(run, model, "faulty")
    assert (found.verdict, changes(found, "is_better"), found.mend) == ("faulty config", [right], mend)
    assert found.readings[0].difference == 0
    if misread:
        found = diagnosis(run, model, head("sound"))
        assert (found.verdict, changes(found, "fits"), found.mend) == ("misread", [misread], mend)
        assert found.readings[0].difference_ci95[0] > 0


def test_a_server_that_numbers_layers_from_one_gets_lower_ids_and_a_right_one_gets_no_advice(model, answers):
    run = served(model, answers, head("shifted", **{IDS: [2, 2, 3]}))
    said = describe_diagnosis(diagnosis(run, model, head("sound")))
    assert f"set {IDS} to [1, 1, 2]. If it says so already, this engine numbers the layers otherwise" in said
    assert said.endswith(f"so set {IDS} to [0, 0, 1].")

    found = diagnosis(served(model, answers, "sound"), model, "shifted")
    assert (found.verdict, changes(found, "fits"), found.mend) == ("misread", [{"layers": [1, 1, 2]}], {})
    assert "no change is advised" in describe_diagnosis(found)


def test_a_reading_that_the_files_leave_open_is_found_on_the_record_of_a_model_by_layers(model, answers, monkeypatch):
    monkeypatch.setattr(Published, "_trials", REAL_TRIALS)
    options = {"depths": DEPTH, "timing": False, "unfit": "keep"}
    right = mtpsim.score(answers, head("sound"), model=LayerwiseModel(model), **options)
    monkeypatch.setattr("mtpsim.heads.formats.eagle3.Eagle3Loader._left_open", lambda _: ["layers"])
    found = mtpsim.score(answers, head("shifted", **{IDS: [2, 2, 3]}), model=LayerwiseModel(model), **options)
    assert found.about["request"]["drafters"][-1]["published"]["chosen_by"] == "trial"
    assert found.rows[-1].acceptance_length == right.rows[-1].acceptance_length


def test_a_model_by_layers_finds_other_layer_ids_in_its_one_pass(model, answers, monkeypatch):
    run = served(model, answers, head("shifted", **{IDS: [2, 2, 3]}))
    passes = []
    real = LayerwiseModel.passes
    monkeypatch.setattr(LayerwiseModel, "passes", lambda *arguments: passes.append(1) or real(*arguments))
    monkeypatch.setenv("MTPSIM_CACHE", str(Path("cache").resolve()))
    found = diagnosis(run, LayerwiseModel(model), "shifted")
    assert (found.verdict, found.mend, len(passes)) == ("faulty config", {IDS: [1, 1, 2]}, 1)
    found = diagnosis(run, LayerwiseModel(model), head("sound"))
    assert (found.verdict, found.mend) == ("misread", {IDS: [1, 1, 2]})


@pytest.mark.parametrize("wrong_here", [{"norm_before_residual": True}, {"rope_theta": 1e4}])
def test_what_the_server_has_right_is_not_mended_to_the_config_s_wrong_value(model, answers, wrong_here):
    run = served(model, answers, head("shifted", **{IDS: [2, 2, 3]}))
    found = diagnosis(run, model, head("both", **{IDS: [2, 2, 3]}, **wrong_here))
    assert (found.verdict, found.mend) == ("misread", {IDS: [1, 1, 2]})


def test_two_faults_at_once_are_found_in_the_config_and_in_the_server(model, answers):
    run = served(model, answers, head("both", norm_before_residual=True, rope_theta=1e6))
    mend = {"norm_before_residual": False, f"{NESTED}rope_theta": 500}
    found = diagnosis(run, model, "both")
    assert (found.verdict, found.mend) == ("faulty config", mend)
    found = diagnosis(run, model, head("sound"))
    assert (found.verdict, found.mend) == ("misread", mend)


@pytest.mark.parametrize("limit", [1, 20, 39])
def test_the_rounds_within_a_cut_are_compared(model, answers, limit):
    found = diagnosis(served(model, answers, head("head")), model, "head", max_new_tokens=limit)
    assert (found.evidence, found.answers, found.readings[0].difference) == ("rounds", len(PROMPTS), 0)
    assert found.readings[0].reproduced_share == (1 if limit > 1 else None)


def test_another_template_is_named(model, answers):
    other = [row | {"prompt_token_ids": [0, *[9, 17, 4] * 20, *row["prompt_token_ids"][-1:]]} for row in answers]
    run = served(model, other, head("head"))
    assert "which was not tried" in describe_diagnosis(diagnosis(run, LayerwiseModel(model), "head"))
    found = diagnosis(run, model, "head")
    assert (found.verdict, changes(found, "is_better")) == ("faulty config", [{"template": "model"}])
    assert describe_diagnosis(found).endswith("not the model's on 8 prompts.")


def split_some(lengths):
    return [part for at, length in enumerate(lengths) for part in ([1] * length if at % 3 else [length])]


@pytest.mark.parametrize("spoil", [split_some, lambda lengths: [1] * sum(lengths)])
def test_a_loss_that_no_reading_explains_names_none(model, answers, spoil):
    found = diagnosis(served(model, answers, head("head"), spoil=spoil), model, "head")
    assert (found.verdict, changes(found, "fits"), found.mend) == ("none fits", [], {})
    assert "no other reading reproduces the server (tried: layer ids, " in describe_diagnosis(found)


def test_readings_that_fit_equally_are_all_named_and_none_is_mended(model, answers, monkeypatch):
    monkeypatch.setattr("mtpsim.heads.formats.llama.USUAL_THETAS", (1e6, 1.001e6))
    found = diagnosis(served(model, answers, head("faulty", rope_theta=1e6)), model, head("sound"))
    assert (found.verdict, found.mend) == ("several fit", {})
    assert "equally with rope_theta=1000000.0 and with rope_theta=1001000.0" in describe_diagnosis(found)


def test_too_little_data_is_never_agreement(model, answers):
    run = served(model, answers, head("head"))
    assert diagnosis(run, model, "head", limit=5).verdict == "too little data"
    assert "If --limit, --every or --max-new-tokens" in describe_diagnosis(diagnosis(run, model, "head", limit=1))
    totals = diagnosis(served(model, answers, head("faulty", **WINDOW), "totals"), model, "head")
    assert (totals.evidence, {"window": 4} in changes(totals, "fits")) == ("totals", True)
    assert totals.readings[0].position_difference_ci95 is None


def test_no_change_is_advised_if_the_server_may_already_have_the_better_reading(model, answers, monkeypatch):
    monkeypatch.setattr("mtpsim.scoring.served.Comparison.differs", False)  # as when totals are too few to tell
    found = diagnosis(served(model, answers, head("sound"), "totals"), model, head("faulty", **WINDOW))
    assert (found.verdict, changes(found, "is_better"), found.mend) == ("too little data", [{"window": 0}], {})


def test_a_sample_finds_the_fault_and_all_answers_give_the_figures(model, answers, monkeypatch):
    monkeypatch.setattr("mtpsim.scoring.diagnosis.SAMPLE_TOKENS", 1)
    monkeypatch.setattr("mtpsim.scoring.diagnosis.LEAST_SAMPLE_ANSWERS", 6)
    run = served(model, answers, head("faulty", **WINDOW))
    found = diagnosis(run, model, head("sound"))
    assert (found.verdict, changes(found, "fits"), found.answers) == ("misread", [{"window": 4}], len(PROMPTS))
    assert found.readings[1].acceptance_length == load_run(run).results[0]["acceptance_length"]


def test_a_few_requests_counts_leave_several_readings_where_their_rounds_leave_one(model, answers):
    """Eight answers cannot put one reading ahead of another by three standard errors."""
    found = diagnosis(served(model, answers, head("faulty", **WINDOW), "requests"), model, head("sound"))
    exact = [reading.change for reading in found.readings if reading.reproduced_share == 1]
    assert (found.verdict, exact, found.mend) == ("several fit", [{"window": 4}], {})
    assert "a run that has each round may tell those apart" in describe_diagnosis(found)


@pytest.mark.parametrize("greedy_drafts", [True, False])
def test_a_sampling_server_is_matched_whether_or_not_it_samples_its_drafts(model, answers, greedy_drafts):
    run = served(model, answers, head("head"), temperature=1.0, greedy_drafts=greedy_drafts)
    reading = diagnosis(run, model, "head").readings[0]
    assert (reading.samples_drafts, reading.difference) == (not greedy_drafts, 0)


def test_the_console_and_the_report_show_it_and_another_servers_run_is_another_request(cli, model, answers):
    run = served(model, answers, head("faulty", norm_before_residual=True))
    flags = ["--model", model.name, "--drafters", "faulty", "--no-timing", "--unfit", "keep", "--out", "scored"]
    status, out, _ = cli("score", run, *flags)
    page = (write_report("scored", figures=[]) / "report.html").read_text()
    assert status == 0
    for text in (out, page):
        assert "In its config.json, set norm_before_residual to false." in text
        assert "position 2" in text
    assert "holds a run with other settings" in cli("score", served(model, answers, head("sound")), *flags)[2]


def test_a_run_that_cannot_be_compared_is_scored_and_a_notice_says_why(model, answers, caplog):
    run = served(model, answers, head("head"))
    assert not score(run, model, ["lookup"]).scoring.served
    assert not score(served(model, answers, "head", "requests"), model, ["head"], max_new_tokens=39).scoring.served
    assert not score([run, served(model, answers, "head")], model, ["head"]).scoring.served
    assert not score(served(model, answers, "head", depth=None), model, ["head"]).scoring.served
    for cause in ("no drafter is a head", "leave out --max-new-tokens", "its depth is not known", "a run by itself"):
        assert cause in caplog.text


@pytest.mark.parametrize("form", ["eagle", "eagle3-specforge", "eagle3-deep", "dflash", "dflash-speculators"])
def test_the_printed_keys_make_a_config_say_each_convention(model, form):
    """Every reading that is tried drafts as the head does whose config was given that reading's keys."""
    folder = make_published("head", form)
    if form == "dflash":
        edited(folder, "config.json", rope_parameters={"rope_theta": 300.0, **YARN})
    loader = Published.named(folder, model, {}).loader
    text = encode_text(model, PROMPTS[0])

    def logits(folder, **options):
        """As a server reads the config, whatever the head's trainer is known to do."""
        stated = Published.named(folder, model, {}).loader.stated.fields
        (drafter,) = choose_drafters([folder], model, options=stated | options)[1]
        return next(drafted_logits(drafter, model, text, [len(text)], 2))

    stated = loader.config_keys(loader.stated)
    for change in loader.other_conventions(loader.stated, len(text)):
        if change in (Convention(state_first=True), Convention(before_final_norm=True)):  # no key states these
            continue
        config = json.loads(Path(folder, "config.json").read_text())
        for key, value in loader.config_keys(loader.stated.changed(change)).items():
            *outer, name = key.split(".")
            if value != stated[key]:
                (config[outer[0]] if outer else config)[name] = value
        Path(shutil.copytree(folder, "mended", dirs_exist_ok=True), "config.json").write_text(json.dumps(config))
        assert logits("mended").equal(logits(folder, **change.fields)), change
        assert not logits("mended").equal(logits(folder)), change


@pytest.mark.parametrize("option", ["rope_theta=0", "rope_theta=high", "rope_scaling=true", "window=-1", "window=null"])
def test_a_bad_rotary_setting_or_window_is_refused(model, option):
    with pytest.raises(MtpsimError, match=f"--head-option {option.partition('=')[0]} is .*; give"):
        choose_drafters([head("head")], model, options=[option])
