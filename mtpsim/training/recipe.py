"""The choices that training makes, the same for every kind of head."""

from dataclasses import dataclass, replace

from mtpsim.errors import MtpsimError
from mtpsim.heads.options import Options

# A continuation is fine-tuning unless it is this many times the head's training so far, or this many tokens.
LONG_CONTINUATION = 1.5
LONG_TOKENS = 4_000_000
MOST_WARM_UP_STEPS = 100
MOST_BATCH_GROWTH = 4
# The full rate suits a head that has everything to learn. Later it learns the pool by heart, and forgets the rest.
FULL_RATE_TOKENS = 2_000_000
LOW_RATE = 0.25


@dataclass(frozen=True)
class Recipe:
    loss: str = "regression"
    learning_rate: float = 0.002
    weight_decay: float = 0.1
    batch_tokens: int = 2048
    warm_up: float = 0.02  # shares of the whole training
    decay_from: float = 0.75
    unroll_from: float = 0.6
    unrolled_steps: int = 3
    average_from: int = 100  # a step. Before it, the weights improve too fast for their mean to be better.
    state_weight: float = 2.0  # these three are the regression loss's
    token_weight: float = 0.3
    teacher_temperature: float = 0.7
    scored_vocabulary: int = 4096  # the loss scores this many common tokens, and the batch's own
    draft_vocabulary: int = 8192

    def for_training_on(self, tokens: int) -> "Recipe":
        """A long run has steps to spare, and the optimiser takes as long for a small batch as for a large one."""
        growth = min(MOST_BATCH_GROWTH, max(1.0, tokens / LONG_TOKENS) ** 0.5)
        return replace(self, batch_tokens=round(growth * self.batch_tokens))

    def for_a_new_head(self, tokens: int) -> "Recipe":
        share = max(LOW_RATE, min(1.0, FULL_RATE_TOKENS / tokens) ** 0.5)
        return replace(self, learning_rate=share * self.learning_rate)

    def for_continuing(self) -> "Recipe":
        return replace(self, learning_rate=LOW_RATE * self.learning_rate)

    def for_fine_tuning(self) -> "Recipe":
        """The head is past the stage of single steps, which would undo more than a short run makes up."""
        return replace(self.for_continuing(), warm_up=0.1, unroll_from=0.0)

    def for_a_published_head(self) -> "Recipe":
        """It has had far more training than any run here gives."""
        return replace(self.for_fine_tuning(), learning_rate=self.learning_rate / 20)

    def under(self, options: Options, blocks: int) -> "Recipe":
        steps = options.steps or max(self.unrolled_steps, blocks)
        if steps < blocks:
            raise MtpsimError(
                f"--steps {steps} would leave some of the {blocks} blocks untrained; give {blocks} or more"
            )
        rate = options.learning_rate or self.learning_rate
        return replace(self, loss=options.loss or self.loss, unrolled_steps=steps, learning_rate=rate)

    def next_level(self, level: float, steps: int, steps_left: float) -> float:
        """The share of the top rate for the next step.

        It decays linearly from wherever it stands, so the number of steps left may change at any time.
        """
        if steps >= self.decay_from * (steps + steps_left):
            return level * steps_left / (steps_left + 1)
        return min(1.0, level + 1 / min(MOST_WARM_UP_STEPS, self.warm_up * (steps + steps_left)))
