"""What each command is asked. A field is a keyword in Python and the flag of that name, with one default for both.

Nothing here imports torch, so that `--help` and a mistyped keyword are answered at once.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from mtpsim.errors import MtpsimError, checks_keywords
from mtpsim.policy import DEFAULT_DEPTH
from mtpsim.registry import LOSSY_RULES, VERIFIERS
from mtpsim.settings import (
    BENCH_CONTEXT,
    BENCH_LAPS,
    BENCH_LONG_CONTEXT,
    CHECK_PROMPTS,
    CHECK_SAMPLES,
    CHECK_TOKENS,
    COMPARE_TOKENS,
    DEFAULT_DEPTHS,
    DEFAULT_MODEL,
    DEFAULT_VERIFIER,
    FIGURE_FORMATS,
    FIGURE_SIZES,
    GENERATE_TOKENS,
    SHOWN_ROUNDS,
    THEORY_DEPTHS,
    UNFIT,
    Settings,
)
from mtpsim.user_code import names_a_class

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mtpsim.drafters.choice import Choice
    from mtpsim.drafters.user import DrafterOptions
    from mtpsim.engine.answer import Listener
    from mtpsim.prompts.sources import PromptRow, Prompts
    from mtpsim.results.run import Run
    from mtpsim.running.rules import RuleChoice, RuleOptions
    from mtpsim.scoring.sources import Answers
    from mtpsim.targets.model import Model
    from mtpsim.training.documents import Documents
    from mtpsim.training.spec import Drafters

Folder = str | os.PathLike[str]
Keywords = ParamSpec("Keywords")
Request = TypeVar("Request")
Result = TypeVar("Result")


def takes(
    request_type: Callable[Keywords, Request],
) -> Callable[[Callable[[Request], Result]], Callable[Keywords, Result]]:
    """From a function of one request to the public one, whose arguments are that request's fields."""
    signature = inspect.signature(request_type)

    def decorate(function: Callable[[Request], Result]) -> Callable[Keywords, Result]:
        @wraps(function)
        def public(*arguments: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            return function(request_type(*arguments, **keywords))

        returned = inspect.signature(function).return_annotation
        vars(public)["__signature__"] = signature.replace(return_annotation=returned)
        return checks_keywords(public)

    return decorate


# The parts that several requests share


@dataclass(frozen=True, kw_only=True)
class Models:
    model: "str | Model" = DEFAULT_MODEL
    draft_model: "str | Model | None" = None
    drafter_options: "DrafterOptions | None" = None


@dataclass(frozen=True, kw_only=True)
class PromptChoice:
    limit: int | None = None
    every: int = 1
    prompt_field: str | None = None


@dataclass(frozen=True, kw_only=True)
class Template:
    system: str | None = None
    template_kwargs: str | Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Sampling(Template):
    max_new_tokens: int = COMPARE_TOKENS
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    raw: bool = False

    @property
    def settings(self) -> Settings:
        """Those of its fields that say how to decode, checked."""
        names = {field.name for field in fields(Settings)} & vars(self).keys()
        return Settings.of(**{name: getattr(self, name) for name in names} | self._worked_out)

    @property
    def _worked_out(self) -> dict[str, Any]:
        """The settings that are not simply its fields."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Verifying(Sampling):
    greedy_drafts: bool = False
    verify: "RuleChoice" = DEFAULT_VERIFIER

    @property
    def lossy_rule(self) -> "RuleChoice | None":
        """What `verify` is, unless it names a lossless rule."""
        if not isinstance(self.verify, str) or names_a_class(self.verify):
            return self.verify
        if (name := self.verify.lower()) not in (names := [*VERIFIERS, *LOSSY_RULES]):
            raise MtpsimError(f"--verify is {self.verify!r}; choose from {', '.join(names)}, or give file.py:Class")
        return name if name in LOSSY_RULES else None

    @property
    def _worked_out(self) -> dict[str, Any]:
        """A lossy rule is no part of the settings, so that no replay or record ever sees one."""
        return {} if self.lossy_rule is None else {"verify": DEFAULT_VERIFIER}


@dataclass(frozen=True, kw_only=True)
class LiveVerifying(Verifying):
    """Of a command that can decode, as a lossy rule needs."""

    verify_options: "RuleOptions | None" = None

    def __post_init__(self) -> None:
        if self.verify_options and self.lossy_rule is None:
            raise MtpsimError(f"--verify {self.verify} takes no --verify-option; give one of {', '.join(LOSSY_RULES)}")


@dataclass(frozen=True, kw_only=True)
class OnePolicy(LiveVerifying):
    depth: int | str | None = None
    tree: int | None = None
    fastest: bool = False
    temperature: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fastest and self.lossy_rule is not None:
            raise MtpsimError(
                "--fastest chooses by a replay, which a lossy rule has none of; give --depth, or sweep it"
            )
        if self.fastest and (self.depth is not None or self.tree is not None):
            flag = "--tree" if self.depth is None else "--depth"
            raise MtpsimError(f"--fastest chooses the depth and the tree itself; leave out it or {flag}")

    @property
    def _worked_out(self) -> dict[str, Any]:
        depth = DEFAULT_DEPTH if self.depth is None else self.depth
        return super()._worked_out | {"depth": depth, "tree": self.tree or 0}


@dataclass(frozen=True)
class RunRequest(Models, PromptChoice):
    """What `compare` and `sweep` share."""

    drafters: "Sequence[Choice] | None" = None
    prompts: "Prompts | None" = None
    _: KW_ONLY
    turns: str = "first"
    batch: str | int | Iterable[int] = 1
    out: Folder | None = None
    extend: bool = False
    progress: bool = False


# The requests


@dataclass(frozen=True)
class CompareRequest(OnePolicy, RunRequest):
    pass


@dataclass(frozen=True, kw_only=True)
class SweepRequest(LiveVerifying, RunRequest):
    depths: str | int | Iterable[int | str] = DEFAULT_DEPTHS
    tree: str | int | Iterable[int] = 0
    temperatures: str | float | Iterable[float] = 0.0
    live: bool = False


@dataclass(frozen=True)
class ScoreRequest(Verifying, Models, PromptChoice):
    answers: "Answers"
    drafters: "Sequence[Choice] | None" = None
    _: KW_ONLY
    answer_field: str | None = None
    depths: str | int | Iterable[int | str] = DEFAULT_DEPTHS
    tree: str | int | Iterable[int] = 0
    batch: str | int | Iterable[int] = 1
    temperature: float = 0.0
    max_new_tokens: int | None = None  # type: ignore[assignment]
    unfit: str = UNFIT[0]
    timing: bool = True
    max_memory: str | int | None = None
    out: Folder | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if self.lossy_rule is not None:
            raise MtpsimError("a lossy rule changes the text, so saved answers cannot score it; use `mtpsim sweep`")

    @property
    def settings(self) -> Settings:
        """For the rows that have none of their own. Each answer has its own length."""
        return super().settings if self.max_new_tokens is not None else replace(self, max_new_tokens=1).settings


@dataclass(frozen=True)
class GenerateRequest(OnePolicy, Models):
    prompt: "PromptRow"
    drafter: "Choice" = "mtp"
    _: KW_ONLY
    max_new_tokens: int = GENERATE_TOKENS
    out: Folder | None = None
    on_tokens: "Listener | None" = None


@dataclass(frozen=True)
class CheckRequest(LiveVerifying, Models):
    drafters: "Sequence[Choice] | None" = None
    prompts: "Prompts | None" = None
    _: KW_ONLY
    prompt_field: str | None = None
    limit: int = CHECK_PROMPTS
    samples: int = CHECK_SAMPLES
    depth: int = DEFAULT_DEPTH
    max_new_tokens: int = CHECK_TOKENS
    temperature: float = 1.0
    on_outcome: Callable[[dict[str, Any]], None] | None = None

    @property
    def _worked_out(self) -> dict[str, Any]:
        return super()._worked_out | {"depth": self.depth}


@dataclass(frozen=True)
class BenchRequest(Models, PromptChoice):
    drafters: "Sequence[Choice] | None" = None
    prompts: "Prompts | None" = None
    _: KW_ONLY
    max_new_tokens: int = COMPARE_TOKENS
    context: int = BENCH_CONTEXT
    long_context: int = BENCH_LONG_CONTEXT
    laps: int = BENCH_LAPS
    progress: bool = False


@dataclass(frozen=True)
class TrainRequest(Template):
    drafter: "Drafters | None"
    out: Folder
    _: KW_ONLY
    model: "str | Model" = DEFAULT_MODEL
    from_head: Folder | None = None
    prompts: "Prompts | None" = None
    prompt_field: str | None = None
    text: "Documents | None" = None
    mix: str | None = None
    tokens: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    seed: int = 0
    corpus_seed: int | None = None
    cache: str | None = None
    inputs: str | None = None
    blocks: int | None = None
    attention_top_k: int | None = None
    reuse_indices: bool | None = None
    loss: str | None = None
    steps: int | None = None
    learning_rate: float | None = None
    progress: bool = False


@dataclass(frozen=True)
class TheoryRequest:
    alpha: float | None = None
    _: KW_ONLY
    acceptance_length: float | None = None
    at_depth: int | None = None
    draft_cost: float = 0.0
    verify_cost: float = 0.0
    depths: str | int | Iterable[int] = THEORY_DEPTHS
    out: Folder | None = None
    size: str = FIGURE_SIZES[0]


@dataclass(frozen=True)
class MeasureRequest(Sampling, PromptChoice):
    server: str
    prompts: "Prompts | None" = None
    _: KW_ONLY
    concurrency: str | int | Iterable[int] = 1
    baseline: Folder | None = None
    model: str | None = None
    drafter: str | None = None
    depth: int | None = None
    temperature: float = 0.0
    timeout: float = 300
    out: Folder | None = None
    progress: bool = False


@dataclass(frozen=True)
class ImportRequest:
    file: str | os.PathLike[str]
    out: Folder | None = None
    _: KW_ONLY
    drafter: str | None = None
    model: str | None = None
    depth: int | None = None
    temperature: float | None = None


@dataclass(frozen=True)
class ProjectRequest:
    run: "Run | Folder | None" = None
    _: KW_ONLY
    model: str | os.PathLike[str] | None = None
    gpu: str | os.PathLike[str] = "gb300"
    gpus: int | None = None
    weights: str | None = None
    kv_cache: str = "bf16"
    gpu_price: float | None = None
    calibrate: "Run | Folder | None" = None
    cost_as: str | None = None
    draft_model: str | os.PathLike[str] | None = None
    batch: str | int | Iterable[int] = "1,8,32"
    context: str | int | Iterable[int] = 2048
    depths: str | int | Iterable[int] = "1-8"
    tree: int | None = None
    rollouts: int | None = None
    rollout_length: int = 4096
    drafter: str | None = None
    temperature: float | None = None
    acceptance_length: float | None = None
    at_depth: int | None = None
    position_acceptance: str | Iterable[float] | None = None
    curve: str | None = None
    out: Folder | None = None
    size: str = FIGURE_SIZES[0]


@dataclass(frozen=True, kw_only=True)
class FigureChoice:
    """What the figures show of their runs."""

    labels: str | Sequence[str] | None = None
    depth: int | None = None
    temperature: float | None = None
    batch: int | None = None
    drafters: str | Sequence[str] | None = None
    names: Mapping[str, str] | None = None
    length: str | None = None
    published: bool = False
    theory: bool = False
    prompt: int = 1
    rounds: int = SHOWN_ROUNDS


@dataclass(frozen=True)
class ReportRequest(FigureChoice):
    runs: "Run | Folder | Iterable[Run | Folder]"
    out: Folder | None = None
    _: KW_ONLY
    figures: str | Sequence[str] | None = None
    size: str = FIGURE_SIZES[0]
    style: str | os.PathLike[str] | None = None
    formats: str | Sequence[str] = ",".join(FIGURE_FORMATS)
    margin: float | None = None


@dataclass(frozen=True)
class PlotRequest(FigureChoice):
    runs: "Run | Folder | Iterable[Run | Folder] | dict[str, Any]"  # the last is what `project` returns
    name: str
    _: KW_ONLY
    ax: "Axes | Iterable[Axes] | None" = None
    legend: bool = True
