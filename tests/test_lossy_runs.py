"""Lossy rules in every command: their text, their damage, and how it is shown."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from test_extending import examples  # noqa: F401
from test_lossy_rules import Always
from tiny import LETTERS, Killed, kill_at, make_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from mtpsim import (
    Model,
    MtpsimError,
    Prompt,
    check,
    compare,
    generate,
    load_run,
    plot,
    project,
    score,
    sweep,
    write_report,
)
from mtpsim.report.canvas import Canvas
from mtpsim.report.overlay import Overlay
from mtpsim.results.folder import RunFolder
from mtpsim.results.grading import matches
from mtpsim.results.intervals import paired_share_interval, share_interval

PROMPTS = ["the cat sat", "1, 2, 3", "abab abab"]
NEUTRAL = [("relaxed", "delta=0"), ("threshold", "acc=1"), ("fly", "threshold=2")]


@pytest.fixture
def options(model, small_folder):
    return {"model": model, "draft_model": small_folder, "max_new_tokens": 24}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, model, small_folder):
    prompts = [Prompt(f"{text} {count}", answer="#### 7") for text in PROMPTS for count in range(2)]
    given = {"model": model, "draft_model": small_folder, "max_new_tokens": 24, "depths": 3, "verify": "relaxed"}
    out = tmp_path_factory.mktemp("lossy") / "run"
    return sweep(["draft"], prompts, verify_options="delta=0,.2,1", out=out, **given)


def answers(run, **fields):
    return [one for one in run.outputs if all(getattr(one, name) == value for name, value in fields.items())]


@pytest.mark.parametrize(("rule", "option"), NEUTRAL)
def test_a_neutral_setting_gives_the_lossless_rules_tokens(options, heads, rule, option):
    drafters = ["draft", f"{heads['mtp']}+lookup"]
    given = {"depths": 3, "temperatures": "0,1", "top_p": 0.9, "batch": "1,2", "seed": 5}
    run = sweep(drafters, PROMPTS, verify=rule, verify_options=[option], **given, **options)
    lossy, lossless = answers(run, lossy_rule=f"{rule} {option}"), answers(run, lossy_rule=None, depth=3)
    assert len(lossy) == 24
    assert [one.token_ids for one in lossy] == [one.token_ids for one in lossless]
    assert not any(one.forgiven for one in lossy)


@pytest.mark.parametrize(("rule", "neutral"), NEUTRAL)
def test_check_shows_the_difference_at_the_default_and_none_at_the_neutral_setting(options, rule, neutral):
    given = {"verify": rule, "samples": 8, "depth": 2, **options}
    failed = [one for one in check(["draft"], PROMPTS, **given)["checks"] if one["status"] == "failed"]
    assert [one["drafter"] for one in failed[:2]] == [None, "draft"]
    assert all(f"lossy {rule}" in one["check"] and "it forgave" in one["detail"] for one in failed)
    assert check(["draft"], PROMPTS, verify_options=neutral, **given)["passed"]


def test_the_damage_is_what_transformers_finds_in_the_text(swept, model):
    module = AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.float32)

    def measured(outputs):
        log_probs, refused = [], []
        for output in outputs:
            text = torch.tensor(model.tokenizer.encode(output.rendered_prompt) + output.token_ids)
            with torch.no_grad():
                rows = module(text[None, :-1]).logits[0, -len(output.token_ids) :].log_softmax(1)
            log_probs += rows[range(len(rows)), output.token_ids].tolist()
            refused += (rows.argmax(1) != torch.tensor(output.token_ids)).tolist()
        return np.mean(log_probs), np.mean(refused)

    plain, _ = measured(answers(swept, drafter="plain"))
    assert not swept.replayed
    assert [row.lossy_rule for row in swept.rows] == [None, None, *(f"relaxed delta={at}" for at in (0, 0.2, 1))]
    for row in swept.rows[1:]:
        likelihood, share = measured(answers(swept, combination=row.combination))
        assert row.damage.forgiven_share == pytest.approx(share)
        assert row.damage.log_likelihood_change == pytest.approx(likelihood - plain, abs=1e-3)
        assert row.damage.acceptance_gain == pytest.approx(row.acceptance_length - swept.rows[1].acceptance_length)
        assert (row.damage.graded, row.damage.cut_off, row.damage.plain_cut_off) == (6, 6, 6)
    damage = swept.rows[-1].damage
    assert damage.forgiven_share_ci95[0] > 0 > damage.log_likelihood_change_ci95[1]
    assert load_run(swept.folder).summary == json.loads((swept.folder / "summary.json").read_text())


def test_accuracy_is_paired_with_plain_decodings(options, monkeypatch):
    """Here a right answer is the start of plain decoding's."""
    plain = [generate(text, "plain", **options).text for text in PROMPTS]
    monkeypatch.setattr("mtpsim.results.grading.matches", lambda text, right, is_cut_off: text.startswith(right))
    prompts = [Prompt(PROMPTS[0], answer=plain[0]), Prompt(PROMPTS[1], answer=plain[1][0]), Prompt(PROMPTS[2])]
    _, lossless, lossy = compare(["draft"], prompts, verify=Always(), **options).rows
    assert (lossless.damage.accuracy, lossless.damage.accuracy_change) == (1, 0)
    damage = lossy.damage
    assert (damage.graded, damage.accuracy, damage.plain_accuracy, damage.accuracy_change) == (2, 0.5, 1, -0.5)


def test_it_is_marked_as_lossy_in_every_file_of_a_run_and_a_report(swept):
    with (swept.folder / "summary.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert (last["lossy_rule"], last["verify"]) == ("relaxed delta=1", "relaxed")
    assert float(last["forgiven_share_ci95_low"]) > 0
    for table in ("summary", "outputs", "rounds"):
        assert "relaxed delta=1" in set(swept.to_pandas(table)["lossy_rule"])
    report = write_report(swept, "report", formats="svg")
    assert {"damage.svg", "table_damage.md", "table_accuracy.tex"} <= {path.name for path in report.glob("*/*")}
    unmarked = {path.name for path in report.rglob("*.*") if "lossy" not in path.read_text()}
    assert unmarked <= {".lock", "report.json"}  # that is only a list of the files
    assert (
        "relaxed (top_k 10; delta 0.0, 0.2, 1.0; only_thinking false)" in (report / "captions/speedup.txt").read_text()
    )
    opening = (report / "report.html").read_text().partition('id="drafters"')[0]
    assert "greedy, draft emits" in opening
    assert "Under the lossless rule, every greedy output equals" in opening


def test_the_damage_is_drawn_on_the_authors_axes(swept):
    axes = plot(swept, "damage", ax=Figure().subplots())
    points = [(row.damage.forgiven_share, row.damage.acceptance_gain) for row in swept.rows[2:]]
    assert points in [list(map(tuple, line.get_xydata())) for line in axes.lines]
    assert [text.get_text() for text in axes.texts] == ["delta=0", "delta=0.2", "delta=1"]


def test_figures_tell_lossy_points_apart_and_give_the_cut_offs(swept):
    canvas = Canvas("screen", ["draft"])
    markers = [canvas.line_style(result.series)["marker"] for result in Overlay([swept]).drafting]
    assert len(set(markers)) == len(markers) == 4
    caption = (write_report(swept, "report", figures="damage", formats="svg") / "captions/damage.txt").read_text()
    assert "Prompts graded: 6 of 6. Cut off: 6 of plain decoding's answers and 6 of a lossy setting's" in caption
    assert "Prompts graded: 6 of 6" in Path("report/figures/damage.svg").read_text()


def test_defaults_are_recorded_and_named(options):
    run = sweep(["draft"], PROMPTS[:1], verify="fly", depths="3,8", out="run", **options)
    assert run.about["request"]["lossy_rules"]["fly"]["by_depth"] == {"window": [1, 1, 2, 3, 4, 5, 6]}
    report = write_report(run, "report", figures="speedup", formats="svg")
    assert "window 2 at depth 3, 6 at depth 8" in (report / "captions/speedup.txt").read_text()
    assert [text.get_text() for text in plot(run, "damage", ax=Figure().subplots()).texts] == ["default"]
    run = compare(["draft"], PROMPTS[:1], verify="near.py:Near", **options)
    assert run.about["request"]["lossy_rules"]["near"]["options"] == {"share": 0.5}


def test_keys_are_graded_or_named_and_a_corrected_one_is_graded_anew(options, caplog, monkeypatch):
    rows = [
        {"question": "ab", "answer": ["7"]},
        {"question": "cd", "answer": ["x", "y"]},
        {"turns": ["ef", "gh"], "answer": "8"},
    ]
    given = {"verify": "relaxed", **options}
    assert compare(["draft"], rows, **given).rows[-1].damage.graded == 1
    assert re.search(r"cannot be graded: 1 \(.* item 2 ", caplog.text)
    assert "not graded without --turns all: 1" in caplog.text
    assert "mtpsim score" not in caplog.text

    monkeypatch.setattr("mtpsim.results.grading.matches", lambda text, right, is_cut_off: right == "9")
    given |= {"turns": "all", "out": "run"}
    run = compare(["draft"], rows, **given)
    assert [one.right_answer for one in answers(run, drafter="plain")][2:] == [None, "8"]
    assert run.rows[-1].damage.accuracy == 0
    rows[0]["answer"] = "9"
    assert compare(["draft"], rows, extend=True, **given).rows[-1].damage.accuracy == pytest.approx(1 / 3)
    assert compare(["draft"], rows, **given).rows[-1].damage.accuracy == pytest.approx(1 / 3)


def test_the_console_shows_the_price(cli, model, small_folder):
    arguments = ["--model", model.name, "--draft-model", small_folder, "--verify", "relaxed", "--max-new-tokens", 16]
    _, out, _ = cli("compare", *arguments, "--drafters", "draft", "--limit", 2)
    assert re.search(r"The price of lossy rules.*draft, lossy relaxed +\+\d.*lossless rule refused", out, re.DOTALL)
    assert re.search(
        r"draft, lossy relaxed: .*\nIt forgave [1-9]", cli("generate", "a", *arguments, "--drafter", "draft")[1]
    )


def test_nothing_takes_a_lossy_run_for_the_targets_own(swept, options):
    scored = score(swept, ["lookup"], model=options["model"], depths=1, timing=False)
    assert [one.token_ids for one in answers(scored, drafter="plain")] == [
        one.token_ids for one in answers(swept, drafter="plain")
    ]
    projected = project(swept, depths=3, batch=1, cost_as="mtp")
    assert projected["results"][-1]["acceptance_length"] == pytest.approx(swept.rows[1].acceptance_length)
    generate("abc", "draft", verify="relaxed", out="alone", **options)
    assert "damage" in load_run("alone").results[0]
    with pytest.raises(MtpsimError, match="lossy rule"):
        score("alone", ["lookup"], model=options["model"])
    with pytest.raises(MtpsimError, match="lossy rule"):
        project("alone", cost_as="mtp")
    with pytest.raises(MtpsimError, match="saved answers cannot score it"):
        score(swept, verify="fly")


def test_a_run_resumes_only_under_its_own_option_and_is_extended_by_other_rules(options, monkeypatch):
    given = {"out": "run", "depth": 2, **options}
    kill_at(monkeypatch, RunFolder, "save_prompt", call=2)
    with pytest.raises(Killed):
        compare(["draft"], PROMPTS, verify="relaxed", verify_options={"delta": 1}, **given)
    for other in ({"verify": "relaxed", "verify_options": {"delta": 0.5}}, {}):
        with pytest.raises(MtpsimError, match=r"other settings \(lossy_rules"):
            compare(["draft"], PROMPTS, **other, **given)
    first = compare(["draft"], PROMPTS, verify="relaxed", verify_options="delta=1.0", **given)
    both = compare(["draft"], PROMPTS, verify="fly", extend=True, **given)
    assert [row.lossy_rule for row in both.rows] == [None, None, "relaxed delta=1", "fly"]
    assert both.rows[2].damage == first.rows[2].damage
    assert list(both.about["request"]["lossy_rules"]) == ["relaxed delta=1", "fly"]

    other = compare(["draft"], PROMPTS, verify=Always, **given | {"out": "other"})
    table = (
        write_report([both, other], "report", figures="damage", formats="svg") / "tables/table_damage.md"
    ).read_text()
    assert "| draft (run of relaxed and fly) |" in table
    assert "| draft, lossy Always (run of Always) |" in table


def test_later_turns_auto_depth_and_batches_keep_each_rule_apart(options):
    given = {"depth": "auto", "batch": "1,2", "turns": "all", "verify": Always()}
    run = compare(["draft"], [Prompt("ab", later=("cd",)), Prompt("ef")], **given, **options)
    assert len({one.rendered_prompt for one in run.outputs}) == 3
    assert [found.lossy_rule for found in run.figures.break_even] == [None, "Always"]


def test_a_forgiven_end_token_ends_the_answer_and_those_after_it_do_not_count(model):
    class Ends:
        name = "ends"

        def start(self, context):
            pass

        def propose(self, context, depth, sampler):
            return [sampler.draft(np.eye(model.tokenizer.size)[1])] * depth

    output = generate("abc", Ends(), model=model, verify=Always())
    assert (output.token_ids[1:], output.stop, output.forgiven) == ([1], "end", [1])


def test_a_model_that_can_think_is_relaxed_only_while_it_does(tmp_path):
    folder = make_model(tmp_path / "thinker", letters=[*LETTERS, "<think>", "</think>"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    given = {"model": Model(folder), "verify": "relaxed", "max_new_tokens": 12}
    prompt = f"{LETTERS} abab"
    wide = {"top_k": 50, "delta": 1}
    assert not generate(prompt, "lookup", verify_options=wide, **given).forgiven
    assert generate(prompt, "lookup", verify_options=wide | {"only_thinking": False}, **given).forgiven
    assert generate(f"<think>{prompt}", "lookup", verify_options=wide, **given).forgiven


def test_the_rule_of_the_docs(options):
    given = {"depths": 3, "verify": "near.py:Near", "verify_options": ["share=1,0.1"], "out": "run", **options}
    _, _, neutral, loose = sweep(["draft"], PROMPTS, **given).rows
    assert (neutral.lossy_rule, neutral.same_as_plain) == ("near share=1", 3)
    assert loose.damage.forgiven_share > 0
    Path("near.py").write_text(Path("near.py").read_text().replace("probs.max()", "probs.mean()"))
    with pytest.raises(MtpsimError, match=r"near share=0\.1\.code changed"):
        sweep(["draft"], PROMPTS, **given | {"depths": 2}, extend=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--verify relax", "choose from token, block, relaxed, threshold, fly"),
        ("--verify-option delta=1", "--verify token takes no --verify-option"),
        ("--verify relaxed --verify-option delta", "give KEY=VALUE"),
        ("--verify relaxed --verify-option delta=", "gives delta no value"),
        ("--verify relaxed --verify-option delta=2", "Expected float <= 1.0, for delta"),
        ("--verify relaxed --verify-option delta=NaN", "for delta"),
        ("--verify relaxed --verify-option delta=0,1", "one value for each"),
        ("--verify relaxed --verify-option only_thinking=true", "tokens such as <think>"),
        ("--verify fly --verify-option delta=1", "choose from window, threshold, top_k"),
        ("--verify fly --tree 4", "a rule for chains"),
        ("--verify fly --fastest", "chooses by a replay"),
        ("--verify bad.py:Absent", "cannot load bad.py:Absent"),
        ("--verify bad.py:Empty", "is no rule"),
        ("--verify bad.py:Raises", "rule Raises failed in accepts: ValueError: assignment destination is read-only"),
        ("--verify bad.py:Writes --temperature 1", "is read-only"),
        ("--verify bad.py:Sets", "cannot assign to field 'drafts'"),
        ("--verify bad.py:Raises --verify-option x=1", "cannot make rule"),
        ("--verify bad.py:Silent", "rule Silent returned None"),
    ],
)
def test_bad_input_gets_one_line(cli, model, small_folder, arguments, cause):
    Path("bad.py").write_text(
        "class Empty: pass\n"
        "class Raises:\n def accepts(self, chain, at): chain.probs(at)[0] = 1\n"
        "class Writes:\n def accepts(self, chain, at): chain.drafts[at].probs[0] = 1\n"
        "class Sets:\n def accepts(self, chain, at): chain.drafts = ()\n"
        "class Silent:\n def accepts(self, chain, at): pass\n"
    )
    models = ["--model", model.name, "--draft-model", small_folder, "--drafter", "draft"]
    status, _, err = cli("generate", "abc", *models, *arguments.split())
    assert (status != 0, cause in err, err.strip().count("\n")) == (True, True, 0), err


@pytest.mark.parametrize(
    ("text", "right", "expected"),
    [
        ("48 + 24 = 72 clips.", "She sold 48/2 = <<48/2=24>>24.\n#### 72", True),
        ("#### 72\nThat took 2 steps.", "72", True),
        ("#### 1. Add them\nIt is 72.", "72", True),
        ("The answer is $1,200.00 after 3 days.", "#### 1200", True),
        ("The answer is 720", "72", False),
        ("So 10-3", "-3", False),
        ("It falls to -3.", "-3", True),
        (r"Thus $\boxed{\dfrac{1}{2}}$, as in step 3", "0.5", True),
        (r"\boxed{\left( 3, \frac{\pi}{2} \right)}", r"So it is $\boxed{(3,\frac{\pi}{2})}$.", True),
        (r"\boxed{2\sqrt{3}}", r"3\sqrt{2}", False),
        ("A cat is no fish, so the answer is (B).", "B", True),
        ("A cat is no fish.", "A", False),
        ("C. Paris, and not D", "C", True),
        ("**Answer:** A", "(A)", True),
        ("no number", "0", False),
        ("It was in 1999", "It was in the year of 1999", None),
        ("x", '["x", "y"]', None),
        *((rf"\boxed{{{stated}}}", "2", False) for stated in (r"\sqrt{2}", r"2\pi", "(2,5)", "2, 5", "2+3i", "2x")),
        *(
            (f"The answer is {stated}.", key, False)
            for stated in ("2^{10}", "2 or 10", "(2, 10)")
            for key in ("2", "10")
        ),
        (r"\boxed{\frac{3\pi}{4}}", "3", False),
        (r"\boxed{x=2, y=3}", "3", False),
        (r"\boxed{A, C}", "A", False),
        ("The answer is A or B.", "B", False),
        ("The answer is 2 million.", "2", False),
        *(
            (working, key, key == "72")
            for working in (
                "The answer is 48 + 24 = 72.",
                "Answer:\n1. April: 48\n2. May: 24\nTotal 72",
                "Answer: In April she sold 48, in May 24, so in all 72.",
            )
            for key in ("1", "48", "72")
        ),
        (r"\boxed{\frac{4}{3}}", r"\frac43", True),
        (r"\boxed{1\frac{1}{2}}", "1.5", True),
        (r"\boxed{5}", "x=5", True),
        (r"\boxed{y=5}", "x=5", False),
        (r"\boxed{12 \text{ cm}^2}", "12", True),
        (r"\boxed{5.4}", r"5.4 \text{ cents}", True),
        (r"\boxed{18}", "18 dollars", True),
        (r"\boxed{p-q}", "p - q", True),
        (r"\boxed{p+q}", "p - q", False),
        ("The answer is **Even**, as 2 divides it.", r"\text{even}", True),
        ("The capital is Paris.", "Paris", True),
        ("It is not Paris.", "Paris", False),
    ],
)
def test_grading(text, right, expected):
    assert matches(text, right) is expected


def test_an_answer_that_was_cut_off_is_right_only_if_it_had_stated_its_result():
    assert not matches("We have 72", "72", is_cut_off=True)
    assert not matches("The answer is 7", "7", is_cut_off=True)
    assert not matches("Answer: In April she sold 48 clips, and then", "48", is_cut_off=True)
    assert matches("The answer is 72. To check", "72", is_cut_off=True)


def test_intervals_of_accuracy_have_width_where_all_answers_agree():
    right = {str(prompt): (1, 1) for prompt in range(20)}
    assert share_interval(right) == pytest.approx([20 / (20 + 1.96**2), 1], abs=1e-4)
    assert paired_share_interval(right, right) == pytest.approx([-1.96 / 22, 1.96 / 22], abs=1e-4)
    worse = right | {str(prompt): (0, 1) for prompt in range(5)}
    reach = 1.96 * np.sqrt(6 - 25 / 22) / 22
    assert paired_share_interval(worse, right) == pytest.approx([-5 / 22 - reach, -5 / 22 + reach], abs=1e-4)
