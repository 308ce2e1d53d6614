"""`AcceptanceCallback`: what is done at each of the trainer's events."""

import gc
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mtpsim.api.decoding import as_asked, swept_flags
from mtpsim.api.logs import read_log
from mtpsim.api.requests import Folder
from mtpsim.drafters.choice import Choice, Choices, is_head, stored_head
from mtpsim.drafters.conventions import published_source
from mtpsim.drafters.user import DrafterOptions, parse_options
from mtpsim.engine.drafter import BaseDrafter, Needs
from mtpsim.errors import MtpsimError, checks_keywords, first_line, notice
from mtpsim.files import digest
from mtpsim.heads.architectures import TRUST_OPTION
from mtpsim.heads.formats.eagle3 import imported
from mtpsim.heads.options import Options
from mtpsim.heads.records import OTHER_WEIGHTS_MARK
from mtpsim.heads.store import StoredHead
from mtpsim.policy import DEFAULT_DEPTH, MAX_DEPTH, DraftPolicy
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.sources import Prompts, describe_source, gather_prompts
from mtpsim.results.steps import STEP, Step, write_record
from mtpsim.rl.measuring import measure
from mtpsim.rl.online import OnlineHead, plain_name
from mtpsim.rl.series import Lineage, SeriesFolder, move_over, whole_folder
from mtpsim.rl.texts import RecentText
from mtpsim.rl.trainer import CallingTrainer
from mtpsim.running.plan import Plan, methods_for
from mtpsim.settings import COMPARE_TOKENS, PLAIN, Settings, names_in, temperature_list, whole_number
from mtpsim.targets.model import Model

KEY = "mtpsim"  # in the trainer's state, and the name of the online heads' folder in a checkpoint
ONLINE_EVERY = 5


class AcceptanceCallback(TrainerCallback):
    """Measure acceptance on the policy's current weights at the start, every `every` steps and at the end.

    Each measurement goes to the trainer's logger, and becomes a run in `out`. With `online`, a copy of each head trains
    on the text of one step in `online_every` (5), and is saved in each checkpoint. `temperatures` default to 0 and that
    of the rollouts, and `top_p`, `top_k` and `template_kwargs` to theirs. The other keywords are `sweep`'s, and
    `learning_rate` is `train`'s.
    """

    @checks_keywords
    def __init__(
        self,
        drafters: Choice | Sequence[Choice],
        prompts: Prompts | None = None,
        *,
        out: Folder,
        every: int = 50,
        online: bool = False,
        online_every: int | None = None,
        learning_rate: float | None = None,
        depth: int = DEFAULT_DEPTH,
        temperatures: str | float | Iterable[float] | None = None,
        limit: int | None = None,
        prompt_field: str | None = None,
        drafter_options: DrafterOptions | None = None,
        max_new_tokens: int = COMPARE_TOKENS,
        top_p: float | None = None,
        top_k: int | None = None,
        greedy_drafts: bool = False,
        seed: int = 0,
        raw: bool = False,
        system: str | None = None,
        template_kwargs: str | Mapping[str, Any] | None = None,
    ) -> None:
        self._every = whole_number("every", every, 1)
        if not online and (online_every, learning_rate) != (None, None):
            raise MtpsimError("online_every and learning_rate are for online heads; add online=True, or leave them out")
        if online_every is None:
            online_every = ONLINE_EVERY
        self._online_every = whole_number("online_every", online_every, 1) if online else None
        self._options = Options(learning_rate=learning_rate)
        self._policies = [DraftPolicy(whole_number("depth", depth, 1, MAX_DEPTH))]
        self._temperatures = None if temperatures is None else temperature_list(temperatures)
        own: dict[str, Any] = {"top_p": top_p, "top_k": top_k, "template_kwargs": template_kwargs}
        self._own_settings = {name: value for name, value in own.items() if value is not None}  # over the rollouts'
        self._settings = Settings(
            max_new_tokens=max_new_tokens,
            greedy_drafts=greedy_drafts,
            seed=seed,
            raw=raw,
            system=system,
            **self._own_settings,
        )
        self._named = _listed(drafters)
        self._drafter_options = parse_options(drafter_options)
        self._choices = Choices(self._named, self._drafter_options)
        self._choices.allow_other_weights()
        self._prompts = gather_prompts(prompts, limit, field=prompt_field)
        self._source = describe_source(prompts)
        self._folder = SeriesFolder(Path(out).expanduser())
        self._recent: RecentText | None = None
        self._has_started = False  # the series has its first measurement
        self.seconds = defaultdict[str, float](float)  # that it has taken in this process, by kind of work

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer = trainer = CallingTrainer()
        trainer.require_supported()
        if sum(isinstance(other, AcceptanceCallback) for other in trainer.inner.callback_handler.callbacks) > 1:
            raise MtpsimError("a trainer takes one AcceptanceCallback; give that one all the drafters and prompts")
        if not state.is_world_process_zero:
            return
        self._work("starting", self._start)
        self._staged_at: int | None = None
        self._saved_at: int | None = None
        self._stop_watching()
        if self._heads:
            self._recent = RecentText(trainer.inner.model, self._prompts, trainer.has_rollouts)

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The first measurement waits until here, when every logger has begun."""
        if state.is_world_process_zero and not self._has_started:
            self._has_started = True
            self._work("measuring", self._measure)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        if self._recent and self._online_every:
            self._recent.require_any()
            if state.global_step % self._online_every == 0:
                self._attempt("training online", self._train_heads)
            self._recent.clear()
        self._before_any_save(control, is_due=state.global_step % self._every == 0)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.is_world_process_zero:
            self._before_any_save(control, is_due=False)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        self._folder.keep()
        if control.should_training_stop:  # early stopping may decide that after the epoch has ended
            self._measure_once()
        self._stage()
        if (staged := _staging_for(self._trainer.checkpoint)).is_dir():
            move_over(staged, self._trainer.checkpoint / KEY)
        self._staged_at = None
        self._saved_at = self._trainer.step

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        self._stop_watching()
        if self._trainer.has_last_weights:
            self._measure_once()
            if self._heads and self._saved_at != self._trainer.step:
                self._attempt("saving", self._save_last_heads)
        self._folder.keep()
        self._folder.release()

    # Setting out

    def _start(self, policy: Model) -> None:
        settings = replace(self._settings, **self._trainer.rollout_settings | self._own_settings)
        self._settings = fit_to_template(settings, policy)
        if unapplied := self._trainer.unapplied_sampling:
            notice(f"AcceptanceCallback measures without the rollouts' {' and '.join(unapplied)}.")
        drafters = self._frozen(policy)
        self._heads: list[OnlineHead] = self._online_heads(drafters, policy) if self._online_every else []
        request = self._request(self._plan(policy, drafters))
        saved = msgspec.convert(self._kept_state.get(KEY), Lineage | None, str_keys=True)
        self._lineage: Lineage = self._folder.claim(request, saved)
        self._has_started = self._lineage is saved
        if self._trainer.resumed_from:
            self._restore(self._trainer.resumed_from, policy)

    def _frozen(self, policy: Model) -> list[BaseDrafter]:
        """Under the same names at every step."""
        drafters = self._choices.drafters_for(policy, None)
        for drafter in drafters:
            drafter.name = drafter.name.replace(OTHER_WEIGHTS_MARK, "")
        read_log(drafters, policy, self._settings)
        return drafters

    def _online_heads(self, drafters: Sequence[BaseDrafter], policy: Model) -> list[OnlineHead]:
        heads = []
        for choice, drafter in zip(self._named, drafters, strict=True):
            if source := published_source(drafter):
                parent = StoredHead(imported(source.loader, source.convention, source.identity))
            elif "head" in drafter.identity and isinstance(choice, str | os.PathLike) and is_head(choice):
                parent = stored_head(choice, self._drafter_options.get(TRUST_OPTION) is True)
            else:
                continue
            heads.append(OnlineHead(drafter.name, parent, self._options, self._settings.seed, policy))
        if not heads:
            raise MtpsimError("online=True trains copies of heads, and none of the drafters is one; give a head")
        return heads

    def _plan(self, policy: Model, drafters: Sequence[BaseDrafter]) -> Plan:
        methods = methods_for(drafters, self._settings, self._policies, self._all_temperatures)
        return Plan(policy, self._prompts, methods)

    @property
    def _all_temperatures(self) -> list[float]:
        return self._temperatures or sorted({0.0, self._trainer.temperature})

    def _request(self, plan: Plan) -> dict[str, Any]:
        """What must stay the same along a series."""
        heads = {drafter.name: drafter.identity.get("head", {}).get("sha256") for drafter in plan.drafters}
        return {
            "settings": swept_flags(self._settings, self._policies, self._all_temperatures),
            "prompts": digest(plan.tokens),
            "drafters": heads,
            "online_every": self._online_every,
            "learning_rate": self._options.learning_rate,
        }

    @property
    def _kept_state(self) -> dict[str, Any]:
        """The trainer saves this in each checkpoint, and loads it again."""
        kept: dict[str, Any] = self._trainer.inner.state.stateful_callbacks
        return kept

    def _restore(self, checkpoint: Path, policy: Model) -> None:
        """The heads are still where they were staged if a kill came just after the trainer had saved.

        In a new series, a head that the checkpoint lacks starts from its parent.
        """
        staged = _staging_for(checkpoint)
        folders = [checkpoint / KEY, staged]
        heads = [head for head in self._heads if self._has_started or any(map(head.is_saved_in, folders))]
        if staged in {head.restore(folders, policy) for head in heads}:
            move_over(staged, checkpoint / KEY)

    def _stop_watching(self) -> None:
        if self._recent:
            self._recent.hook.remove()
        self._recent = None

    # Along the way

    def _work(self, kind: str, do: Callable[[Model], None]) -> None:
        started = time.monotonic()
        try:
            with self._trainer.policy() as policy:
                do(policy)
            del policy
        finally:
            gc.collect()  # reference cycles hold its runners, whose memory the next step may need
            self.seconds[kind] += time.monotonic() - started

    def _attempt(self, kind: str, do: Callable[[Model], None]) -> None:
        """Once it is under way, a fault of the callback's must not cost the user their training."""
        try:
            self._work(kind, do)
        except Exception as error:
            notice(f"AcceptanceCallback gave up {kind} at step {self._trainer.step}: {first_line(error)}.")

    def _before_any_save(self, control: TrainerControl, is_due: bool) -> None:
        if is_due or control.should_training_stop:
            self._measure_once()
        if control.should_save:
            self._stage()

    def _measure_once(self) -> None:
        if self._trainer.step not in self._lineage.weights:
            self._attempt("measuring", self._measure)

    def _measure(self, policy: Model) -> None:
        step = self._trainer.step
        plan = self._plan(policy, [*self._frozen(policy), *(head.drafter(policy) for head in self._heads)])
        asked = as_asked(swept_flags(self._settings, self._policies, self._all_temperatures), plan.methods)
        with self._folder.adding(step) as folder:
            run, entropies = measure(plan, asked, self._source, folder)
            write_record(folder / STEP, Step(step, self._lineage.series, entropies))
        self._lineage.weights[step] = policy.digests.whole
        self._kept_state[KEY] = msgspec.to_builtins(self._lineage, str_keys=True)
        lengths = {
            f"acceptance_length/{plain_name(row.drafter)}/T{row.temperature:g}": row.acceptance_length
            for row in run.rows
            if row.depth and row.acceptance_length
        }
        self._trainer.log(lengths | {f"policy_entropy/T{each.temperature:g}": each.nats for each in entropies})

    def _train_heads(self, policy: Model) -> None:
        assert self._recent
        layers = sorted({layer for head in self._heads for layer in head.needs.hidden_layers})
        kv_heads = sorted({kv_head for head in self._heads for kv_head in head.needs.kv_heads})
        seed = self._settings.seed + self._trainer.step
        conversations = self._recent.conversations(policy, Needs(layers, kv_heads), self._trainer.temperature, seed)
        if not conversations:
            notice(f"Step {self._trainer.step} has no text that the online heads can train on.")
            return
        for head in self._heads:
            head.train_on(conversations, policy)

    def _stage(self) -> None:
        """The heads are written before the trainer saves, so that no kill leaves a checkpoint without them."""
        if self._heads and self._staged_at != self._trainer.step:
            self._staged_at = self._trainer.step
            self._attempt("saving", self._save_heads)

    def _save_heads(self, policy: Model) -> None:
        checkpoint = self._trainer.checkpoint
        self._write_heads(policy, _staging_for(checkpoint), checkpoint)

    def _save_last_heads(self, policy: Model) -> None:
        """No checkpoint has them, so they go where `Trainer.save_model` puts the policy."""
        output_dir = self._trainer.checkpoint.parent
        self._write_heads(policy, output_dir / f"{KEY}-step-{self._trainer.step}", output_dir)

    def _write_heads(self, policy: Model, path: Path, target: Path) -> None:
        with whole_folder(path) as folder:
            for head in self._heads:
                head.save(folder, policy, target)


def _staging_for(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{KEY}-{checkpoint.name}")


def _listed(drafters: Choice | Sequence[Choice]) -> list[Choice]:
    given = names_in(drafters, os.path.exists) if isinstance(drafters, str) else drafters
    named: list[Choice] = list(given) if isinstance(given, Sequence) else [given]
    if not (named := [choice for choice in named if choice not in (PLAIN, None)]):
        raise MtpsimError("AcceptanceCallback has no drafters; give a head's folder, or a name such as lookup")
    return named
