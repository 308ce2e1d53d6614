"""A user's own drafter, with its `start` and `propose`, behind the engine's interface."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mtpsim.drafters.user_identity import describe_drafter
from mtpsim.engine.drafter import BaseDrafter, Context, Drafter, DraftState, Needs
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.errors import MtpsimError, first_line
from mtpsim.policy import DraftBudget
from mtpsim.settings import PLAIN
from mtpsim.user_code import load_class

DrafterOptions = Mapping[str, Any] | Sequence[str]


def parse_options(given: DrafterOptions | None) -> dict[str, Any]:
    """From KEY=VALUE. A value that reads as JSON is taken as that, and any other as text."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    options: dict[str, Any] = {}
    for entry in given:
        key, equals, value = entry.partition("=")
        if not equals or not (key := key.strip().replace("-", "_")).isidentifier():
            raise MtpsimError(f"--drafter-option is {entry!r}; give KEY=VALUE, such as weights=head.pt")
        options[key] = value
        with suppress(ValueError):
            options[key] = json.loads(value.lower() if value in ("True", "False") else value)
    return options


def make_drafter(choice: str, options: Mapping[str, Any]) -> tuple["UserDrafter", set[str]]:
    """Its class gets the options that its __init__ takes. Also returns their names."""
    drafter_class = load_class(choice)
    try:
        parameters = inspect.signature(drafter_class).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        taken = {key: value for key, value in options.items() if takes_any or key in parameters}
        drafter = drafter_class(**taken)
    except Exception as error:
        raise MtpsimError(
            f"cannot make drafter {choice}: {type(error).__name__}: {first_line(error)}; "
            "mend the class, or give its arguments with --drafter-option KEY=VALUE"
        ) from error
    return UserDrafter(drafter, choice, taken), set(taken)


class UserDrafter(BaseDrafter):
    is_adaptive = False

    def __init__(self, drafter: object, choice: str | None = None, options: Mapping[str, Any] | None = None) -> None:
        called = choice or repr(drafter)
        if isinstance(drafter, type) or not isinstance(drafter, Drafter):
            raise MtpsimError(
                f"{called} is no drafter; give an object with a name, start and propose, as in docs/drafters.md"
            )
        if not isinstance(drafter.name, str) or drafter.name in ("", PLAIN):
            raise MtpsimError(f"{called} has the name {drafter.name!r}; give it some text other than plain")
        self.name, self.inner, self._choice, self._options = drafter.name, drafter, choice, options or {}
        self._needs, self.started_for = getattr(drafter, "needs", Needs()), object()
        if not isinstance(self._needs, Needs):
            raise MtpsimError(f"the needs of drafter {self.name} are {self._needs!r}; give an mtpsim.Needs")

    @property
    def needs(self) -> Needs:
        return self._needs

    @cached_property
    def _described(self) -> dict[str, Any]:
        options = {"options": {key: repr(value) for key, value in self._options.items()}} if self._options else {}
        return {"class": type(self.inner).__qualname__, **options, **describe_drafter(self.inner)}

    @property
    def identity(self) -> dict[str, Any]:
        return {"name": self.name, **self._described}

    @property
    def long_name(self) -> str:
        return f"{self.inner.name}:{self._choice}" if self._choice else self.name

    def new_state(self, context: Context) -> DraftState:
        return _State(self, context)


class _State(DraftState):
    """The user's object holds one sequence at a time, so it is started again if another has had it since."""

    def __init__(self, drafter: UserDrafter, context: Context) -> None:
        self._drafter = drafter
        self._claim(context)

    @torch.no_grad()
    def _claim(self, context: Context) -> None:
        self._drafter.inner.start(context)
        self._drafter.started_for = self

    @torch.no_grad()
    def chain(self, context: Context, depth: int, sampler: Sampler, budget: DraftBudget) -> list[Draft]:
        if self._drafter.started_for is not self:
            self._claim(context)
        drafts = list(self._drafter.inner.propose(context, depth, sampler))
        if fault := _fault_in(drafts, depth, sampler.vocabulary_size):
            raise MtpsimError(
                f"drafter {self._drafter.name} proposed {fault}; see docs/drafters.md for what propose returns"
            )
        budget.steps = depth
        return [Draft(int(draft.token), draft.probs) for draft in drafts]


def _fault_in(drafts: Sequence[object], depth: int, vocabulary_size: int) -> str | None:
    """A faulty drafter could bend the output's distribution without anyone seeing it."""
    for draft in drafts:
        if not isinstance(draft, Draft):
            return f"a {type(draft).__name__} in place of a Draft"
        if not isinstance(draft.token, int | np.integer) or not 0 <= draft.token < vocabulary_size:
            return f"token {draft.token!r}, which is not in the vocabulary of {vocabulary_size}"
        if (probs := draft.probs) is not None and not (
            np.shape(probs) == (vocabulary_size,)
            and probs[draft.token] > 0 <= probs.min()
            and abs(probs.sum() - 1) < 1e-4
        ):
            return "probs that its token cannot have been drawn from"
    return f"{len(drafts)} drafts where the depth was {depth}" if len(drafts) > depth else None
