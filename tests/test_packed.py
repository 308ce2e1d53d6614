import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import make_model

from mtpsim import Model
from mtpsim.cache import cache_folder
from mtpsim.kernels.decode.linear import Matrix
from mtpsim.kernels.decode.rounded import RoundedMatrix
from mtpsim.targets.cpu import packed


@pytest.fixture(autouse=True)
def tiny_models_are_kept(own_folders, monkeypatch):
    monkeypatch.setattr(packed, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(packed, "MOST_BYTES", 2**30)


def logits(folder, precision="exact"):
    runner = Model(folder, runner="tuned").in_precision(precision).runner
    return runner.forward(list(range(45)), runner.new_cache(45), 45).logits


def kept_file():
    (path,) = cache_folder().glob("weights/*.bin")
    return path


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16, "tie_word_embeddings": True}, {"dtype": torch.float32}]
)
def test_a_second_launch_packs_nothing_and_gives_the_same_bits(tmp_path, monkeypatch, options):
    first = logits(folder := make_model(tmp_path / "model", **options))
    monkeypatch.delattr(Matrix, "exact")
    assert np.array_equal(logits(folder), first)


def test_each_precision_keeps_a_file_of_its_own(model_folder, monkeypatch):
    first = {precision: logits(model_folder, precision) for precision in ("exact", "bfloat16", "int8", "int4")}
    monkeypatch.delattr(Matrix, "exact")
    monkeypatch.delattr(RoundedMatrix, "of")
    for precision, expected in first.items():
        assert np.array_equal(logits(model_folder, precision), expected)


def test_the_file_that_was_used_longest_ago_makes_room(tmp_path, monkeypatch):
    first, second, third = (make_model(tmp_path / str(seed), seed=seed) for seed in range(3))
    logits(first)
    used_again = kept_file()
    monkeypatch.setattr(packed, "MOST_BYTES_IN_ALL", 2.5 * used_again.stat().st_size)
    logits(second)
    (unused,) = set(cache_folder().glob("weights/*.bin")) - {used_again}
    os.utime(used_again, (1, 1))
    os.utime(unused, (2, 2))
    logits(first)
    logits(third)
    assert (used_again.exists(), unused.exists()) == (True, False)


def test_one_edited_weight_is_noticed_even_with_the_files_date_put_back(tmp_path):
    before, path = logits(folder := make_model(tmp_path / "model")), Path(folder, "model.safetensors")
    stat, weights = path.stat(), load_file(path)
    weights["model.layers.1.mlp.down_proj.weight"][7, 7] += 1
    save_file(weights, path, {"format": "pt"})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = logits(folder)
    kept_file().unlink()  # the earlier one is gone
    assert np.array_equal(after, logits(folder))
    assert not np.array_equal(after, before)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data[:-64],
        lambda data: bytes(len(data)),
        lambda data: data[::-1],
        lambda data: data[:99999] + bytes(50) + data[100049:],
    ],
)
def test_a_damaged_file_is_made_again(model_folder, damage):
    right, whole = logits(model_folder), kept_file().read_bytes()
    kept_file().write_bytes(damage(whole))
    assert np.array_equal(logits(model_folder), right)
    assert kept_file().read_bytes() == whole


def test_a_cache_folder_that_cannot_be_written_changes_nothing(model_folder, tmp_path, monkeypatch):
    right = logits(model_folder)
    (tmp_path / "file").touch()
    monkeypatch.setenv("MTPSIM_CACHE", str(tmp_path / "file"))
    assert np.array_equal(logits(model_folder), right)
