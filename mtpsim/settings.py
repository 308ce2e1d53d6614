"""How to decode: one value, checked once."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.policy import AUTO, AUTO_DEPTH, DEFAULT_DEPTH, MAX_BATCH, MAX_DEPTH, MAX_TREE, DraftPolicy
from mtpsim.registry import VERIFIERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHIPPED_HEADS = ("mtp", "eagle")
DRAFT_MODELS = ("draft", "draft-int8")
DEFAULT_DRAFTERS = (*SHIPPED_HEADS, *DRAFT_MODELS, "lookup")
DEFAULT_VERIFIER = "token"
COMPARE_PROMPTS = 24  # the built-in set cycles through its six categories, so these are four of each
HYBRID = "+lookup"  # after the name or folder of a head, or the name of a draft model
RUNNERS = ("auto", "tuned", "transformers")
PLAIN = "plain"
RECORDS_GB = 2
DEFAULT_DEPTHS = "1-5"
GENERATE_TOKENS = 256
COMPARE_TOKENS = 64
CHECK_PROMPTS = 3
CHECK_TOKENS = 32
CHECK_SAMPLES = 192
BENCH_CONTEXT = 256
BENCH_LONG_CONTEXT = 4096
BENCH_LAPS = 20
BENCH_PROMPTS = 6
UNFIT = ("refuse", "skip", "keep")  # what `score` does with answers that fail the test of their text
TURNS = ("first", "all")
FIGURE_FORMATS = ("png", "svg", "pdf")
FIGURE_SIZES = ("column", "slide")
THEORY_DEPTHS = "1-16"
SHOWN_ROUNDS = 4
PRESETS = (
    *("glm-5", "glm-5.2", "glm-5.3", "deepseek-r1", "llama-3.1-8b", "llama-3.3-70b"),
    *("qwen3-0.6b", "qwen3-8b", "qwen3-235b", "qwen3.5-397b"),
)
NATIVE = "native"  # the drafter that a target's own checkpoint holds
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
EXPORT_FORMATS = ("speculators", "sglang")
QUANTISED_DTYPES = ("int8", "int4")
DTYPES = ("auto", "float32", "bfloat16", "float16", *QUANTISED_DTYPES)
CORPUS_MIX = {
    **{"chat": 26, "fact": 10, "code": 12, "function": 6, "math": 20, "translation": 10, "passage": 16},
    **{"language": 4, "document": 30},
}
PRECISIONS = ("bf16", "fp8", "fp4", "int4")
COST_KINDS = ("mtp", "nextn", "eagle", "dflash", "dspark", "draft", "lookup")


def records_limit() -> int:
    """The most bytes of records that the cache folder keeps."""
    text = os.environ.get("MTPSIM_RECORDS_GB") or str(RECORDS_GB)
    if not re.fullmatch(r"\s*([0-9]{1,9}\.?|[0-9]{0,9}\.[0-9]+)\s*", text):
        raise MtpsimError(f"MTPSIM_RECORDS_GB is {text!r}; give a number of gigabytes, such as 2 or 0.5")
    return round(float(text) * 1e9)


def one_of(flag: str, value: object, choices: Sequence[str]) -> str:
    if str(value).lower() not in choices:
        raise MtpsimError(f"{flag} is {value!r}; choose from {', '.join(choices)}")
    return str(value).lower()


def names_in(names: str | Iterable[str], is_whole: Callable[[str], bool] = lambda name: False) -> list[str]:
    """A list, or one string with commas. A name that `is_whole`, such as a folder that exists, keeps its own commas."""
    if not isinstance(names, str):
        return list(names)
    parts = names.split(",")
    found = []
    while parts:
        count = next((count for count in range(len(parts), 1, -1) if is_whole(",".join(parts[:count]).strip())), 1)
        found.append(",".join(parts[:count]).strip())
        del parts[:count]
    return found


def whole_number(flag: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise MtpsimError(f"{flag} is {value!r}; give a whole number {allowed}")
    return int(value)


def as_real(value: object) -> float:
    """NaN, which lies in no range, for anything that is not a number, or is too large for a float."""
    try:
        return float(value) if isinstance(value, Real) else math.nan
    except OverflowError:
        return math.nan


def _temperature(flag: str, value: object) -> float:
    if not 0 <= as_real(value) < math.inf:
        raise MtpsimError(f"{flag} is {value!r}; give 0 for greedy decoding or a positive number")
    return abs(as_real(value))  # -0.0 would be written as another temperature than 0.0


def depth_list(depths: str | int | Iterable[int], most: int = MAX_DEPTH) -> list[int]:
    """Ascending, from "1-5", "1,3,8" or numbers. Depth 0 is left out: every sweep has plain decoding."""
    chosen: set[int] = set()
    if isinstance(depths, str):
        for part in depths.split(","):
            match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", part)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise MtpsimError(f"--depths is {depths!r}; give depths such as 1-5 or 1,3,8")
            last = whole_number("a depth in --depths", int(match[2] or match[1]), 0, most)
            chosen.update(range(int(match[1]), last + 1))
    else:
        numbers = depths if isinstance(depths, Iterable) else [depths]
        chosen.update(whole_number("a depth in --depths", depth, 0, most) for depth in numbers)
    if not chosen - {0}:
        raise MtpsimError(f"--depths has no depth that drafts; give at least one from 1 to {most}")
    return sorted(chosen - {0})


def byte_count(flag: str, given: object) -> int:
    """From a size such as "12GB" or "1.5 GiB", or a number of bytes."""
    if not isinstance(given, str):
        return whole_number(flag, given, 1)
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*([kmgt])(i?)b?\s*", given.lower())
    if not match or not float(match[1]):
        raise MtpsimError(f"{flag} is {given!r}; give a size with its unit, such as 12GB")
    return round(float(match[1]) * float((1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2]))))


def batch_list(batches: str | int | Iterable[int]) -> list[int]:
    """From --batch, in ascending order."""
    sizes = names_in(batches) if isinstance(batches, str) else batches
    given: list[object] = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not given:
        raise MtpsimError("--batch is empty; give batch sizes, such as 1,4,16")
    return sorted({whole_number("--batch", _as_number(size), 1, MAX_BATCH) for size in given})


def policy_list(depths: str | int | Iterable[int | str], trees: str | int | Iterable[int]) -> list[DraftPolicy]:
    """Each depth in each size of tree. `depths` may hold "auto", and a size of 0 is a chain."""
    parts: list[Any] = names_in(depths) if isinstance(depths, Iterable) else [depths]  # type: ignore[arg-type]
    fixed = [part for part in parts if str(part).lower() != AUTO]
    numbers = depth_list(",".join(fixed) if isinstance(depths, str) else fixed) if fixed or not parts else []
    ways = [(depth, False) for depth in numbers]
    if len(fixed) < len(parts):
        ways.append((AUTO_DEPTH, True))
    given: list[Any] = names_in(trees) if isinstance(trees, Iterable) else [trees]  # type: ignore[arg-type]
    sizes = sorted({whole_number("--tree", _as_number(size), 0, MAX_TREE) for size in given or [""]})
    return [DraftPolicy(depth, size, adaptive) for size in sizes for depth, adaptive in ways]


def _as_number(value: object) -> object:
    return int(value) if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", value) else value


def temperature_list(temperatures: str | float | Iterable[float]) -> list[float]:
    """Ascending, from "0,0.7,1" or numbers."""
    if isinstance(temperatures, str):
        try:
            temperatures = [float(part) for part in temperatures.split(",")]
        except ValueError as error:
            raise MtpsimError(f"--temperatures is {temperatures!r}; give numbers such as 0,0.7,1") from error
    numbers = temperatures if isinstance(temperatures, Iterable) else [temperatures]
    if not (chosen := {_temperature("a temperature in --temperatures", value) for value in numbers}):
        raise MtpsimError("--temperatures is empty; give numbers such as 0,0.7,1")
    return sorted(chosen)


def template_options(given: str | Mapping[str, Any] | None, name: str = "--template-kwargs") -> dict[str, Any]:
    """Variables for a chat template, from a JSON object or a mapping."""
    try:
        options = json.loads(given if isinstance(given, str) else json.dumps(dict(given or {})))
        if not isinstance(options, dict):
            raise ValueError
        json.dumps(options, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        example = '{"enable_thinking": false}'
        raise MtpsimError(f"{name} is {str(given)[:80]!r}; give a JSON object, such as {example}") from error
    return options


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`policy` stands for --depth and --tree. Each other field is the command-line flag of the same name."""

    policy: DraftPolicy = field(default_factory=DraftPolicy)
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    greedy_drafts: bool = False
    verify: str = DEFAULT_VERIFIER
    seed: int = 0
    raw: bool = False
    system: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, depth: int | str = DEFAULT_DEPTH, tree: int = 0, **others: Any) -> "Settings":
        """From the flags."""
        adaptive = str(depth).lower() == AUTO
        number = _as_number(depth)
        if isinstance(number, str) and not adaptive:
            raise MtpsimError(f"--depth is {depth!r}; give a whole number from 0 to {MAX_DEPTH}, or {AUTO}")
        number = AUTO_DEPTH if adaptive else whole_number("--depth", number, 0, MAX_DEPTH)
        return cls(policy=DraftPolicy(number, whole_number("--tree", tree, 0, MAX_TREE), adaptive), **others)

    def __post_init__(self) -> None:
        if not 0 < as_real(self.top_p) <= 1:
            raise MtpsimError(f"--top-p is {self.top_p!r}; give a number above 0 and at most 1")
        if not isinstance(self.system, str | None):
            raise MtpsimError(f"--system is of type {type(self.system).__name__}; give text")
        plain_values = {  # numpy's numbers are welcome, but JSON cannot hold them
            "max_new_tokens": whole_number("--max-new-tokens", self.max_new_tokens, 1),
            "top_k": whole_number("--top-k", self.top_k, 0),
            "seed": whole_number("--seed", self.seed, 0),
            "temperature": _temperature("--temperature", self.temperature),
            "top_p": float(self.top_p),
            "verify": one_of("--verify", self.verify, list(VERIFIERS)),
            "template_kwargs": template_options(self.template_kwargs),
        }
        for name, value in plain_values.items():
            object.__setattr__(self, name, value)

    @property
    def flags(self) -> dict[str, Any]:
        """As a run records them."""
        policy = self.policy
        flags = {"depth": AUTO if policy.adaptive else policy.depth}
        flags |= {flag.name: getattr(self, flag.name) for flag in fields(self) if flag.name != "policy"}
        return flags | {"tree": policy.tree} if policy.tree else flags

    @property
    def samples_drafts(self) -> bool:
        return self.temperature > 0 and not self.greedy_drafts

    @property
    def allows_trees(self) -> bool:
        """A tree's branch is kept where the target's own draw equals it, which leaves another rule nothing to do."""
        return self.verify == DEFAULT_VERIFIER or not self.temperature
