"""mtpsim: measure speculative decoding with a multi-token-prediction head and its baselines.

The names in `__all__` are the public API, described in docs/python.md. Each loads on first use,
so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_HOMES = {
    "compare": "api.decoding",
    "generate": "api.decoding",
    "sweep": "api.decoding",
    "train": "api.train",
    "measure": "api.measure",
    "export": "api.export",
    "write_report": "api.report",
    "plot": "api.plot",
    "theory": "api.theory",
    "check": "api.check",
    "bench": "api.bench",
    "project": "api.project",
    "import_log": "api.import_log",
    "manage_cache": "api.cache",
    "load_run": "results.run",
    "Head": "heads.base",
    "Step": "heads.base",
    "Needs": "engine.drafter",
    "Model": "targets.model",
    "Prompt": "prompts.prompt",
    "Run": "results.run",
    "Output": "results.records",
    "Round": "results.records",
    "Drafter": "engine.drafter",
    "Context": "engine.drafter",
    "Draft": "engine.sampling",
    "Sampler": "engine.sampling",
    "MtpsimError": "errors",
}

__all__ = [
    "Context",
    "Draft",
    "Drafter",
    "Head",
    "Model",
    "MtpsimError",
    "Needs",
    "Output",
    "Prompt",
    "Round",
    "Run",
    "Sampler",
    "Step",
    "bench",
    "check",
    "compare",
    "export",
    "generate",
    "import_log",
    "load_run",
    "manage_cache",
    "measure",
    "plot",
    "project",
    "sweep",
    "theory",
    "train",
    "write_report",
]

if TYPE_CHECKING:
    from mtpsim.api.bench import bench
    from mtpsim.api.cache import manage_cache
    from mtpsim.api.check import check
    from mtpsim.api.decoding import compare, generate, sweep
    from mtpsim.api.export import export
    from mtpsim.api.import_log import import_log
    from mtpsim.api.measure import measure
    from mtpsim.api.plot import plot
    from mtpsim.api.project import project
    from mtpsim.api.report import write_report
    from mtpsim.api.theory import theory
    from mtpsim.api.train import train
    from mtpsim.engine.drafter import Context, Drafter, Needs
    from mtpsim.engine.sampling import Draft, Sampler
    from mtpsim.errors import MtpsimError
    from mtpsim.heads.base import Head, Step
    from mtpsim.prompts.prompt import Prompt
    from mtpsim.results.records import Output, Round
    from mtpsim.results.run import Run, load_run
    from mtpsim.targets.model import Model


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtpsim' has no attribute {name!r}")
    return getattr(import_module(f"mtpsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
