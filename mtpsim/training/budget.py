"""How much to train: tokens, minutes, or whichever runs out first."""

import math
from dataclasses import dataclass

from mtpsim.errors import MtpsimError
from mtpsim.settings import as_real, whole_number

DEFAULT_TOKENS = 500_000
DEFAULT_EPOCHS = 3
LEAST_TOKENS = 2_000
# With minutes alone the clock decides. These only keep a fast machine from filling its disk or overfitting.
TOKENS_A_MINUTE = 30_000
MOST_EPOCHS = 8
CORPUS_SHARE = 0.55
MOST_HELD_OUT = 200
TOKENS_FOR_EACH_HELD_OUT = 5000


@dataclass(frozen=True)
class Budget:
    tokens: int  # the corpus's size
    epochs: int
    minutes: float | None  # for the corpus and training together

    @classmethod
    def of(cls, tokens: int | None, epochs: int | None, minutes: float | None) -> "Budget":
        if minutes is not None and not 0 < as_real(minutes) < 1e6:
            raise MtpsimError(f"--minutes is {minutes!r}; give a positive number below a million")
        if tokens is None and minutes is not None:
            tokens = max(LEAST_TOKENS, int(minutes * TOKENS_A_MINUTE))
            epochs = MOST_EPOCHS if epochs is None else epochs
        return cls(
            whole_number("--tokens", DEFAULT_TOKENS if tokens is None else tokens, LEAST_TOKENS),
            whole_number("--epochs", DEFAULT_EPOCHS if epochs is None else epochs, 1),
            None if minutes is None else float(minutes),
        )

    @property
    def seconds(self) -> float:
        return math.inf if self.minutes is None else 60 * self.minutes

    @property
    def expected_tokens(self) -> int:
        return int(min(self.tokens, 120 * self.seconds))

    @property
    def conversations_at_once(self) -> int:
        """Wide batches are faster, but a few minutes spread over many would end before any answer began."""
        return max(4, self.expected_tokens // 900)

    @property
    def held_out_prompts(self) -> int:
        return min(MOST_HELD_OUT, max(2, self.expected_tokens // TOKENS_FOR_EACH_HELD_OUT))
