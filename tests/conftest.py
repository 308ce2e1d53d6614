import pytest
from hypothesis import settings
from tiny import make_head, make_model

from mtpsim import Model
from mtpsim.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test writes into the checkout or the user's corpora. Compiled kernels are still shared."""
    import mtpsim.kernels.cpu  # noqa: F401 - it reads the cache folder on import

    monkeypatch.setenv("MTPSIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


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


@pytest.fixture(scope="session")
def heads(tmp_path_factory, model):
    return {kind: make_head(tmp_path_factory.mktemp("heads") / kind, kind, model) for kind in ("mtp", "eagle")}


@pytest.fixture
def cli(capsys):
    """Runs the program in this process, and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return ending.value.code, *capsys.readouterr()

    return run
