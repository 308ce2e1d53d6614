"""A user's own drafter, with its `start` and `propose`, behind the engine's interface."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

from mtpsim.drafters.guard import GuardedState, Instance
from mtpsim.drafters.user_identity import describe_drafter
from mtpsim.engine.drafter import BaseDrafter, Chain, Context, Drafter, DraftRequest, Needs
from mtpsim.errors import MtpsimError, first_line
from mtpsim.policy import DraftBudget
from mtpsim.settings import PLAIN
from mtpsim.user_code import load_class, option_value, split_option

DrafterOptions = Mapping[str, Any] | Sequence[str]


def parse_options(given: DrafterOptions | None) -> dict[str, Any]:
    """From KEY=VALUE. A value that reads as JSON is taken as that, and any other as text."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    pairs = (split_option(entry, "--drafter-option", "weights=head.pt") for entry in given)
    return {key: option_value(value) for key, value in pairs}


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
        self.name = drafter.name
        self.inner = drafter
        self._choice = choice
        self._options = options or {}
        self._instance = Instance(drafter.name, drafter)
        self._needs = getattr(drafter, "needs", Needs())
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

    def for_batches(self) -> BaseDrafter:
        return _InBatches(self)

    def new_state(self, context: Context) -> GuardedState:
        return GuardedState(self._instance, context)

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        return [state.chain(context, depth, sampler) for state, context, depth, sampler in requests]


class _InBatches(BaseDrafter):
    """Each sequence under way has a copy of the user's object, which passes to another when it ends."""

    def __init__(self, drafter: UserDrafter) -> None:
        self.name = drafter.name
        self._drafter = drafter
        self._idle = [self._copy()]

    def new_state(self, context: Context) -> GuardedState:
        instance = self._idle.pop() if self._idle else self._copy()
        state = GuardedState(instance, context)
        weakref.finalize(state, self._idle.append, instance)
        return state

    def chains(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Chain]:
        return self._drafter.chains(requests, budget)

    def _copy(self) -> Instance:
        try:
            return Instance(self.name, deepcopy(self._drafter.inner))
        except Exception as error:  # an object's own __deepcopy__ may raise anything
            raise MtpsimError(
                f"each sequence of a batch needs a copy of drafter {self.name}, which cannot be copied: "
                f"{first_line(error)}; give it a __deepcopy__, or leave out --batch"
            ) from error
