"""How to decode: one value, checked once."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from mtpsim.errors import MtpsimError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_KINDS = ("mtp", "eagle")
DRAFTERS = (*HEAD_KINDS, "draft", "lookup")
RUNNERS = ("auto", "tuned", "transformers")
PLAIN = "plain"
MAX_DEPTH = 16
DEFAULT_DEPTH = 5
GENERATE_TOKENS, COMPARE_TOKENS = 256, 64


def whole_number(flag: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise MtpsimError(f"{flag} is {value!r}; give a whole number {allowed}")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the command-line flag of the same name."""

    depth: int = DEFAULT_DEPTH
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    greedy_drafts: bool = False
    seed: int = 0
    raw: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise MtpsimError(f"--temperature is {self.temperature!r}; give 0 for greedy decoding or a positive number")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise MtpsimError(f"--top-p is {self.top_p!r}; give a number above 0 and at most 1")
        plain_values = {  # numpy's numbers are welcome, but JSON cannot hold them
            "depth": whole_number("--depth", self.depth, 0, MAX_DEPTH),
            "max_new_tokens": whole_number("--max-new-tokens", self.max_new_tokens, 1),
            "top_k": whole_number("--top-k", self.top_k, 0),
            "seed": whole_number("--seed", self.seed, 0),
            "temperature": float(self.temperature),
            "top_p": float(self.top_p),
        }
        for name, value in plain_values.items():
            object.__setattr__(self, name, value)
