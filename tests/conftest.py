import gc
import os

import pytest
import torch
from hypothesis import settings
from pretend_gpu import pretend_gpu
from tiny import DESIGNS, build_drafters, make_head, make_model

from mtpsim import Model
from mtpsim.cli.main import main

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and so do the programs that they start
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests of CUDA on a real GPU, not a pretend one")


def pytest_configure(config):
    """The other tests are of the CPU's runners, and `auto` would take a GPU."""
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk the objects of torch and transformers


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test writes into the checkout or the user's corpora. Compiled kernels are still shared."""
    import mtpsim.kernels.runtime.compiler  # noqa: F401 - it reads the cache folder on import

    monkeypatch.setenv("MTPSIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MTPSIM_RECORDS_GB", raising=False)
    monkeypatch.setattr("mtpsim.targets.cpu.packed.MOST_BYTES", 0)  # or each test would keep a copy of a real model
    monkeypatch.chdir(tmp_path)
    # No test depends on how busy the machine is, or waits for careful timings.
    monkeypatch.setattr("mtpsim.timing.load.LoadMeter.contention", lambda self: 0.0)
    monkeypatch.setattr("mtpsim.running.live.LEAST_SECONDS_TO_JUDGE", 100)
    monkeypatch.setattr("mtpsim.timing.cost_timer.MOST_LAPS", 5)


@pytest.fixture
def gpu(request):
    """A pretend GPU for the length of one test. With --cuda it is None, and the test has the real one."""
    if not request.config.getoption("--cuda"):
        with pretend_gpu() as device:
            yield device
    elif torch.cuda.is_available():
        yield None
    else:
        pytest.fail("--cuda needs a GPU, and torch sees none", pytrace=False)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """A draft model for `model_folder`, with padding rows in its embedding."""
    return make_model(tmp_path_factory.mktemp("small"), seed=1, num_hidden_layers=1, vocab_size=200)


@pytest.fixture(scope="session")
def model(model_folder):
    return Model(model_folder, runner="tuned")


@pytest.fixture(scope="session", params=["tuned", "transformers"])
def either_runner(request, model_folder):
    return Model(model_folder, runner=request.param)


@pytest.fixture(scope="session", params=["tuned", "transformers", "no kernels"])
def any_drafting(request, model_folder):
    """A target for each way in which a head takes its steps. The last is as on a GPU."""
    target = Model(model_folder, runner="tuned" if request.param == "tuned" else "transformers")
    target.has_kernels = request.param != "no kernels"
    return target


@pytest.fixture(scope="session")
def heads(tmp_path_factory, model):
    return {kind: make_head(tmp_path_factory.mktemp("heads") / kind, kind, model) for kind in DESIGNS}


@pytest.fixture
def cli(capsys):
    """Runs the program in this process, and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A target with six tokens, so that every output can be counted, and a drafter of each kind."""
    folder = tmp_path_factory.mktemp("six_tokens")
    target = Model(make_model(folder / "target", letters="abc", ends=True, initializer_range=0.1))
    heads = [make_head(folder / kind, kind, target, vocabulary=4) for kind in ("mtp", "eagle", "medusa")]
    small = make_model(folder / "small", seed=3, letters="abc", num_hidden_layers=1, initializer_range=0.1)
    drafters = build_drafters([*heads, "draft", "lookup", f"{heads[0]}+lookup"], target, small)
    return target, dict(zip(["mtp", "eagle", "medusa", "draft", "lookup", "mtp+lookup"], drafters, strict=True))


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(Model, "load_runner", lambda *_, **__: pytest.fail("weights were loaded"))


@pytest.fixture
def no_charts(monkeypatch):
    """On a tiny model, a run's charts take longer than the run. Tests that make no new shape of result skip them."""
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
