"""The training loop: the target writes text as it is needed, and every head takes a step on each batch of it."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from mtpsim.errors import MtpsimError, notice
from mtpsim.targets.model import Model
from mtpsim.training.budget import CORPUS_SHARE, Budget
from mtpsim.training.checkpoint import HeadProgress, Progress, load_checkpoint, save_checkpoint
from mtpsim.training.conversation import ANSWERED, ASKED, Text, count_tokens
from mtpsim.training.corpus import Corpus
from mtpsim.training.display import Display
from mtpsim.training.held_out import held_out_scores
from mtpsim.training.learner import Learner
from mtpsim.training.pool import Pool
from mtpsim.training.spec import HeadSpec

SAVE_EVERY_SECONDS = 120
CHECKS = 6  # of held-out acceptance
MOST_STEPS_BETWEEN_CHECKS = 1000
START_TOKENS = 40_000  # that a new head's starting weights are fitted to
VOCABULARY_EVERY = 16  # steps
LAST_SHARE = 0.04  # of --minutes, for the last check and saving
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C or a request to end waits for the end of the block, so that no checkpoint holds half an update."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    usual = {kind: signal.signal(kind, lambda kind, _: received.append(kind)) for kind in STOP_SIGNALS}
    try:
        yield
    finally:
        for kind, handler in usual.items():
            signal.signal(kind, handler)
    if received:
        signal.raise_signal(received[0])


class Trainer:
    def __init__(
        self,
        specs: Sequence[HeadSpec],
        target: Model,
        corpus: Corpus,
        budget: Budget,
        seed: int,
        folder: Path,
        started: float,
    ) -> None:
        """It goes on from the folder's checkpoint, if there is one. `started` is on the monotonic clock."""
        self._target = target
        self._corpus = corpus
        self._budget = budget
        self._folder = folder
        saved = load_checkpoint(folder)
        self.progress = progress = saved[0] if saved else self._fresh(specs, seed)
        self.learners = [Learner(spec, progress.heads[spec.kind].recipe, target, seed) for spec in specs]
        self._counts = saved[1]["counts"] if saved else torch.zeros(target.tokenizer.size, dtype=torch.long)
        self._zero = started - progress.seconds
        self._unsaved = list[Text]()
        self._finished_with = list[Text]()
        self._is_writing = True
        self._batch_tokens = self.learners[0].recipe.batch_tokens
        if saved:
            notice(f"Going on from step {progress.steps} of the training in {folder}.")
        if saved and (progress.has_started or progress.steps):
            for learner in self.learners:
                prefix = f"{learner.spec.kind}:"
                learner.restore(
                    {name[len(prefix) :]: part for name, part in saved[1].items() if name.startswith(prefix)}
                )

    def _fresh(self, specs: Sequence[HeadSpec], seed: int) -> Progress:
        """Heads that have trained on this corpus before go on where they left it."""
        earlier = [record.get("data") or {} for spec in specs for record in spec.lineage]
        first = max(
            (data["next_index"] for data in earlier if data.get("corpus") == self._corpus.scripts.name), default=0
        )
        return Progress(
            pool=Pool(size=self._corpus.pool_tokens, epochs=self._budget.epochs, seed=seed, next_index=first),
            held_out=[],
            heads={spec.kind: HeadProgress(recipe=spec.recipe) for spec in specs},
        )

    def run(self, shown: bool) -> None:
        progress = self.progress
        saved_at = time.monotonic()
        with Display(progress, self._corpus, self._budget, shown) as display:
            try:
                if not progress.has_started and not progress.steps:
                    self._start(display)
                while self._fill() and (steps_left := self._steps_left()) > 0:
                    between = min(MOST_STEPS_BETWEEN_CHECKS, (progress.steps + steps_left) / CHECKS)
                    if progress.steps - progress.checked_at >= between and steps_left >= between / 2:
                        self._check(display)
                    with _uninterrupted():
                        self._step(steps_left)
                    display.show(self._corpus_tokens(), steps_left)
                    if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                        self._save()
                        saved_at = time.monotonic()
            except KeyboardInterrupt:
                self._save()
                raise
            if not progress.steps:
                raise MtpsimError("the budget ran out before any text was written; give a larger one")
            if progress.checked_at < progress.steps:
                self._save()  # the last check takes a while
                self._check(display)

    def _start(self, display: Display) -> None:
        progress = self.progress
        display.say("choosing held-out prompts")
        progress.held_out = self._corpus.held_out(self._budget.held_out_prompts)
        parents = {learner.spec.kind: learner.spec.parent for learner in self.learners if learner.spec.parent}
        if not all(progress.heads[kind].before for kind in parents):
            display.say("measuring acceptance before training")
            modules = [parent.module().to(self._target.device) for parent in parents.values()]
            for kind, score in zip(parents, held_out_scores(modules, self._target, progress.held_out), strict=True):
                progress.heads[kind].before = score
                display.score(kind, score)
            self._save()
        if self._fill(START_TOKENS):
            texts = sorted((due.text for due in progress.pool.due), key=lambda text: text.index)
            conversations = [self._corpus.conversation(text) for text in texts]
            for learner in self.learners:
                learner.start(conversations)
            progress.has_started = True
            self._save()

    def _fill(self, least: int = 0) -> bool:
        """Take in the conversations that may be due next. False if there is nothing left to train on."""
        progress = self.progress
        pool = self.progress.pool
        while self._is_writing and (wanted := self._budget.tokens - pool.tokens) > 0:
            if not pool.has_room and pool.tokens >= least:
                break
            before = self._corpus.seconds_writing
            seconds = CORPUS_SHARE * self._budget.seconds - progress.seconds_writing
            text = self._corpus.text(pool.next_index, wanted, seconds)
            progress.seconds_writing += self._corpus.seconds_writing - before
            if text is None:
                self._is_writing = False
                break
            with _uninterrupted():
                pool.add(text, is_trained_on=not self._is_held_out(text))
                self._unsaved.append(text)
                written = [
                    token for token, role in zip(text.tokens, text.roles, strict=True) if role in (ASKED, ANSWERED)
                ]
                self._counts += torch.bincount(torch.tensor(written, dtype=torch.long), minlength=len(self._counts))
        return bool(pool.due)

    def _is_held_out(self, text: Text) -> bool:
        """The target may come to ask a held-out question again by itself."""
        return any(text.tokens[: len(prompt.tokens)] == prompt.tokens for prompt in self.progress.held_out)

    def _corpus_tokens(self) -> int:
        return max(self.progress.pool.tokens, self._budget.tokens if self._is_writing else 0)

    def _steps_left(self) -> float:
        """With the next one: until the text has had its epochs, or the minutes are over."""
        progress = self.progress
        pool = self.progress.pool
        batch = progress.tokens / progress.steps if progress.steps else self._batch_tokens
        by_tokens = max(1.0, (pool.epochs * self._corpus_tokens() - progress.tokens) / batch)
        if self._budget.minutes is None or not progress.steps:
            return by_tokens
        left = (1 - LAST_SHARE) * self._budget.seconds - (time.monotonic() - self._zero)
        return min(by_tokens, math.floor(left / progress.step_seconds))

    def _step(self, steps_left: float) -> None:
        progress = self.progress
        texts = list[Text]()
        began = time.monotonic()
        while progress.pool.due and count_tokens(texts) < self._batch_tokens:
            text, is_last = progress.pool.take()
            texts.append(text)
            if is_last and self._corpus_tokens() > progress.pool.size:  # a smaller corpus stays, for the next head
                self._finished_with.append(text)
        conversations = [self._corpus.conversation(text) for text in texts]
        done = progress.steps / (progress.steps + steps_left)
        for learner in self.learners:
            own = progress.heads[learner.spec.kind]
            started = time.monotonic()
            if progress.steps % VOCABULARY_EVERY == 0:
                learner.choose_vocabulary(self._counts)
            own.level = learner.recipe.next_level(own.level, progress.steps, steps_left)
            learner.step(conversations, progress.steps, done, own.level)
            own.seconds += time.monotonic() - started
        progress.steps += 1
        progress.tokens += count_tokens(texts)
        progress.step_seconds += (time.monotonic() - began - progress.step_seconds) / min(progress.steps, 20)

    def _check(self, display: Display) -> None:
        progress = self.progress
        for learner in self.learners:
            learner.choose_vocabulary(self._counts)
        scores = held_out_scores(
            [each.average.head() for each in self.learners], self._target, progress.held_out, progress.tokens
        )
        with _uninterrupted():
            progress.checked_at = progress.steps
            for learner, score in zip(self.learners, scores, strict=True):
                progress.heads[learner.spec.kind].curve.append(score)
                display.score(learner.spec.kind, score)
        self._save()

    def _save(self) -> None:
        """States are dropped only after this, since a kill goes back to the checkpoint."""
        with _uninterrupted():
            self.progress.seconds = time.monotonic() - self._zero
            tensors = {
                f"{each.spec.kind}:{name}": part for each in self.learners for name, part in each.tensors().items()
            }
            save_checkpoint(self._folder, self.progress, tensors | {"counts": self._counts}, self._unsaved)
            for text in self._finished_with:
                self._corpus.drop_states(text)
            self._unsaved = []
            self._finished_with = []
