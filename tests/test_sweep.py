"""`sweep` as a job: its rows, its cached record, and what a kill leaves behind."""

import json
import re

import pytest
from tiny import Killed, kill_at, make_model, rounds_of

from mtpsim import MtpsimError, compare, sweep
from mtpsim.cache import cache_folder, read_entry
from mtpsim.replay.store import TraceStore
from mtpsim.results.folder import RunFolder
from mtpsim.settings import depth_list
from mtpsim.targets.cpu.runner import TunedRunner
from mtpsim.timing import costs
from mtpsim.timing.cost_timer import CostTimer

PROMPTS = ["the cat sat", "abc abc abc", "1, 2, 3", "abc abc abc"]


def counts(run):
    return [(output.combination, output.token_ids, rounds_of(output)) for output in run.outputs]


@pytest.mark.parametrize(
    ("text", "depths"), [("1-5", [1, 2, 3, 4, 5]), ("8, 1,3", [1, 3, 8]), ("0-2,2,16", [1, 2, 16])]
)
def test_depths_are_read(text, depths):
    assert depth_list(text) == depths


def test_the_command_has_a_row_for_each_combination_and_marks_its_estimates(cli, model, tmp_path):
    arguments = ["sweep", "--model", model.name, "--drafters", "lookup", "--limit", 2, "--max-new-tokens", 12]
    arguments += ["--depths", "1,3", "--temperatures", "1,0"]
    status, out, _ = cli(*arguments, "--out", "run", "--json")
    summary = json.loads(out)
    assert status == 0
    assert [(row["drafter"], row["depth"], row["temperature"]) for row in summary["results"]] == [
        (*way, temperature) for temperature in (0, 1) for way in (("plain", 0), ("lookup", 1), ("lookup", 3))
    ]
    assert all(row["speedup_estimated"] for row in (*summary["results"], *summary["best_depths"]))
    assert "speedup_estimated" in (tmp_path / "run/summary.csv").read_text()
    best = max(summary["results"][1:3], key=lambda row: row["speedup"])
    assert summary["best_depths"][0]["depth"] == best["depth"]
    assert f"the best for lookup (greedy) is {best['depth']}: an estimated" in cli(*arguments, "--out", "run")[1]
    assert "another --out" in cli(*arguments, "--out", "run", "--live")[2]
    live = cli(*arguments, "--live")[1]
    assert "a measured" in live
    assert not re.search(r"\best", live)


def test_an_estimate_is_the_rounds_priced_at_the_timed_costs(model, monkeypatch):
    timed = costs.Costs(9, [10.0, 11.0, 13.0], {"greedy": 0.5}, {"draft": {"greedy": [2.0, 5.0]}})
    monkeypatch.setattr(CostTimer, "finish", lambda _: costs.Timing(timed, [timed]))
    run = sweep(["draft"], PROMPTS[:1], model=model, draft_model=model, depths="1-2", max_new_tokens=7)
    assert [row["speedup"] for row in run.results] == pytest.approx([1, 63 / (3 * 14), 63 / (2 * 19.5)])


def test_timed_costs_are_what_each_pass_and_draft_took(model, monkeypatch):
    """On a clock that only a pass of the model moves: by 10, and 1 for each row."""
    now, real = [0.0], TunedRunner.forward_batch

    def forward_batch(self, feeds):
        now[0] += 10 + sum(len(feed.tokens) for feed in feeds)
        return real(self, feeds)

    monkeypatch.setattr(TunedRunner, "forward_batch", forward_batch)
    monkeypatch.setattr(model, "clock", lambda: now[0])
    run = sweep(["draft"], PROMPTS, model=model, draft_model=model, depths="1-3", max_new_tokens=9)
    timed = json.loads((run.folder / "costs.json").read_text())["costs"]
    assert timed["passes"] == [11, 12, 13, 14]
    first, deepest = timed["drafting"]["draft"]["greedy"]
    assert deepest - first == pytest.approx(2 * 11, abs=0.3)
    # Every draft is right, so a first step also runs the last draft of the round before, unless the text is new.
    assert 11.5 < first <= 12


def test_another_drafter_or_depth_generates_nothing_again(model, heads, monkeypatch):
    options = {"prompts": PROMPTS, "model": model, "temperatures": "0,1", "max_new_tokens": 16}
    first = sweep(["lookup"], depths=2, **options)
    with monkeypatch.context() as patch:
        patch.setattr("mtpsim.replay.store.record", lambda *_: pytest.fail("the target generated"))
        later = sweep([heads["mtp"], "lookup"], depths="2,4", **options)
    assert [
        one for one in counts(later) if (one[0].drafter, one[0].policy.depth) in (("plain", 0), ("lookup", 2))
    ] == counts(first)
    monkeypatch.setenv("MTPSIM_CACHE", "empty")
    assert counts(sweep([heads["mtp"], "lookup"], depths="2,4", **options)) == counts(later)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"top_k": 3}, {"top_p": 0.5}, {"raw": True}, {"max_new_tokens": 9}, {}]
)
def test_a_record_serves_only_the_question_that_made_it(tmp_path, change):
    options = {"drafters": [], "prompts": PROMPTS, "model": make_model(tmp_path / "model"), "max_new_tokens": 12}
    sweep(temperatures=0.9, **options)
    if not change:
        make_model(tmp_path / "model", seed=5)
    replayed, live = sweep(temperatures=0.9, **options | change), compare(temperature=0.9, **options | change)
    assert counts(replayed) == counts(live)


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:9000] + bytes(4000) + data[13000:]])
def test_a_damaged_record_is_made_again(model, heads, damage):
    first = sweep([heads["mtp"]], PROMPTS, model=model, max_new_tokens=9)
    whole = {path: path.read_bytes() for path in cache_folder().glob("records/*/[!.]*")}
    for path, data in whole.items():
        path.write_bytes(damage(data))
    assert counts(sweep([heads["mtp"]], PROMPTS, model=model, max_new_tokens=9)) == counts(first)
    assert [len(path.read_bytes()) for path in whole] == [len(data) for data in whole.values()] != []
    assert all(read_entry(path) for path in whole)


@pytest.mark.parametrize(("owner", "step"), [(TraceStore, "save"), (RunFolder, "save_prompt")])
def test_a_killed_sweep_ends_with_the_same_counts(model, heads, monkeypatch, owner, step):
    options = {"drafters": [heads["eagle"], "lookup"], "prompts": PROMPTS, "model": model, "max_new_tokens": 16}
    whole = sweep(temperatures="0,1", **options)
    monkeypatch.setenv("MTPSIM_CACHE", "empty")
    kill_at(monkeypatch, owner, step, call=3)
    with pytest.raises(Killed):
        sweep(temperatures="0,1", out="run", **options)
    kept = {path: path.stat().st_ino for path in cache_folder().glob("records/*/[!.]*")}
    assert counts(sweep(temperatures="0,1", out="run", **options)) == counts(whole)
    assert len(kept) >= 2
    assert all(path.stat().st_ino == written for path, written in kept.items())


def test_a_sweep_takes_no_single_depth(model):
    with pytest.raises(MtpsimError, match="give depths"):
        sweep(["lookup"], PROMPTS, model=model, depth=3)
