"""Logits that stay on a GPU, played by a tensor that says it is on one, and that numpy cannot read."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import edited, random_logits, rounds_of

from mtpsim import Model, check, sweep
from mtpsim.engine.sampling import Sampler, confidence, distribution
from mtpsim.settings import Settings
from mtpsim.targets import logits as logits_module

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPTS = ["the cat sat on the mat", "abc abc abc, 0123456789?"]


class OnDevice(torch.Tensor):
    is_cuda, copied = True, 0

    def numpy(self, *_, **__):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    __array__ = numpy

    def cpu(self):
        OnDevice.copied += 1
        return self.as_subclass(torch.Tensor).clone()


@pytest.fixture
def to_device(monkeypatch):
    """From the call on, every module's `as_logits` gives a tensor on the device."""

    def move():
        for module in ("targets.hf.runner", "targets.generation", "heads.vocabulary"):
            monkeypatch.setattr(
                f"mtpsim.{module}.as_logits", lambda x: logits_module.as_logits(x.as_subclass(OnDevice))
            )
        monkeypatch.setattr(OnDevice, "copied", 0)

    monkeypatch.setattr(Model, "has_kernels", False)
    return move


def swept(folder, small_folder, drafters, **options):
    model, small = (Model(each, runner="transformers") for each in (folder, small_folder))
    return sweep(drafters, PROMPTS, model=model, draft_model=small, depths=3, max_new_tokens=12, **options).outputs


@pytest.mark.parametrize("live", [False, True])
def test_greedy_chains_copy_no_logits_to_the_host(model_folder, small_folder, heads, to_device, live, monkeypatch):
    drafters = [heads["mtp"], heads["eagle"], "draft", "lookup"]
    wanted = swept(model_folder, small_folder, drafters, live=True)
    to_device()
    for probing in ("output_layer", "hf.runner"):  # they try a few rows once, when a model is loaded
        monkeypatch.setattr(f"mtpsim.targets.{probing}.on_host", lambda x: x.as_subclass(torch.Tensor).numpy())
    outputs = swept(model_folder, small_folder, drafters, live=live)
    assert OnDevice.copied == 0
    assert list(map(rounds_of, outputs)) == list(map(rounds_of, wanted))
    assert outputs[0].confidence == pytest.approx(wanted[0].confidence, abs=2e-4)


@pytest.mark.parametrize("live", [False, True])
def test_sampling_trees_the_hybrid_and_penalties_give_the_rounds_of_the_host(
    model_folder, small_folder, heads, to_device, live, tmp_path, monkeypatch
):
    folder = edited(shutil.copytree(model_folder, tmp_path / "model"), "generation_config.json", repetition_penalty=1.3)
    drafters = [f"{heads['mtp']}+lookup", "draft"]
    options = {"temperatures": 0.9, "top_k": 20, "top_p": 0.9, "tree": "0,4", "live": live}
    wanted = swept(folder, small_folder, drafters, **options)
    to_device()
    monkeypatch.setenv("MTPSIM_CACHE", str(tmp_path / "nothing on record"))
    assert list(map(rounds_of, swept(folder, small_folder, drafters, **options))) == list(map(rounds_of, wanted))
    assert OnDevice.copied


def test_check_passes(model_folder, heads, to_device):
    to_device()
    model = Model(model_folder, runner="transformers")
    assert check([heads["mtp"]], ["abc"], model=model, samples=8, max_new_tokens=6)["passed"]


@given(
    st.integers(0, 99), st.sampled_from([1e-30, 0.3, 1, 4]), st.sampled_from([0, 1, 7]), st.sampled_from([0.01, 0.8, 1])
)
def test_the_device_samples_as_the_host_does(seed, temperature, top_k, top_p):
    logits = random_logits(seed, 1, 50).round()
    settings = Settings(max_new_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p)
    there = torch.from_numpy(logits).as_subclass(OnDevice)
    np.testing.assert_allclose(distribution(there[0], settings), distribution(logits[0], settings), atol=1e-12)
    assert confidence(there) == pytest.approx(confidence(logits), abs=2e-4)
    assert len({Sampler(settings, 48, np.random.default_rng(seed)).choose(rows[0]) for rows in (there, logits)}) == 1
