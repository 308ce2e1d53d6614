"""The user's files, and another command's, survive whatever mtpsim clears or writes."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from made_up import make_run
from published import make_published
from stand_ins import stand_in
from tiny import Killed, kill_at, snapshot

import mtpsim
from mtpsim import MtpsimError, manage_cache, sweep
from mtpsim.cache import KINDS, cache_folder, evict, files_of, write_entry
from mtpsim.files import owning
from mtpsim.results.folder import RunFolder
from mtpsim.training.corpus import Corpus
from mtpsim.training.spec import imported_head

HEX = "0123456789abcdef"


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def fill_cache(model):
    sweep(["lookup"], ["a"], model=model, depths="auto", max_new_tokens=4)
    list(Corpus(model).first(20))
    converted = imported_head(make_published(Path("published"), "eagle3"), model)
    write_entry(cache_folder() / "weights" / f"{HEX[::-1]}-{HEX}.bin", [b"packed"])
    put(cache_folder() / "weights" / f"{HEX[::-1]}-{HEX[::-1]}.bin.partial", "what a kill left")
    return converted


@pytest.fixture(autouse=True)
def no_quick_charts(monkeypatch):
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)


def test_clearing_leaves_no_file_of_ours(model):
    fill_cache(model)
    cleared = {row["kind"] for row in manage_cache("all")["kinds"] if row["cleared_bytes"]}
    assert cleared >= {"records", "corpora", "weights", "digests", "heads"}
    assert not list(cache_folder().glob("*/*"))


def test_clearing_and_eviction_leave_every_file_of_the_users(model, heads, caplog):
    converted = fill_cache(model)
    cache = cache_folder()
    record = next(iter(files_of("records")))
    mine = [put(cache / kind / name) for kind in KINDS for name in ("notes.txt", "old/data.partial", "old/.lock")]
    mine += [put(record.parent / "notes.txt"), put(converted / "README.md")]
    mine += [put(cache / name) for name in (f"records/{HEX}/{HEX}", f"costs/{HEX}", f"weights/{HEX}-{HEX}.bin")]
    mine += [put(cache / "prompts/spec-bench/question.jsonl"), put(cache / "digests" / HEX, "")]
    mine += shutil.copytree(heads["mtp"], cache / "heads" / HEX).iterdir()
    backup = shutil.copytree(record.parent, Path("backup").absolute())
    mine += [*backup.iterdir(), cache / "records" / HEX[::-1] / record.name, record.parent / HEX]
    (cache / "records" / HEX[::-1]).symlink_to(backup)
    (record.parent / HEX).symlink_to(backup / record.name)
    before = {path: path.read_bytes() for path in mine}

    evict("records", 0)
    assert not record.exists()
    manage_cache("all")
    assert {path: path.read_bytes() for path in mine} == before
    assert not (converted / "head.json").exists()
    assert "damaged or not mtpsim's, so they stay" in caplog.text


def test_a_kind_that_is_a_link_to_another_disk_is_cleared_and_stays_a_link():
    mine = put(Path("disk/notes.txt").absolute())
    cache_folder().mkdir()
    (cache_folder() / "records").symlink_to(mine.parent)
    write_entry(cache_folder() / "records" / HEX / HEX, [b"record"])
    manage_cache("records")
    assert list((cache_folder() / "records").iterdir()) == [cache_folder() / "records/notes.txt"]


def test_clearing_is_refused_while_an_entry_is_written():
    half = put(cache_folder() / "costs" / f"{HEX}.partial")
    with owning(half.parent), pytest.raises(MtpsimError, match="another mtpsim process"):
        manage_cache("costs")
    assert half.exists()


def test_a_run_that_ends_or_grows_removes_only_its_own_progress(model, monkeypatch):
    options = {"drafters": ["lookup"], "prompts": ["a", "b"], "model": model, "max_new_tokens": 4, "out": "run"}
    with monkeypatch.context() as patch:
        kill_at(patch, RunFolder, "save_prompt", call=2)
        with pytest.raises(Killed):
            sweep(depths=1, **options)
    mine = [put(Path("run/unfinished", name)) for name in ("2026-notes.json", f"{HEX}/draft.tex")]
    put(Path("run/costs-of-gpus.json"))
    sweep(depths=1, **options)
    sweep(depths=2, extend=True, **options)
    assert sorted(snapshot(Path("run/unfinished"))) == sorted(mine)


def test_no_command_touches_anothers_files(model, monkeypatch):
    monkeypatch.setattr("mtpsim.report.canvas.Chart.render", lambda chart, kind: f"<svg>{id(chart)}</svg>".encode())
    run = make_run("source")
    head = imported_head(make_published(Path("published"), "eagle3"), model)
    log = put(Path("log"), "draft acceptance rate = 0.50000 (   10 accepted /    20 generated)\n")
    short = {"model": model, "max_new_tokens": 3}
    with stand_in("vllm") as server:
        commands = {
            "report": lambda out: mtpsim.write_report(run, out, figures="speedup", formats="png"),
            "theory": lambda out: mtpsim.theory(0.7, depths=1, out=out),
            "project": lambda out: mtpsim.project(batch=1, depths=1, out=out),
            "compare": lambda out: mtpsim.compare(["lookup"], ["a"], out=out, **short),
            "sweep": lambda out: mtpsim.sweep(["lookup"], ["a"], depths=1, out=out, **short),
            "generate": lambda out: mtpsim.generate("a", "lookup", out=out, **short),
            "import": lambda out: mtpsim.import_log(log, out),
            "measure": lambda out: mtpsim.measure(server.url, ["a"], out=out),
            "export": lambda out: mtpsim.export(head, out, model=model),
            "train": lambda out: mtpsim.train("medusa", out, model=model, tokens=2000, epochs=1),
        }
        for name, command in commands.items():
            command(name)
        beside = set()
        for first, second in itertools.permutations(commands, 2):
            folder = shutil.copytree(first, Path(f"{first}-{second}"))
            before = snapshot(folder)
            try:
                commands[second](folder)
                beside.add((first, second))
            except MtpsimError as error:
                assert "--out" in str(error), (first, second)  # noqa: PT017
            assert before.items() <= snapshot(folder).items(), (first, second)
    beside_heads = itertools.product(["export", "train"], ["report", "theory", "project"])
    beside_runs = itertools.product(["compare", "sweep", "generate", "import", "measure"], ["project"])
    assert beside == {*beside_heads, *beside_runs}


def test_a_folder_whose_figures_were_deleted_is_free_for_another_command(monkeypatch):
    monkeypatch.setattr("mtpsim.report.canvas.Chart.render", lambda chart, kind: b"")
    mtpsim.theory(0.7, depths=1, out="figures")
    with pytest.raises(MtpsimError, match="holds the files of `mtpsim theory`"):
        mtpsim.project(batch=1, depths=1, out="figures")
    for name in set(os.listdir("figures")) - {"report.json"}:
        Path("figures", name).unlink()
    mtpsim.project(batch=1, depths=1, out="figures")
    assert Path("figures/projection.json").exists()
