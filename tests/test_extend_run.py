"""--extend, against the same run made in one go."""

import json
import shutil
from pathlib import Path

import pytest
from published import make_published
from tiny import Killed, kill_at

from mtpsim import MtpsimError, Prompt, compare, load_run, sweep
from mtpsim.running.plan import Plan

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = ["the cat sat on the cat", "1, 2, 1, 2", "the cat sat on the cat", "abc abc"]
COUNTED = "drafter", "depth", "temperature", "prompts", "rounds", "accepted", "alpha", "acceptance_length_ci95"


@pytest.fixture
def common(model, small_folder, monkeypatch):
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
    return {"model": model, "draft_model": small_folder, "max_new_tokens": 10}


@pytest.fixture
def work(monkeypatch):
    """Each prompt and method that is answered."""
    done, outputs = [], Plan.outputs

    def counted(plan, index, *others):
        done.extend((index, method.name, method.policy.depth) for method in plan.methods)
        return outputs(plan, index, *others)

    monkeypatch.setattr(Plan, "outputs", counted)
    return done


def counts(run):
    return sorted([row[name] for name in COUNTED] for row in run.results)


@pytest.mark.parametrize("live", [False, True])
def test_a_run_that_grew_in_every_way_equals_one_made_in_one_go(common, heads, live):
    whole = {"drafters": [heads["mtp"], "lookup"], "prompts": PROMPTS, "depths": "1-3", "temperatures": "0,1"}
    sweep([heads["mtp"]], PROMPTS[:2], depths="1-3", live=live, out="run", **common)
    with pytest.raises(MtpsimError, match="add to it with --extend"):
        sweep(**whole, live=live, out="run", **common)
    grown, fresh = sweep(**whole, live=live, out="run", extend=True, **common), sweep(**whole, live=live, **common)
    assert counts(grown) == counts(fresh)
    assert grown.summary["differences"] == fresh.summary["differences"]
    assert [(one.combination, one.prompt_index, one.token_ids) for one in grown.outputs] == [
        (one.combination, one.prompt_index, one.token_ids) for one in fresh.outputs
    ]
    assert all(row["speedup_ci95"] for row in grown.results)
    assert sweep(**whole, live=live, out="run", **common).summary == grown.summary
    assert not any(path.is_dir() for path in Path("run").iterdir())


def test_only_the_missing_work_is_done_and_the_old_rows_stay(common, work):
    first = sweep(["lookup"], PROMPTS[:2], depths=2, out="run", **common)
    work.clear()
    second = sweep(["draft"], PROMPTS[:2], depths="2,4", out="run", extend=True, **common)
    assert work == [(index, *way) for index in (0, 1) for way in (("plain", 0), ("draft", 2), ("draft", 4))]
    for before, after in zip(first.results, second.results, strict=False):
        assert after | {"speedup_noisy": None} == before | {"speedup_noisy": None}  # that is said of the whole run
    assert [{row["drafter"], row["against"]} for row in second.summary["differences"]] == [{"draft", "lookup"}]
    assert second.about["request"]["settings"]["depths"] == [2, 4]
    work.clear()
    assert sweep(["draft"], PROMPTS[:1], depths=4, out="run", extend=True, **common).summary == second.summary
    assert work == []


def test_prompts_alone_can_be_given(common, work):
    compare(["lookup"], PROMPTS[:2], out="run", **common)
    work.clear()
    grown = compare(["lookup"], PROMPTS[3:], out="run", extend=True, **common)
    assert (len(work), grown.about["request"]["prompts"]["count"]) == (2, 3)
    assert counts(grown) == counts(compare(["lookup"], [*PROMPTS[:2], PROMPTS[3]], **common))


def test_a_machine_that_has_slowed_since_does_not_change_a_new_drafters_speedup(common, monkeypatch):
    def run_at(seconds_a_tick, drafters, **flags):
        ticks = iter(range(10**9))
        monkeypatch.setattr(type(common["model"]), "clock", lambda _: seconds_a_tick * next(ticks))
        return compare(drafters, PROMPTS[:2], **flags, **common).results[-1]["speedup"]

    run_at(1, ["lookup"], out="run")
    assert run_at(3, ["draft"], out="run", extend=True) == pytest.approx(run_at(1, ["draft"]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_new_tokens": 9}, "max_new_tokens is 10 there and 9 here"),
        ({"live": True}, "it was replayed"),
        ({"drafters": ["draft"], "prompts": PROMPTS[:1]}, "1 of its 2 are not given"),
        ({"drafters": ["draft"], "prompts": PROMPTS}, r"also ask for lookup \(depth 2, greedy\)"),
        ({"out": None}, "give its folder as --out"),
        ({"out": "nowhere"}, "does not exist"),
    ],
)
def test_what_could_not_be_pooled_is_refused(common, change, cause):
    asked = {"drafters": ["lookup"], "prompts": PROMPTS[:2], "depths": 2, "out": "run", **common}
    before = sweep(**asked)
    with pytest.raises(MtpsimError, match=cause):
        sweep(**asked | change, extend=True)
    assert load_run("run").summary == before.summary


def test_a_kill_at_any_step_leaves_a_whole_run_and_the_same_command_goes_on(common, monkeypatch):
    old = sweep(["lookup"], PROMPTS[:2], depths=2, out="old", **common)
    asked = {"drafters": ["lookup"], "prompts": PROMPTS[:3], "depths": "2,3", "extend": True, **common}
    new, seen = sweep(**asked, out=shutil.copytree("old", "new")), set()
    for call in range(1, 40, 2):
        folder = shutil.copytree("old", f"killed{call}")
        with monkeypatch.context() as patch:
            kill_at(patch, Path, "replace", call=call)
            try:
                sweep(**asked, out=folder)
                break
            except Killed:
                pass
        left = load_run(folder)
        assert counts(left) in (counts(old), counts(new))
        seen.add(len(left.outputs))
        assert counts(sweep(**asked, out=folder)) == counts(new)
    assert seen == {4, 9}


def test_rows_that_an_extended_run_lacks_are_named_and_then_made(common, heads):
    sweep([heads["mtp"]], PROMPTS[:1], depths="1-2", tree="0,4", out="run", **common)
    sweep(["draft"], PROMPTS[:1], depths=4, out="run", extend=True, **common)
    whole = {"drafters": [heads["mtp"], "draft"], "prompts": PROMPTS[:1], "depths": "1,2,4", "tree": "0,4", **common}
    with pytest.raises(MtpsimError, match=r"lacks 7 of these rows: mtp:mtp \(.*depth 4.*add them with --extend"):
        sweep(**whole, out="run")
    grown = sweep(**whole, out="run", extend=True)
    assert len(grown.results) == 13
    assert sweep(**whole, out="run").summary == grown.summary


@pytest.mark.parametrize("depths", [2, "2,3"])
def test_prompts_take_the_categories_that_they_have_now(common, work, depths):
    sweep(["lookup"], [Prompt(text, "old") for text in PROMPTS[:2]], depths=2, out="run", **common)
    work.clear()
    edited = [Prompt(PROMPTS[0], "prose"), Prompt(PROMPTS[1], "numbers")]
    run = sweep(["lookup"], edited, depths=depths, out="run", extend=True, **common)
    assert not any(depth == 2 for _, _, depth in work)
    assert {(output.prompt_index, output.category) for output in run.outputs} == {(0, "prose"), (1, "numbers")}
    assert all({part["category"] for part in row["by_category"]} == {"prose", "numbers"} for row in run.results)
    assert run.about["request"] == sweep(["lookup"], edited, depths=depths, **common).about["request"]


def test_a_run_that_did_not_record_a_heads_deepest_draft_reopens_and_extends(model):
    options = {"model": model, "max_new_tokens": 4, "out": "run"}
    heads = [make_published("head", "dflash")]
    about = compare(heads, ["a"], **options).folder / "run.json"
    stored = json.loads(about.read_text())
    del stored["request"]["drafters"][-1]["published"]["deepest"]
    about.write_text(json.dumps(stored))
    compare(heads, ["a"], **options)
    assert len(compare(heads, ["a", "b"], extend=True, **options).outputs) == 4
