"""Whatever is kept is keyed on all that decides it, and a damaged cache entry is made again."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save
from tiny import Killed, edited, kill_at, make_head, make_model, rounds_of, with_weights

from mtpsim import Draft, Model, MtpsimError, bench, compare, generate, manage_cache, sweep
from mtpsim.cache import cache_folder, files_of, read_entry
from mtpsim.drafters.user import UserDrafter
from mtpsim.results.folder import RunFolder
from mtpsim.targets import digests

pytestmark = pytest.mark.usefixtures("no_charts")

OPTIONS = {"prompts": ["the cat", "abc abc"], "max_new_tokens": 6, "out": "run"}


def swap_two_letters(folder):
    path = Path(folder, "tokenizer.json")
    path.write_text(path.read_text().replace('"x"', '"@"').replace('"y"', '"x"').replace('"@"', '"y"'))


def nudge_one_weight(folder):
    with_weights(folder, lambda tensors: tensors["lm_head.weight"][7, 2].add_(0.5))


EDITS = {
    "rope_theta is 500.0 there and 900.0 here": lambda folder: edited(
        folder, "config.json", rope_parameters={"rope_type": "default", "rope_theta": 900.0}
    ),
    "template": lambda folder: Path(folder, "chat_template.jinja").write_text("{{ messages[0].content }}"),
    "end_tokens": lambda folder: edited(folder, "generation_config.json", eos_token_id=[1, 9]),
    "repetition_penalty": lambda folder: edited(folder, "generation_config.json", repetition_penalty=1.1),
    "tokenizer": swap_two_letters,
    "weights changed": nudge_one_weight,
}


@pytest.mark.parametrize("named", EDITS)
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_refuses_an_edited_model_and_names_the_edit(tmp_path, monkeypatch, named, is_finished):
    folder = make_model(tmp_path / "model")
    kill_at(monkeypatch, RunFolder, "save_prompt", call=9 if is_finished else 2)
    with suppress(Killed):
        compare(["lookup"], model=folder, **OPTIONS)
    EDITS[named](folder)
    with pytest.raises(MtpsimError, match=rf"model\.[\w.]*{named}"):
        compare(["lookup"], model=folder, **OPTIONS)


def test_a_run_refuses_an_edited_draft_model(model, tmp_path):
    compare(["draft"], model=model, draft_model=(small := make_model(tmp_path / "small")), **OPTIONS)
    nudge_one_weight(small)
    with pytest.raises(MtpsimError, match=r"drafters\.draft\.model\.weights"):
        compare(["draft"], model=model, draft_model=small, **OPTIONS)


def test_a_head_follows_its_weights_to_another_folder_or_dtype_but_not_through_an_edit(model, heads, tmp_path):
    wider = with_weights(
        shutil.copytree(model.name, tmp_path / "copy"),
        lambda tensors: tensors.update({key: value.float() for key, value in tensors.items()}),
    )
    assert generate("a", heads["mtp"], model=wider, max_new_tokens=4).rounds
    nudge_one_weight(wider)
    assert Model(wider).identity["fingerprint"] == model.identity["fingerprint"]
    with pytest.raises(MtpsimError, match="has other weights"):
        generate("a", heads["mtp"], model=wider)


def test_the_weights_are_read_once_for_as_long_as_their_files_are_untouched(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    first = Model(folder := make_model(tmp_path / "model")).identity
    with monkeypatch.context() as patch:
        patch.setattr(digests, "digests_of", lambda *_: pytest.fail("it read them again"))
        assert Model(folder).identity == first
    stat = (path := Path(folder, "model.safetensors")).stat()
    nudge_one_weight(folder)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Model(folder).identity["digest"] != first["digest"]


def test_a_head_with_half_precision_norms_is_converted(model, tmp_path):
    folder, options = make_head(tmp_path / "head", "mtp", model), {"model": model, "max_new_tokens": 30}
    whole, rounds = load((folder / "head.safetensors").read_bytes()), []
    for dtype in (torch.float16, torch.float32):
        data = save({name: value.half().to(dtype) if "norm" in name else value for name, value in whole.items()})
        (folder / "head.safetensors").write_bytes(data)
        edited(folder, "head.json", sha256=hashlib.sha256(data).hexdigest())
        rounds.append([latest.drafts for latest in generate("the cat", folder, **options).rounds])
    assert rounds[0] == rounds[1]


DRAFTER = """
import mtpsim
from helper import BACK

class D:
    name = "mine"
    def start(self, context): self.calls = 0
    def propose(self, context, depth, sampler): return [mtpsim.Draft(%d)] * (depth - BACK)
"""


def write_drafter(folder, token, back=0):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "d.py").write_text(DRAFTER % token)
    Path(folder, "helper.py").write_text(f"BACK = {back}" + " " * back)
    return f"{folder}/d.py:D"


@pytest.fixture
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_two_files_of_one_name_each_run_their_own_code(model, own_path):
    run = compare([write_drafter("v1", 5), write_drafter("v2", 6, back=1)], model=model, **OPTIONS)
    assert [(output.drafter, output.rounds[0].drafts) for output in run.outputs[1:3]] == [
        ("mine:v1/d.py:D", [5] * 4),
        ("mine:v2/d.py:D", [6] * 3),
    ]


@pytest.mark.parametrize("edit", [{"token": 6}, {"token": 5, "back": 1}])
def test_a_run_refuses_a_drafter_whose_code_has_changed(model, own_path, caplog, edit):
    for _ in range(2):
        compare([write_drafter("v1", 5)], model=model, **OPTIONS)
    assert "already holds this run" in caplog.text
    with pytest.raises(MtpsimError, match=r"drafters\.mine\.code changed"):
        compare([write_drafter("v1", **edit)], model=model, **OPTIONS)


class Weighted:
    name = "weighted"

    def __init__(self, file):
        self.layer, self.file = torch.nn.Linear(2, 2), file

    def start(self, context):
        self.length = len(context.tokens)

    def propose(self, context, depth, sampler):
        return [Draft(3)]


@pytest.mark.parametrize("part", ["layer", "file"])
def test_an_objects_weights_are_its_identity_and_its_state_is_not(model, part):
    Path("weights.pt").write_bytes(b"1")
    drafter = Weighted("weights.pt")
    assert compare([drafter], model=model, **OPTIONS).summary == compare([drafter], model=model, **OPTIONS).summary
    drafter.layer.bias.data.add_(1) if part == "layer" else Path("weights.pt").write_bytes(b"2")
    with pytest.raises(MtpsimError, match=f"attributes.{part} changed"):
        compare([drafter], model=model, **OPTIONS)


class Remembering:
    name = "remembering"

    def __init__(self):
        self.lengths = []

    def start(self, context):
        self.lengths.append(len(context.tokens))

    def propose(self, context, depth, sampler):
        return [Draft(3)]


def test_bench_keeps_a_drafters_costs_under_the_identity_that_it_began_with(model):
    bench([timed := UserDrafter(Remembering())], ["a"], model=model, context=8, laps=1, max_new_tokens=4)
    assert timed.inner.lengths
    assert timed.identity == UserDrafter(Remembering()).identity


def test_a_tilde_in_the_cache_folders_name_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("MTPSIM_CACHE", "~/elsewhere")
    assert cache_folder() == Path.home() / "elsewhere"


def test_records_stay_under_their_cap_and_the_least_recently_used_go_first(model, monkeypatch):
    def recorded(*prompts):
        sweep(["lookup"], prompts, model=model, depths=1, max_new_tokens=20)
        return {path: stat.st_size for path, stat in files_of("records").items()}

    ((first, size),) = recorded("aa").items()
    monkeypatch.setenv("MTPSIM_RECORDS_GB", f"{2.5 * size / 1e9:.9f}")
    (second,) = recorded("bb").keys() - {first}
    os.utime(second, (1, 1))
    os.utime(first, (0, 0))
    recorded("aa")
    assert (first in (kept := recorded("cc")), second in kept, len(kept)) == (True, False, 2)


def test_a_sweep_that_outgrows_the_cap_gives_the_same_rounds(model, heads, monkeypatch):
    options = {"drafters": [heads["eagle"]], "prompts": list("abcde"), "model": model, "max_new_tokens": 9}
    whole = sweep(**options)
    monkeypatch.setenv("MTPSIM_RECORDS_GB", "0")
    monkeypatch.setattr("mtpsim.replay.store.CHUNK_BYTES", 40_000)
    for _ in range(2):
        assert list(map(rounds_of, sweep(**options).outputs)) == list(map(rounds_of, whole.outputs))
        assert not files_of("records")


def test_the_cache_command_shows_sizes_and_clears_only_what_it_is_asked_to(cli, model):
    sweep(["lookup"], ["a"], model=model, depths="auto", max_new_tokens=4)
    (mine := cache_folder() / "mine.txt").write_text("keep")
    sizes = {row["kind"]: row["bytes"] for row in json.loads(cli("cache", "--json")[1])["kinds"]}
    assert sizes["records"] == sum(path.stat().st_size for path in cache_folder().glob("records/*/*")) > 0
    assert "capped at 2 GB" in cli("cache", "--clear", "costs,corpora")[1]
    assert files_of("records")
    assert not any(row["bytes"] for row in manage_cache("all")["kinds"])
    assert mine.exists()
    assert "choose from records" in cli("cache", "--clear", "runs")[2]


def test_a_full_cache_disk_is_named(model, monkeypatch):
    def full(path, destination):
        if "records" in path.parts:
            raise OSError(28, "No space left on device")
        return os.replace(path, destination)

    monkeypatch.setattr(Path, "replace", full)
    with pytest.raises(MtpsimError, match=r"No space left on device.*MTPSIM_CACHE"):
        sweep(["lookup"], ["a"], model=model, max_new_tokens=4)


def test_a_damaged_kernel_is_compiled_again_and_importing_leaves_torchs_threads_alone():
    code = (
        "import torch, numpy; torch.set_num_threads(1); import mtpsim.targets.cpu.runner, mtpsim.heads.fused; "
        "from mtpsim.kernels.runtime.exponential import largest; print(largest(numpy.arange(9, dtype='f')), "
        "torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "8.0 1\n"
    entries = list(files_of("kernels"))
    assert entries
    for path in entries:
        path.write_bytes((data := path.read_bytes())[:900] + bytes(900) + data[1800:])
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "8.0 1\n"
    assert all(map(read_entry, entries))
