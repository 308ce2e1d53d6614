"""A user's own drafter, with its `start` and `propose`, behind the engine's interface."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from mtpsim.drafters.guard import GuardedState
from mtpsim.drafters.user_identity import describe_drafter
from mtpsim.engine.drafter import BaseDrafter, Context, Drafter, DraftState, Needs
from mtpsim.errors import MtpsimError, first_line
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
        return GuardedState(self, context)
