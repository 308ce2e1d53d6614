"""mtpsim: measure speculative decoding with a multi-token-prediction head and its baselines.

The names in `__all__` are the public API, described in docs/python.md. Each loads on first use,
so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "compare": "jobs.runs",
    "generate": "jobs.runs",
    "sweep": "jobs.runs",
    "train": "training.job",
    "write_report": "report.job",
    "check": "checking.job",
    "bench": "benchmark.job",
    "project": "projection.job",
    "import_log": "importing.job",
    "load_run": "results.run",
    "Model": "targets.model",
    "Prompt": "prompts",
    "Run": "results.run",
    "Output": "results.records",
    "Round": "results.records",
    "Drafter": "decoding.drafter",
    "Context": "decoding.drafter",
    "Draft": "decoding.sampling",
    "Sampler": "decoding.sampling",
    "MtpsimError": "errors",
}

__all__ = [
    "Context",
    "Draft",
    "Drafter",
    "Model",
    "MtpsimError",
    "Output",
    "Prompt",
    "Round",
    "Run",
    "Sampler",
    "bench",
    "check",
    "compare",
    "generate",
    "import_log",
    "load_run",
    "project",
    "sweep",
    "train",
    "write_report",
]

if TYPE_CHECKING:
    from mtpsim.benchmark.job import bench
    from mtpsim.checking.job import check
    from mtpsim.decoding.drafter import Context, Drafter
    from mtpsim.decoding.sampling import Draft, Sampler
    from mtpsim.errors import MtpsimError
    from mtpsim.importing.job import import_log
    from mtpsim.jobs.runs import compare, generate, sweep
    from mtpsim.projection.job import project
    from mtpsim.prompts import Prompt
    from mtpsim.report.job import write_report
    from mtpsim.results.records import Output, Round
    from mtpsim.results.run import Run, load_run
    from mtpsim.targets.model import Model
    from mtpsim.training.job import train


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtpsim' has no attribute {name!r}")
    return getattr(import_module(f"mtpsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
