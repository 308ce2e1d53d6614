import csv
import json
import shutil

import pytest
from matplotlib.image import imread
from tiny import build_drafters, make_model, snapshot

from mtpsim import MtpsimError, Prompt, compare, generate, load_run
from mtpsim.engine.answer import Answer
from mtpsim.files import owning, write_bytes
from mtpsim.running import live

PROMPTS = [Prompt("the cat sat", "chat"), "abc abc abc", "1, 2, 3"]


def test_the_summary_follows_from_the_rounds_on_disk(model, heads, tmp_path):
    run = compare([heads["mtp"], "draft", "lookup"], PROMPTS, model=model, draft_model=model, depth=3)
    assert run.folder.parent.resolve() == tmp_path / "runs"
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary == run.summary
    assert load_run(run.folder) == run
    assert [(row["drafter"], row["depth"]) for row in run.results] == [
        ("plain", 0),
        ("mtp:mtp", 3),
        ("draft", 3),
        ("lookup", 3),
    ]
    lines = [json.loads(line) for line in (run.folder / "rounds.jsonl").read_text().splitlines()]
    table = list(csv.DictReader((run.folder / "summary.csv").read_text().splitlines()))
    for row, cells in zip(summary["results"], table, strict=True):
        own = [line for line in lines if line["drafter"] == row["drafter"]]
        seconds = sum(line["draft_seconds"] + line["verify_seconds"] for line in own)
        assert (row["rounds"], row["tokens"]) == (len(own), 3 * 63)
        assert row["tokens"] == sum(line["accepted"] + 1 for line in own)
        assert row["acceptance_length"] == float(cells["acceptance_length"]) == row["tokens"] / row["rounds"]
        assert sum(row["position_acceptance"]) == pytest.approx(row["acceptance_length"] - 1)
        assert row["tokens_per_second"] == pytest.approx(row["tokens"] / seconds)
        assert row["speedup"] == pytest.approx(row["tokens_per_second"] / summary["results"][0]["tokens_per_second"])
        assert row["same_as_plain"] == 3
    for name in ("acceptance_length", "position_acceptance", "speedup"):
        assert imread(run.folder / f"{name}.png").std() > 0.05
    assert run.about["request"]["model"]["fingerprint"] == model.checkpoint.digests.sampled
    assert {"torch", "transformers", "mtpsim"} <= run.about["machine"]["versions"].keys()


def test_methods_take_turns_at_going_first(model, monkeypatch):
    order, real = [], Answer.__init__
    monkeypatch.setattr(live, "_warm_up", lambda plan: None)
    monkeypatch.setattr(Answer, "__init__", lambda *given: order.append(given[2] and given[2].name) or real(*given))
    compare(["lookup"], PROMPTS, model=model, max_new_tokens=3)
    assert order == [None, "lookup", "lookup", None, None, "lookup"]


def test_the_same_request_returns_the_saved_run_and_any_other_is_refused(model, small_folder, tmp_path):
    options = {"drafters": ["draft"], "prompts": PROMPTS, "model": model, "draft_model": model, "out": "run"}
    first, before = compare(**options), snapshot(tmp_path / "run")
    assert compare(**options) == first
    for change, named in [
        ({"depth": 4}, "settings.depth is 5 there and 4 here"),
        ({"seed": 1}, "settings.seed"),
        ({"prompts": PROMPTS[::-1]}, "prompts"),
        ({"drafters": ["lookup"]}, "drafters"),
        ({"draft_model": small_folder}, "drafters"),
        ({"model": small_folder}, "model"),
    ]:
        with pytest.raises(MtpsimError, match=f"other settings.*{named}"):
            compare(**options | change)
    assert snapshot(tmp_path / "run") == before


def test_a_folder_of_other_files_is_left_alone(model, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/summary.csv").write_text("mine")
    with pytest.raises(MtpsimError, match="holds other files"):
        compare([], PROMPTS, model=model, out="mine")
    assert snapshot(tmp_path / "mine") == {tmp_path / "mine/summary.csv": b"mine"}


def test_a_killed_run_goes_on_with_the_prompts_that_are_left(model, monkeypatch):
    options = {"drafters": ["lookup"], "prompts": PROMPTS, "model": model, "temperature": 1.0}
    whole, decoded, real = compare(**options), [], live._take_turns

    def dying(lanes, index):
        decoded.append(index)
        if decoded == [0, 1, 2]:
            raise KeyboardInterrupt
        return real(lanes, index)

    monkeypatch.setattr(live, "_take_turns", dying)
    with pytest.raises(KeyboardInterrupt):
        compare(**options, out="run")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("os.cpu_count", lambda: 999)
        with pytest.raises(MtpsimError, match="another set-up"):
            compare(**options, out="run")
    resumed = compare(**options, out="run")
    assert decoded == [0, 1, 2, 2]
    assert [output.token_ids for output in resumed.outputs] == [output.token_ids for output in whole.outputs]
    assert not (resumed.folder / "unfinished").exists()


def test_two_processes_cannot_share_a_folder(model, tmp_path):
    with owning(tmp_path / "run"), pytest.raises(MtpsimError, match="another mtpsim process"):
        compare([], PROMPTS, model=model, out="run")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(MtpsimError, match="No space left"):
        write_bytes(tmp_path / "file", b"new")
    assert snapshot(tmp_path) == {tmp_path / "file": b"old"}


def test_generate_writes_a_folder_only_when_asked(model, tmp_path):
    unsaved = generate("abc", "lookup", model=model, max_new_tokens=9)
    assert not (tmp_path / "runs").exists()
    assert generate("abc", "lookup", model=model, max_new_tokens=9, out="one").token_ids == unsaved.token_ids
    assert json.loads((tmp_path / "one/summary.json").read_text())["results"][0]["speedup"] is None


def test_names_are_not_read_as_formulas_or_markup(cli, heads, tmp_path):
    folder = make_model(tmp_path / "$\\x$")
    head = tmp_path / "[red]$\\y$"
    head.mkdir()
    for file in heads["mtp"].iterdir():
        (head / file.name).write_bytes(file.read_bytes())
    status, out, _ = cli("compare", "--model", folder, "--drafters", head, "--limit", 1, "--max-new-tokens", 4)
    assert status == 0
    assert "mtp:[red]" in out


def test_a_heads_folder_may_hold_a_comma(model, heads):
    shutil.copytree(heads["mtp"], "wide,deep")
    drafters = build_drafters("wide,deep,lookup,wide,deep+lookup", model)
    assert [drafter.name for drafter in drafters] == ["mtp:wide,deep", "lookup", "mtp:wide,deep+lookup"]
