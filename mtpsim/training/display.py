"""What training shows while it runs."""

import sys
from time import monotonic
from typing import Self

from tqdm import tqdm

from mtpsim.progress import progress_bar
from mtpsim.training.budget import Budget
from mtpsim.training.checkpoint import Progress
from mtpsim.training.corpus import Corpus
from mtpsim.training.held_out import Score

UNROLLED_COST = 1.7  # a step's time once it is unrolled, over its time before


class Display:
    """The bar counts each token once when it is written, and once for each epoch."""

    def __init__(self, progress: Progress, corpus: Corpus, budget: Budget, shown: bool) -> None:
        self._progress = progress
        self._corpus = corpus
        self._budget = budget
        self._shown = shown
        self._written_before = progress.pool.tokens
        self._left = ""
        self._began_writing = 0.0
        self._first_pass = 0
        total = (budget.epochs + 1) * budget.tokens
        done = progress.pool.tokens + progress.tokens
        self._bar = progress_bar(f"Training {', '.join(progress.heads)}", total, "tokens", shown, min(done, total))
        self._bar.bar_format = "{l_bar}{bar}| [{elapsed}{postfix}]"
        corpus.on_pass = self._show_writing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def say(self, status: str) -> None:
        self._bar.set_postfix_str(status)

    def show(self, corpus_tokens: int, steps_left: float) -> None:
        progress = self._progress
        corpus = self._corpus
        self._bar.total = (self._budget.epochs + 1) * corpus_tokens
        unrolled = (1 - next(iter(progress.heads.values())).recipe.unroll_from) * (progress.steps + steps_left)
        steps = steps_left + (UNROLLED_COST - 1) * unrolled * (steps_left > unrolled)
        writing = (
            max(0, corpus_tokens - self._written) * corpus.seconds_writing / (corpus.tokens_written or corpus_tokens)
        )
        left = min(steps * progress.step_seconds + writing, self._budget.seconds - progress.seconds)
        self._left = f", about {tqdm.format_interval(max(0, left))} left"
        self._advance()

    def score(self, kind: str, score: Score) -> None:
        if self._shown and score.acceptance_length:
            kinds = ", ".join(f"{name} {length:.2f}" for name, length in score.by_kind.items())
            line = f"{kind} after {score.tokens:,} tokens: held-out acceptance length {score.acceptance_length:.2f}"
            self._bar.write(f"{line} ({kinds})", file=sys.stderr)

    @property
    def _written(self) -> int:
        """Text that is found in the cache counts as written before."""
        self._written_before = max(self._written_before, self._progress.pool.tokens - self._corpus.tokens_written)
        return self._written_before + self._corpus.tokens_written

    def _show_writing(self) -> None:
        """Before the first step only the pace of writing is known, from the first pass on."""
        if not self._first_pass:
            self._began_writing = monotonic()
            self._first_pass = self._corpus.tokens_written
        timed = self._corpus.tokens_written - self._first_pass
        if not self._progress.steps and self._budget.minutes is None and timed > 1000:
            seconds = (monotonic() - self._began_writing) * max(0, self._budget.tokens - self._written) / timed
            self._left = f", about {tqdm.format_interval(seconds)} of writing left"
        self._advance()

    def _advance(self) -> None:
        trained = self._progress.tokens
        self._bar.set_postfix_str(f"{self._written:,} tokens written, {trained:,} trained{self._left}", refresh=False)
        self._bar.update(min(self._written + trained, self._bar.total) - self._bar.n)
