"""The choices that a user has in a head's design and training: one value, checked once."""

from dataclasses import asdict, dataclass
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.policy import MAX_DEPTH
from mtpsim.settings import as_real, one_of, whole_number

CACHES = ("chosen", "last", "frozen", "growing")
INPUTS = ("last", "chosen")
LOSSES = ("regression", "kl", "l1", "acceptance")
IN_THE_WEIGHTS = ("cache", "inputs", "blocks")
FOR_ANY_HEAD = ("loss", "steps", "learning_rate")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the command-line flag of the same name. None stands for the usual, or for what --from has."""

    cache: str | None = None
    inputs: str | None = None
    blocks: int | None = None
    attention_top_k: int | None = None
    reuse_indices: bool | None = None
    loss: str | None = None
    steps: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        plain: dict[str, Any] = {}
        for name, choices in (("cache", CACHES), ("inputs", INPUTS), ("loss", LOSSES)):
            if name in self.given:
                plain[name] = one_of(f"--{name}", self.given[name], choices)
        for name, least, most in (("blocks", 1, MAX_DEPTH), ("steps", 1, MAX_DEPTH), ("attention_top_k", 0, 2**30)):
            if name in self.given:
                plain[name] = whole_number(f"--{name.replace('_', '-')}", self.given[name], least, most)
        if (rate := self.learning_rate) is not None:
            if not 0 < as_real(rate) < 1:
                raise MtpsimError(f"--learning-rate is {rate!r}; give a number between 0 and 1, such as 0.002")
            plain["learning_rate"] = float(rate)
        if self.reuse_indices is not None:
            plain["reuse_indices"] = bool(self.reuse_indices)
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
