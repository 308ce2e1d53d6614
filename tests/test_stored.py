"""What earlier releases wrote must open whole. Never regenerate stored/: a new format adds folders."""

import json
import shutil
from pathlib import Path

import pytest

from mtpsim import MtpsimError, load_run, project, sweep, write_report
from mtpsim.heads.records import current_design
from mtpsim.heads.store import StoredHead
from mtpsim.results.run import FORMAT

STORED = Path(__file__).parent / "stored"


def stored(kind):
    folders = sorted((Path(__file__).parent / "stored").glob(f"{kind}-*"))
    assert folders
    return pytest.mark.parametrize("folder", folders, ids=lambda path: path.name)


@stored("run")
def test_a_run(folder):
    run = load_run(folder)
    assert sum(len(one.rounds) for one in run.outputs) == sum(row["rounds"] for row in run.results) > 0
    assert (write_report(run, "out", formats="svg") / "figures/confidence.svg").exists()


def contains(ours, stored):
    if isinstance(stored, dict):
        return all(name in ours and contains(ours[name], value) for name, value in stored.items())
    if isinstance(stored, list):
        return len(ours) == len(stored) and all(map(contains, ours, stored))
    return ours == stored


@pytest.mark.parametrize("path", sorted(STORED.rglob("summary.json")), ids=lambda path: path.parent.name)
def test_the_summary_in_python_has_every_stored_figure(path):
    shutil.copytree(path.parent, "run", ignore=shutil.ignore_patterns("*.jsonl"))
    assert contains(load_run("run").summary, json.loads(path.read_bytes()) | {"format": FORMAT})


@stored("import")
def test_an_import(folder):
    assert project(folder, batch=1, depths=3)["results"][0]["acceptance_length"] == 2.5
    assert (write_report(folder, "out", formats="svg") / "figures/position_acceptance.svg").exists()


@stored("head")
def test_a_head(folder):
    head = StoredHead(folder)
    assert sum(weight.numel() for weight in head.module().parameters()) == head.record["parameters"]


def test_a_head_of_format_1_reads_its_layers_whole():
    record = StoredHead(Path(__file__).parent / "stored/head-1").record
    mtp = current_design({**record, "design": record["design"] | {"kv_heads": 4, "layers": [3, 1]}})
    eagle = current_design({**record, "design": record["design"] | {"kind": "eagle", "layers": []}})
    assert (mtp["cache"], mtp["reads"]) == ("target", [(3, 0), (3, 1), (1, 0), (1, 1)])
    assert (eagle["cache"], eagle["reads"]) == ("growing", [])


@pytest.fixture
def first_release(tmp_path):
    """A tiny model, two heads for it and a sweep of them, all written by release 0.1."""
    shutil.copytree(Path(__file__).parent / "stored/release-0.1", tmp_path, dirs_exist_ok=True)
    return {"drafters": ["blocks", "growing"], "prompts": ["the cat sat", "1, 2, 3"], "model": "model"}


def test_heads_of_the_first_release_draft_the_rounds_that_they_did(first_release):
    def rounds(run):
        outputs = [output for output in run.outputs if "auto" not in output.mode]
        return [[(each.tokens, each.proposed, each.rejected) for each in output.rounds] for output in outputs]

    now = sweep(**first_release, depths=4, tree="0,7", max_new_tokens=12)
    assert rounds(now) == rounds(load_run("run"))
    assert len(rounds(now)) == 10


def test_a_run_of_the_first_release_is_still_known_for_the_same_request(first_release):
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    again = sweep(**first_release, depths="4,auto", tree="0,7", max_new_tokens=12, out="run")
    assert again.results == load_run("run").results
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(MtpsimError, match="max_new_tokens"):
        sweep(**first_release, depths="4,auto", tree="0,7", max_new_tokens=13, out="run")


def test_a_run_of_the_first_release_keeps_its_trees_and_adaptive_depths(first_release):
    policies = {(row["mode"], row["tree"], row["adaptive"]) for row in load_run("run").results}
    assert policies == {("chain", 0, False), ("auto", 0, True), ("tree 7", 7, False), ("tree 7 auto", 7, True)}
    assert (write_report("run", "out", formats="svg") / "figures/speedup.svg").exists()


@stored("served")
def test_a_served_run(folder):
    run = load_run(folder)
    assert len(run.to_pandas("outputs")) == sum(load["requests"] for load in run.summary["load"])
    assert (write_report(run, "out", formats="svg", published=True) / "figures/throughput.svg").exists()


def edited(name, change):
    """A copy of a stored run, with `change` applied to each line of its outputs."""
    path = shutil.copytree(Path(__file__).parent / "stored" / name, Path("edited")) / "outputs.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(line | change(line)) + "\n" for line in lines))
    return load_run("edited")


def long_pieces(line):
    return [f" {letter * 8}" for letter in "abcdefghijkl"[: len(line["token_ids"])]]


@pytest.mark.parametrize("name", ["release-0.1/run", "run-1", "run-1-live"])
def test_an_earlier_run_gets_its_copying_from_its_text(name):
    """The answer to the first prompt is a copy of it, and the others are new."""

    def change(line):
        pieces = long_pieces(line)
        prompt = "another" if line["prompt_index"] else "".join(pieces)
        return {"pieces": pieces, "prompt": prompt, "rendered_prompt": None}

    run = edited(name, change)
    outputs = [output for output in run.outputs if output.combination == run.outputs[-1].combination]
    new = [latest for output in outputs[1:] for latest in output.rounds]
    row = run.results[-1]
    assert row["copied_share"] == (len(outputs[0].token_ids) - 1) / row["tokens"]
    early = [start for start in outputs[0].round_starts if start < 3]  # it takes three tokens to show the copy
    assert row["rounds_new_text"] == len(new) + len(early)
    assert all(category["copied_share"] in (0, 1) for category in row["by_category"])


def test_a_later_turn_of_the_first_release_may_copy_from_an_earlier_one():
    def change(line):
        pieces = long_pieces(line)
        return {"pieces": pieces, "text": "".join(pieces), "turn": line["prompt_index"], "opening": "the cat sat"}

    assert edited("release-0.1/run", change).results[0]["copied_share"] == 0.5


def test_an_earlier_served_run_gets_its_copied_share():
    run = edited("served-1", lambda line: {"prompt": line["text"]} if line["category"] == "code" else {})
    (row,) = run.results
    assert {each["category"]: each["copied_share"] for each in row["by_category"]} == {"code": 1, "chat": 0}
    assert (row["copied_share"], row["acceptance_length_new_text"]) == (32 / 37, None)


def test_an_earlier_live_run_gets_its_request_speedup():
    run = load_run(Path(__file__).parent / "stored/run-1-live")
    plain, lookup = (
        sum(output.first_token_seconds + output.seconds for output in run.outputs if output.drafter == name)
        for name in ("plain", "lookup")
    )
    assert run.results[1]["request_speedup"] == pytest.approx(plain / lookup)


def test_a_summary_without_its_large_files_opens_with_the_speedup_that_was_measured():
    shutil.copytree(Path(__file__).parent / "stored/run-1-live", "run", ignore=shutil.ignore_patterns("*.jsonl"))
    summary = json.loads(Path("run/summary.json").read_bytes())
    plain, lookup = summary["results"]
    lookup |= {"speedup": lookup["acceptance_length"], "tokens_per_second": 9 * plain["tokens_per_second"]}
    Path("run/summary.json").write_text(json.dumps(summary))
    run = load_run("run")
    assert run.results[1]["speedup"] == run.summary["best_depths"][0]["speedup"] == pytest.approx(9)
    assert run.results[1]["copied_share"] is None
