"""What the callback needs of the trainer that calls it, and how it leaves that trainer undisturbed."""

import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from transformers import Trainer

from mtpsim.errors import MtpsimError
from mtpsim.targets.model import Model

UNAPPLIED = {"min_p": 0, "repetition_penalty": 1}  # with the values at which they do nothing


class CallingTrainer:
    def __init__(self) -> None:
        """No callback is given its trainer, or the checkpoint that it resumed from, so they are read off the stack."""
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "train")
        call = next((names for names in frames if isinstance(names.get("self"), Trainer)), None)
        if call is None:
            raise MtpsimError("AcceptanceCallback runs inside Trainer.train; add it to a trainer's callbacks")
        self.inner: Any = call["self"]
        self.resumed_from = Path(call["resume_from_checkpoint"]) if call.get("resume_from_checkpoint") else None
        self._runner = "auto"

    def require_supported(self) -> None:
        weights = self.inner.model.parameters()
        if self.inner.is_fsdp_enabled or any(isinstance(each, DTensor) or hasattr(each, "ds_id") for each in weights):
            raise MtpsimError(
                "AcceptanceCallback needs the whole policy in one process, and its weights are sharded; "
                "run `mtpsim sweep` on each saved checkpoint, and give those runs to `mtpsim report`"
            )
        if self.inner.processing_class is None:
            raise MtpsimError("AcceptanceCallback needs the tokenizer; give it to the trainer as processing_class")
        if self.inner.state.is_hyper_param_search:
            raise MtpsimError("AcceptanceCallback follows one training; leave it out of a hyperparameter search")

    @property
    def step(self) -> int:
        return int(self.inner.state.global_step)

    @property
    def checkpoint(self) -> Path:
        """Where this step's goes."""
        return Path(self.inner.args.output_dir, f"checkpoint-{self.step}").absolute()

    @property
    def has_last_weights(self) -> bool:
        """At the end of a training, it may have gone back to an earlier checkpoint's."""
        best = self.inner.state.best_model_checkpoint
        return not (self.inner.args.load_best_model_at_end and best) or Path(best).name == self.checkpoint.name

    @property
    def has_rollouts(self) -> bool:
        """Whether its batches are the policy's own text, as in TRL's GRPO and RLOO."""
        return hasattr(self.inner.args, "num_generations")

    @property
    def _sampling(self) -> dict[str, Any]:
        """That of its rollouts. In TRL, `generation_kwargs` prevails over the config's own fields."""
        if not self.has_rollouts:
            return {}
        args = self.inner.args
        return {**vars(args), **(getattr(args, "generation_kwargs", None) or {})}

    @property
    def temperature(self) -> float:
        return float(self._sampling.get("temperature", 1.0))

    @property
    def rollout_settings(self) -> dict[str, Any]:
        """As fields of `Settings`."""
        sampling = self._sampling
        return {
            "top_p": sampling.get("top_p") or 1.0,
            "top_k": max(0, sampling.get("top_k") or 0),  # vLLM also takes -1 for none
            "template_kwargs": sampling.get("chat_template_kwargs"),
        }

    @property
    def unapplied_sampling(self) -> list[str]:
        """What shapes its rollouts and no measurement."""
        return [name for name, neutral in UNAPPLIED.items() if self._sampling.get(name) not in (None, neutral)]

    @contextmanager
    def policy(self) -> Iterator[Model]:
        """With its present weights. Afterwards every random generator that the trainer saves is as it was."""
        tokenizer = getattr(self.inner.processing_class, "tokenizer", self.inner.processing_class)
        pythons = random.getstate()
        numpys = np.random.get_state()  # noqa: NPY002
        try:
            with torch.random.fork_rng(range(torch.accelerator.device_count())):
                policy = Model(self.inner.model, tokenizer, device=str(self.inner.args.device), runner=self._runner)
                self._runner = policy.runner_name  # so that a notice about the choice comes only once
                yield policy
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)  # noqa: NPY002

    def log(self, figures: dict[str, float]) -> None:
        """As Trainer.log, which would also cancel the trainer's own log of this step, and flush TRL's metrics."""
        trainer = self.inner
        figures = figures | {"epoch": trainer.state.epoch}
        trainer.state.log_history.append(figures | {"step": self.step})
        trainer.callback_handler.on_log(trainer.args, trainer.state, copy(trainer.control), figures)
