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
    def has_rollouts(self) -> bool:
        """Whether its batches are the policy's own text, as in TRL's GRPO and RLOO."""
        return hasattr(self.inner.args, "num_generations")

    @property
    def temperature(self) -> float:
        """That of its rollouts."""
        return float(self.inner.args.temperature) if self.has_rollouts else 1.0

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
